//! Scale sets, and the tags of any set of VMs.

use std::collections::BTreeMap;

use lazuli_azure::{Document, ProvisioningState, ResourceId};
use serde::Deserialize;

use crate::{
    MachineId, PoolLinks,
    network::Profile,
    view::{self, OsProfile, Reference, SharedIds, nullable},
};

/// Azure appends an instance's number to the prefix, in this many base-36 digits.
const DIGITS: usize = 6;

/// A Uniform or Flexible scale set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScaleSet {
    /// Its ID.
    pub id: ResourceId,
    /// How its last operation stands.
    pub state: ProvisioningState,
    /// Whether its members are VMs with NICs of their own, and not instances.
    pub flexible: bool,
    /// The pools of its model, which new members get. `None` if it has no network profile.
    pub links: Option<PoolLinks>,
    /// What its members' host names start with, where that is not its own name.
    computer_name_prefix: Option<Box<str>>,
}

impl ScaleSet {
    /// The Uniform instance that would have this host name. It need not exist.
    pub fn instance_named(&self, host_name: &str) -> Option<MachineId> {
        let (prefix, digits) = host_name.split_at_checked(host_name.len().checked_sub(DIGITS)?)?;
        let number = u64::from_str_radix(digits, 36).ok()?;
        let ours = self.computer_name_prefix.as_deref().unwrap_or(self.id.name());
        (!self.flexible && prefix.eq_ignore_ascii_case(ours)).then(|| MachineId::instance(&self.id, number))
    }

    pub(crate) fn project(document: &Document, ids: &mut SharedIds) -> Self {
        let Properties { orchestration_mode, virtual_machine_profile: model } =
            view::or_blank::<View>(document).properties;
        let has_ipv6 = !model.storage_profile.image_reference.id.is_some_and(|image| lacks_ipv6(&image));
        let links = model.network_profile.interfaces().map(|interfaces| interfaces.links(ids));
        Self {
            id: document.id.clone(),
            state: document.state,
            flexible: orchestration_mode.eq_ignore_ascii_case("Flexible"),
            links: links.map(|links| PoolLinks { ipv6: links.ipv6 && has_ipv6, ..links }),
            computer_name_prefix: model.os_profile.computer_name_prefix,
        }
    }
}

/// Windows Server 2019 cannot serve an IPv6 load balancer's traffic.
fn lacks_ipv6(image: &str) -> bool {
    image.to_ascii_lowercase().contains("/windows-2019-containerd/versions/17763.")
}

/// The tags of a scale set or an availability set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Tags {
    #[serde(deserialize_with = "nullable")]
    tags: BTreeMap<String, Option<String>>,
}

impl Tags {
    /// A tag's value. Names ignore case.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.tags.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.as_deref()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct View {
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Properties {
    #[serde(deserialize_with = "nullable")]
    orchestration_mode: String,
    #[serde(deserialize_with = "nullable")]
    virtual_machine_profile: Model,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Model {
    #[serde(deserialize_with = "nullable")]
    os_profile: OsProfile,
    #[serde(deserialize_with = "nullable")]
    storage_profile: StorageProfile,
    #[serde(deserialize_with = "nullable")]
    network_profile: Profile,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StorageProfile {
    #[serde(deserialize_with = "nullable")]
    image_reference: Reference,
}
