//! Writes in flight, and writes whose outcome has not been read yet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use lazuli_azure::ResourceId;
use tokio::time::Instant;

use crate::{
    Write,
    inventory::{Staleness, Start},
    write::Lock,
};

/// A turn of sharers ends only when all have finished, so its size bounds how long others wait.
const MOST_SHARERS: usize = 64;

/// How much longer something that has taken this long may wait for company. Work that queues behind Azure's
/// limits ends bit by bit, and this gathers it into batches that grow, so that it costs few lists and plans.
pub(crate) fn patience(waited: Duration) -> Duration {
    (waited / 4).min(Duration::from_secs(10))
}

#[derive(Clone, Copy)]
struct End {
    tick: u64,
    /// When its outcome is to be read, even if other writes are still running.
    due: Instant,
}

/// One write's claim on one resource. It lasts until a read that started after the write ended.
struct Hold<S> {
    write: u64,
    source: S,
    exclusive: bool,
    is_target: bool,
    ended: Option<End>,
    /// Set on the write's target only.
    parties: BTreeSet<Arc<str>>,
}

pub(crate) struct Ledger<S> {
    holds: HashMap<ResourceId, Vec<Hold<S>>>,
    /// The parties of all holds together.
    parties: HashSet<Arc<str>>,
}

impl<S: Ord + Clone> Ledger<S> {
    pub(crate) fn new() -> Self {
        Self { holds: HashMap::new(), parties: HashSet::new() }
    }

    fn on(&self, resource: &ResourceId) -> &[Hold<S>] {
        self.holds.get(resource).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.holds.is_empty()
    }

    pub(crate) fn is_settled(&self, resource: &ResourceId) -> bool {
        self.on(resource).is_empty()
    }

    pub(crate) fn is_excluded(&self, resource: &ResourceId) -> bool {
        self.on(resource).iter().any(|hold| hold.exclusive)
    }

    pub(crate) fn is_being_written(&self, target: &ResourceId) -> bool {
        self.on(target).iter().any(|hold| hold.is_target)
    }

    pub(crate) fn is_changing_for(&self, resource: &ResourceId, party: &str) -> bool {
        self.parties.contains(party) && self.on(resource).iter().any(|hold| hold.parties.contains(party))
    }

    pub(crate) fn is_anything_changing_for(&self, party: &str) -> bool {
        self.parties.contains(party)
    }

    pub(crate) fn admits(&self, lock: &Lock<S>) -> bool {
        let holds = self.on(&lock.resource);
        if lock.exclusive {
            return holds.is_empty();
        }
        holds.iter().all(|hold| !hold.exclusive)
            && holds.iter().filter(|hold| hold.ended.is_none()).count() < MOST_SHARERS
    }

    pub(crate) fn begin<C>(&mut self, id: u64, write: &Write<S, C>) {
        self.parties.extend(write.parties.iter().map(|party| party.id.clone()));
        for lock in &write.locks {
            let is_target = lock.resource == write.target;
            let parties = write.parties.iter().filter(|_| is_target);
            self.holds.entry(lock.resource.clone()).or_default().push(Hold {
                write: id,
                source: lock.source.clone(),
                exclusive: lock.exclusive,
                is_target,
                ended: None,
                parties: parties.map(|party| party.id.clone()).collect(),
            });
        }
    }

    pub(crate) fn end(&mut self, write: Start, locks: &[Lock<S>], tick: u64, now: Instant) {
        for lock in locks {
            // Further sharers start only with a plan, so those get no wait.
            let end = End { tick, due: if lock.exclusive { now + patience(now - write.at) } else { now } };
            let holds = self.holds.get_mut(&lock.resource).into_iter().flatten();
            holds.filter(|hold| hold.write == write.tick).for_each(|hold| hold.ended = Some(end));
        }
    }

    /// A read of `source` that started at `tick` has ended.
    pub(crate) fn confirm(&mut self, source: &S, tick: u64) {
        self.holds.retain(|_, holds| {
            holds.retain(|hold| hold.source != *source || hold.ended.is_none_or(|end| end.tick > tick));
            !holds.is_empty()
        });
        self.parties = self.holds.values().flatten().flat_map(|hold| hold.parties.iter().cloned()).collect();
    }

    /// Every source that a hold waits on.
    pub(crate) fn staleness(&self) -> BTreeMap<S, Staleness> {
        let mut seen = BTreeMap::<&S, (Option<Instant>, bool)>::new();
        for hold in self.holds.values().flatten() {
            let (due, running) = seen.entry(&hold.source).or_default();
            *due = hold.ended.map(|end| end.due).into_iter().chain(*due).min();
            *running |= hold.ended.is_none();
        }
        let staleness = |seen| match seen {
            (Some(_), false) => Staleness::Final,
            (Some(due), true) => Staleness::Growing(due),
            (None, _) => Staleness::Coming,
        };
        seen.into_iter().map(|(source, seen)| (source.clone(), staleness(seen))).collect()
    }
}
