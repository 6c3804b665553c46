//! Both controllers, on a real API server under the Helm chart's rights, and on the simulator.
#![cfg(test)]

mod disappearance;
mod initialisation;
mod shutdown;

use std::{sync::Arc, time::Duration};

use azure_core::http::{AsyncRawResponse, HttpClient, Request};
use k8s_openapi::api::core::v1::{Event, Node};
use kube::{Api, ResourceExt, api::ListParams};
use lazuli_azure::{Arm, CloudConfig, Environment, Options};
use lazuli_azure_sim::{Call, Casing, Cluster, Settings, SimNode, Simulator};
use lazuli_machines::Machines;
use lazuli_node_lifecycle::{Context, cloud_node, lifecycle};
use lazuli_runtime::{Events, Health, Metrics};
use lazuli_testbed::{ControlPlane, Readiness, Result, ensure, eventually, node};
use tokio::{sync::RwLock, task::JoinSet};

/// Far below what Compute allows, so the simulator does not throttle.
const PERIOD: Duration = Duration::from_millis(200);

struct World {
    plane: ControlPlane,
    nodes: Api<Node>,
    sim: Simulator,
    cluster: Cluster,
    context: Context,
    metrics: Metrics,
    /// While this is locked for writing, Azure's answers are on their way.
    in_transit: Arc<RwLock<()>>,
}

#[derive(Debug)]
struct Transport(Simulator, Arc<RwLock<()>>);

#[async_trait::async_trait]
impl HttpClient for Transport {
    async fn execute_request(&self, request: &Request) -> azure_core::Result<AsyncRawResponse> {
        let answer = self.0.execute_request(request).await;
        if request.url().path().starts_with("/subscriptions") {
            drop(self.1.read().await);
        }
        answer
    }
}

/// Controllers that run until this is dropped.
type Running = JoinSet<()>;

impl World {
    async fn start() -> Result<Self> {
        let plane = ControlPlane::start().await?;
        let settings =
            Settings { throttling: false, page_size: 50, casing: Casing::UpperGroups, ..Settings::default() };
        let (sim, metrics) = (Simulator::new(settings), Metrics::default());
        let client = plane.cloud_controller_manager_account().await?.client();
        let context = Context::new(client.clone(), Health::default(), &metrics)
            .with_events(Events::start(client, "test"));
        Ok(Self {
            nodes: Api::all(plane.client()),
            cluster: Cluster::new(&sim)?,
            plane,
            sim,
            context,
            metrics,
            in_transit: Arc::default(),
        })
    }

    /// A fresh view of Azure, as a new process has.
    async fn machines(&self) -> Result<Machines> {
        let config =
            CloudConfig::parse(self.cluster.cloud_config().to_string().as_bytes(), &Environment::default())?;
        let options = Options {
            http_client: Some(Arc::new(Transport(self.sim.clone(), self.in_transit.clone()))),
            ..Options::default()
        };
        Ok(Machines::new(Arm::connect(&config, options).await?))
    }

    async fn run_lifecycle(&self) -> Result<Running> {
        let settings = lifecycle::Settings { period: PERIOD, ..lifecycle::Settings::default() };
        Ok(Running::from_iter([lifecycle::run(self.context.clone(), self.machines().await?, settings)]))
    }

    async fn run_cloud_node(&self, refresh: Duration) -> Result<Running> {
        let source = cloud_node::Source::Arm {
            machines: self.machines().await?,
            group: self.cluster.group_id().parse()?,
        };
        let settings = cloud_node::Settings { refresh, ..cloud_node::Settings::default() };
        Ok(Running::from_iter([cloud_node::run(self.context.clone(), source, settings)]))
    }

    /// A Uniform, a Flexible, an availability-set and a standalone machine in `group`, named after it.
    fn four_kinds(&self, group: &str) -> Result<Vec<SimNode>> {
        let cluster = self.cluster.in_group(group)?;
        Ok(vec![
            cluster.add_scale_set(&format!("{group}-pool"), 1)?.remove(0),
            cluster.add_flexible_scale_set(&format!("{group}-flex"), 1)?.remove(0),
            cluster.add_availability_set(&format!("{group}-set"), 1)?.remove(0),
            cluster.add_vm(&format!("{group}-single"))?,
        ])
    }

    async fn register(&self, machines: &[SimNode], readiness: Readiness) -> Result {
        for machine in machines {
            self.plane
                .create(&node(&machine.name, Some(&machine.provider_id), &[machine.ipv4.into()]))
                .await?;
        }
        self.set_readiness(machines, readiness).await
    }

    async fn set_readiness(&self, machines: &[SimNode], readiness: Readiness) -> Result {
        for machine in machines {
            self.plane.set_readiness(&machine.name, readiness).await?;
        }
        Ok(())
    }

    fn remove(&self, machines: &[SimNode]) {
        machines.iter().for_each(|machine| assert!(self.sim.remove(&machine.vm_id)));
    }

    /// Waits until exactly these machines have Nodes.
    async fn only(&self, machines: &[SimNode]) -> Result {
        let mut wanted: Vec<_> = machines.iter().map(|machine| machine.name.clone()).collect();
        wanted.sort();
        eventually("the right Nodes are left", async || {
            let names: Vec<_> = self
                .nodes
                .list_metadata(&ListParams::default())
                .await?
                .iter()
                .map(|n| n.name_any())
                .collect();
            ensure!(names == wanted, "there are {names:?}, and not {wanted:?}");
            Ok(())
        })
        .await
    }

    /// Waits until a Node's taints are these, as `name` or `name=value`, beside those for not being ready.
    async fn tainted(&self, node: &str, wanted: &[&str]) -> Result {
        eventually(&format!("{node} has the taints {wanted:?}"), async || {
            let taints = self.nodes.get(node).await?.spec.and_then(|spec| spec.taints).unwrap_or_default();
            let mut found: Vec<_> = (taints.iter().filter(|taint| !taint.key.ends_with("/not-ready")))
                .map(|taint| {
                    let name = taint.key.rsplit('/').next().unwrap_or_default();
                    taint.value.as_ref().map_or(name.into(), |value| format!("{name}={value}"))
                })
                .collect();
            found.sort();
            ensure!(found == wanted, "it has {found:?}");
            Ok(())
        })
        .await
    }

    /// Waits for `count` further reads of Azure that match, which shows that the controller has come round.
    async fn reads(&self, count: usize, matches: impl Fn(&Call) -> bool) -> Result {
        let seen = || self.sim.calls().iter().filter(|call| call.is_read() && matches(call)).count();
        let wanted = seen() + count;
        eventually("Azure is read", async || {
            ensure!(seen() >= wanted, "{} of {wanted} reads", seen());
            Ok(())
        })
        .await
    }

    /// Waits for an event on a Node, and returns its message.
    async fn event(&self, node: &str, reason: &str) -> Result<String> {
        let about = ListParams::default().fields(&format!("involvedObject.name={node},reason={reason}"));
        eventually(&format!("{node} has the event {reason}"), async || {
            let events = Api::<Event>::all(self.plane.client()).list(&about).await?.items;
            lazuli_testbed::Context::context(
                events.into_iter().find_map(|event| event.message),
                "there is none",
            )
        })
        .await
    }
}

fn is_about(machine: &SimNode) -> impl Fn(&Call) -> bool + use<> {
    let id = machine.vm_id.clone();
    move |call| call.path.eq_ignore_ascii_case(&id)
}

fn is_list(call: &Call) -> bool {
    call.path.ends_with("/virtualMachines")
}
