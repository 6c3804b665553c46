//! Keeps Kubernetes Nodes true to their Azure machines, for every kind of VM.
//!
//! | Module | Its job |
//! |---|---|
//! | [`cloud_node`] | Gives a new Node its provider ID, labels and addresses, and keeps the addresses current |
//! | [`lifecycle`] | Taints a Node whose machine is off, and deletes one whose machine is gone |
//! | [`retirement`] | Drains a Node, and deletes it and its machine without losing a volume |
//! | [`scheduled_events`] | Shows what Azure announces for a machine as a condition of its Node |
//! | [`probe_proxy`] | Lets load balancer probes reach kube-proxy through a private link service |
//!
//! Each `run` goes on until it is dropped, which is safe at any point.
//!
//! ```no_run
//! use lazuli_node_lifecycle::{Context, cloud_node, lifecycle};
//! use lazuli_runtime::{Events, Health, Metrics};
//!
//! # async fn example(client: kube::Client, machines: lazuli_machines::Machines, group: lazuli_azure::ResourceId) {
//! let events = Events::start(client.clone(), "cloud-controller-manager");
//! let context = Context::new(client, Health::default(), &Metrics::default()).with_events(events);
//! let source = cloud_node::Source::Arm { machines: machines.clone(), group };
//! tokio::join!(
//!     cloud_node::run(context.clone(), source, cloud_node::Settings::default()),
//!     lifecycle::run(context, machines, lifecycle::Settings::default()),
//! );
//! # }
//! ```

pub mod cloud_node;
mod context;
pub mod lifecycle;
mod nodes;
pub mod probe_proxy;
pub mod retirement;
pub mod scheduled_events;
#[cfg(test)]
mod simulated;

pub use context::Context;
