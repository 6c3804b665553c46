//! Everything that a planner may know.

use std::time::Duration;

use lazuli_azure::ResourceId;
use lazuli_error::Error;
use tokio::time::Instant;

use crate::{
    Observed, Party,
    history::History,
    inventory::{Inventory, Start},
    ledger::Ledger,
};

/// The inventory, the writes in flight, the history of failures and the time. It has no client.
///
/// `S` names a read and `R` is its answer.
pub struct World<S, R> {
    pub(crate) inventory: Inventory<S, R>,
    pub(crate) ledger: Ledger<S>,
    pub(crate) history: History,
    pub(crate) now: Instant,
}

impl<S: Ord + Clone, R> World<S, R> {
    /// A world in which these answers have just arrived and nothing else has happened.
    pub fn with_readings(readings: impl IntoIterator<Item = (S, R)>) -> Self {
        let now = Instant::now();
        let mut inventory = Inventory::new();
        for (source, reading) in readings {
            inventory.finish(&source, Start { tick: 0, at: now }, Ok(reading), now);
        }
        Self { inventory, ledger: Ledger::new(), history: History::new(now), now }
    }

    /// The time of this plan.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// The latest answer of `source`. It is kept up to date for as long as plans ask for it.
    pub fn observe(&self, source: &S) -> Observed<'_, R> {
        self.inventory.observe(source)
    }

    /// Why the sources that this plan has looked at so far, and found unknown, could not be read.
    pub fn failed_reads(&self) -> Vec<&Error> {
        self.inventory.failures()
    }

    /// Whether the latest read of `source` started after `instant`. If not, one soon will. Ask this
    /// before concluding that something which was named at `instant` does not exist.
    pub fn is_newer(&self, source: &S, instant: Instant) -> bool {
        self.inventory.is_newer(source, instant)
    }

    /// Asks for `source` to be read this often, to follow someone else's operation.
    pub fn follow(&self, source: &S, period: Duration) {
        self.inventory.demand(source, period);
    }

    /// Whether `resource` was read after every write of ours that touches it had ended.
    pub fn is_settled(&self, resource: &ResourceId) -> bool {
        self.ledger.is_settled(resource)
    }

    /// Whether a write of ours to this very resource is in flight, or has an outcome not yet read.
    pub fn is_being_written(&self, resource: &ResourceId) -> bool {
        self.ledger.is_being_written(resource)
    }

    /// Whether a write to `resource` for this party is in flight, or has an outcome not yet read.
    pub fn is_changing_for(&self, resource: &ResourceId, party: &str) -> bool {
        self.ledger.is_changing_for(resource, party)
    }

    /// Whether that is so for any resource.
    pub fn is_anything_changing_for(&self, party: &str) -> bool {
        self.ledger.is_anything_changing_for(party)
    }

    /// Those of `parties` that the next write to `target` should carry: the ones with no refusal
    /// against them, or one group of suspects whose turn it is.
    pub fn batch(&self, target: &ResourceId, parties: Vec<Party>) -> Vec<Party> {
        self.history.batch(target, parties, self.now)
    }

    /// The failure that keeps this party's change to `target` waiting.
    pub fn failure_for(&self, target: &ResourceId, party: &Party) -> Option<&Error> {
        self.history.failure_for(target, party, self.now)
    }

    /// A standing failure of writes to `target`, whoever they were for.
    pub fn failure(&self, target: &ResourceId) -> Option<&Error> {
        self.history.failure(target)
    }
}
