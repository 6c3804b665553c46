//! A fresh look at a machine, and at what is to be deleted after it.

use futures::future::try_join_all;
use k8s_openapi::jiff::Timestamp;
use lazuli_azure::ResourceId;
use lazuli_error::{Error, Result};
use lazuli_machines::{Assembly, DataDisk, Fate, MachineId, Machines, Part};

use super::{MachineRecord, view::Member};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sight {
    pub(super) id: MachineId,
    /// Whichever machine has that ID now.
    pub(super) machine: Option<Assembly>,
    /// While the machine exists, its own parts that are not on record yet. After that, those of the recorded
    /// ones that exist.
    pub(super) parts: Vec<Part>,
}

/// Whether a disk was created with its machine, and is marked to go with it.
pub(super) fn goes_with_machine(disk: &DataDisk) -> bool {
    disk.created_with_machine && disk.fate == Fate::Deleted
}

/// The NICs and disks that are a machine's own.
pub(super) fn own_parts(machine: &Assembly) -> impl Iterator<Item = &ResourceId> {
    let disks = machine.data_disks.iter().filter(|disk| goes_with_machine(disk));
    machine.fittings.iter().chain(disks.filter_map(|disk| disk.id.as_ref()))
}

/// Looks at the machine on record, or else at the one that the Node names.
pub(super) async fn look(
    machines: &Machines,
    record: Option<&MachineRecord>,
    member: Option<&Member>,
) -> Result<Sight> {
    let id = record.map_or_else(|| member?.machine.clone(), |record| MachineId::from_resource(&record.id));
    let id = id.ok_or_else(|| Error::invalid("status.machine.id", "names no machine"))?;
    let machine = machines.assembly(&id).await?;
    let recorded = || record.iter().flat_map(|record| &record.leftovers).map(|leftover| &leftover.id);
    let wanted: Vec<_> = match (&machine, record, member) {
        (None, None, Some(member)) => {
            return Ok(Sight { parts: strays(machines, &id, member).await?, id, machine });
        }
        (Some(machine), ..) if record.is_none_or(|record| record.is(machine)) => {
            own_parts(machine).filter(|id| recorded().all(|known| known != *id)).collect()
        }
        // It may be the machine that Azure did not show at first.
        (Some(machine), Some(MachineRecord { unique_id: None, .. }), _) => {
            own_parts(machine).chain(recorded()).collect()
        }
        _ => recorded().collect(),
    };
    let parts = try_join_all(wanted.into_iter().map(|id| machines.part(id))).await?;
    Ok(Sight { id, machine, parts: parts.into_iter().flatten().collect() })
}

impl MachineRecord {
    pub(super) fn new(id: &MachineId, machine: Option<&Assembly>) -> Self {
        let (id, unique_id) = (id.resource().clone(), machine.map(|machine| machine.unique_id.clone()));
        Self { id, unique_id, gone: false, leftovers: Vec::new(), detach_failing_since: None }
    }

    pub(super) fn is(&self, machine: &Assembly) -> bool {
        self.unique_id.as_ref() == Some(&machine.unique_id)
    }
}

/// What a VM left that was gone before we first saw it. Azure keeps no link from those to the VM, so a name
/// must agree with a second fact.
async fn strays(machines: &Machines, id: &MachineId, member: &Member) -> Result<Vec<Part>> {
    let vm = id.resource().name();
    if id.scale_set().is_some() || !vm.eq_ignore_ascii_case(&member.node.name) {
        return Ok(Vec::new());
    }
    let mut parts = machines.loose_parts(&id.group()).await?;
    parts.retain(|part| {
        let name = part.id.name().to_ascii_lowercase();
        let Some(suffix) = name.strip_prefix(&vm.to_ascii_lowercase()) else { return false };
        let created = part.os_disk_created.as_ref().and_then(|created| created.parse::<Timestamp>().ok());
        // A freed address goes to the next NIC that is made, which may be waiting for a machine of its own.
        is_nic_suffix(suffix) && part.served_at.iter().any(|address| member.addresses.contains(address))
            || is_os_disk_suffix(suffix) && created.is_some_and(|created| created <= member.node.created)
    });
    Ok(parts)
}

/// What Azure's CLI, Cluster API, Gardener and most templates append to a VM's name for its NICs.
fn is_nic_suffix(suffix: &str) -> bool {
    let unnumbered = suffix.trim_end_matches(|c: char| c.is_ascii_digit());
    ["-nic", "-nic-", "_nic", "vmnic"].contains(&unnumbered)
}

/// What Azure, Cluster API, Gardener and most templates append to a VM's name for its OS disk.
fn is_os_disk_suffix(suffix: &str) -> bool {
    let generated = ["_osdisk_1_", "_disk1_"].into_iter().find_map(|start| suffix.strip_prefix(start));
    ["-os", "-osdisk", "-os-disk", "_osdisk"].contains(&suffix)
        || generated.is_some_and(|guid| guid.len() == 32 && guid.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
