//! An uninstall is refused, fails twice and says why, and then succeeds.

use lazuli_azure_sim::Fault;
use lazuli_e2e::load_balancer;
use lazuli_testbed::{Context, Result, ensure};

use crate::stage::{Stage, say, show};

const MANAGER: &str = "cloud-controller-manager";
const DELETE: &str = "uninstall --load-balancers=delete --silent";

pub(crate) async fn tell(stage: &mut Stage) -> Result {
    let _machinery = stage.world.start_machinery().await?;
    let install = "install --cluster-name kubernetes --components cloud-controller-manager \
                   --cloud-config azure.json --image registry.example/lazuli";
    lazuli(stage, install, 0, &[]).await?;

    say("Starting the controller manager with its pod's arguments and token, and creating a Service.");
    let world = &stage.world;
    let manager = world.run_installed(MANAGER, world.machines.all().next().context("no machine")?).await?;
    world.plane.create(&load_balancer("web", 80)).await?;
    let address = manager.while_running(world.address("web")).await?.to_string();

    say("It will not guess what is to become of that address.");
    lazuli(stage, "uninstall --silent", 1, &[&address]).await?;

    say("Azure refuses to delete the public IP. All else is released, and the command fails.");
    let refusal = world.sim.inject(Fault::forbidden().method("DELETE").path("publicIPAddresses"));
    world
        .stopping(
            MANAGER,
            &manager,
            lazuli(stage, DELETE, 1, &["AuthorizationFailed", "removed    Azure", "remains    Azure"]),
        )
        .await?;
    ensure!(world.inventory().public_ips == [address] && world.inventory().rules.is_empty());
    refusal.lift();

    say("The permission is granted, but now the API server is away.");
    stage.world.plane.stop_api_server();
    lazuli(stage, DELETE, 1, &["API server"]).await?;
    stage.world.plane.restart_api_server().await?;

    say("It is back, and the same command finishes the job.");
    lazuli(stage, DELETE, 0, &["Lazuli is uninstalled"]).await?;
    stage.kubectl(&["get", "service", "web"]).await?;
    let left = stage.world.plane.kubectl(&["get", "namespaces,clusterroles", "--output=name"]).await?;
    ensure!(!left.contains("lazuli"), "something is left in Kubernetes");
    say("Azure has:");
    show(stage.world.inventory());
    ensure!(stage.world.inventory().is_empty(), "something is left in Azure");
    // `--keep` hands the user a cluster that serves.
    stage.keep(stage.world.controller_manager(&[])?);
    Ok(())
}

async fn lazuli(stage: &Stage, line: &str, code: i32, texts: &[&str]) -> Result {
    let said =
        stage.lazuli(&line.split_whitespace().collect::<Vec<_>>()).await?.exited(code)?.saying(texts)?;
    ensure!(code == 0 || !said.stderr.contains("uninstalled"), "a failure came with a success line");
    Ok(())
}
