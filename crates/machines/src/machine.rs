//! A VM of any kind.

use lazuli_azure::{Document, ProvisioningState, ResourceId, models::compute::Sku};
use serde::Deserialize;

use crate::{
    MachineId, PoolLinks,
    network::Profile,
    view::{self, OsProfile, Reference, SharedIds, id_of, nullable},
};

/// The last power state that Azure knows of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Power {
    /// It is booting.
    Starting,
    /// It is on.
    Running,
    /// Its operating system is shutting down.
    Stopping,
    /// It is off, and keeps its host. This also shows briefly while a machine is created or started.
    Stopped,
    /// It is shutting down and giving up its host.
    Deallocating,
    /// It is off or hibernated, and has no host.
    Deallocated,
    /// The answer did not say. [`Machines::vms`](crate::Machines::vms) never does.
    Unknown,
}

/// A VM or a Uniform instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// Its ID.
    pub id: MachineId,
    /// How its last operation stands. A machine whose last operation failed may well be running.
    pub state: ProvisioningState,
    /// Whether it is on.
    pub power: Power,
    /// Its Uniform or Flexible scale set, or its availability set.
    pub vm_set: Option<ResourceId>,
    /// A VM's only or primary NIC. A Uniform instance has [`links`](Self::links) instead.
    pub primary_nic: Option<ResourceId>,
    /// A Uniform instance's pools. `None` for one means that they are unknown.
    pub links: Option<PoolLinks>,
    /// Its host name, which may differ from its name in Azure.
    pub computer_name: Option<Box<str>>,
    /// Such as `Standard_D2s_v5`.
    pub size: Option<Box<str>>,
    /// Its region.
    pub location: Option<Box<str>>,
    /// Its availability zone, such as `1`.
    pub zone: Option<Box<str>>,
    /// Its fault domain, which is known only along with its power state.
    pub fault_domain: Option<u32>,
}

/// The part of a machine that changes by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    /// The machine.
    pub id: MachineId,
    /// How its last operation stands.
    pub state: ProvisioningState,
    /// Whether it is on.
    pub power: Power,
}

impl Machine {
    /// Its states alone.
    pub fn status(&self) -> Status {
        Status { id: self.id.clone(), state: self.state, power: self.power }
    }

    pub(crate) fn project(document: &Document, ids: &mut SharedIds) -> Self {
        let View { location, zones, sku, properties } = view::or_blank(document);
        let id = MachineId(document.id.clone());
        let uniform_set = id.scale_set();
        let nics = &properties.network_profile.network_interfaces;
        let primary_nic = view::primary(nics, |nic| nic.properties.primary).and_then(|at| nics.get(at));
        let named_set = properties.virtual_machine_scale_set.or(properties.availability_set);
        let instance_view = properties.instance_view;
        Self {
            // A list of statuses has the state only in the instance view.
            state: match (properties.provisioning_state, instance_view.status("ProvisioningState")) {
                (None, Some(word)) => ProvisioningState::parse(word),
                _ => document.state,
            },
            power: instance_view.power(),
            primary_nic: primary_nic.filter(|_| uniform_set.is_none()).and_then(|nic| nic.id.parse().ok()),
            vm_set: uniform_set.or_else(|| id_of(&named_set?)).map(|set| ids.share(set)),
            links: properties.network_profile_configuration.interfaces().map(|nics| nics.links(ids)),
            computer_name: properties.os_profile.computer_name.or(instance_view.computer_name),
            size: sku.name.map(Into::into).or(properties.hardware_profile.vm_size),
            location,
            zone: zones.into_iter().next(),
            fault_domain: instance_view.platform_fault_domain,
            id,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct View {
    location: Option<Box<str>>,
    #[serde(deserialize_with = "nullable")]
    zones: Vec<Box<str>>,
    #[serde(deserialize_with = "nullable")]
    sku: Sku,
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Properties {
    provisioning_state: Option<String>,
    virtual_machine_scale_set: Option<Reference>,
    availability_set: Option<Reference>,
    #[serde(deserialize_with = "nullable")]
    hardware_profile: HardwareProfile,
    #[serde(deserialize_with = "nullable")]
    os_profile: OsProfile,
    #[serde(deserialize_with = "nullable")]
    network_profile: NetworkProfile,
    #[serde(deserialize_with = "nullable")]
    network_profile_configuration: Profile,
    #[serde(deserialize_with = "nullable")]
    instance_view: InstanceView,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HardwareProfile {
    vm_size: Option<Box<str>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NetworkProfile {
    #[serde(deserialize_with = "nullable")]
    network_interfaces: Vec<AttachedNic>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AttachedNic {
    id: String,
    #[serde(deserialize_with = "nullable")]
    properties: Attachment,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attachment {
    #[serde(deserialize_with = "nullable")]
    primary: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InstanceView {
    computer_name: Option<Box<str>>,
    platform_fault_domain: Option<u32>,
    #[serde(deserialize_with = "nullable")]
    statuses: Vec<StatusCode>,
}

#[derive(Deserialize)]
struct StatusCode {
    code: Option<String>,
}

impl InstanceView {
    /// The word after `topic` in a code such as `ProvisioningState/failed/AllocationFailed`.
    fn status(&self, topic: &str) -> Option<&str> {
        self.statuses.iter().find_map(|status| {
            let mut words = status.code.as_deref()?.split('/');
            words.next().filter(|first| first.eq_ignore_ascii_case(topic)).and(words.next())
        })
    }

    fn power(&self) -> Power {
        match self.status("PowerState").unwrap_or_default().to_ascii_lowercase().as_str() {
            "starting" => Power::Starting,
            "running" => Power::Running,
            "stopping" => Power::Stopping,
            "stopped" => Power::Stopped,
            "deallocating" => Power::Deallocating,
            "deallocated" => Power::Deallocated,
            _ => Power::Unknown,
        }
    }
}
