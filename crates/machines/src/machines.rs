//! The reads.

use std::{fmt, sync::Arc, time::Duration};

use lazuli_azure::{Arm, Document, ResourceId};
use lazuli_error::{Error, Kind, Result, Subject};
use tokio::time::Instant;

use crate::{
    INSTANCE, Machine, MachineId, NIC, Nic, SCALE_SET, ScaleSet, Status, Tags, VM, addresses::PublicIp,
    shared::SharedReads, view::SharedIds,
};

const WITH_POWER: &[(&str, &str)] = &[("$expand", "instanceView")];
const RECENT: Duration = Duration::from_secs(10);

type Lists<T> = SharedReads<ResourceId, Option<Arc<[T]>>>;

/// A process's view of Azure's machines. Clones share what has been read.
///
/// A method that takes `since` answers from a read that started strictly after that time, and starts one
/// only if there is none. Lists are sorted by ID, and are `None` only where their parent is proved absent.
/// That an item is missing from a list proves nothing: ask [`machine`](Self::machine).
#[derive(Clone)]
pub struct Machines {
    pub(crate) arm: Arm,
    kept: Arc<Kept>,
}

#[derive(Default)]
struct Kept {
    scale_sets: Lists<ScaleSet>,
    machines: Lists<Machine>,
    nics: Lists<Nic>,
    public_ips: Lists<PublicIp>,
    statuses: SharedReads<String, Arc<[Status]>>,
    tags: SharedReads<ResourceId, Option<Tags>>,
}

impl Machines {
    /// A view in which nothing has been read yet.
    pub fn new(arm: Arm) -> Self {
        Self { arm, kept: Arc::default() }
    }

    /// Reads one machine now, with its power state. `None` if it, its scale set or its group is proved gone.
    pub async fn machine(&self, id: &MachineId) -> Result<Option<Machine>> {
        let document = self.read(&self.arm, id.resource(), WITH_POWER).await?;
        Ok(document.map(|document| Machine::project(&document, &mut SharedIds::default())))
    }

    /// A resource group's scale sets.
    pub async fn scale_sets(&self, group: &ResourceId, since: Instant) -> Result<Option<Arc<[ScaleSet]>>> {
        self.kept.scale_sets.get(group, since, self.list(group, SCALE_SET, &[], ScaleSet::project)).await
    }

    /// A Uniform scale set's instances, with their power states.
    pub async fn instances(&self, scale_set: &ResourceId, since: Instant) -> Result<Option<Arc<[Machine]>>> {
        let read = self.list(scale_set, "virtualMachines", WITH_POWER, Machine::project);
        self.kept.machines.get(scale_set, since, read).await
    }

    /// A resource group's Flexible, availability-set and standalone VMs, without their power states.
    pub async fn vms(&self, group: &ResourceId, since: Instant) -> Result<Option<Arc<[Machine]>>> {
        self.kept.machines.get(group, since, self.list(group, VM, &[], Machine::project)).await
    }

    /// The power states of those three kinds, which Azure lists only for a whole subscription. Not sorted.
    pub async fn statuses(&self, subscription: &str, since: Instant) -> Result<Arc<[Status]>> {
        let read = async {
            let mut ids = SharedIds::default();
            let status = |document| Ok(Machine::project(&document, &mut ids).status());
            Ok(self
                .arm
                .list_in_subscription(subscription, VM, &[("statusOnly", "true")], status)
                .await?
                .into())
        };
        self.kept.statuses.get(&subscription.to_ascii_lowercase(), since, read).await
    }

    /// The NICs of a resource group, or of a Uniform scale set. A group's list holds no instance's NIC.
    pub async fn nics(&self, parent: &ResourceId, since: Instant) -> Result<Option<Arc<[Nic]>>> {
        let collection = if parent.is(SCALE_SET) { "networkInterfaces" } else { NIC };
        self.kept.nics.get(parent, since, self.list(parent, collection, &[], Nic::project)).await
    }

    /// The tags of a scale set or an availability set. `None` if the set is proved gone.
    pub async fn tags(&self, vm_set: &ResourceId, since: Instant) -> Result<Option<Tags>> {
        let read = async { self.arm.get(vm_set).await?.map(|set| set.read()).transpose() };
        self.kept.tags.get(vm_set, since, read).await
    }

    pub(crate) async fn public_ips(
        &self,
        parent: &ResourceId,
        since: Instant,
    ) -> Result<Option<Arc<[PublicIp]>>> {
        let collection =
            if parent.is(SCALE_SET) { "publicIPAddresses" } else { "Microsoft.Network/publicIPAddresses" };
        let read = self.list(parent, collection, &[], |document, _| PublicIp::project(document));
        self.kept.public_ips.get(parent, since, read).await
    }

    /// A GET that also understands Compute's 404 "The entity was not found", which names nothing. By itself
    /// that proves nothing, and neither does a gap in a list, but the two together do.
    pub(crate) async fn read(
        &self,
        arm: &Arm,
        id: &ResourceId,
        query: &[(&str, &str)],
    ) -> Result<Option<Document>> {
        let asked = Instant::now();
        let error = match arm.get_with(id, query).await {
            Err(error) if names_nothing(&error) && (id.is(VM) || id.is(INSTANCE)) => error,
            answer => return answer,
        };
        let machine = MachineId(id.clone());
        // A recent list spares one for each machine when hundreds go at once.
        for since in asked.checked_sub(RECENT).into_iter().chain([asked]) {
            let listed = match machine.scale_set() {
                Some(set) => self.instances(&set, since).await?,
                None => self.vms(&machine.group(), since).await?,
            };
            if listed.is_none_or(|listed| listed.binary_search_by(|other| other.id.cmp(&machine)).is_err()) {
                return Ok(None);
            }
        }
        Err(error)
    }

    pub(crate) async fn list<T>(
        &self,
        parent: &ResourceId,
        collection: &str,
        query: &[(&str, &str)],
        project: fn(&Document, &mut SharedIds) -> T,
    ) -> Result<Option<Arc<[T]>>> {
        let mut ids = SharedIds::default();
        let keyed = |document: Document| Ok((project(&document, &mut ids), document.id));
        // Boxed, so that the many callers whom a kept list satisfies carry no unused request.
        let items = Box::pin(self.arm.list(parent, collection, query, keyed)).await?;
        Ok(items.map(|mut items| {
            items.sort_by(|a, b| a.1.cmp(&b.1));
            items.into_iter().map(|(item, _)| item).collect()
        }))
    }
}

pub(crate) fn names_nothing(error: &Error) -> bool {
    error.kind() == Kind::Absent && *error.subject() == Subject::Unknown && error.code() == Some("NotFound")
}

impl fmt::Debug for Machines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machines").finish_non_exhaustive()
    }
}
