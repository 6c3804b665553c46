//! What an install of Lazuli consists of, applying it, and finding the cloud provider that a cluster runs.
//!
//! [`Install::plan`] is a pure function of the [`Options`] and the [`Surroundings`], so manifests need no cluster:
//!
//! ```
//! use lazuli_install::{Install, Options, Surroundings};
//!
//! let options = Options { cluster_name: Some("shop".into()), ..Options::default() };
//! let yaml = Install::plan(&options, &Surroundings::default())?.to_yaml()?;
//! assert!(yaml.contains("--cluster-name=shop"));
//! # Ok::<(), lazuli_error::Error>(())
//! ```
//!
//! ```no_run
//! # async fn example(client: kube::Client) -> lazuli_error::Result<()> {
//! let providers = lazuli_install::Providers::find(&client).await?;
//! if let Some(manager) = providers.controller_manager() {
//!     println!("{manager} serves the cluster {}", manager.cluster_name()?);
//! }
//! # Ok(()) }
//! ```

mod apply;
mod arguments;
mod cloud;
mod component;
mod flags;
pub mod identity;
mod image;
mod listing;
mod manifests;
mod object;
mod options;
mod plan;
mod progress;
mod provider;
mod rights;
mod rollout;
mod writer;

pub use apply::Applied;
pub use arguments::Arguments;
pub use cloud::read_cloud_config;
pub use component::Component;
pub use image::Image;
pub use listing::list_all;
pub use manifests::Manifest;
pub use object::Address;
pub use options::{Config, ConfigFile, Options, Surroundings};
pub use plan::Install;
pub use progress::{Note, Progress, interrupted, some_of};
pub use provider::{ConfigSource, Implementation, Installer, Provider, Providers};
pub use rights::Right;
pub use writer::Writer;

/// Where Lazuli is installed unless another namespace is named.
pub const DEFAULT_NAMESPACE: &str = "lazuli-system";

/// The label, with the value `lazuli`, that everything of an install carries.
pub const PART_OF: &str = "app.kubernetes.io/part-of";

/// The label that names the installer: `lazuli` for this crate.
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// The label that tells installs apart. Its value is the install's namespace.
pub const INSTANCE: &str = "app.kubernetes.io/instance";

/// The label that names the component which an object is for.
pub const COMPONENT: &str = "app.kubernetes.io/component";

const LAZULI: &str = "lazuli";
const VERSION_LABEL: &str = "app.kubernetes.io/version";
const VERSION: &str = env!("CARGO_PKG_VERSION");
