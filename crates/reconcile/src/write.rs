//! A planned write, and whom it is for.

use std::{sync::Arc, time::Duration};

use lazuli_azure::ResourceId;
use tokio::time::Instant;

/// One of those on whose behalf a write is made.
#[derive(Clone, Debug)]
pub struct Party {
    /// Who it is.
    pub id: Arc<str>,
    /// Changes with what the party asks for. A refusal is held against one revision only.
    pub revision: u64,
    /// The names of the resources, children and addresses that the party brings into the write. A refusal about
    /// one of them points at the party.
    pub names: Vec<Arc<str>>,
}

/// A write that a planner wants. `S` names a read, and `C` is the change itself.
#[derive(Debug)]
pub struct Write<S, C> {
    /// The resource that is written.
    pub target: ResourceId,
    /// What to do to it. Its `Display` is the reason that is logged.
    pub change: C,
    /// Whom it is for.
    pub parties: Vec<Party>,
    pub(crate) locks: Vec<Lock<S>>,
    pub(crate) lane: &'static str,
    pub(crate) linger: Option<Instant>,
    pub(crate) waited: Duration,
    pub(crate) is_divisible: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Lock<S> {
    pub(crate) resource: ResourceId,
    pub(crate) source: S,
    pub(crate) exclusive: bool,
}

impl<S, C> Write<S, C> {
    /// A write to `target`, whose outcome a read of `source` shows.
    pub fn new(target: ResourceId, source: S, change: C) -> Self {
        let locks = vec![Lock { resource: target.clone(), source, exclusive: true }];
        Self {
            target,
            change,
            parties: Vec::new(),
            locks,
            lane: "",
            linger: None,
            waited: Duration::ZERO,
            is_divisible: false,
        }
    }

    /// Names whom the write is for.
    #[must_use]
    pub fn on_behalf_of(mut self, parties: impl IntoIterator<Item = Party>) -> Self {
        self.parties.extend(parties);
        self
    }

    /// Names whom the write is for, as [`World::batch`](crate::World::batch) chose them. If it is
    /// refused, the next batches will be smaller.
    #[must_use]
    pub fn batching(self, batch: Vec<Party>) -> Self {
        Self { is_divisible: true, ..self.on_behalf_of(batch) }
    }

    /// The write also changes `resource`, and nothing else may touch that meanwhile.
    #[must_use]
    pub fn excluding(mut self, resource: ResourceId, source: S) -> Self {
        self.locks.push(Lock { resource, source, exclusive: true });
        self
    }

    /// The write changes the etag of `resource`, or needs it at rest, but may run beside others that
    /// only share it.
    #[must_use]
    pub fn sharing(mut self, resource: ResourceId, source: S) -> Self {
        self.locks.push(Lock { resource, source, exclusive: false });
        self
    }

    /// Lanes that want the same resource take turns.
    #[must_use]
    pub fn in_lane(mut self, lane: &'static str) -> Self {
        self.lane = lane;
        self
    }

    /// More changes are about to arrive, and may share the write. However often later plans say so, it
    /// waits no more than a second, a quarter of what the last such write took, or what
    /// [`awaited_for`](Self::awaited_for) allows.
    #[must_use]
    pub fn lingering_until(mut self, instant: Instant) -> Self {
        self.linger = Some(instant);
        self
    }

    /// Everyone whom it is for has waited this long already, so it may linger for a quarter of that, up to 10 s.
    #[must_use]
    pub fn awaited_for(mut self, waited: Duration) -> Self {
        self.waited = waited;
        self
    }
}
