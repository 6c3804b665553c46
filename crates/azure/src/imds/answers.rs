//! What the metadata service tells a VM.

use std::net::IpAddr;

use serde::{Deserialize, Deserializer};

use crate::ResourceId;

/// This VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    /// The VM, or the scale set instance.
    pub resource_id: ResourceId,
    /// Its name in Azure, such as `pool_3`, by which scheduled events refer to it.
    pub name: String,
    /// Its host name.
    pub computer_name: Option<String>,
    /// The GUID that tells it from a later VM of the same name.
    pub vm_id: Option<String>,
    /// The region.
    pub location: String,
    /// The availability zone, such as `1`.
    pub zone: Option<String>,
    /// The fault domain, such as `0`.
    pub fault_domain: Option<String>,
    /// The fault domain within that, where the region has them.
    pub sub_fault_domain: Option<String>,
    /// Its tags' names and values.
    pub tags: Vec<(String, String)>,
    /// Such as `Standard_D2s_v5`.
    pub vm_size: String,
    /// Its scale set, Uniform or Flexible.
    pub scale_set_name: Option<String>,
    /// Each NIC's addresses, IPv4 before IPv6. The primary NIC and its primary address come first.
    pub interfaces: Vec<Vec<InterfaceAddress>>,
}

/// One IP configuration of a NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterfaceAddress {
    /// The address in the subnet.
    pub private: IpAddr,
    /// A Basic public IP. A Standard one shows only in [`Imds::load_balancer`](crate::Imds::load_balancer).
    pub public: Option<IpAddr>,
}

/// A Standard public IP that leads to one of this VM's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadBalancerAddress {
    /// The public address.
    pub frontend: IpAddr,
    /// The VM's own address.
    pub private: IpAddr,
}

/// The maintenance that Azure has announced for this VM and its neighbours.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ScheduledEvents {
    /// Rises whenever the list changes.
    #[serde(rename = "DocumentIncarnation")]
    pub incarnation: u64,
    /// An event that has ended, or was called off, is no longer listed.
    #[serde(rename = "Events")]
    pub events: Vec<ScheduledEvent>,
}

/// One announcement.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ScheduledEvent {
    /// Its GUID.
    #[serde(rename = "EventId")]
    pub id: String,
    /// What will happen.
    pub event_type: EventType,
    /// The names of the VMs that it concerns.
    pub resources: Vec<String>,
    /// Whether it is under way, and no longer only scheduled.
    #[serde(rename = "EventStatus", deserialize_with = "is_started")]
    pub started: bool,
    /// Such as `Mon, 11 Apr 2022 22:26:58 GMT`. `None` once it has started.
    #[serde(default, deserialize_with = "unless_empty")]
    pub not_before: Option<String>,
    /// Azure's own words.
    #[serde(default)]
    pub description: String,
}

impl ScheduledEvent {
    /// Whether it concerns the VM of this [name](Instance::name). Neighbours' events are listed too.
    pub fn affects(&self, vm_name: &str) -> bool {
        self.resources.iter().any(|name| name.eq_ignore_ascii_case(vm_name))
    }
}

/// What a scheduled event does to a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum EventType {
    /// Pauses it for some seconds.
    Freeze,
    /// Restarts it.
    Reboot,
    /// Moves it to another host.
    Redeploy,
    /// Evicts a spot VM.
    Preempt,
    /// Deletes it.
    Terminate,
    /// A type that is newer than this crate.
    #[serde(other)]
    Other,
}

fn is_started<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(String::deserialize(deserializer)?.eq_ignore_ascii_case("Started"))
}

fn unless_empty<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.filter(|text| !text.is_empty()))
}
