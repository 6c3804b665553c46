//! NICs and managed disks as resources of their own, which can outlive a machine.

use std::net::IpAddr;

use lazuli_azure::{Document, Precondition, ResourceId};
use lazuli_error::Result;
use serde_json::Value;

use crate::{Machines, NIC};

const DISK: &str = "Microsoft.Compute/disks";

/// A NIC or a managed disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// Its ID, which a later resource can have too.
    pub id: ResourceId,
    /// The GUID that no other resource has.
    pub unique_id: Option<String>,
    /// The machine that it is attached to.
    pub holder: Option<ResourceId>,
    /// The private addresses of a NIC on which a machine has run. One that is still new has none here.
    pub served_at: Vec<IpAddr>,
    /// When a disk that holds an operating system was created, as RFC 3339. `None` for anything else.
    pub os_disk_created: Option<String>,
    unchanged: Precondition,
}

impl Part {
    /// Whether this ID is that of a managed disk.
    pub fn is_disk(id: &ResourceId) -> bool {
        id.is(DISK)
    }

    fn project(document: Document) -> Result<Self> {
        let json = document.to_value()?;
        let text = |pointer| json.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let holder = text("/managedBy").or(text("/properties/virtualMachine/id"));
        // Azure gives a NIC its MAC address when a machine first starts on it, and leaves it there.
        let configurations = text("/properties/macAddress")
            .and(json.pointer("/properties/ipConfigurations"))
            .and_then(Value::as_array);
        let address = |entry: &Value| entry.pointer("/properties/privateIPAddress")?.as_str()?.parse().ok();
        Ok(Self {
            unique_id: text("/properties/uniqueId")
                .or(text("/properties/resourceGuid"))
                .map(str::to_ascii_lowercase),
            holder: holder.map(ResourceId::parse).transpose()?,
            served_at: configurations.into_iter().flatten().filter_map(address).collect(),
            os_disk_created: text("/properties/osType").and(text("/properties/timeCreated")).map(Into::into),
            unchanged: Precondition::unchanged(&document),
            id: document.id,
        })
    }
}

impl Machines {
    /// Reads a NIC or a disk now. `None` if it is proved gone.
    pub async fn part(&self, id: &ResourceId) -> Result<Option<Part>> {
        self.arm.get(id).await?.map(Part::project).transpose()
    }

    /// Lists a resource group's NICs and disks that are attached to no machine.
    pub async fn loose_parts(&self, group: &ResourceId) -> Result<Vec<Part>> {
        let list = |collection| self.arm.list(group, collection, &[], Part::project);
        let (nics, disks) = tokio::try_join!(list(NIC), list(DISK))?;
        Ok(nics.into_iter().chain(disks).flatten().filter(|part| part.holder.is_none()).collect())
    }

    /// Deletes a NIC or a disk, and waits until Azure has finished. Azure refuses while it is attached.
    pub async fn delete_part(&self, part: &Part) -> Result<()> {
        self.arm.delete(&part.id, part.unchanged.clone()).await
    }
}
