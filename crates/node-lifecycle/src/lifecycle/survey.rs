//! Asks Azure about the machines of one turn, and acts on the answers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use lazuli_error::{Error, Kind, Result};
use lazuli_machines::{Machine, MachineId, Machines, Status};
use tokio::time::Instant;

use super::{
    desk::Desk,
    plan::{Finding, Step, Suspect, Verdict},
    schedule::{Cost, Scope, Task, Turn},
};

/// The smallest page that Compute is known to send.
const PAGE: usize = 50;
const AT_ONCE: usize = 16;
/// How many machines whose list entry settles nothing are read singly, every other round.
const SECOND_LOOKS: usize = 10;

pub(super) struct Survey<'a, D> {
    pub(super) desk: &'a D,
    pub(super) machines: &'a Machines,
    pub(super) grace: Duration,
}

pub(super) struct Outcome {
    pub(super) task: Task,
    pub(super) cost: Option<Cost>,
    pub(super) failed_reads: Vec<Error>,
}

/// What a list said of each machine in it. `None` if the scale set itself is gone.
type Listing = Option<BTreeMap<MachineId, Finding>>;

impl<D: Desk> Survey<'_, D> {
    pub(super) async fn take(&self, Turn { task, suspects, round }: Turn) -> Outcome {
        let (mut cost, mut reads) = (None, Vec::new());
        match &task {
            Task::Release => self.act_on_all(suspects.into_iter().map(|s| (s, Finding::Unclear))).await,
            Task::Read(_) => reads = self.read_each(suspects).await,
            Task::List(scope) => match self.list(scope, &suspects).await {
                Ok(listing) => {
                    let pages = listing.as_ref().map_or(0, BTreeMap::len).div_ceil(PAGE).max(1);
                    reads = self.follow_up(listing, suspects, round).await;
                    let repeated = reads.iter().filter(|read| !matches!(read, Ok(Some(_))));
                    cost = Some(Cost { pages, reads: repeated.count() });
                }
                Err(error) => {
                    // A list that stays broken must not hide its machines for good.
                    if error.kind() != Kind::Throttled && !round.is_multiple_of(2) {
                        reads = self.read_each(in_turn(suspects, SECOND_LOOKS, round / 2)).await;
                    }
                    reads.push(Err(error));
                }
            },
        }
        Outcome { task, cost, failed_reads: reads.into_iter().filter_map(Result::err).collect() }
    }

    async fn list(&self, scope: &Scope, suspects: &[Arc<Suspect>]) -> Result<Listing> {
        let since = Instant::now();
        let finding = |status: &Status| (status.id.clone(), Finding::of(status));
        let findings = |machines: &[Machine]| machines.iter().map(|m| finding(&m.status())).collect();
        let subscription = match scope {
            Scope::ScaleSet(set) => {
                return Ok(self.machines.instances(set, since).await?.as_deref().map(findings));
            }
            Scope::Subscription(subscription) => subscription,
        };
        match self.machines.statuses(subscription, since).await {
            // With rights on resource groups alone, their lists still show which machines to suspect.
            Err(error) if error.kind() == Kind::Denied => {
                let mut groups: Vec<_> = suspects.iter().map(|suspect| suspect.machine.group()).collect();
                groups.sort();
                groups.dedup();
                let mut listing = BTreeMap::new();
                for group in groups {
                    match self.machines.vms(&group, since).await {
                        Ok(vms) => listing.append(&mut findings(&vms.unwrap_or_default())),
                        // Its machines are read singly, which reports the error without holding up the rest.
                        Err(error) if error.kind() == Kind::Denied => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(Some(listing))
            }
            statuses => Ok(Some(statuses?.iter().map(finding).collect())),
        }
    }

    /// Acts on what the list settles, and reads singly where it only raises a suspicion.
    async fn follow_up(
        &self,
        listing: Listing,
        suspects: Vec<Arc<Suspect>>,
        round: usize,
    ) -> Vec<Result<Option<Step>>> {
        let (mut settled, mut to_prove, mut unclear) = (Vec::new(), Vec::new(), Vec::new());
        for suspect in suspects {
            match listing.as_ref().map_or(Some(&Finding::Gone), |listing| listing.get(&suspect.machine)) {
                None if suspect.is_deletable(self.desk.now(), self.grace) => to_prove.push(suspect),
                // A list can lag behind a start, or show an earlier machine of the same name.
                Some(finding) if suspect.is_evicted_by(*finding) => to_prove.push(suspect),
                None | Some(Finding::Unclear) => unclear.push(suspect),
                Some(finding) => settled.push((suspect, *finding)),
            }
        }
        // A list can also go on showing a machine that has been deleted.
        let listed =
            || settled.iter().filter(|(_, finding)| *finding != Finding::Gone).map(|(s, _)| s.clone());
        to_prove.extend(match round % 2 {
            0 => in_turn(unclear, SECOND_LOOKS, round / 2),
            _ => in_turn(listed().collect(), 1, round / 2),
        });
        tokio::join!(self.read_each(to_prove), self.act_on_all(settled.into_iter())).0
    }

    async fn read_each(&self, suspects: Vec<Arc<Suspect>>) -> Vec<Result<Option<Step>>> {
        stream::iter(suspects).map(|suspect| self.read(suspect)).buffer_unordered(AT_ONCE).collect().await
    }

    async fn read(&self, suspect: Arc<Suspect>) -> Result<Option<Step>> {
        let machine = self.machines.machine(&suspect.machine).await?;
        let finding = machine.map_or(Finding::Gone, |machine| Finding::of(&machine.status()));
        Ok(self.act(suspect, finding, Instant::now()).await)
    }

    async fn act_on_all(&self, findings: impl Iterator<Item = (Arc<Suspect>, Finding)>) {
        let answered = Instant::now();
        let act = |(suspect, finding)| self.act(suspect, finding, answered);
        stream::iter(findings).map(act).buffer_unordered(AT_ONCE).count().await;
    }

    /// Returns the step that was taken, if any.
    async fn act(&self, suspect: Arc<Suspect>, finding: Finding, answered: Instant) -> Option<Step> {
        let verdict = Verdict { finding, answered, grace: self.grace };
        let expected = verdict.step(&suspect, self.desk.now())?;
        self.desk.carry_out(&suspect, verdict, expected).await
    }
}

/// The `count` items whose turn it is.
fn in_turn<T>(mut items: Vec<T>, count: usize, turn: usize) -> Vec<T> {
    let first = (turn * count).checked_rem(items.len()).unwrap_or_default();
    items.rotate_left(first);
    items.truncate(count);
    items
}
