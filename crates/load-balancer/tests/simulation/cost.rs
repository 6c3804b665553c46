//! Calls grow with the number of changes. Times here are the simulator's, on a paused clock.

use lazuli_azure_sim::{self as sim, CallKind, Fault, Latencies};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    rig::{MINUTE, Rig, SECOND, one_second_writes},
    service::*,
};

fn many(count: usize) -> impl Iterator<Item = Manifest> {
    (0..count).map(|n| service(&format!("web-{n}")))
}

#[tokio::test(start_paused = true)]
async fn a_burst_shares_its_writes_however_it_arrives() {
    for gap in [0, 20, 100] {
        let mut rig = Rig::new().await;
        rig.serve([service("first")]).await;
        rig.sim.clear_calls();
        for manifest in many(100) {
            rig.apply(manifest);
            rig.run_for(SECOND / 1000 * gap).await;
        }
        assert!(rig.run(SECOND * 4, Rig::is_at_rest).await);
        let (writes, reads) = (rig.sim.writes(), rig.sim.calls().len() - rig.sim.writes());
        assert!(writes <= 115 && reads <= 300, "{gap} ms apart: {writes} writes, {reads} reads and polls");

        rig.sim.clear_calls();
        (0..100).for_each(|n| rig.delete(&format!("web-{n}")));
        assert!(rig.run(SECOND * 4, Rig::is_at_rest).await);
        assert_eq!(rig.sim.writes(), 102);
    }
}

#[tokio::test(start_paused = true)]
async fn one_more_service_takes_two_writes_in_a_row() {
    let mut rig = Rig::new().await;
    rig.serve([service("first")]).await;
    rig.sim.clear_calls();
    rig.apply(service("web"));
    assert!(rig.run(SECOND * 21 / 10, |rig| rig.is_ready("web")).await);
    assert_eq!(rig.sim.writes(), 3);
}

#[tokio::test(start_paused = true)]
async fn slow_writes_serve_fifty_services_in_a_handful() {
    let mut rig = Rig::with(
        json!({}),
        sim::Settings { latencies: Latencies::Every(SECOND * 20), ..Default::default() },
    )
    .await;
    rig.serve([service("first")]).await;
    rig.sim.clear_calls();
    for manifest in many(50) {
        rig.apply(manifest);
        rig.run_for(SECOND).await;
    }
    rig.serve([]).await;
    assert!(
        rig.writes().iter().filter(|write| write.contains("loadBalancers")).count() <= 4,
        "{:?}",
        rig.writes()
    );
}

#[tokio::test(start_paused = true)]
async fn a_restart_with_500_services_and_500_nodes_costs_list_pages() {
    let limits = sim::Limits { rules_per_nic: 600, ..Default::default() };
    let mut rig = Rig::with(json!({}), sim::Settings { limits, page_size: 100, ..one_second_writes() }).await;
    rig.limits.rules_per_nic = 600;
    rig.restart().await;
    rig.serve([service("first")]).await;
    rig.register(rig.fixture.grow_scale_set("pool", 495).unwrap());
    rig.serve(many(250).chain((0..249).map(|n| {
        service(&format!("guest-{n}"))
            .ports(&[81])
            .with(IP_NAME, format!("kubernetes-a{:08x}0000400080000000000000{}", n + 2, 0))
    })))
    .await;

    rig.sim.clear_calls();
    rig.restart().await;
    rig.apply(service("new"));
    assert!(rig.run(SECOND * 3, |rig| rig.is_ready("new")).await);
    rig.settle().await;
    assert!(rig.sim.writes() == 3 && rig.sim.reads() <= 25, "{:?}, {} reads", rig.writes(), rig.sim.reads());
    rig.assert_quiet().await;
    assert!(rig.sim.reads() <= 20, "{} reads at rest", rig.sim.reads());
}

#[tokio::test(start_paused = true)]
async fn a_429_is_obeyed_and_the_work_resumes_unaided() {
    let mut rig = Rig::new().await;
    rig.serve([service("first")]).await;
    rig.sim.clear_calls();
    rig.sim.inject(Fault::throttled(MINUTE).writes().once());
    rig.apply(service("early"));
    rig.run_for(SECOND).await;
    rig.serve(many(30)).await;
    let writes: Vec<_> = rig.sim.calls().into_iter().filter(|call| call.kind == CallKind::Write).collect();
    assert_eq!(writes.iter().filter(|call| call.status == 429).count(), 1);
    assert!(writes[1].time >= writes[0].time + MINUTE, "a write came early");
    assert!(writes[20].time >= writes[1].time + SECOND, "a burst followed");
}

#[tokio::test(start_paused = true)]
async fn a_frontend_that_outlived_its_maker_slows_nobody() {
    let mut rig = Rig::new().await;
    rig.serve([service("maker")]).await;
    rig.serve([service("guest").ports(&[81]).with(ADDRESS, rig.address("maker"))]).await;
    let mut took = Vec::new();
    for name in ["x", "y"] {
        rig.run_for(MINUTE).await;
        let started = Instant::now();
        rig.serve([service(name)]).await;
        took.push(started.elapsed());
        if name == "x" {
            rig.delete("maker");
        }
    }
    assert!(took[1] < took[0] + SECOND / 4, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_queues_behind_azures_limits_is_served_in_growing_batches_and_delays_no_edit() {
    let entries = [("kubernetes", "pool"), ("second", "avset")];
    let entries = entries.map(|(name, set)| json!({ "name": name, "primaryVMSet": set }));
    let config = json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": entries,
    });
    let mut rig = Rig::with(config, one_second_writes()).await;
    rig.serve([service("first")]).await;
    rig.sim.clear_calls();
    many(450).for_each(|manifest| rig.apply(manifest));
    rig.run_for(SECOND * 25).await;

    rig.apply(service("first").ports(&[443]));
    assert!(rig.run(SECOND * 4, |rig| rig.is_ready("first")).await);
    assert!(!rig.is_at_rest());
    rig.serve([]).await;
    let lists = rig.sim.calls().into_iter().filter(|call| call.path.ends_with("/publicIPAddresses")).count();
    let writes = rig.writes().iter().filter(|write| write.contains("loadBalancers")).count();
    assert!(lists <= 32 && writes <= 25, "{lists} lists, {writes} writes");
}
