//! Ties a retirement to one Node and one machine, and keeps the record of what that machine will leave.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use lazuli_azure::{ProvisioningState, ResourceId};
use lazuli_machines::{Assembly, MachineId, Part};

use super::{Action, Phase, Planner};
use crate::retirement::{
    Leftover, MachineRecord, Step,
    sight::{Sight, own_parts},
};

/// Kubernetes rounds its times down to the second.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

impl Planner<'_> {
    fn refuse<T>(&mut self, reason: &str, message: impl std::fmt::Display) -> Phase<T> {
        self.enter(Step::Refused);
        self.status.doing(reason, message);
        Err(Action::Wait)
    }

    pub(super) fn identify_node(&mut self) -> Phase {
        if self.status.node_uid.is_some() {
            return Ok(());
        }
        self.enter(Step::Pending);
        let retirement = &self.facts.retirement;
        let Some(member) = self.facts.member() else {
            return self.refuse("NodeNotFound", "There is no Node of this name");
        };
        let is_another = retirement.spec.node_uid.as_ref().is_some_and(|uid| *uid != member.node.uid);
        if is_another || member.node.created > retirement.asked_at() {
            return self.refuse("NodeReplaced", "The Node of this name is a later one than was meant");
        }
        self.status.node_uid = Some(member.node.uid.clone());
        Ok(())
    }

    pub(super) fn identify_machine(&mut self) -> Phase {
        if self.status.machine.is_none() {
            let Some(member) = self.member() else {
                return self.refuse("NodeNotFound", "The Node went before its machine was identified");
            };
            if member.is_unmanaged {
                return self.refuse("Unmanaged", "The Node is marked as unmanaged, or is no Azure VM");
            }
            if member.machine.is_none() {
                self.status.held_by("NoProviderID", "The Node has no provider ID yet");
                return Err(Action::Wait);
            }
            self.sight()?;
        }
        let Some(Ok(sight)) = self.azure.sight else { return Ok(()) };
        // A machine can join the cluster before Azure shows it.
        let is_unseen =
            |record: &MachineRecord| record.unique_id.is_none() && self.status.step == Step::Pending;
        if self.status.machine.as_ref().is_none_or(|record| is_unseen(record) && sight.machine.is_some()) {
            sight.machine.iter().try_for_each(|machine| self.check_claim(machine))?;
            let strays = sight.parts.iter().filter(|_| sight.machine.is_none());
            let leftovers = strays.map(leftover).collect();
            self.status.machine =
                Some(MachineRecord { leftovers, ..MachineRecord::new(&sight.id, sight.machine.as_ref()) });
        }
        self.follow(sight)
    }

    /// A kubelet chooses its provider ID, but only its credential chooses its Node's name.
    fn check_claim(&mut self, machine: &Assembly) -> Phase {
        let (id, facts) = (&machine.id, self.facts);
        let name = facts.retirement.metadata.name.as_deref().unwrap_or_default();
        let goes_by = |node: &str| {
            let names =
                [machine.computer_name.as_deref(), id.scale_set().is_none().then(|| id.resource().name())];
            names.into_iter().flatten().any(|own| own.eq_ignore_ascii_case(node))
        };
        if !goes_by(name) {
            let host = machine.computer_name.as_deref().unwrap_or("unknown");
            let message = format!("The provider ID names {id}, whose host name is {host} and not {name}");
            return self.refuse("NotItsMachine", message);
        }
        let mut others = facts.members.iter().filter(|other| other.node.name != name);
        if let Some(rival) =
            others.find(|other| other.machine.as_ref() == Some(id) && goes_by(&other.node.name))
        {
            return self.refuse("NotItsMachine", format_args!("{id} is also the Node {}", rival.node.name));
        }
        let created = machine.created.as_ref().and_then(|created| created.parse::<Timestamp>().ok());
        if created.is_some_and(|created| created.duration_since(facts.retirement.asked_at()) > ROUNDING) {
            return self.refuse("MachineReplaced", format_args!("{id} was created after this retirement"));
        }
        Ok(())
    }

    /// Brings the record up to date, and stops where going on would reach a later Node or machine.
    fn follow(&mut self, sight: &Sight) -> Phase {
        let (facts, step, id) = (self.facts, self.status.step, &sight.id);
        let has_later_node = self.has_later_node();
        let Some(record) = &mut self.status.machine else { return Ok(()) };
        let ours = sight.machine.as_ref().filter(|machine| record.is(machine));
        record.gone = ours.is_none();
        let known = std::mem::take(&mut record.leftovers);
        record.leftovers = match ours {
            Some(machine) => {
                let is_attached =
                    |id: &ResourceId| machine.data_disks.iter().any(|d| d.id.as_ref() == Some(id));
                // Once detached, a disk no longer shows that it was the machine's own.
                let we_detached =
                    |id: &ResourceId| !step.can_be_cancelled() && Part::is_disk(id) && !is_attached(id);
                let is_own = |id: &ResourceId| own_parts(machine).any(|own| own == id) || we_detached(id);
                let new = sight.parts.iter().filter(|part| known.iter().all(|known| known.id != part.id));
                known.iter().cloned().chain(new.map(leftover)).filter(|part| is_own(&part.id)).collect()
            }
            None => {
                // For a while, Azure may still show a part as held by the machine that is gone.
                let is_gone = |holder: &ResourceId| {
                    sight.machine.is_none() && MachineId::from_resource(holder).as_ref() == Some(id)
                };
                let loose = sight.parts.iter().filter(|part| part.holder.as_ref().is_none_or(is_gone));
                // A data disk that was marked to go with the machine, and that we did not detach, is left only
                // if someone saved it.
                let is_saved = |part: &Part| {
                    step.can_be_cancelled() && Part::is_disk(&part.id) && part.os_disk_created.is_none()
                };
                loose
                    .filter(|part| !is_saved(part))
                    .map(leftover)
                    .filter(|part| known.contains(part))
                    .collect()
            }
        };
        record.leftovers.retain(|part| !facts.is_volume(&part.id));

        match (ours, &sight.machine) {
            (None, Some(_)) if step < Step::DeletingMachine => {
                self.refuse("MachineReplaced", format_args!("{id} is now a later machine of the same name"))
            }
            (Some(machine), _) if has_later_node && machine.state != ProvisioningState::Deleting => self
                .refuse("NodeReplaced", format_args!("{id} has joined again, as a later Node of this name")),
            _ => Ok(()),
        }
    }
}

fn leftover(part: &Part) -> Leftover {
    Leftover { id: part.id.clone(), unique_id: part.unique_id.clone() }
}
