//! Azure for controllers: resource IDs, `azure.json`, credentials, and clients for Resource Manager
//! ([`Arm`]) and the instance metadata service ([`Imds`]).
//!
//! Every failure is a [`lazuli_error::Error`], classified here and nowhere else. A read is present
//! (`Some`), proved absent (`None`) or unknown (`Err`).
//!
//! ```no_run
//! use lazuli_azure::{Arm, CloudConfig, Options, Precondition};
//!
//! # async fn example() -> lazuli_error::Result<()> {
//! let config = CloudConfig::load("/etc/kubernetes/azure.json")?;
//! let arm = Arm::connect(&config, Options::default()).await?;
//!
//! let id = config.load_balancer_group().provided("Microsoft.Network/loadBalancers", "kubernetes");
//! if let Some(balancer) = arm.get(&id).await? {
//!     // Edit what Azure returned, so that fields newer than any model survive.
//!     let mut body = balancer.to_value()?;
//!     body["tags"]["team"] = "platform".into();
//!     arm.put(&id, &body, Precondition::unchanged(&balancer)).await?;
//! }
//! # Ok(())
//! # }
//! ```

mod arm;
mod auth;
mod budget;
mod classify;
mod config;
mod document;
mod file;
mod id;
mod imds;
mod ip_family;
mod metrics;
mod transport;

pub use arm::{Arm, Options, Permissions, Permit, WriteGate, WritePermit};
pub use azure_core::{credentials::Secret, http::HttpClient};
pub use config::{
    BackendPoolType, Cloud, CloudConfig, Credential, Environment, HealthProbeMode, Hint, LabelSelector,
    LoadBalancerConfiguration, ManagedIdentity, PreConfiguredPools, VmType,
};
pub use document::{Document, Etag, Precondition, ProvisioningState};
pub use id::ResourceId;
pub use imds::{
    EventType, Imds, Instance, InterfaceAddress, LoadBalancerAddress, ScheduledEvent, ScheduledEvents,
};
pub use ip_family::IpFamily;
pub use metrics::{ArmMetrics, CallRecord, Observer};

/// Typed views of Azure's JSON, for [`Document::read`].
///
/// They drop unknown fields and empty arrays, so never write back a resource that has passed through one.
pub mod models {
    pub use azure_mgmt_compute::package_2024_07_01::models as compute;
    pub use azure_mgmt_network::package_2024_03::models as network;
}

/// No critical section in this crate can leave its data half changed, so poisoning says nothing.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
