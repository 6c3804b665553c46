//! What the simulations share.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use lazuli_azure::{Arm, CloudConfig, Environment, Options};
use lazuli_azure_sim::{Cluster, SimNode, Simulator};
use lazuli_machines::Machines;

/// A new process's view of the simulator.
pub(crate) async fn connect(sim: &Simulator) -> Machines {
    let mut file = Cluster::existing(sim).cloud_config();
    file["resourceManagerEndpoint"] = "https://arm.test".into();
    file["instanceMetadataEndpoint"] = "http://imds.test".into();
    let config = CloudConfig::parse(file.to_string().as_bytes(), &Environment::default()).unwrap();
    let options = Options { http_client: Some(Arc::new(sim.clone())), ..Options::default() };
    Machines::new(Arm::connect(&config, options).await.unwrap())
}

/// The simulator's calendar starts with 2025.
pub(crate) fn clock(sim: &Simulator) -> Timestamp {
    "2025-01-01T00:00:00Z".parse::<Timestamp>().unwrap() + sim.elapsed()
}

/// A machine's Node, which is Ready.
pub(crate) fn node_of(vm: &SimNode, created: Timestamp) -> Node {
    let mut node = lazuli_testbed::node(&vm.name, Some(&vm.provider_id), &[vm.ipv4.into()]);
    node.metadata.uid = Some(vm.unique_id.clone());
    node.metadata.creation_timestamp = Some(Time(created));
    node
}

pub(crate) fn set_ready(node: &mut Node, status: &str, since: Timestamp) {
    let ready = &mut node.status.as_mut().unwrap().conditions.as_mut().unwrap()[0];
    (ready.status, ready.last_transition_time) = (status.into(), Some(Time(since)));
}
