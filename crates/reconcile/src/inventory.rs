//! What has been read, and what must be read next.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use lazuli_error::{Error, Result, Retry};
use tokio::time::Instant;

use crate::history::backoff;

/// Drift is repaired within a minute: this, and one write.
const RESYNC: Duration = Duration::from_secs(30);

/// While writes keep ending, or new questions keep coming, they share reads this far apart.
const SPACING: Duration = Duration::from_millis(250);

/// The outcome of the latest read of a source.
#[derive(Debug)]
pub enum Observed<'a, R> {
    /// It has not been read yet. Asking for it is what makes the loop read it.
    Pending,
    /// The latest read failed, so nothing is known: an older answer may no longer hold.
    Failed(&'a Error),
    /// The latest answer.
    Read(&'a R),
}

impl<'a, R> Observed<'a, R> {
    /// The answer, if there is one.
    pub fn reading(&self) -> Option<&'a R> {
        match self {
            Self::Read(reading) => Some(reading),
            Self::Pending | Self::Failed(_) => None,
        }
    }
}

/// When a read started. Instants can be equal, so writes and reads are ordered by a counter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Start {
    pub(crate) tick: u64,
    pub(crate) at: Instant,
}

struct Latest<R> {
    result: Result<R>,
    started: Instant,
    ended: Instant,
    failures: u32,
}

/// A source has at most one read running, so an older answer never replaces a newer one.
struct Slot<R> {
    latest: Option<Latest<R>>,
    running: bool,
}

/// Why a source should be read before its resync.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Staleness {
    /// No write has touched it since it was read.
    None,
    /// A write is running. A read would show it half done, and one follows when it ends.
    Coming,
    /// A write has ended, and others will touch it again. Its outcome can wait for theirs until then.
    Growing(Instant),
    /// The last write that touches it has ended.
    Final,
}

pub(crate) struct Inventory<S, R> {
    slots: BTreeMap<S, Slot<R>>,
    /// The sources that the current plan looked at, each with the greatest age that it accepts.
    demands: RefCell<BTreeMap<S, Duration>>,
}

impl<S: Ord + Clone, R> Inventory<S, R> {
    pub(crate) fn new() -> Self {
        Self { slots: BTreeMap::new(), demands: RefCell::default() }
    }

    pub(crate) fn observe(&self, source: &S) -> Observed<'_, R> {
        self.demand(source, RESYNC);
        match self.latest(source).map(|latest| &latest.result) {
            None => Observed::Pending,
            Some(Ok(reading)) => Observed::Read(reading),
            Some(Err(error)) => Observed::Failed(error),
        }
    }

    pub(crate) fn demand(&self, source: &S, greatest_age: Duration) {
        let mut demands = self.demands.borrow_mut();
        match demands.get_mut(source) {
            Some(age) => *age = greatest_age.min(*age),
            None => drop(demands.insert(source.clone(), greatest_age.min(RESYNC))),
        }
    }

    pub(crate) fn is_newer(&self, source: &S, than: Instant) -> bool {
        let newer = self.latest(source).is_some_and(|latest| latest.started > than);
        self.demand(source, if newer { RESYNC } else { SPACING });
        newer
    }

    fn latest(&self, source: &S) -> Option<&Latest<R>> {
        self.slots.get(source)?.latest.as_ref()
    }

    pub(crate) fn failures(&self) -> Vec<&Error> {
        self.demands.borrow().keys().filter_map(|source| self.latest(source)?.result.as_ref().err()).collect()
    }

    /// Whether the current plan still waits for an answer.
    pub(crate) fn has_open_questions(&self) -> bool {
        self.demands.borrow().iter().any(|(source, age)| match self.latest(source) {
            None => true,
            Some(latest) => *age <= SPACING && latest.result.is_ok(),
        })
    }

    pub(crate) fn forget_demands(&mut self) {
        self.demands.get_mut().clear();
    }

    /// Drops what no plan looks at, and gives the time at which each idle source is to be read.
    pub(crate) fn schedule(
        &mut self,
        now: Instant,
        staleness: impl Fn(&S) -> Staleness,
    ) -> Vec<(S, Instant)> {
        let demands = self.demands.get_mut();
        self.slots.retain(|source, slot| slot.running || demands.contains_key(source));
        let due = |source: &S, age: Duration| {
            let Some(slot) = self.slots.get(source) else { return Some(now) };
            let latest = slot.latest.as_ref().filter(|_| !slot.running)?;
            Some(match (&latest.result, staleness(source)) {
                (Err(error), _) => match error.retry() {
                    Retry::Soon(Some(wait)) => latest.ended + wait.max(backoff(1)),
                    _ => latest.ended + backoff(latest.failures),
                },
                (Ok(_), Staleness::Final) => now,
                (Ok(_), Staleness::Growing(due)) => {
                    let spaced = latest.ended + SPACING.max((latest.ended - latest.started) * 2);
                    spaced.max(due.min(latest.ended + age))
                }
                (Ok(_), Staleness::Coming) if age == RESYNC => return None,
                (Ok(_), Staleness::None | Staleness::Coming) => latest.ended + age,
            })
        };
        demands.iter().filter_map(|(source, age)| Some((source.clone(), due(source, *age)?))).collect()
    }

    pub(crate) fn begin(&mut self, source: S) {
        self.slots.entry(source).or_insert(Slot { latest: None, running: false }).running = true;
    }

    /// Stores an answer, and says whether the source was failing before it.
    pub(crate) fn finish(&mut self, source: &S, start: Start, result: Result<R>, now: Instant) -> bool {
        let earlier_failures = self.latest(source).map_or(0, |latest| latest.failures);
        let failures = if result.is_ok() { 0 } else { earlier_failures.saturating_add(1) };
        let latest = Some(Latest { result, started: start.at, ended: now, failures });
        self.slots.insert(source.clone(), Slot { latest, running: false });
        earlier_failures > 0
    }
}
