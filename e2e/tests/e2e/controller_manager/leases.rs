//! Only the leader writes, and only while nobody else holds the Lease that is shared with AKS.

use std::{collections::BTreeSet, time::Duration};

use futures::future::try_join_all;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::api::{Patch, PatchParams};
use lazuli_azure_sim::{Fault, Latencies};
use lazuli_e2e::{Running, World, load_balancer};
use lazuli_testbed::{Context, Result, Signal, ensure, eventually, rule};
use serde_json::{from_value, json};

use super::{STARTED, holder, leases};

const LEADER: &str = "cloud-controller-manager";
const LOCKER: &str = "aks-managed-resource-locker";

fn replica(world: &World, lease_seconds: u32) -> Result<Running> {
    let duration = format!("--leader-elect-lease-duration={lease_seconds}s");
    world.controller_manager(&[
        "--leader-elect=true",
        &duration,
        "--leader-elect-renew-deadline=8s",
        "--leader-elect-retry-period=1s",
    ])
}

#[tokio::test]
async fn a_leader_killed_in_a_burst_of_services_loses_and_duplicates_nothing() -> Result {
    const COUNT: usize = 30;
    let world = World::start().await?;
    world.sim.configure(|settings| settings.latencies = Latencies::Every(Duration::from_secs(1)));
    let first = replica(&world, 9)?;
    first.logged(STARTED).await?;
    // The others never see this one's Lease expire, so only a hand-over can make them lead.
    let second = replica(&world, 3600)?;
    second.logged("waiting to lead").await?;

    let names: Vec<_> = (0..COUNT).map(|number| format!("web-{number}")).collect();
    let create = async |names: &[String]| {
        try_join_all(names.iter().map(async |name| world.plane.create(&load_balancer(name, 80)).await)).await
    };
    create(&names[..10]).await?;
    let served = first.while_running(world.address(&names[0])).await?;
    create(&names[10..20]).await?;
    eventually("writes are in flight", async || {
        ensure!(world.inventory().public_ips.len() > 10 && !world.sim.is_idle());
        Ok(())
    })
    .await?;
    first.signal(Signal::KILL)?;
    ensure!(!second.log()?.contains(STARTED), "both were leading");
    create(&names[20..]).await?;

    let mut addresses = BTreeSet::new();
    for name in &names {
        addresses.insert(second.while_running(world.address(name)).await?.to_string());
    }
    let made = world.inventory();
    ensure!(
        world.address(&names[0]).await? == served && addresses == made.public_ips.iter().cloned().collect(),
        "{made}"
    );
    ensure!(
        [&made.public_ips, &made.frontends, &made.rules, &made.probes].map(Vec::len) == [COUNT; 4],
        "{made}"
    );
    ensure!(
        addresses.len() == COUNT
            && addresses.iter().all(|address| made.security_rules.concat().contains(address))
    );

    let third = replica(&world, 9)?;
    third.logged("waiting to lead").await?;
    ensure!(second.terminate().await?.success());
    third.while_running(try_join_all(names.iter().map(|name| world.delete_service(name)))).await?;
    ensure!(world.inventory().is_empty(), "{}", world.inventory());
    Ok(())
}

#[tokio::test]
async fn nothing_is_written_without_both_leases() -> Result {
    let mut world = World::start().await?;
    // The right to the leader's Lease is apart, so that it can be taken away alone.
    let mut own_lease = rule("coordination.k8s.io", &["leases"], &["update", "get"]);
    own_lease.resource_names = Some(vec![LOCKER.into()]);
    let rights = [rule("", &["*"], &["*"]), rule("discovery.k8s.io", &["*"], &["*"]), own_lease];
    world.controller_manager_account = world.plane.service_account("kube-system", "apart", &rights).await?;
    let leading = [rule("coordination.k8s.io", &["leases"], &["get", "create", "update"])];
    world.plane.grant(&world.controller_manager_account, "leading", &leading).await?;

    let spec = json!({ "holderIdentity": "aks", "leaseDurationSeconds": 900, "renewTime": format!("{:.6}", Timestamp::now()) });
    let locker = json!({ "metadata": { "namespace": "kube-system", "name": LOCKER }, "spec": spec });
    world.plane.create::<Lease>(&from_value(locker)?).await?;
    let manager = replica(&world, 9)?;
    world.plane.create(&load_balancer("web", 80)).await?;
    manager.logged("aks holds Lease kube-system/aks-managed-resource-locker").await?;
    ensure!(world.sim.writes() == 0 && holder(&world, LOCKER).await? == "aks");

    // Once it is free, we hold it for as long as an operation runs, and give it back afterwards.
    world.sim.configure(|settings| settings.latencies = Latencies::Every(Duration::from_secs(3)));
    let release = Patch::Merge(json!({ "spec": { "holderIdentity": "" } }));
    leases(&world).patch(LOCKER, &PatchParams::default(), &release).await?;
    let mut unlocked_writes = 0;
    eventually("the first operations have ended", async || {
        let (was_busy, writes) = (!world.sim.is_idle(), world.sim.writes());
        let is_free = holder(&world, LOCKER).await?.is_empty();
        unlocked_writes +=
            usize::from(was_busy && is_free && !world.sim.is_idle() && writes == world.sim.writes());
        ensure!(world.sim.polls() > 0 && world.sim.writes() > 1 && !world.inventory().rules.is_empty());
        world.sim.configure(|settings| settings.latencies = Latencies::Instant);
        ensure!(is_free && world.sim.is_idle());
        Ok(())
    })
    .await?;
    ensure!(unlocked_writes == 0);
    manager.while_running(world.address("web")).await?;

    // A leader that keeps repeating a refused write loses the right to renew.
    let refused = world.sim.inject(Fault::precondition_failed().writes());
    world.plane.create(&load_balancer("late", 80)).await?;
    eventually("a write was refused", async || (refused.fired() > 0).then_some(()).context("none was"))
        .await?;
    world.plane.kubectl(&["delete", "clusterrolebinding", "leading"]).await?;
    ensure!(
        manager.exited().await?.code() == Some(1)
            && manager.log()?.contains("could not be renewed within 8s")
    );
    let renewed = leases(&world).get(LEADER).await?.spec.and_then(|spec| spec.renew_time).map(|time| time.0);
    let last_write =
        world.sim.calls().iter().rfind(|call| call.is_write()).map(|call| call.time).unwrap_or_default();
    let last_write = Timestamp::now() - (world.sim.elapsed() - last_write);
    ensure!(
        renewed.is_some_and(|renewed| last_write < renewed + Duration::from_secs(9)),
        "it wrote after its Lease ended"
    );
    Ok(())
}

#[tokio::test]
async fn a_leader_that_is_stopped_during_an_operation_leaves_the_locker_to_its_successor() -> Result {
    let world = World::start().await?;
    world.sim.configure(|settings| settings.latencies = Latencies::Every(Duration::from_secs(5)));
    let first = replica(&world, 9)?;
    world.plane.create(&load_balancer("web", 80)).await?;
    let running =
        eventually("an operation runs", async || (!world.sim.is_idle()).then_some(()).context("none does"));
    first.while_running(running).await?;
    ensure!(first.terminate().await?.success());
    ensure!(holder(&world, LEADER).await?.is_empty() && holder(&world, LOCKER).await? == LEADER);

    world.sim.configure(|settings| settings.latencies = Latencies::Instant);
    let second = replica(&world, 9)?;
    second.while_running(world.address("web")).await?;
    eventually("the release", async || {
        holder(&world, LOCKER).await?.is_empty().then_some(()).context("it is held")
    })
    .await
}
