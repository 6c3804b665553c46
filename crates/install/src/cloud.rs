//! Finding the cluster's cloud configuration from a workstation.

use std::path::Path;

use kube::Client;
use lazuli_azure::{Cloud, CloudConfig, Credential};
use lazuli_error::{Error, Result};

use crate::{ConfigFile, ConfigSource, Provider};

const FLAG: &str = "--cloud-config";

/// The cloud configuration in `file`, or else in the Secret that `provider` reads.
pub async fn read_cloud_config(
    client: &Client,
    file: Option<&Path>,
    provider: Option<&Provider>,
) -> Result<CloudConfig> {
    if let Some(file) = file {
        return CloudConfig::load(file);
    }
    let needed = |why: String| {
        Error::invalid(FLAG, format_args!("is not given, and {why}"))
            .with_advice("Pass a copy of the cluster's azure.json with --cloud-config.")
    };
    let provider = provider.ok_or_else(|| needed("no cloud provider is to be seen in the cluster".into()))?;
    let (namespace, name, key) = match provider.config_source()? {
        Some(ConfigSource::Secret { namespace, name, key }) => (namespace, name, key),
        Some(ConfigSource::NodeFile(path)) => {
            return Err(needed(format!("{provider} reads {path} on its node")));
        }
        None => return Err(needed(format!("{provider} does not tell where its own is"))),
    };
    let config = *ConfigFile::in_secret(client, &namespace, &name, &key).await?.parsed;
    // Whoever can write that Secret must not be able to say where this user's token, or a file of theirs, is sent.
    let is_microsofts = matches!(config.cloud, Cloud::Public | Cloud::China | Cloud::UsGovernment);
    match Credential::on_workstation(config.credential.as_ref()) {
        Credential::ClientSecret(_) => Ok(config),
        Credential::AzureCli if is_microsofts => Ok(config),
        _ => Err(needed(format!(
            "the Secret {namespace}/{name} would have a credential from this machine sent where it says"
        ))),
    }
}
