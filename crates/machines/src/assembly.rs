//! What a machine is made of, and taking it apart.

use lazuli_azure::{Document, Precondition, ProvisioningState, ResourceId};
use lazuli_error::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    MachineId, Machines,
    view::{OsProfile, nullable},
};

/// A machine with its disks and NICs, as one read showed it. Writes are conditional on that read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assembly {
    /// Its ID, which a later machine can have too.
    pub id: MachineId,
    /// The GUID that no other machine has.
    pub unique_id: String,
    /// When it was created, as RFC 3339.
    pub created: Option<String>,
    /// Its host name.
    pub computer_name: Option<Box<str>>,
    /// How its last operation stands.
    pub state: ProvisioningState,
    /// Its NICs and its OS disk, as far as they are resources of their own. Those of a Uniform instance are
    /// not, and neither is an ephemeral disk.
    pub fittings: Vec<ResourceId>,
    /// Its data disks, with those that are being detached.
    pub data_disks: Vec<DataDisk>,
    unchanged: Precondition,
    location: Option<String>,
}

/// A data disk's attachment to a machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataDisk {
    /// The disk's name.
    pub name: String,
    /// `None` for an unmanaged disk.
    pub id: Option<ResourceId>,
    /// Whether Azure made it for this machine, rather than attaching one that existed.
    pub created_with_machine: bool,
    /// What the machine's deletion does to it.
    pub fate: Fate,
    /// Whether Azure has accepted a request to detach it, and has not done so yet.
    pub is_leaving: bool,
    json: Value,
}

/// What a machine's deletion does to a disk that is still attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is sure to outlive the machine.
    Kept,
    /// It is marked to go with the machine.
    Deleted,
    /// Azure promises neither.
    Unsure,
}

/// How disks are detached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detach {
    /// As a CSI driver does it.
    Cleanly,
    /// With `ForceDetach`, which can lose writes that were not flushed.
    ByForce,
}

impl Machines {
    /// Reads a machine now. `None` if it is proved gone. An answer of an unexpected shape is an error, since
    /// a disk that is overlooked could be lost.
    pub async fn assembly(&self, id: &MachineId) -> Result<Option<Assembly>> {
        self.read(&self.arm, id.resource(), &[]).await?.map(|read| Assembly::project(id, &read)).transpose()
    }

    /// Detaches every data disk, and waits until Azure has finished.
    pub async fn detach_all(&self, machine: &Assembly, how: Detach) -> Result<()> {
        let disks: Value = machine.data_disks.iter().map(|disk| disk.leaving(how)).collect();
        let mut body = json!({ "properties": { "storageProfile": { "dataDisks": disks } } });
        let (id, unchanged) = (machine.id.resource(), machine.unchanged.clone());
        if machine.id.scale_set().is_none() {
            // A PUT would bring back a VM that was just deleted. An instance it cannot.
            return self.arm.patch(id, &body, unchanged).await;
        }
        body["location"] = json!(machine.location);
        self.arm.put(id, &body, unchanged).await
    }

    /// Deletes a machine, and waits until Azure has finished. With data disks attached, that may be never.
    pub async fn delete(&self, machine: &Assembly) -> Result<()> {
        self.arm.delete(machine.id.resource(), machine.unchanged.clone()).await
    }
}

impl Assembly {
    fn project(id: &MachineId, document: &Document) -> Result<Self> {
        let View { location, properties } = document.read()?;
        let Storage { os_disk, data_disks } = properties.storage_profile;
        let is_instance = id.scale_set().is_some();
        let os_disk = os_disk.filter(|disk| disk.diff_disk_settings.is_none()).and_then(Disk::id);
        let nics = properties.network_profile.network_interfaces.into_iter().filter_map(|nic| nic.id);
        let as_written: Value = document.to_value()?;
        let data_disks = data_disks.into_iter().enumerate().map(|(index, disk)| {
            let json = as_written.pointer(&format!("/properties/storageProfile/dataDisks/{index}"));
            DataDisk::project(disk, json.cloned().unwrap_or_default(), id)
        });
        Ok(Self {
            id: id.clone(),
            unique_id: properties.vm_id.to_ascii_lowercase(),
            created: properties.time_created,
            computer_name: properties.os_profile.computer_name,
            state: document.state,
            fittings: nics.chain(os_disk).filter(|_| !is_instance).collect(),
            data_disks: data_disks.collect(),
            unchanged: Precondition::unchanged(document),
            location,
        })
    }
}

impl DataDisk {
    fn project(disk: Disk, json: Value, machine: &MachineId) -> Self {
        let is =
            |word: &Option<String>, wanted| word.as_ref().is_some_and(|w| w.eq_ignore_ascii_case(wanted));
        let created_with_machine =
            ["Empty", "FromImage", "Copy", "Restore"].into_iter().any(|how| is(&disk.create_option, how));
        let fate = match machine.scale_set() {
            _ if is(&disk.delete_option, "Delete") => Fate::Deleted,
            None if is(&disk.delete_option, "Detach") => Fate::Kept,
            // A Uniform instance takes along what its model gave it. Other disks have been both kept and lost.
            Some(_) if created_with_machine && disk.delete_option.is_none() => Fate::Deleted,
            _ => Fate::Unsure,
        };
        Self {
            name: disk.name.clone().unwrap_or_else(|| format!("at LUN {}", disk.lun.unwrap_or_default())),
            is_leaving: disk.to_be_detached,
            id: disk.id(),
            created_with_machine,
            fate,
            json,
        }
    }

    fn leaving(&self, how: Detach) -> Value {
        let mut disk = self.json.as_object().cloned().unwrap_or_default();
        disk.insert("toBeDetached".into(), true.into());
        if let Some(id) = &self.id {
            // Azure checks our rights on every ID in a body, such as that of an encryption set.
            disk.insert("managedDisk".into(), json!({ "id": id }));
            if how == Detach::ByForce {
                disk.insert("detachOption".into(), "ForceDetach".into());
            }
        }
        disk.into()
    }
}

#[derive(Deserialize)]
struct View {
    location: Option<String>,
    properties: Properties,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Properties {
    vm_id: String,
    time_created: Option<String>,
    storage_profile: Storage,
    #[serde(default, deserialize_with = "nullable")]
    os_profile: OsProfile,
    #[serde(default, deserialize_with = "nullable")]
    network_profile: Network,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    #[serde(default, deserialize_with = "nullable")]
    network_interfaces: Vec<Link>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Storage {
    os_disk: Option<Disk>,
    #[serde(default, deserialize_with = "nullable")]
    data_disks: Vec<Disk>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Disk {
    name: Option<String>,
    lun: Option<u32>,
    managed_disk: Option<Link>,
    create_option: Option<String>,
    delete_option: Option<String>,
    diff_disk_settings: Option<Value>,
    #[serde(default, deserialize_with = "nullable")]
    to_be_detached: bool,
}

impl Disk {
    fn id(self) -> Option<ResourceId> {
        self.managed_disk?.id
    }
}

#[derive(Deserialize)]
struct Link {
    id: Option<ResourceId>,
}
