use std::time::Duration;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, api::Patch};
use lazuli_azure_sim::Fault;
use lazuli_node_lifecycle::Context;
use lazuli_testbed::{PATIENCE, Readiness, Result, ensure};
use serde_json::json;
use tokio::time::timeout;

use crate::{World, is_about, is_list};

#[tokio::test]
async fn a_node_of_each_kind_goes_with_its_machine_and_calls_about_it_stop() -> Result {
    let world = World::start().await?;
    let _running = world.run_lifecycle().await?;
    let ready = world.four_kinds("k8s-rg")?;
    world.register(&ready, Readiness::Ready).await?;
    world.remove(&ready);

    // One by one, machines are read singly. All together, they are listed.
    for machine in world.four_kinds("singly")?.chunks(1) {
        world.register(machine, Readiness::Unknown).await?;
        world.reads(1, is_about(&machine[0])).await?;
        world.remove(machine);
        world.only(&ready).await?;
        ensure!(world.event(&machine[0].name, "DeletingNode").await?.contains("no longer exists"));
    }
    ensure!(!world.sim.calls().iter().any(is_list));
    let mut together = world.four_kinds("together")?;
    together.extend(world.cluster.in_group("together")?.grow_scale_set("together-pool", 2)?);
    world.register(&together, Readiness::Unknown).await?;
    world.reads(4, is_list).await?;
    world.remove(&together);
    world.only(&ready).await?;
    ensure!(!world.sim.calls().iter().any(|call| call.path.contains("k8s-rg")), "Ready Nodes cost nothing");

    let witness = world.cluster.add_vm("witness")?;
    world.register(std::slice::from_ref(&witness), Readiness::Unknown).await?;
    world.reads(2, is_about(&witness)).await?;
    world.sim.clear_calls();
    world.sim.inject(Fault::subscription_not_found().once());
    world.reads(3, is_about(&witness)).await?;
    ensure!(world.sim.calls().iter().all(is_about(&witness)));
    let metrics = world.metrics.render()?;
    ensure!(metrics.contains("lazuli_nodes_deleted_total 10\n"));
    ensure!(metrics.contains(r#"lazuli_node_failures_total{controller="cloud-node-lifecycle-controller""#));
    Ok(())
}

#[tokio::test]
async fn young_unmanaged_and_half_deleted_nodes_stay() -> Result {
    let world = World::start().await?;
    let [young, unmanaged, deleting] =
        ["young", "unmanaged", "deleting"].map(|group| world.four_kinds(group).unwrap());
    world.register(&young, Readiness::NotReady).await?;
    world.register(&[&unmanaged[..], &deleting].concat(), Readiness::Unknown).await?;
    for machine in &unmanaged {
        world.plane.kubectl(&["label", "node", &machine.name, "kubernetes.azure.com/managed=false"]).await?;
    }
    for machine in &deleting {
        world.sim.start_deletion(&machine.vm_id, Duration::from_secs(3600))?;
    }
    world.remove(&[&young[..], &unmanaged].concat());

    let _running = world.run_lifecycle().await?;
    try_join_all(young.iter().chain(&deleting[..1]).map(|machine| world.reads(2, is_about(machine)))).await?;
    world.only(&[&young[..], &unmanaged, &deleting].concat()).await?;
    ensure!(!world.sim.calls().iter().any(|call| call.path.contains("unmanaged")));

    world.set_readiness(&young, Readiness::Unknown).await?;
    world.only(&[unmanaged, deleting].concat()).await
}

#[tokio::test]
async fn an_answer_about_an_earlier_node_does_not_reach_its_successor() -> Result {
    let mut world = World::start().await?;
    let machines = world.four_kinds("k8s-rg")?;
    let [recovered, witness, reborn] = [0, 1, 3].map(|at| &machines[at..=at]);
    world.register(&[recovered, reborn].concat(), Readiness::Unknown).await?;
    world.remove(&machines);

    let in_transit = world.in_transit.clone().write_owned().await;
    let running = world.run_lifecycle().await?;
    world.reads(2, |_| true).await?;
    world.set_readiness(recovered, Readiness::Ready).await?;
    world.nodes.delete(&reborn[0].name, &Default::default()).await?;
    world.sim.remove(&reborn[0].nic_id);
    world.sim.remove(&world.cluster.compute_id("disks", "k8s-rg-single-os"));
    let successor = [world.cluster.add_vm(&reborn[0].name)?];
    world.register(&successor, Readiness::Unknown).await?;
    drop(in_transit);
    world.reads(2, is_about(&successor[0])).await?;
    world.only(&[recovered, &successor].concat()).await?;
    drop(running);

    // An API server that is away at the start is waited for.
    world.register(witness, Readiness::Unknown).await?;
    world.plane.stop_api_server();
    let _running = world.run_lifecycle().await?;
    world.plane.restart_api_server().await?;
    world.only(&[recovered, &successor].concat()).await
}

#[tokio::test]
async fn a_node_that_turns_ready_as_it_is_being_deleted_stays() -> Result {
    let mut world = World::start().await?;
    let machine = [world.cluster.add_vm("vm")?];
    world.register(&machine, Readiness::Unknown).await?;
    world.remove(&machine);

    let (client, (statuses, mut status)) = (world.plane.client(), tokio::sync::mpsc::unbounded_channel());
    let overtaken = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let (client, statuses) = (client.clone(), statuses.clone());
        async move {
            if request.method() != http::Method::DELETE {
                return client.send(request).await;
            }
            let ready =
                Patch::Merge(json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } }));
            Api::<Node>::all(client.clone()).patch_status("vm", &Default::default(), &ready).await?;
            client.send(request).await.inspect(|answer| statuses.send(answer.status()).unwrap())
        }
    });
    world.context = Context::new(Client::new(overtaken, "default"), Default::default(), &Default::default());
    let _running = world.run_lifecycle().await?;
    assert_eq!(timeout(PATIENCE, status.recv()).await?, Some(http::StatusCode::CONFLICT));
    world.only(&machine).await
}
