//! Each `lazuli` command, on a cluster that the controller manager built.

use std::{fs, process::Stdio, time::Duration};

use k8s_openapi::api::core::v1::Service;
use kube::{ResourceExt, api::Patch};
use lazuli_e2e::World;
use lazuli_node_lifecycle::retirement;
use lazuli_testbed::{Context, Result, ensure};
use serde_json::json;
use tokio::{process::Command, time::timeout};

use super::{
    Contender, Row,
    rig::{self, LIMIT, ONE_SECOND, Stopwatch, concurrently, pace},
    services::{provision, spread_out},
};

const CLUSTER: &str = "--cloud-config=azure.json --cluster-name=kubernetes";

pub(super) async fn all(contender: &Contender, nodes: usize, count: u16) -> Result<Vec<Row>> {
    let (mut world, services) = spread_out(nodes, count).await?;
    contender.start(&world, &[])?.prepare(&world, provision(&world, &services)).await?;
    world.plane.start_controllers(&["garbagecollector", "namespace"]).await?;
    pace(&world, ONE_SECOND);

    let install = format!(
        "{CLUSTER} --image=registry.example/lazuli --components=cloud-controller-manager,cloud-node-manager,node-retirer"
    );
    let mut rows = Vec::new();
    let mut measure = async |command: &str, flags: &str, says: &str| {
        rig::refill(&world).await;
        let name = format!("{nodes} nodes, {count} Services: `lazuli {command}`");
        let words: Vec<_> = command.split(' ').chain(flags.split(' ')).collect();
        time(contender, &world, &name, &words, says).await.context(name).map(|row| rows.push(row))
    };
    measure("plan", CLUSTER, "").await?;
    measure("status", CLUSTER, &format!("service-{}", count - 1)).await?;
    measure("doctor", CLUSTER, "").await?;

    let tenth = services.get(..usize::from(count / 10)).context("there are too few Services")?;
    concurrently(tenth, async |service| abandon(&world, service).await).await?;
    measure("gc --dry-run", CLUSTER, "default/service-0").await?;
    measure("gc", &format!("{CLUSTER} --silent"), "released").await?;

    measure("install", &install, "cloud-controller-manager").await?;
    measure("node retire --dry-run", "second000000", "second/virtualMachines/0").await?;
    let account = world.plane.service_account("kube-system", "retirer", &retirement::cluster_rules()).await?;
    let retirer = world.retirer(&account, &[])?;
    measure("node retire", "second000000", "is retired").await?;
    drop(retirer);

    measure("uninstall --dry-run", "--load-balancers=delete", "cloud-controller-manager").await?;
    measure("uninstall --load-balancers=delete", "--silent --timeout=30m", "").await?;
    ensure!(world.inventory().is_empty(), "Azure still has:\n{}", world.inventory());
    Ok(rows)
}

/// Deletes a Service while no controller runs, which leaves its resources as orphans.
async fn abandon(world: &World, service: &Service) -> Result {
    let (name, patch) = (service.name_any(), Patch::Merge(json!({ "metadata": { "finalizers": null } })));
    world.services().patch(&name, &Default::default(), &patch).await?;
    Ok(world.services().delete(&name, &Default::default()).await.map(drop)?)
}

/// Runs a command under GNU time, which learns the peak memory of a process that has ended. The command
/// must exit with 0, which for `plan` means no change, and print `says`.
async fn time(contender: &Contender, world: &World, name: &str, words: &[&str], says: &str) -> Result<Row> {
    let (lazuli, usage) =
        (world.lazuli_command(words)?.into_std(), world.plane.folder().path().join("usage"));
    let mut timed = Command::new("/usr/bin/time");
    timed.args(["--format=%M %U %S", "--output"]).arg(&usage).arg(lazuli.get_program()).args(words);
    timed.env_clear().envs(lazuli.get_envs().filter_map(|(name, value)| Some((name, value?))));
    timed.current_dir(world.plane.folder().path()).stdin(Stdio::null()).kill_on_drop(true);

    let stopwatch = Stopwatch::start(world);
    let output = timeout(LIMIT, timed.output()).await??;
    let time = stopwatch.started.elapsed();
    contender.log_calls(world, name, stopwatch.azure)?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success() && said.contains(says), "expected {says:?} ({}):\n{said}", output.status);

    let usage =
        fs::read_to_string(usage)?.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let &[kibibytes, user, system] = usage.first_chunk().context("time printed too little")?;
    Ok(rig::row(
        world,
        name,
        contender.name,
        time,
        (kibibytes as u64 * 1024, Duration::from_secs_f64(user + system)),
    ))
}
