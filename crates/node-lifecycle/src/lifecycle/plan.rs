//! What becomes of a Node, given what Azure said of its machine.

use std::time::Duration;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use lazuli_azure::ProvisioningState;
use lazuli_machines::{MachineId, Power, Status};
use tokio::time::Instant;

use super::taints::Taints;
use crate::nodes::{self, Identity};

/// A kubelet can register before Azure shows its machine.
const YOUTH: Duration = Duration::from_secs(5 * 60);
/// An answer older than this is not acted on, as the machine may have come back.
pub(super) const FRESH_FOR: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Ready,
    /// The kubelet says that it is not ready, or has not yet been missed.
    NotReady,
    /// The kubelet has been silent for the control plane's whole grace period.
    Silent,
}

/// A managed Node that is not Ready, or still carries a taint of ours. No other is kept in memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Suspect {
    pub(super) node: Identity,
    pub(super) machine: MachineId,
    pub(super) readiness: Readiness,
    being_deleted: bool,
    taints: Taints,
}

/// What is known of a machine. A failed read yields none of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// Azure answered that this very machine, its scale set or its resource group does not exist.
    Gone,
    Off,
    GoingDown,
    On,
    /// It exists, or nobody asked; its power state is missing or between two others.
    Unclear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Delete,
    Taint(Taints),
}

/// A finding, to be applied to whatever the Node has become by the time of the write.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    pub(super) finding: Finding,
    pub(super) answered: Instant,
    pub(super) grace: Duration,
}

impl Verdict {
    pub(super) fn step(self, suspect: &Suspect, now: Timestamp) -> Option<Step> {
        suspect.plan(self.finding, now, self.grace).filter(|_| self.answered.elapsed() < FRESH_FOR)
    }
}

impl Finding {
    pub(super) fn of(status: &Status) -> Self {
        // The last known power state lingers while a machine is created or started.
        let at_rest = matches!(
            status.state,
            ProvisioningState::Succeeded | ProvisioningState::Failed | ProvisioningState::Deleting
        );
        match status.power {
            Power::Running | Power::Starting => Self::On,
            Power::Stopped | Power::Deallocated if at_rest => Self::Off,
            Power::Deallocating => Self::GoingDown,
            Power::Stopped | Power::Deallocated | Power::Stopping | Power::Unknown => Self::Unclear,
        }
    }
}

impl Suspect {
    pub(super) fn of(node: &Node) -> Option<Self> {
        let readiness = match nodes::condition(node, "Ready").map(|ready| ready.status.as_str()) {
            Some("True") => Readiness::Ready,
            Some("Unknown") => Readiness::Silent,
            _ => Readiness::NotReady,
        };
        let taints = Taints::of(node);
        if readiness == Readiness::Ready && taints == taints.lifted() || nodes::is_unmanaged(node) {
            return None;
        }
        Some(Self {
            node: Identity::of(node)?,
            machine: nodes::machine(node)?,
            readiness,
            being_deleted: node.metadata.deletion_timestamp.is_some(),
            taints,
        })
    }

    /// Whether proof that its machine is gone would have this Node deleted.
    pub(super) fn is_deletable(&self, now: Timestamp, grace: Duration) -> bool {
        let spared_for = match self.readiness {
            Readiness::Ready => return false,
            Readiness::NotReady => grace.max(YOUTH),
            Readiness::Silent => grace,
        };
        !self.being_deleted && self.node.age(now) >= spared_for
    }

    /// Whether this finding would put the Node out of service, which deletes its pods and takes their disks.
    pub(super) fn is_evicted_by(&self, finding: Finding) -> bool {
        finding == Finding::Off && !self.taints.is_out_of_service()
    }

    fn plan(&self, finding: Finding, now: Timestamp, grace: Duration) -> Option<Step> {
        let wanted = match finding {
            _ if self.readiness == Readiness::Ready => self.taints.lifted(),
            Finding::Gone => return self.is_deletable(now, grace).then_some(Step::Delete),
            Finding::Off => self.taints.off(),
            Finding::GoingDown => self.taints.going_down(),
            Finding::On => self.taints.lifted(),
            Finding::Unclear => return None,
        };
        (wanted != self.taints).then_some(Step::Taint(wanted))
    }
}

#[cfg(test)]
pub(super) mod tests;
