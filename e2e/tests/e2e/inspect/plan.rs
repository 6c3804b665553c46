//! `lazuli plan` and `lazuli status`.

use std::{collections::BTreeSet, fs::File};

use lazuli_azure_sim::Fault;
use lazuli_e2e::{Said, World, annotated, internal, load_balancer};
use lazuli_testbed::{Context, Result, ensure, eventually};
use serde_json::json;

use super::{abandon, kubectl, run, serve};

const ROUTES: [&str; 2] = ["--configure-cloud-routes=true", "--cluster-cidr=10.244.0.0/16"];

#[tokio::test]
async fn a_plan_names_what_the_controller_then_writes() -> Result {
    let world = World::start().await?;
    world.declare_go_provider(&ROUTES).await?;
    kubectl(
        &world,
        r#"patch node solo --patch={"spec":{"podCIDR":"10.244.7.0/24","podCIDRs":["10.244.7.0/24"]}}"#,
    )
    .await?;
    world.plane.create(&load_balancer("web", 80)).await?;
    world.plane.create(&internal(load_balancer("db", 5432))).await?;

    let said = run(&world, "plan").await?.exited(2)?;
    let said =
        said.saying(&["routes on", "+ routes/solo____102447024", "+ frontendPort: 5432", "(new address)"])?;
    assert!(!said.stdout.contains("240.0.0.") && !said.stdout.contains('\u{1b}'), "{said}");
    let plan = run(&world, "plan -o json").await?.exited(2)?.json()?;
    assert_eq!(world.sim.writes(), 0);
    run(&world, "status").await?.exited(0)?.saying(&["Waiting for a controller to take it on"])?;

    let manager = world.controller_manager(&ROUTES)?;
    let is_done = async || run(&world, "plan").await?.exited(0)?.saying(&["No changes"]);
    manager.while_running(eventually("the plan is empty", is_done)).await?;
    let changes = plan["changes"].as_array().into_iter().flatten();
    let planned: BTreeSet<_> =
        changes.filter_map(|it| it["resource"].as_str()).map(str::to_lowercase).collect();
    let calls = world.sim.calls();
    assert_eq!(
        planned,
        calls.iter().filter(|call| call.is_write()).map(|call| call.path.to_lowercase()).collect()
    );

    let address = world.address("web").await?;
    let status = run(&world, "status -o json").await?.exited(0)?.json()?;
    let web = &status["services"][1];
    assert_eq!((&web["state"], &web["addresses"]), (&json!("Ready"), &json!([address])), "{status}");
    assert!(web["loadBalancer"].as_str().is_some_and(|id| id.ends_with("/kubernetes")));
    run(&world, "status").await?.saying(&[
        "routes",
        "1/1000",
        "Orphans: none",
        "Nodes in retirement: none",
    ])?;

    // Only the controller knows of a refused write.
    world.sim.inject(Fault::forbidden().writes());
    world.plane.create(&load_balancer("late", 81)).await?;
    let tells =
        async || run(&world, "status").await?.exited(0)?.saying(&["Failing", "publicIPAddresses/write"]);
    eventually("the refusal is shown", tells).await.map(drop)
}

#[tokio::test]
async fn what_cannot_be_read_or_served_is_never_no_change() -> Result {
    let mut world = World::start().await?;
    run(&world, "plan").await?.exited(0)?.saying(&["assuming --cluster-name=kubernetes"])?;
    for path in ["loadBalancers", "publicIPAddresses"] {
        let fault = world.sim.inject(Fault::forbidden().path(path));
        assert_eq!(run(&world, "plan").await?.exited(1)?.saying(&["AuthorizationFailed"])?.stdout, "");
        fault.lift();
    }
    serve(&world, &["web"]).await?;
    // Machines are read only for Nodes that are not in the pool yet.
    world.register(&[world.cluster.add_vm("late")?]).await?;
    world.register(&world.cluster.add_scale_set("more", 1)?).await?;
    for path in ["networkSecurityGroups", "virtualMachineScaleSets", "networkInterfaces"] {
        let fault = world.sim.inject(Fault::forbidden().path(path));
        run(&world, "plan").await?.exited(1)?.saying(&["AuthorizationFailed"])?;
        fault.lift();
    }
    run(&world, "plan --cluster-name=other")
        .await?
        .exited(1)?
        .saying(&["Service default/web: AddressNotFound"])?;
    run(&world, "plan --no-such-flag").await?.exited(1)?;

    let hostile =
        annotated(load_balancer("bad", 81), "azure-load-balancer-tcp-idle-timeout", "\u{1b}[2J\u{202e}");
    world.plane.create(&hostile).await?;
    for line in ["plan", "plan -o json", "status", "doctor"] {
        let said = run(&world, line).await?.saying(&["default/bad", "tcp-idle-timeout"])?;
        ensure!(!said.to_string().contains(['\u{1b}', '\u{202e}']), "{said:?}");
    }

    let address = world.address("web").await?.to_string();
    world.config["resourceGroup"] = "mistyped".into();
    run(&world, "plan").await?.exited(1)?.saying(&["mistyped does not exist"])?;
    run(&world, "status").await?.exited(1)?.saying(&[&address, "Unknown", "Orphans: unknown"])?;
    world.lazuli(&["status"]).await?.exited(1)?.saying(&[&address, "--cloud-config"])?;
    assert_eq!(world.sim.writes(), 0);
    Ok(())
}

#[tokio::test]
async fn an_edit_is_planned_and_not_applied() -> Result {
    let world = World::start().await?;
    serve(&world, &["web", "old"]).await?;
    abandon(&world, "old").await?;
    let (live, address) = (world.services().get("web").await?, world.address("web").await?);
    let plan = async |manifest: &str| {
        let file = File::open(world.plane.folder().write("edit.yaml", manifest)?)?;
        Said::by(world.lazuli_command(&["plan", "--cloud-config=azure.json", "-f", "-"])?.stdin(file)).await
    };
    let service = |metadata: &str, spec: &str| {
        format!("apiVersion: v1\nkind: Service\nmetadata: {{{metadata}}}\nspec: {{{spec}}}\n")
    };
    let web = |spec| service("name: web", spec);

    plan(&kubectl(&world, "get services -o json").await?)
        .await?
        .exited(0)?
        .saying(&["left by default/old"])?;
    // A port keeps its node port under a new name, so its probe does not change.
    plan(&web("type: LoadBalancer, ports: [{name: http, port: 80}]")).await?.exited(0)?;
    let added = web("type: LoadBalancer, ports: [{name: a, port: 80}, {name: b, port: 443}]");
    plan(&added).await?.exited(2)?.saying(&[
        "-TCP-443",
        "node ports shown as 1",
        "No Service loses an address",
    ])?;
    let lost = format!("! Service default/web: {address} -> <none>");
    plan(&web("ports: [{port: 80}]")).await?.exited(2)?.saying(&[&lost, "- publicIPAddresses/"])?;

    let new = service("name: new, namespace: shop", "type: LoadBalancer, ports: [{port: 80}]");
    plan(&new).await?.exited(1)?.saying(&["\"shop\" not found"])?;
    let chart = format!("apiVersion: v1\nkind: Namespace\nmetadata: {{name: shop}}\n---\n{new}");
    let first = plan(&chart).await?.exited(2)?.saying(&["for: shop/new"])?;
    assert_eq!(first.stdout, plan(&chart).await?.stdout);

    plan(&web("type: LoadBalancer, ports: [{port: 80}], loadBalancerSourceRange: []"))
        .await?
        .exited(1)?
        .saying(&["unknown field"])?;
    plan(&web("type: LoadBalancer, ports: [{port: 70000}]")).await?.exited(1)?.saying(&["70000"])?;
    kubectl(&world, "create namespace lazuli-system").await?;
    world.plane.folder().write("edit.yaml", &added)?;
    run(&world, "plan -f edit.yaml -n lazuli-system")
        .await?
        .exited(2)?
        .saying(&["for: lazuli-system/web"])?;
    plan("").await?.exited(1)?.saying(&["no Service"])?;
    assert_eq!((world.services().get("web").await?, world.sim.writes()), (live, 0));
    ensure!(!kubectl(&world, "get services -A").await?.contains("plan-"));
    Ok(())
}

#[tokio::test]
async fn the_configuration_comes_from_the_providers_secret_unless_that_would_leak_a_token() -> Result {
    let mut world = World::start().await?;
    world
        .declare_go_provider(&[
            "--cloud-config-secret-name=azure",
            "--cluster-name=shop",
            "--controllers=service",
        ])
        .await?;
    let store = async |world: &World| {
        let file = world.write_config()?;
        let source = format!("--from-file=cloud-config={}", file.to_str().context("an odd path")?);
        kubectl(world, "-n kube-system delete secret azure --ignore-not-found").await?;
        world.plane.kubectl(&["-n", "kube-system", "create", "secret", "generic", "azure", &source]).await
    };
    store(&world).await?;
    world.lazuli(&["plan"]).await?.exited(0)?.saying(&["cluster name shop, routes off"])?;
    world.config["useManagedIdentityExtension"] = true.into();
    store(&world).await?;
    world.sim.clear_calls();
    world.lazuli(&["plan"]).await?.exited(1)?.saying(&["a credential from this machine"])?;
    assert!(world.sim.calls().is_empty());
    Ok(())
}
