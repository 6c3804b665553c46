use kube::ResourceExt;
use lazuli_azure_sim::SimNode;
use lazuli_testbed::{Readiness, Result, ensure};

use crate::{World, is_about};

const BOTH: &[&str] = &["out-of-service", "shutdown"];
const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown:NoSchedule";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service:NoExecute";

async fn power(world: &World, machines: &[SimNode], state: &str, taints: &[&str]) -> Result {
    for machine in machines {
        world.sim.set_power_state(&machine.vm_id, state)?;
    }
    for machine in machines {
        world.tainted(&machine.name, taints).await?;
    }
    Ok(())
}

#[tokio::test]
async fn taints_follow_the_power_state_of_each_kind() -> Result {
    let world = World::start().await?;
    let _running = world.run_lifecycle().await?;
    let mut machines = world.four_kinds("k8s-rg")?;
    machines.extend(world.cluster.grow_scale_set("k8s-rg-pool", 2)?);
    world.register(&machines, Readiness::Ready).await?;

    // Two machines are read singly, and more are listed.
    for machines in [&machines[..3], &machines[3..4], &machines] {
        world.set_readiness(machines, Readiness::Unknown).await?;
        power(&world, machines, "deallocating", &["shutdown"]).await?;
        power(&world, machines, "deallocated", BOTH).await?;
        power(&world, machines, "running", &[]).await?;
        power(&world, machines, "stopped", BOTH).await?;
        world.set_readiness(machines, Readiness::Ready).await?;
        power(&world, machines, "running", &[]).await?;
    }
    ensure!(world.nodes.get(&machines[0].name).await?.annotations().is_empty());
    world.event(&machines[0].name, "MachineShutDown").await?;

    // A machine shows as stopped for a moment while it starts.
    let starting = &machines[3];
    world.sim.set_provisioning_state(&starting.vm_id, "Updating")?;
    world.sim.set_power_state(&starting.vm_id, "stopped")?;
    world.plane.set_readiness(&starting.name, Readiness::Unknown).await?;
    world.reads(3, is_about(starting)).await?;
    world.tainted(&starting.name, &[]).await
}

#[tokio::test]
async fn only_our_taints_and_the_go_providers_are_lifted_even_after_a_restart() -> Result {
    let world = World::start().await?;
    let machines = world.four_kinds("k8s-rg")?;
    world.register(&machines, Readiness::Unknown).await?;
    let valued = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
    let cases: [(&[&str], &[&str], &[&str]); 4] = [
        (&["gpu:NoSchedule"], &["gpu", "out-of-service", "shutdown"], &["gpu"]),
        (&[OUT_OF_SERVICE], BOTH, &["out-of-service"]),
        (&[valued], &["out-of-service=nodeshutdown", "shutdown"], &["out-of-service=nodeshutdown"]),
        (&[SHUTDOWN, OUT_OF_SERVICE], BOTH, &[]),
    ];
    for (machine, (before, ..)) in machines.iter().zip(cases) {
        world.sim.set_power_state(&machine.vm_id, "deallocated")?;
        world.plane.kubectl(&[&["taint", "node", &machine.name], before].concat()).await?;
    }
    let running = world.run_lifecycle().await?;
    for (machine, (_, while_off, _)) in machines.iter().zip(cases) {
        world.tainted(&machine.name, while_off).await?;
    }
    drop(running);

    world.set_readiness(&machines, Readiness::Ready).await?;
    world.sim.clear_calls();
    let _running = world.run_lifecycle().await?;
    for (machine, (.., after)) in machines.iter().zip(cases) {
        world.tainted(&machine.name, after).await?;
    }
    ensure!(world.sim.reads() == 0, "Ready Nodes cost nothing");
    Ok(())
}
