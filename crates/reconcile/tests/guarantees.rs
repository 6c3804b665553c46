//! The loop's guarantees, on a cloud of counters and a paused clock.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use lazuli_azure::ResourceId;
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_reconcile::{Cloud, Loop, Observed, Party, Plan, World, Write};
use tokio::time::{Instant, sleep, timeout};

const SECOND: Duration = Duration::from_secs(1);

/// Adds these numbers to the one set that the cloud holds.
#[derive(Clone, Debug, Hash)]
struct Add(Vec<u32>);

impl fmt::Display for Add {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "add {:?}", self.0)
    }
}

type Verdict = fn(&Add) -> Option<Error>;

#[derive(Default)]
struct Numbers {
    stored: BTreeSet<u32>,
    writes: Vec<(Instant, Add)>,
    refuses: Option<Verdict>,
    forgets: bool,
    is_unreadable: bool,
}

/// A write takes a second. A read takes two, and shows what was there when it began.
#[derive(Clone, Default)]
struct Set(Arc<Mutex<Numbers>>);

impl Cloud for Set {
    type Source = &'static str;
    type Reading = BTreeSet<u32>;
    type Change = Add;

    async fn read(&self, _: &&'static str) -> Result<BTreeSet<u32>> {
        let (stored, is_unreadable) = self.with(|numbers| (numbers.stored.clone(), numbers.is_unreadable));
        sleep(SECOND * 2).await;
        if is_unreadable { Err(Error::new(Kind::Transient, Subject::Unknown, "away")) } else { Ok(stored) }
    }

    async fn apply(&self, add: &Add) -> Result<()> {
        self.with(|numbers| numbers.writes.push((Instant::now(), add.clone())));
        sleep(SECOND).await;
        self.with(|numbers| {
            numbers.refuses.and_then(|refuses| refuses(add)).map_or(Ok(()), Err)?;
            numbers.stored.extend(add.0.iter().filter(|_| !numbers.forgets));
            Ok(())
        })
    }
}

impl Set {
    fn with<T>(&self, act: impl FnOnce(&mut Numbers) -> T) -> T {
        act(&mut self.0.lock().unwrap())
    }

    fn writes(&self) -> Vec<Vec<u32>> {
        self.with(|numbers| numbers.writes.iter().map(|(_, add)| add.0.clone()).collect())
    }
}

type Seen = World<&'static str, BTreeSet<u32>>;
type Writes = Vec<Write<&'static str, Add>>;

fn id(name: impl ToString) -> ResourceId {
    ResourceId::group("s", "g").provided("Test/sets", &name.to_string())
}

fn party(number: u32) -> Party {
    Party { id: number.to_string().into(), revision: 0, names: vec![number.to_string().into()] }
}

fn missing(world: &Seen, wanted: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let stored = world.observe(&"set").reading();
    wanted.into_iter().filter(|number| stored.is_some_and(|stored| !stored.contains(number))).collect()
}

/// One write for all the missing numbers that the history allows.
fn batched(world: &Seen, wanted: impl IntoIterator<Item = u32>) -> Writes {
    let batch = world.batch(&id("set"), missing(world, wanted).into_iter().map(party).collect());
    let add = Add(batch.iter().map(|party| party.id.parse().unwrap()).collect());
    Vec::from_iter((!batch.is_empty()).then(|| Write::new(id("set"), "set", add).batching(batch)))
}

async fn run_for(driver: &mut Loop<Set>, seconds: u32, planner: impl Fn(&Seen) -> Writes) {
    let running = async {
        loop {
            driver.step(|world| Plan { writes: planner(world), report: () });
            driver.progress().await;
        }
    };
    assert!(timeout(SECOND * seconds, running).await.is_err());
}

fn failure(driver: &mut Loop<Set>, number: u32) -> Option<Error> {
    driver
        .step(|world| Plan { writes: vec![], report: world.failure_for(&id("set"), &party(number)).cloned() })
}

#[tokio::test(start_paused = true)]
async fn a_read_that_began_before_a_write_ended_does_not_release_it() {
    let set = Set::default();
    run_for(&mut Loop::new(set.clone()), 20, |world| {
        // Reads run back to back, so one always straddles the end of the write.
        world.follow(&"set", Duration::ZERO);
        batched(world, [1])
    })
    .await;
    assert_eq!(set.writes(), [[1]]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_read_makes_the_source_unknown() {
    let set = Set::default();
    let mut driver = Loop::new(set.clone());
    run_for(&mut driver, 10, |world| batched(world, [1])).await;
    set.with(|numbers| numbers.is_unreadable = true);
    run_for(&mut driver, 40, |world| batched(world, [1])).await;
    assert!(
        driver.step(|world| Plan {
            writes: vec![],
            report: matches!(world.observe(&"set"), Observed::Failed(_))
        })
    );
}

#[tokio::test(start_paused = true)]
async fn the_party_at_fault_ends_up_alone() {
    let anonymous: Verdict =
        |add| add.0.contains(&5).then(|| Error::new(Kind::Invalid, Subject::Unknown, "no"));
    let naming: Verdict = |add| {
        add.0.contains(&5).then(|| Error::new(Kind::Invalid, id("set").child("items", "5").subject(), "no"))
    };
    for (refuses, most_writes) in [(anonymous, 9), (naming, 2)] {
        let set = Set::default();
        set.with(|numbers| numbers.refuses = Some(refuses));
        let mut driver = Loop::new(set.clone());
        run_for(&mut driver, 60, |world| batched(world, 0..16)).await;
        assert_eq!(set.with(|numbers| numbers.stored.len()), 15);
        assert!(
            set.writes().iter().filter(|write| **write != [5]).count() <= most_writes,
            "{:?}",
            set.writes()
        );
        assert!(failure(&mut driver, 5).is_some() && failure(&mut driver, 4).is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_right_is_everyones_failure_and_backs_off_to_twenty_seconds() {
    let set = Set::default();
    set.with(|numbers| numbers.refuses = Some(|_| Some(Error::new(Kind::Denied, Subject::Caller, "no"))));
    let mut driver = Loop::new(set.clone());
    run_for(&mut driver, 200, |world| batched(world, 0..4)).await;
    assert!(set.writes().iter().all(|write| write.len() == 4) && failure(&mut driver, 3).is_some());
    let last_gap = set.with(|numbers| numbers.writes.windows(2).last().map(|pair| pair[1].0 - pair[0].0));
    assert_eq!(last_gap, Some(SECOND * 21));
}

#[tokio::test(start_paused = true)]
async fn a_write_without_effect_is_a_failure() {
    let set = Set::default();
    set.with(|numbers| numbers.forgets = true);
    let mut driver = Loop::new(set.clone());
    run_for(&mut driver, 200, |world| batched(world, [1])).await;
    assert!(set.writes().len() < 16);
    assert_eq!(failure(&mut driver, 1).unwrap().code(), Some("ChangeNotKept"));
}

#[tokio::test(start_paused = true)]
async fn lanes_take_turns() {
    let set = Set::default();
    run_for(&mut Loop::new(set.clone()), 30, |world| {
        let sharer = |n| Write::new(id(n), "set", Add(vec![n])).sharing(id("set"), "set").in_lane("many");
        let endless = missing(world, 5000..6000)
            .into_iter()
            .take(1)
            .map(|n| Write::new(id("set"), "set", Add(vec![n])));
        missing(world, 0..1000).into_iter().map(sharer).chain(endless).collect()
    })
    .await;
    let writes = set.writes();
    let turns: Vec<_> = writes.chunk_by(|a, b| (a[0] < 5000) == (b[0] < 5000)).map(<[_]>::len).collect();
    assert!(turns.len() >= 6 && turns.chunks_exact(2).all(|pair| pair == [64, 1]), "{turns:?}");
}

#[tokio::test(start_paused = true)]
async fn a_write_lingers_for_a_second_at_most() {
    let (set, started) = (Set::default(), Instant::now());
    let linger = |world: &Seen| {
        batched(world, [1])
            .into_iter()
            .map(|write| write.lingering_until(world.now() + SECOND * 60))
            .collect()
    };
    run_for(&mut Loop::new(set.clone()), 10, linger).await;
    assert_eq!(set.with(|numbers| numbers.writes[0].0 - started), SECOND * 3);
}

#[tokio::test(start_paused = true)]
async fn a_long_awaited_write_lingers_longer_but_others_cannot_prolong_that() {
    let (set, started) = (Set::default(), Instant::now());
    run_for(&mut Loop::new(set.clone()), 30, |world| {
        let linger = |write: Write<_, _>| {
            write.lingering_until(world.now() + SECOND * 60).awaited_for(SECOND * 600).in_lane("late")
        };
        let churn = |n| Write::new(id("child"), "set", Add(vec![n])).excluding(id("set"), "set");
        let endless = missing(world, 100..200).into_iter().take(1).map(churn);
        batched(world, [1]).into_iter().map(linger).chain(endless).collect()
    })
    .await;
    let written = set.with(|numbers| numbers.writes.iter().find(|(_, add)| add.0 == [1]).unwrap().0);
    // The first read, ten seconds, and the end of the write that it then queues behind.
    assert_eq!(written - started, SECOND * 14);
}

#[tokio::test(start_paused = true)]
async fn a_survey_reads_and_never_writes() {
    let set = Set::default();
    let plan =
        Loop::new(set.clone()).survey(|world| Plan { writes: batched(world, [1, 2]), report: () }).await;
    assert_eq!((&plan.writes[0].change.0[..], set.writes().len()), (&[1, 2][..], 0));
}
