//! The real loop and client on the simulator and a paused clock, with no API server. Every write to a Node
//! is judged against what Azure really holds at that moment.

mod answers;
mod chaos;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use lazuli_azure_sim::{self as sim, Cluster, Fault, SimNode, Simulator};
use lazuli_error::Error;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Desk, Settings, follow,
    plan::{FRESH_FOR, Step, Suspect, Verdict, tests::taint},
    taints::Taints,
};
use crate::{
    nodes,
    simulated::{clock, connect, node_of, set_ready},
};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

struct Scene {
    sim: Simulator,
    cluster: Cluster,
    settings: Settings,
    /// By name.
    nodes: RefCell<BTreeMap<String, Entry>>,
    changes: Notify,
    /// What the watch goes on showing while it lags.
    stale: RefCell<Option<Vec<Arc<Suspect>>>>,
    /// How long the API server takes to come to a write.
    delay: Cell<Duration>,
}

struct Entry {
    node: Node,
    vm_id: String,
    /// When its machine was last made anew or switched on, which an answer under way cannot know.
    revived: Option<Instant>,
}

impl Entry {
    fn is_ready(&self) -> bool {
        nodes::condition(&self.node, "Ready").unwrap().status == "True"
    }
}

impl Scene {
    fn new(settings: sim::Settings) -> Self {
        let sim = Simulator::new(settings);
        Self {
            cluster: Cluster::new(&sim).unwrap(),
            sim,
            settings: Settings::default(),
            nodes: RefCell::default(),
            changes: Notify::new(),
            stale: RefCell::default(),
            delay: Cell::default(),
        }
    }

    /// Runs a new process for as long as the story lasts.
    async fn during(&self, story: impl Future<Output = ()>) {
        let machines = connect(&self.sim).await;
        tokio::select! {
            biased;
            () = story => {}
            () = follow(self, &machines, &self.settings) => {}
        }
    }

    /// Gives each machine a Node that has fallen silent, in place of any of its name.
    fn register(&self, machines: &[SimNode]) {
        for vm in machines {
            let entry = Entry { node: node_of(vm, self.now()), vm_id: vm.vm_id.clone(), revived: None };
            self.nodes.borrow_mut().insert(vm.name.clone(), entry);
            self.edit(&vm.name, |entry| set_ready(&mut entry.node, "Unknown", self.now()));
        }
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut Entry)) {
        edit(self.nodes.borrow_mut().get_mut(name).unwrap());
        self.changes.notify_one();
    }

    fn names(&self) -> Vec<String> {
        self.nodes.borrow().keys().cloned().collect()
    }

    /// `None` if the machine is gone.
    fn is_off(&self, entry: &Entry) -> Option<bool> {
        let statuses = self.sim.get(&entry.vm_id)?["properties"]["instanceView"]["statuses"].to_string();
        Some(statuses.contains("PowerState/stopped") || statuses.contains("PowerState/deallocated"))
    }

    /// Waits until no Node that is not Ready lacks its machine, and exactly those on machines that are off
    /// are out of service.
    async fn settle_within(&self, time: Duration) {
        let is_settled = |entry: &Entry| {
            let is_out = Taints::of(&entry.node).is_out_of_service();
            let is_left_alone = entry.is_ready() || nodes::provider_id(&entry.node).is_none();
            if is_left_alone { !is_out } else { self.is_off(entry) == Some(is_out) }
        };
        let deadline = Instant::now() + time;
        loop {
            let unsettled = self.nodes.borrow().values().find(|it| !is_settled(it)).map(|it| it.node.clone());
            let Some(node) = unsettled else { return };
            assert!(Instant::now() < deadline, "after {time:?} there is still {node:?}");
            sleep(time.min(MINUTE) / 10).await;
        }
    }
}

impl Desk for Scene {
    fn suspects(&self) -> Option<Vec<Arc<Suspect>>> {
        let nodes = self.nodes.borrow();
        let current = nodes.values().filter_map(|entry| Suspect::of(&entry.node)).map(Arc::new);
        Some(self.stale.borrow().clone().unwrap_or_else(|| current.collect()))
    }

    async fn changed(&self) {
        self.changes.notified().await;
    }

    fn now(&self) -> Timestamp {
        clock(&self.sim)
    }

    async fn carry_out(&self, suspect: &Suspect, verdict: Verdict, _: Step) -> Option<Step> {
        sleep(self.delay.get()).await;
        let (mut nodes, name) = (self.nodes.borrow_mut(), &suspect.node.name);
        let entry = nodes.get_mut(name)?;
        let step =
            verdict.step(&Suspect::of(&entry.node).filter(|now| now.node == suspect.node)?, self.now())?;

        // Azure and Kubernetes share no transaction, so a fresh answer can still be overtaken.
        let is_overtaken = entry.revived.is_some_and(|at| at >= verdict.answered && at.elapsed() < FRESH_FOR);
        match step {
            Step::Delete => {
                assert!(!entry.is_ready(), "{name} is deleted though it is Ready");
                assert!(self.is_off(entry).is_none() || is_overtaken, "{name} is deleted though it lives");
                nodes.remove(name);
            }
            Step::Taint(wanted) => {
                let evicts = wanted.is_out_of_service() && !Taints::of(&entry.node).is_out_of_service();
                let runs = entry.is_ready() || self.is_off(entry) == Some(false) && !is_overtaken;
                assert!(!(evicts && runs), "{name} is put out of service though it runs");
                taint(&mut entry.node, wanted);
            }
        }
        self.changes.notify_one();
        Some(step)
    }

    fn count(&self, _: &Error) {}
}

/// A machine in `group`: a Uniform, a Flexible, an availability-set or a standalone one, for kinds 0 to 3.
fn add_machine(sim: &Simulator, group: &str, kind: usize) -> SimNode {
    let (cluster, name) = (Cluster::existing(sim).in_group(group).unwrap(), format!("{group}-{kind}"));
    let has = |type_name, name: &str| sim.get(&cluster.compute_id(type_name, name)).is_some();
    let added = match kind {
        0 | 1 if has("virtualMachineScaleSets", &name) => cluster.grow_scale_set(&name, 1),
        0 => cluster.add_scale_set(&name, 1),
        1 => cluster.add_flexible_scale_set(&name, 1),
        2 => cluster.add_availability_set(&name, 1),
        _ => {
            let name = (0..).map(|n| format!("{name}-{n}")).find(|name| !has("virtualMachines", name));
            cluster.add_vm(&name.unwrap()).map(|vm| vec![vm])
        }
    };
    added.unwrap().remove(0)
}
