//! What Lazuli's processes share. Nothing here knows Azure.
//!
//! ```no_run
//! use k8s_openapi::api::core::v1::Node;
//! use kube::Api;
//! use lazuli_runtime::{Health, Mirror, Watch};
//!
//! # async fn example(client: kube::Client) {
//! // Keep one field of each Node, and wake only when that field changes.
//! let mut nodes = Mirror::start(Api::<Node>::all(client), Watch::all(), |node| node.spec?.provider_id);
//!
//! let health = Health::default();
//! health.ready_when("nodes", nodes.check());
//! let heartbeat = health.heartbeat("counter", std::time::Duration::from_secs(60));
//! loop {
//!     heartbeat.idle(nodes.changed()).await;
//!     println!("{} nodes have a machine", nodes.list().len());
//! }
//! # }
//! ```

pub mod access;
mod classify;
mod cluster;
mod condition;
mod events;
pub mod flags;
mod health;
mod lease;
mod logs;
mod metrics;
mod mirror;
mod pace;
mod process;
pub mod serving;
mod sync;

pub use classify::{KubeResultExt, api_server, classify, status_of, subject_of};
pub use cluster::Cluster;
pub use condition::{StatusCondition, condition, set_condition};
pub use events::{Events, node_reference};
pub use health::{Check, Health, Heartbeat};
pub use lease::{Hold, Leadership, Locker};
pub use metrics::{ExactCounter, Metrics};
pub use mirror::{Changes, Key, Mirror, Watch};
pub use process::{Failure, Process, host_name};
