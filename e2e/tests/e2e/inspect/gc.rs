//! `lazuli gc`, and the ways to misuse it.

use lazuli_azure_sim::Fault;
use lazuli_e2e::{World, load_balancer};
use lazuli_testbed::{Context, Result, Signal, eventually};

use super::{abandon, kubectl, run, serve};
use crate::install::interrupt_while_writing;

#[tokio::test]
async fn only_confirmed_orphans_are_released() -> Result {
    let world = World::start().await?;
    serve(&world, &["a", "b", "c", "d", "x", "y", "z"]).await?;
    run(&world, "gc").await?.exited(0)?.saying(&["No orphans"])?;
    let (x, before) = (world.address("x").await?.to_string(), world.inventory());
    for name in ["x", "y", "z"] {
        abandon(&world, name).await?;
    }
    run(&world, "gc --dry-run")
        .await?
        .exited(0)?
        .saying(&[&format!("{x}, left by default/x"), "loadBalancingRules"])?;
    run(&world, "gc").await?.exited(1)?.saying(&["no terminal", "--silent"])?;
    run(&world, "gc --silent default/a").await?.exited(1)?.saying(&["no orphan"])?;
    assert_eq!(world.sim.writes(), 0);

    let log = interrupt_while_writing(&world, "gc --silent --cloud-config=azure.json", Signal::TERM).await?;
    assert!(log.contains(&format!("not released {x}")), "{log}");

    run(&world, &format!("gc --silent {x}")).await?.exited(0)?.saying(&[&format!("released {x}")])?;
    let lease = kubectl(&world, "get -n kube-system lease aks-managed-resource-locker -o json").await?;
    assert!(!lease.contains("used-by-lazuli"), "{lease}");
    let after = world.inventory();
    assert_eq!((after.public_ips.len(), after.rules.len()), (6, 6));
    assert!(
        before.to_string().contains(&x) && !after.to_string().split([' ', ',', '\n']).any(|word| word == x)
    );

    let fault = world.sim.inject(Fault::forbidden().method("DELETE"));
    run(&world, "gc --silent default/y")
        .await?
        .exited(1)?
        .saying(&["not released", "publicIPAddresses/delete"])?;
    fault.lift();
    let outcome = run(&world, "gc --silent -o json").await?.exited(0)?.json()?;
    assert_eq!(outcome["released"].as_array().map(Vec::len), Some(2), "{outcome}");
    assert_eq!(world.inventory().public_ips.len(), 4);
    run(&world, "plan").await?.exited(0).map(drop)
}

#[tokio::test]
async fn an_emptied_or_another_cluster_releases_nothing() -> Result {
    let world = World::start().await?;
    serve(&world, &["web", "api"]).await?;
    abandon(&world, "web").await?;
    abandon(&world, "api").await?;
    run(&world, "gc --silent")
        .await?
        .exited(1)?
        .saying(&["2 orphans and only 0 live Services", "--force"])?;

    // Another cluster in the same resource group, with a Service of a name that this one's tags have.
    world.plane.create(&load_balancer("web", 80)).await?;
    let served = r#"--patch={"status":{"loadBalancer":{"ingress":[{"ip":"203.0.113.9"}]}}}"#;
    kubectl(&world, &format!("patch service web --subresource=status {served}")).await?;
    run(&world, "gc --silent --force").await?.exited(1)?.saying(&["OtherCluster", "default/web"])?;
    kubectl(&world, "delete service web").await?;

    world.declare_go_provider(&["--cluster-name=other", "--configure-cloud-routes=false"]).await?;
    run(&world, "gc --silent --force --cluster-name=kubernetes")
        .await?
        .exited(1)?
        .saying(&["is called other"])?;
    kubectl(&world, "-n kube-system delete deployment cloud-controller-manager").await?;

    kubectl(&world, "delete nodes --all").await?;
    let subscription = world.config["subscriptionId"].as_str().context("there is no subscription")?;
    let group = format!("/subscriptions/{subscription}/resourceGroups/elsewhere");
    let elsewhere = format!("azure://{group}/providers/Microsoft.Compute/virtualMachines/vm");
    world.plane.create(&lazuli_testbed::node("vm", Some(&elsewhere), &[])).await?;
    kubectl(&world, "label node vm kubernetes.azure.com/resource-group=elsewhere").await?;
    run(&world, "gc --silent --force").await?.exited(1)?.saying(&["no Node runs in"])?;
    assert_eq!(world.sim.writes(), 0);

    kubectl(&world, "delete nodes --all").await?;
    world.register(world.machines.all()).await?;
    run(&world, "gc --silent --force").await?.exited(0)?;
    assert!(world.inventory().is_empty(), "{}", world.inventory());
    Ok(())
}

/// util-linux's `script` gives the command a terminal.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn what_changes_at_the_prompt_or_during_the_release_is_not_released() -> Result {
    use std::process::Stdio;

    use tokio::io::AsyncWriteExt;

    let world = World::start().await?;
    serve(&world, &["a", "b", "c", "d", "back", "gone", "later", "meanwhile"]).await?;
    abandon(&world, "back").await?;
    abandon(&world, "gone").await?;
    abandon(&world, "meanwhile").await?;
    let (lazuli, screen) = (world.lazuli_command(&[])?, world.plane.folder().path().join("screen"));
    let lazuli = lazuli.as_std();
    let line = format!("'{}' gc --cloud-config=azure.json", lazuli.get_program().display());
    let mut script = tokio::process::Command::new("/usr/bin/script");
    script
        .args(["--quiet", "--return", "--flush", "--command", &line])
        .arg(&screen)
        .current_dir(world.plane.folder().path());
    script.env_clear().envs(lazuli.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut script = script.stdin(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true).spawn()?;
    let shows = async |text: &str| {
        let seen = tokio::fs::read_to_string(&screen).await?;
        lazuli_testbed::ensure!(seen.contains(text), "{seen}");
        Ok(())
    };
    eventually("it asks", async || shows("[y/N]").await).await?;

    world.plane.create(&load_balancer("back", 80)).await?;
    abandon(&world, "later").await?;
    let busy = world.sim.inject(Fault::internal_error().writes());
    script.stdin.as_mut().context("no pipe")?.write_all(b"y\n").await?;
    eventually("it writes", async || (busy.fired() > 0).then_some(()).context("it has not")).await?;
    world.plane.create(&load_balancer("meanwhile", 80)).await?;
    busy.lift();
    eventually("it ends", async || shows("is no orphan now").await).await?;
    let owners: Vec<_> =
        world.sim.list("publicIPAddresses").iter().map(|ip| ip["tags"].to_string()).collect();
    assert_eq!(owners.len(), 7, "{owners:?}");
    assert!(!owners.concat().contains("default/gone"));
    Ok(())
}
