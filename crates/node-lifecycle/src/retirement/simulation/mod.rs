//! The real planner, driver and client on the simulator and a paused clock. Facts go in and states come
//! out, so there is no API server. The Node has no pods.

mod disks;
mod identity;
mod sweep;

use std::{cell::RefCell, sync::Arc, time::Duration};

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time};
use lazuli_azure_sim::{self as sim, Cluster, Latencies, SimNode, Simulator};
use lazuli_error::Result;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    NodeRetirement, Settings, Spec, Status, Step,
    driver::{Desk, Driver},
    plan::Facts,
    pods::Remaining,
    retirer::TICK,
    view::{Attachment, Member, Volume},
};
use crate::simulated::{clock, connect, node_of, set_ready};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sort {
    Uniform,
    Flexible,
    AvailabilitySet,
    Standalone,
}

const SORTS: [Sort; 4] = [Sort::Uniform, Sort::Flexible, Sort::AvailabilitySet, Sort::Standalone];

/// A retirement of one machine, which has a neighbour.
struct Scene {
    sim: Simulator,
    cluster: Cluster,
    vm: SimNode,
    settings: Settings,
    facts: RefCell<Facts>,
    /// Each status that was saved.
    history: RefCell<Vec<Status>>,
}

impl Scene {
    fn new(sort: Sort) -> Self {
        let latencies = Latencies::Azure;
        let sim =
            Simulator::new(sim::Settings { latencies, hang_deletion_with_disks: true, ..Default::default() });
        let cluster = Cluster::new(&sim).unwrap();
        let pair = match sort {
            Sort::Uniform => cluster.add_scale_set("pool", 2),
            Sort::Flexible => cluster.add_flexible_scale_set("flex", 2),
            Sort::AvailabilitySet => cluster.add_availability_set("avset", 2),
            Sort::Standalone => ["solo", "solo-2"].into_iter().map(|name| cluster.add_vm(name)).collect(),
        };
        let [vm, neighbour] = <[SimNode; 2]>::try_from(pair.unwrap()).unwrap();
        let now = clock(&sim);
        let mut retirement = NodeRetirement::new(&vm.name, Spec::default());
        retirement.metadata.creation_timestamp = Some(Time(now));
        let facts = Facts {
            retirement: Arc::new(retirement),
            members: Vec::new(),
            volumes: Vec::new(),
            attachments: Vec::new(),
            remaining: Some(Remaining::default()),
            cordon_failure: None,
            has_turn: true,
            is_threatened: false,
            has_load_balancers: false,
            now,
        };
        let settings = Settings::new(cluster.group_id().parse().unwrap());
        let scene = Self { sim, cluster, vm, settings, facts: facts.into(), history: RefCell::default() };
        scene.register(&scene.vm, |_| ());
        scene.register(&neighbour, |_| ());
        scene
    }

    /// Adds a machine's Node, in place of any of its name.
    fn register(&self, vm: &SimNode, edit: impl FnOnce(&mut Node)) {
        let mut node = node_of(vm, clock(&self.sim));
        edit(&mut node);
        let member = Member::of(&node).unwrap();
        let members = &mut self.facts.borrow_mut().members;
        members.retain(|other| other.node.name != member.node.name);
        members.push(Arc::new(member));
        members.sort_by(|a, b| a.node.cmp(&b.node));
    }

    fn unregister(&self, name: &str) {
        self.facts.borrow_mut().members.retain(|member| member.node.name != name);
    }

    fn ask(&self, edit: impl FnOnce(&mut Spec)) {
        edit(&mut Arc::make_mut(&mut self.facts.borrow_mut().retirement).spec);
    }

    /// Attaches a disk that existed before, with this `deleteOption`.
    fn attach(&self, name: &str, delete_option: &str) -> String {
        let id = self.cluster.attach_disk(&self.vm, name).unwrap();
        self.edit_disks(|disks| disks.last_mut().unwrap()["deleteOption"] = delete_option.into());
        id
    }

    /// Adds a disk that is created with the machine.
    fn create_disk(&self, name: &str, delete_option: &str) -> String {
        self.edit_disks(|disks| {
            let lun = 10 + disks.len();
            disks.push(json!({ "lun": lun, "name": name, "createOption": "Empty", "diskSizeGB": 8, "deleteOption": delete_option }));
        });
        let id = self.cluster.compute_id("disks", name);
        assert!(self.has(&id));
        id
    }

    fn edit_disks(&self, edit: impl FnOnce(&mut Vec<Value>)) {
        let change =
            |vm: &mut Value| edit(vm["properties"]["storageProfile"]["dataDisks"].as_array_mut().unwrap());
        self.sim.edit(&self.vm.vm_id, change).unwrap();
    }

    fn os_disk(&self) -> String {
        self.cluster.compute_id("disks", &format!("{}-os", self.vm.vm_id.rsplit('/').next().unwrap()))
    }

    fn has(&self, id: &str) -> bool {
        self.sim.get(id).is_some()
    }

    fn has_node(&self) -> bool {
        self.facts.borrow().member().is_some()
    }

    fn status(&self) -> Status {
        self.facts.borrow().retirement.status.clone()
    }

    fn saw(&self, reason: &str) -> bool {
        self.history.borrow().iter().any(|status| status.reason == reason)
    }

    /// The IDs of all that Azure has, and what each disk is attached to.
    fn azure(&self) -> Vec<String> {
        self.sim.resources().iter().map(|it| format!("{} {}", it["id"], it["managedBy"])).collect()
    }

    /// Runs a new process until the status is as wanted, or the retirement has ended.
    async fn run_until(&self, reached: impl Fn(&Status) -> bool) {
        let machines = connect(&self.sim).await;
        let mut driver = Driver::new(&machines, &self.settings);
        while !reached(&self.status()) && !self.status().step.has_ended() {
            let due = driver.advance(self).await.unwrap();
            sleep_until(due.unwrap_or(Instant::now() + TICK)).await;
        }
    }

    /// Runs a new process for at most this long, and returns the status then.
    async fn run_for(&self, time: Duration) -> Status {
        timeout(time, self.run_until(|_| false)).await.unwrap_or_default();
        self.status()
    }

    async fn finish(&self) {
        let status = self.run_for(HOUR).await;
        assert_eq!(status.step, Step::Done, "{status:?}");
    }
}

impl Desk for Scene {
    fn facts(&self) -> Option<Facts> {
        Some(Facts { now: clock(&self.sim), ..self.facts.borrow().clone() })
    }

    async fn save(&self, _: &NodeRetirement, status: Status) -> Result<()> {
        Arc::make_mut(&mut self.facts.borrow_mut().retirement).status = status.clone();
        self.history.borrow_mut().push(status);
        Ok(())
    }

    async fn release(&self, _: &NodeRetirement) -> Result<()> {
        Ok(())
    }

    async fn remove(&self, attachments: &[Arc<Attachment>], node: Option<&Member>) -> Result<()> {
        let mut facts = self.facts.borrow_mut();
        facts.attachments.retain(|attachment| !attachments.contains(attachment));
        facts.members.retain(|member| node.is_none_or(|node| node.node != member.node));
        Ok(())
    }
}

fn volume(disk: &str) -> Arc<Volume> {
    let spec = json!({ "csi": { "driver": "disk.csi.azure.com", "volumeHandle": disk.to_uppercase() } });
    let volume = serde_json::from_value(json!({ "metadata": { "name": "pv" }, "spec": spec })).unwrap();
    Arc::new(Volume::of(volume).unwrap())
}
