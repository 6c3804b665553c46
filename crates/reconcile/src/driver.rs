//! Runs the reads and writes that plans ask for.

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use lazuli_azure::ResourceId;
use lazuli_error::{Error, Kind, Result};
use tokio::{task::JoinSet, time::Instant};

use crate::{
    Party, World, Write,
    inventory::{Staleness, Start},
    ledger::patience,
};

/// Even with nothing to do the loop comes round this often, so that its owner can tell that it lives.
const IDLE: Duration = Duration::from_secs(10);

const LINGER: Duration = Duration::from_secs(1);

/// The side of a job that does I/O.
pub trait Cloud: Clone + Send + Sync + 'static {
    /// Names one read: a list or a single resource.
    type Source: Clone + Ord + Display + Send + Sync + 'static;
    /// What a read returns. Absence is one of its values, and an error never is.
    type Reading: Send + 'static;
    /// What a write does. `Display` gives its reason, and `Hash` tells a repeat from a new change.
    type Change: Display + Hash + Send + Sync + 'static;

    /// Reads from the server itself, never from a cache that is older than this call.
    fn read(&self, source: &Self::Source) -> impl Future<Output = Result<Self::Reading>> + Send;

    /// Makes the change, and returns when its operation has ended.
    fn apply(&self, change: &Self::Change) -> impl Future<Output = Result<()>> + Send;
}

/// What a planner returns.
#[derive(Debug)]
pub struct Plan<S, C, T> {
    /// The writes that are possible now, the most urgent first.
    pub writes: Vec<Write<S, C>>,
    /// Whatever the planner has to tell its caller.
    pub report: T,
}

type PlanOf<C, T> = Plan<<C as Cloud>::Source, <C as Cloud>::Change, T>;
type WriteOf<C> = Write<<C as Cloud>::Source, <C as Cloud>::Change>;

enum Ended<C: Cloud> {
    Read(C::Source, Start, Result<C::Reading>),
    Write(Start, WriteOf<C>, Result<()>),
}

/// The loop. Dropping it abandons its reads and writes, which loses nothing.
pub struct Loop<C: Cloud> {
    cloud: C,
    world: World<C::Source, C::Reading>,
    tasks: JoinSet<Ended<C>>,
    tick: u64,
    next_plan: Instant,
    next_read: Instant,
    is_backing_off: bool,
    /// Since when each target has been planned without starting.
    waiting: HashMap<ResourceId, Instant>,
    /// When each lane last had each contended resource.
    turns: HashMap<(ResourceId, &'static str), u64>,
    /// How long the last write took, for each target whose writes linger.
    durations: HashMap<ResourceId, Duration>,
    /// Writes that succeeded, until a plan shows that they had their effect.
    unproven: HashMap<ResourceId, (u64, Vec<Party>)>,
}

impl<C: Cloud> Loop<C> {
    /// A loop that knows nothing yet.
    pub fn new(cloud: C) -> Self {
        Self {
            cloud,
            world: World::with_readings([]),
            tasks: JoinSet::new(),
            tick: 0,
            next_plan: Instant::now(),
            next_read: Instant::now(),
            durations: HashMap::new(),
            is_backing_off: false,
            waiting: HashMap::new(),
            turns: HashMap::new(),
            unproven: HashMap::new(),
        }
    }

    /// Plans once, starts what can start, and returns the planner's report.
    pub fn step<T>(&mut self, planner: impl FnOnce(&World<C::Source, C::Reading>) -> PlanOf<C, T>) -> T {
        let plan = self.plan(planner);
        self.judge_effects(&plan.writes);
        self.start_writes(plan.writes);
        self.start_reads();
        plan.report
    }

    /// Reads until the planner has all its answers, and returns its plan. Nothing is written.
    pub async fn survey<T>(
        &mut self,
        planner: impl Fn(&World<C::Source, C::Reading>) -> PlanOf<C, T>,
    ) -> PlanOf<C, T> {
        loop {
            let plan = self.plan(&planner);
            if !self.world.inventory.has_open_questions() {
                return plan;
            }
            self.start_reads();
            self.progress().await;
        }
    }

    /// Waits until another [`step`](Self::step) is due. It is safe to cancel.
    pub async fn progress(&mut self) {
        loop {
            let mut next = tokio::select! {
                biased;
                Some(ended) = self.tasks.join_next() => Some(ended),
                () = tokio::time::sleep_until(self.next_plan.min(self.next_read)) => None,
            };
            let mut is_news = self.next_plan <= Instant::now();
            while let Some(ended) = next {
                match ended {
                    Ok(ended) => is_news |= self.record(ended),
                    // Going on would leave the task's locks held for ever.
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_runtime_is_shutting_down) => {}
                }
                next = self.tasks.try_join_next();
            }
            if is_news {
                return;
            }
            self.start_reads();
        }
    }

    /// Whether the last plan had all its answers and wanted no write, and all outcomes have been read.
    pub fn is_at_rest(&self) -> bool {
        self.waiting.is_empty() && !self.is_backing_off && self.is_idle()
    }

    /// The same, but for writes that wait out a backoff.
    pub fn is_idle(&self) -> bool {
        self.world.ledger.is_empty() && !self.world.inventory.has_open_questions()
    }

    fn plan<T>(
        &mut self,
        planner: impl FnOnce(&World<C::Source, C::Reading>) -> PlanOf<C, T>,
    ) -> PlanOf<C, T> {
        self.world.now = Instant::now();
        self.next_plan = self.world.now + IDLE;
        self.world.inventory.forget_demands();
        planner(&self.world)
    }

    fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// Says whether a plan could differ for it. A write that succeeded tells nothing until it has been read.
    fn record(&mut self, ended: Ended<C>) -> bool {
        let now = Instant::now();
        let is_news = !matches!(ended, Ended::Write(.., Ok(())));
        match ended {
            Ended::Read(source, start, result) => {
                let error = result.as_ref().err().cloned();
                match (self.world.inventory.finish(&source, start, result, now), error) {
                    (_, Some(error)) => tracing::warn!(%source, %error, "cannot read Azure"),
                    (true, None) => tracing::info!(%source, "can read Azure again"),
                    (false, None) => {}
                }
                self.world.ledger.confirm(&source, start.tick);
            }
            Ended::Write(start, write, result) => {
                self.durations.extend(write.linger.map(|_| (write.target.clone(), now - start.at)));
                let tick = self.next_tick();
                self.world.ledger.end(start, &write.locks, tick, now);
                match result {
                    Ok(()) => {
                        drop(self.unproven.insert(write.target, (fingerprint(&write.change), write.parties)))
                    }
                    Err(error) => self.world.history.failed(&write, error, now),
                }
            }
        }
        is_news
    }

    /// A write counts as a success only when the first plan on a fresh read no longer wants it.
    fn judge_effects(&mut self, planned: &[WriteOf<C>]) {
        let World { ledger, history, now, .. } = &mut self.world;
        for (target, (change, parties)) in self.unproven.extract_if(|target, _| !ledger.is_excluded(target)) {
            if let Some(again) =
                planned.iter().find(|write| write.target == target && fingerprint(&write.change) == change)
            {
                let error = Error::new(
                    Kind::Invalid,
                    target.subject(),
                    "Azure accepted the change, but does not show it",
                )
                .during(format_args!("write {}", target.short()))
                .with_code("ChangeNotKept")
                .with_advice(
                    "Look in the resource's activity log for a policy or another writer that undoes it.",
                );
                tracing::warn!(%error, "a write had no effect");
                history.failed(again, error, *now);
            } else {
                history.succeeded(&target, &parties);
            }
        }
    }

    fn start_writes(&mut self, mut writes: Vec<WriteOf<C>>) {
        let now = self.world.now;
        let since = |write: &WriteOf<C>| self.waiting.get(&write.target).copied().unwrap_or(now);
        let last_turn = |write: &WriteOf<C>| {
            write
                .locks
                .iter()
                .filter_map(|lock| self.turns.get(&(lock.resource.clone(), write.lane)))
                .max()
                .copied()
        };
        writes.sort_by_cached_key(|write| (last_turn(write), since(write)));

        let earlier = std::mem::take(&mut self.waiting);
        // What a blocked write is queueing for, and in which lane. Other lanes must not overtake it.
        let mut queued = HashMap::<ResourceId, &'static str>::new();
        let mut wanted = HashSet::new();
        for write in writes {
            wanted.extend(write.locks.iter().map(|lock| lock.resource.clone()));
            let since = earlier.get(&write.target).copied().unwrap_or(now);
            let longest = self.durations.get(&write.target).map_or(LINGER, |took| LINGER.max(*took / 4));
            let longest = longest.max(patience(write.waited.saturating_sub(now - since)));
            let lingers = write.linger.map(|until| until.min(since + longest)).filter(|until| *until > now);
            self.next_plan = lingers.map_or(self.next_plan, |until| until.min(self.next_plan));
            if self.world.history.permits(&write.target, &write.parties, now) && lingers.is_none() {
                let is_free = write.locks.iter().all(|lock| {
                    self.world.ledger.admits(lock)
                        && queued.get(&lock.resource).is_none_or(|lane| *lane == write.lane)
                });
                if is_free {
                    self.start_write(write);
                    continue;
                }
                for lock in &write.locks {
                    queued.entry(lock.resource.clone()).or_insert(write.lane);
                }
            }
            // The wait for a batch starts once the previous one is over.
            // Writes that merely lock its target do not restart it.
            let since = if self.world.ledger.is_being_written(&write.target) { now } else { since };
            self.waiting.insert(write.target, since);
        }
        self.turns
            .retain(|(resource, _), _| wanted.contains(resource) || !self.world.ledger.is_settled(resource));
        let retry = self.world.history.tidy(now);
        self.next_plan = retry.map_or(self.next_plan, |due| due.min(self.next_plan));
        self.is_backing_off = retry.is_some();
    }

    fn start_write(&mut self, write: WriteOf<C>) {
        let id = self.next_tick();
        self.world.ledger.begin(id, &write);
        self.world.history.started(&write.target, &write.parties, self.world.now);
        self.turns.extend(write.locks.iter().map(|lock| ((lock.resource.clone(), write.lane), id)));
        let cloud = self.cloud.clone();
        self.tasks.spawn(async move {
            let started = Instant::now();
            let result = cloud.apply(&write.change).await;
            let (resource, reason, seconds) = (
                write.target.short(),
                &write.change,
                (started.elapsed().as_secs_f64() * 1000.0).round() / 1000.0,
            );
            match &result {
                Ok(()) => tracing::info!(%resource, %reason, seconds, "wrote to Azure"),
                Err(error) => tracing::warn!(%resource, %reason, seconds, %error, "a write to Azure failed"),
            }
            Ended::Write(Start { tick: id, at: started }, write, result)
        });
    }

    fn start_reads(&mut self) {
        let now = Instant::now();
        self.next_read = now + IDLE;
        let stale = self.world.ledger.staleness();
        // The outcome of every write is read, whether or not the plan still cares.
        stale.keys().for_each(|source| self.world.inventory.demand(source, Duration::MAX));
        let staleness = |source: &C::Source| stale.get(source).copied().unwrap_or(Staleness::None);
        for (source, due) in self.world.inventory.schedule(now, staleness) {
            if due > now {
                self.next_read = self.next_read.min(due);
                continue;
            }
            let start = Start { tick: self.next_tick(), at: now };
            self.world.inventory.begin(source.clone());
            let cloud = self.cloud.clone();
            self.tasks.spawn(async move {
                let result = cloud.read(&source).await;
                Ended::Read(source, start, result)
            });
        }
    }
}

fn fingerprint(change: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    change.hash(&mut hasher);
    hasher.finish()
}
