//! What a retirement does next. It is a pure function, and its status is saved before its action is taken.

mod identity;
mod safeguards;
mod teardown;

use std::{sync::Arc, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use lazuli_azure::ResourceId;
use lazuli_error::{Error, Result};
use lazuli_machines::{Assembly, Detach, Part};
use lazuli_runtime::flags;

pub(super) use self::teardown::OPERATION_PATIENCE;
use super::{
    NodeRetirement, Settings, Status, Step,
    marks::Wanted,
    overview::QUEUED,
    pods::{Remaining, Tenant},
    sight::Sight,
    view::{Attachment, Member, Volume},
};

/// What Kubernetes holds, at one moment.
#[derive(Clone, Debug)]
pub(super) struct Facts {
    pub(super) retirement: Arc<NodeRetirement>,
    /// Every Node, by name.
    pub(super) members: Vec<Arc<Member>>,
    pub(super) volumes: Vec<Arc<Volume>>,
    /// Those of the retirement's Node.
    pub(super) attachments: Vec<Arc<Attachment>>,
    /// `None` until the Node is cordoned and its pods are known.
    pub(super) remaining: Option<Remaining>,
    /// Why the last write to the Node failed, if it did.
    pub(super) cordon_failure: Option<Error>,
    pub(super) has_turn: bool,
    /// Whether a scheduled event keeps the Node drained as well.
    pub(super) is_threatened: bool,
    pub(super) has_load_balancers: bool,
    pub(super) now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action {
    /// Nothing, until the facts change.
    Wait,
    /// Plan again with a fresh sight of the machine.
    Look,
    /// The same, after a while.
    LookLater,
    Detach(Box<Assembly>, Detach),
    DeleteMachine(Box<Assembly>),
    /// These are independent: the failure of one stops no other.
    CleanUp {
        parts: Vec<Part>,
        attachments: Vec<Arc<Attachment>>,
        node: Option<Arc<Member>>,
    },
    /// Remove the finalizer.
    Release,
}

/// The last action, which failed.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) action: Action,
    pub(super) error: Error,
}

/// What is known of Azure.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Azure<'a> {
    /// A read that began after our last write ended.
    pub(super) sight: Option<&'a Result<Sight>>,
    pub(super) failure: Option<&'a Failure>,
}

pub(super) fn plan(facts: &Facts, azure: Azure<'_>, settings: &Settings) -> (Status, Action) {
    let mut planner = Planner { facts, azure, settings, status: facts.retirement.status.clone() };
    let (Ok(action) | Err(action)) = planner.decide();
    (planner.status, action)
}

/// `Err` ends the plan with that action, and `Ok` goes on to the next phase.
type Phase<T = ()> = Result<T, Action>;

struct Planner<'a> {
    facts: &'a Facts,
    azure: Azure<'a>,
    settings: &'a Settings,
    status: Status,
}

impl Facts {
    /// Whichever Node has the retirement's name now.
    pub(super) fn member(&self) -> Option<&Arc<Member>> {
        let name = self.retirement.metadata.name.as_ref()?;
        self.members.get(self.members.binary_search_by(|member| member.node.name.cmp(name)).ok()?)
    }

    /// Whether the drain starts at the deletion of pods.
    pub(super) fn skips_eviction(&self, status: &Status, settings: &Settings) -> bool {
        self.retirement.spec.force || status.is_machine_gone() || self.long_dead(settings).is_some()
    }

    fn long_dead(&self, settings: &Settings) -> Option<&Arc<Member>> {
        self.member()
            .filter(|member| self.has_passed(settings.dead_after, member.unready_since.map(Time).as_ref()))
    }

    fn is_volume(&self, disk: &ResourceId) -> bool {
        self.volumes.iter().any(|volume| matches!(&**volume, Volume::Disk(id) if id == disk))
    }

    fn has_passed(&self, wait: Duration, since: Option<&Time>) -> bool {
        since.is_some_and(|since| {
            self.now.duration_since(since.0).try_into().is_ok_and(|d: Duration| d >= wait)
        })
    }
}

impl<'a> Planner<'a> {
    fn decide(&mut self) -> Phase<Action> {
        if !self.facts.retirement.is_active() {
            let is_marked = self.member().is_some_and(|member| !member.marks.are(Wanted::GivenBack));
            return Ok(if is_marked && !self.facts.is_threatened { Action::Wait } else { Action::Release });
        }
        self.identify_node()?;
        self.identify_machine()?;
        self.check_safeguards()?;
        if self.status.step == Step::Pending {
            self.await_turn()?;
        }
        // The pods and volumes under that name are a later Node's, if there is one.
        if self.status.step.can_be_cancelled() && !self.has_later_node() {
            self.drain()?;
            self.await_volumes()?;
        }
        self.tear_down()
    }

    /// The Node that this retirement is about, unless it has gone.
    fn member(&self) -> Option<&'a Arc<Member>> {
        self.facts.member().filter(|member| Some(&member.node.uid) == self.status.node_uid.as_ref())
    }

    fn has_later_node(&self) -> bool {
        self.member().is_none() && self.facts.member().is_some()
    }

    fn enter(&mut self, step: Step) {
        self.status.enter(step, self.facts.now);
    }

    fn sight(&mut self) -> Phase<&'a Sight> {
        self.azure.sight.ok_or(Action::Look)?.as_ref().map_err(|error| {
            self.status.failed("Azure cannot be read", error);
            Action::Look
        })
    }

    fn await_turn(&mut self) -> Phase {
        if !self.facts.has_turn {
            self.status.doing(QUEUED, "Waiting for its turn");
            return Err(Action::Wait);
        }
        // The wait may have been long enough for the machine to be replaced.
        self.sight()?;
        self.enter(Step::Draining);
        Ok(())
    }

    fn drain(&mut self) -> Phase {
        let (facts, spec) = (self.facts, &self.facts.retirement.spec);
        let timeout = spec.drain_timeout.as_deref().map(flags::duration).transpose().map_err(|problem| {
            self.status.held_by("InvalidSpec", format_args!("spec.drainTimeout: {problem}"));
            Action::Wait
        })?;
        let started = self.status.drain_started.clone().unwrap_or(Time(facts.now));
        // No pod is asked to leave until the Node is cordoned, so the time for that has yet to begin.
        let is_uncordoned = facts.remaining.is_none() && facts.cordon_failure.is_some();
        self.status.drain_started = (!is_uncordoned).then(|| started.clone());
        let is_hurried = facts.skips_eviction(&self.status, self.settings);
        let timeout = timeout.unwrap_or(self.settings.drain_timeout);
        let is_forced = is_hurried || facts.has_passed(timeout, Some(&started));
        let step = if is_forced { Step::DeletingPods } else { Step::Draining };
        // Once budgets no longer count, a pod that comes back after each deletion must not keep the machine.
        let is_awaited = |pod: &Arc<Tenant>| !is_forced || !self.is_late(pod);

        match &facts.remaining {
            // After a restart the pods are unknown for a moment, which is no reason to go back a step.
            None if self.status.step == Step::WaitingForVolumes && !self.status.held => {
                return Err(Action::Wait);
            }
            None => match &facts.cordon_failure {
                Some(error) => self.status.failed("The Node cannot be cordoned", error),
                None => self.status.doing("Cordoning", "Cordoning the Node and listing its pods"),
            },
            Some(remaining) if remaining.pods.iter().any(is_awaited) => self.describe(remaining, step),
            Some(_) => {
                let period = self.settings.flow_drain_period;
                if is_hurried || !facts.has_load_balancers || facts.has_passed(period, Some(&started)) {
                    return Ok(());
                }
                self.status
                    .doing("FlowsDraining", format_args!("Giving load-balanced flows {period:?} to end"));
            }
        }
        self.enter(step);
        Err(Action::Wait)
    }

    fn is_late(&self, pod: &Tenant) -> bool {
        pod.is_late(self.member().and_then(|member| member.marks.cordoned_since()))
    }

    fn describe(&mut self, remaining: &Remaining, step: Step) {
        let (doing, done) =
            if step == Step::Draining { ("Evicting", "evicted") } else { ("Deleting", "deleted") };
        let Some(((pod, error), more)) = remaining.refused.split_first() else {
            let late = named(remaining.pods.iter().filter(|pod| self.is_late(pod)));
            if step == Step::Draining && !late.is_empty() {
                let message = format!(
                    "Pods came after the cordon, and may come back after each eviction: {late}. Keep them off \
                     the Node, or lower spec.drainTimeout"
                );
                return self.status.blocked_by("PodsReturn", message);
            }
            let (critical, ordinary): (Vec<_>, Vec<_>) =
                remaining.pods.iter().partition(|pod| pod.is_critical);
            let pods = named(ordinary.into_iter().chain(critical));
            return self.status.doing(doing, format_args!("Waiting for pods to end: {pods}"));
        };
        let others = named(more.iter().map(|(pod, _)| pod));
        let others = if more.is_empty() { others } else { format!(" (nor can {others})") };
        let reason = error.code().unwrap_or(error.kind().reason());
        self.status
            .blocked_by(reason, format_args!("Pod {pod} cannot be {done}{others}: {}", error.message()));
    }

    fn await_volumes(&mut self) -> Phase {
        let (facts, timeout) = (self.facts, self.settings.volume_detach_timeout);
        let since = self.status.since.as_ref().filter(|_| self.status.step == Step::WaitingForVolumes);
        // A kubelet that still reports can unmount, however long it has been unwell.
        let is_in_vain = self.status.is_machine_gone()
            || facts.long_dead(self.settings).is_some_and(|dead| dead.is_silent);
        if facts.attachments.is_empty() || is_in_vain || facts.has_passed(timeout, since) {
            return Ok(());
        }
        self.enter(Step::WaitingForVolumes);
        let volumes = named(facts.attachments.iter().map(|attachment| &attachment.volume));
        let message = format!("Giving Kubernetes {timeout:?} to detach volumes: {volumes}");
        self.status.doing("VolumesAttached", message);
        Err(Action::Wait)
    }
}

/// The first few of a list, and how many more there are.
fn named(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(3).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
