//! Random histories of machines that come, stop and go, of Nodes, of faults and of restarts.
//!
//! `LAZULI_SEEDS=FIRST..LAST` chooses the seeds, and a failure prints the one that replays it.

use fastrand::Rng;
use lazuli_azure_sim::{Call, Casing, FaultHandle};

use super::*;

const GROUPS: [&str; 2] = [Cluster::GROUP, "other"];

struct History<'a> {
    scene: &'a Scene,
    dice: Rng,
    faults: Vec<FaultHandle>,
}

impl History<'_> {
    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.dice.choice(choices).unwrap()
    }

    async fn play(&mut self) {
        let (scene, sim) = (self.scene, &self.scene.sim);
        let Some(name) = self.dice.choice(scene.names()) else { return self.add() };
        let vm = scene.nodes.borrow()[&name].vm_id.clone();
        let exists = sim.get(&vm).is_some();
        match self.dice.u8(..24) {
            0..4 => self.add(),
            4..7 => drop(sim.remove(&vm)),
            7 if exists => sim.start_deletion(&vm, SECOND * self.dice.u32(1..90)).unwrap(),
            8 => self.remove_many(),
            9 | 10 if exists => {
                let state = self.pick(["running", "stopped", "deallocating", "deallocated", ""]);
                sim.set_power_state(&vm, state).unwrap();
                scene.edit(&name, |entry| entry.revived = Some(Instant::now()));
            }
            11..15 => {
                let status = self.pick(["True", "False", "Unknown"]);
                scene.edit(&name, |entry| set_ready(&mut entry.node, status, scene.now()));
            }
            15..18 => self.fail(),
            18 => {
                let shown = scene.suspects().filter(|_| self.dice.bool());
                scene.stale.replace(shown);
                scene.delay.set(SECOND * self.pick([0, 0, 1, 10, 20]));
            }
            _ => sleep(SECOND / 10 * self.pick([1, 10, 40, 100, 300])).await,
        }
    }

    /// Names recur, so a new machine may find the Node of an earlier one, and keep or replace it.
    fn add(&mut self) {
        let scene = self.scene;
        let vm = add_machine(&scene.sim, self.pick(GROUPS), self.dice.usize(..4));
        if self.dice.bool() && scene.nodes.borrow().contains_key(&vm.name) {
            return scene.edit(&vm.name, |entry| entry.revived = Some(Instant::now()));
        }
        scene.register(std::slice::from_ref(&vm));
        let status = self.pick(["True", "False", "Unknown", "Unknown"]);
        scene.edit(&vm.name, |Entry { node, .. }| {
            set_ready(node, status, scene.now());
            node.metadata.creation_timestamp.as_mut().unwrap().0 -= MINUTE * self.pick([0, 4, 60, 60]);
            node.spec.as_mut().unwrap().provider_id.take_if(|_| self.dice.u8(..16) == 0);
        });
    }

    fn remove_many(&mut self) {
        let group = self.pick(GROUPS);
        let cluster = self.scene.cluster.in_group(group).unwrap();
        let set = cluster.compute_id("virtualMachineScaleSets", &format!("{group}-{}", self.dice.u8(..2)));
        // The cluster's own group holds the network.
        let is_whole = group != Cluster::GROUP && self.dice.bool();
        self.scene.sim.remove(&if is_whole { cluster.group_id() } else { set });
    }

    fn fail(&mut self) {
        let cluster = &self.scene.cluster;
        let fault = self.pick([
            Fault::forbidden(),
            Fault::not_found_about(&cluster.vnet_id()),
            Fault::not_found_about(&cluster.compute_id("virtualMachines", "another")),
            Fault::subscription_not_found(),
            Fault::throttled(SECOND * 7),
            Fault::internal_error(),
            Fault::lost_answer(),
            Fault::cut_off(),
            Fault::delay(SECOND * 8),
        ]);
        let part = self.pick(["/subscriptions/", "ScaleSets", "/virtualMachines/", "/other/"]);
        let fault = fault.path(part).after(self.dice.usize(..3)).times(self.pick([1, 3, 10, 40]));
        self.faults.push(self.scene.sim.inject(fault));
    }

    /// Once the faults are lifted, every Node comes to show its machine. Then all machines go.
    async fn finish(&self) {
        let (scene, sim) = (self.scene, &self.scene.sim);
        self.faults.iter().for_each(FaultHandle::lift);
        scene.stale.take();
        scene.delay.take();
        for name in scene.names() {
            scene.edit(&name, |entry| {
                // These two say neither that it is on nor that it is off.
                if scene.is_off(entry) == Some(false) {
                    sim.set_power_state(&entry.vm_id, "running").unwrap();
                    entry.revived = Some(Instant::now());
                }
            });
        }
        scene.settle_within(MINUTE * 15).await;

        let mut unidentified = scene.names();
        unidentified.retain(|name| nodes::provider_id(&scene.nodes.borrow()[name].node).is_none());
        for name in scene.names() {
            scene.edit(&name, |entry| {
                sim.remove(&entry.vm_id);
                set_ready(&mut entry.node, "Unknown", scene.now());
            });
        }
        scene.settle_within(MINUTE * 15).await;
        sleep(MINUTE).await;
        let reads = sim.reads();
        sleep(MINUTE * 10).await;
        assert_eq!((scene.names(), sim.reads(), sim.writes()), (unidentified, reads, 0));
    }
}

/// Plays one seed, and returns the calls that it took.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn run(seed: u64) -> Vec<Call> {
    let mut dice = Rng::with_seed(seed);
    let mut azure = sim::Settings {
        seed,
        page_size: dice.usize(2..12),
        empty_first_page: dice.bool(),
        casing: dice.choice([Casing::AsWritten, Casing::UpperGroups, Casing::UpperNames]).unwrap(),
        round_trip: SECOND / 10 * dice.u32(..3),
        ..Default::default()
    };
    let open = &mut azure.unverified;
    (open.deleted_instance_is_400, open.retry_after_when_throttled) = (dice.bool(), dice.bool());
    (open.lists_miss_new_for, open.lists_keep_deleted_for) = (MINUTE * dice.u32(..2), MINUTE * dice.u32(..2));
    let mut scene = Scene::new(azure);
    scene.settings.grace = MINUTE * dice.choice([0, 0, 0, 2]).unwrap();

    let mut history = History { scene: &scene, dice, faults: Vec::new() };
    (0..16).for_each(|_| history.add());
    for is_last in [false, false, true] {
        let story = async {
            for _ in 0..history.dice.u8(10..50) {
                history.play().await;
            }
            if is_last {
                history.finish().await;
            }
        };
        scene.during(story).await;
    }
    scene.sim.calls()
}

#[test]
fn seeded_chaos() {
    let range = std::env::var("LAZULI_SEEDS").unwrap_or("0..16".into());
    let [first, last] = <[&str; 2]>::from(range.split_once("..").unwrap()).map(|seed| seed.parse().unwrap());
    for seed in first..last {
        let outcome = std::panic::catch_unwind(|| run(seed));
        assert!(outcome.is_ok(), "replay with: cargo xtask soak {seed}..{}", seed + 1);
    }
}

#[test]
fn a_seed_replays_call_for_call() {
    assert!(run(7) == run(7));
}
