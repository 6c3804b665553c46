//! Removes an install of Lazuli, and succeeds only when all of it was seen to be gone.
//!
//! ```no_run
//! use lazuli_uninstall::{LoadBalancers, Options, Uninstall};
//!
//! # async fn example(client: kube::Client) -> Result<(), lazuli_error::Errors> {
//! let options = Options { load_balancers: Some(LoadBalancers::Keep), ..Options::default() };
//! let progress = |_, text: &str| eprintln!("{text}");
//! let uninstall = Uninstall::prepare(client, options, &progress).await?;
//! // Nothing has changed yet, and `uninstall.report()` is the dry run.
//! uninstall.run().await.into_result()
//! # }
//! ```
//!
//! The order is such that a run can be cut short anywhere and begun again. The controller manager is stopped
//! before any Service changes, but its Deployment, which knows the cluster's name and configuration, is
//! deleted only once the Services are settled.

mod azure;
mod locker;
mod namespace;
mod nodes;
mod objects;
mod plan;
mod prepare;
mod removal;
mod report;
mod run;
mod services;
mod settle;
mod stop;
mod survey;

use std::{path::PathBuf, time::Duration};

pub use prepare::Uninstall;
pub use report::{Fate, Item, Report};

/// What is asked.
#[derive(Clone, Debug)]
pub struct Options {
    /// The install's namespace.
    pub namespace: String,
    /// Without it, Services that hold Azure resources are a reason to refuse.
    pub load_balancers: Option<LoadBalancers>,
    /// The cloud configuration, if the install has it in no Secret.
    pub cloud_config: Option<PathBuf>,
    /// The cluster's name, if the controller manager's Deployment is gone.
    pub cluster_name: Option<String>,
    /// Leave the namespace.
    pub keep_namespace: bool,
    /// Go on past the checks. Load balancers are then kept, unless their deletion is asked for.
    pub force: bool,
    /// How long to wait in all. Every step is tried even after it.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            namespace: lazuli_install::DEFAULT_NAMESPACE.into(),
            load_balancers: None,
            cloud_config: None,
            cluster_name: None,
            keep_namespace: false,
            force: false,
            timeout: Duration::from_secs(300),
        }
    }
}

/// What becomes of the Azure resources of Services. The Service objects stay either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadBalancers {
    /// They are released, and their addresses are lost.
    Delete,
    /// They go on serving, ready for another provider.
    Keep,
}
