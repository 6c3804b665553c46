//! `lazuli install`, and each binary with the arguments and the account that it is given.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use kube::{Api, Config, api::Patch, config::Kubeconfig};
use lazuli_azure_sim::Fault;
use lazuli_e2e::{Running, Said, World, load_balancer};
use lazuli_testbed::{Context, Process, Result, Signal, ensure, eventually};
use serde_json::{Value, json};

pub(crate) const ALL: &str =
    "--components=cloud-controller-manager,cloud-node-manager,node-retirer,service-proxy";

/// The controller manager of the Go provider's Helm chart, or with another image, Lazuli under that chart.
pub(crate) async fn chart(world: &World, image: &str, arguments: &[&str]) -> Result {
    let labels = json!({ "component": "cloud-controller-manager" });
    let container =
        json!({ "name": "main", "image": image, "command": ["cloud-controller-manager"], "args": arguments });
    let deployment: Deployment = serde_json::from_value(json!({
        "metadata": {
            "namespace": "kube-system", "name": "cloud-controller-manager",
            "labels": { "app.kubernetes.io/managed-by": "Helm" },
            "annotations": { "meta.helm.sh/release-name": "azure" },
        },
        "spec": {
            "selector": { "matchLabels": labels },
            "template": { "metadata": { "labels": labels }, "spec": { "containers": [container] } },
        },
    }))?;
    world.plane.create(&deployment).await.map(drop)
}

pub(crate) async fn kubectl(world: &World, line: &str) -> Result<String> {
    world.plane.kubectl(&line.split_whitespace().collect::<Vec<_>>()).await
}

/// Stops a command during its first write to Azure, for which it must hold the Lease that is shared with AKS,
/// and keep it, as the operation may go on. Returns what it printed.
pub(crate) async fn interrupt_while_writing(world: &World, line: &str, signal: Signal) -> Result<String> {
    let lease = "get -n kube-system lease aks-managed-resource-locker -o jsonpath={.spec.holderIdentity}{.metadata.annotations}";
    let stall = world.sim.inject(Fault::delay(Duration::from_secs(3600)).writes());
    let command = Process::start(world.lazuli_command(&line.split(' ').collect::<Vec<_>>())?.as_std_mut())?;
    let writes = async || (stall.fired() > 0).then_some(()).context("it has not");
    command.while_running(eventually("it writes", writes)).await?;
    let during = kubectl(world, lease).await?;
    command.signal(signal)?;
    let (code, log) = (command.exited().await?.code(), command.log()?);
    stall.lift();
    let after = kubectl(world, lease).await?;
    ensure!(
        during.starts_with("cloud-controller-manager")
            && during.contains("used-by-lazuli")
            && after == during,
        "the Lease was held by {during:?}, then {after:?}:\n{log}"
    );
    ensure!(code == Some(1) && log.contains("interrupted"), "{log}");
    Ok(log)
}

/// Passes the probes of its pod, and has been refused nothing.
pub(crate) async fn is_well(world: &World, binary: &Running) -> Result {
    for path in ["/healthz", "/readyz"] {
        let probe =
            format!("--server=https://{} --insecure-skip-tls-verify get --raw={path}", binary.address());
        binary.while_running(eventually(path, async || kubectl(world, &probe).await)).await?;
    }
    let log = binary.log()?;
    ensure!(!log.to_lowercase().contains("forbidden"), "{log}");
    Ok(())
}

#[tokio::test]
async fn every_binary_does_its_job_as_it_is_installed() -> Result {
    let mut world = World::start().await?;
    let _machinery = world.start_machinery().await?;
    let joining = world.cluster.add_vm("joining")?;
    world.register_uninitialised(&joining).await?;
    let network = "--cluster-cidr=10.244.0.0/16 --allocate-node-cidrs --configure-cloud-routes";
    let line = format!("install --cluster-name=kubernetes --cloud-config=azure.json {ALL} {network} --wait");
    let said =
        world.lazuli_line(&line).await?.exited(0)?.saying(&["cloud-node-manager is ready", "Lazuli runs"])?;
    assert!(said.stdout.lines().all(|line| line.ends_with(" created")), "{said}");

    let node_manager = world.run_installed("cloud-node-manager", &joining).await?;
    node_manager.while_running(world.initialised(&joining)).await?;

    let manager = world.run_installed("cloud-controller-manager", &joining).await?;
    world.plane.create(&load_balancer("web", 80)).await?;
    manager.while_running(world.address("web")).await?;
    let routed = eventually("the new Node has a route", async || {
        let node = json!(Api::<Node>::all(world.plane.client()).get(&joining.name).await?);
        ensure!(node["status"]["conditions"].to_string().contains("RouteCreated"), "{node}");
        Ok(())
    });
    manager.while_running(routed).await?;

    let proxy = world.run_installed("service-proxy", &joining).await?;
    is_well(&world, &proxy).await?;
    let path = lazuli_e2e::proxy::proxy_path("web:80");
    let call = format!("--server=https://{} --insecure-skip-tls-verify get --raw={path}/", proxy.address());
    let answer = kubectl(&world, &call).await.err().context("web has no pod to answer")?;
    assert!(answer.to_string().contains("no endpoints available"), "{answer}");

    let retirer = world.run_installed("node-retirer", &joining).await?;
    let leaving = &world.machines.standalone[0];
    let spec = json!({ "apiVersion": "lazuli.io/v1alpha1", "kind": "NodeRetirement", "metadata": { "name": leaving.name }, "spec": {} });
    let file = world.plane.folder().write("retirement.json", spec.to_string())?;
    world.delete_service("web").await?;
    kubectl(&world, &format!("create --filename={}", file.display())).await?;
    retirer.while_running(world.node_gone(leaving)).await?;
    assert!(world.sim.get(&leaving.vm_id).is_none());
    for binary in [&manager, &node_manager, &retirer] {
        is_well(&world, binary).await?;
    }

    let token = world.kubeconfig_of(&world.pod_of("cloud-node-manager", &joining).await?).await?;
    let (own, other) = (&joining.name, &world.machines.uniform[0].name);
    kubectl(&world, &format!("taint node {own} dedicated=db:NoSchedule")).await?;
    for (line, refusal) in [
        (format!("annotate node {other} a=b"), "only the Node that its pod runs on"),
        (format!("label node {own} node-role.kubernetes.io/control-plane="), "only the labels"),
        (format!("taint node {own} dedicated-"), "only the uninitialized taint"),
        (format!(r#"patch node {own} --patch={{"spec":{{"unschedulable":true}}}}"#), "cordon or owners"),
    ] {
        let answer = kubectl(&world, &format!("{line} --kubeconfig={}", token.display())).await;
        let answer = answer.unwrap_or_else(|error| error.to_string());
        assert!(answer.contains(refusal), "{line}: {answer}");
    }
    let config = Config::from_custom_kubeconfig(Kubeconfig::read_from(token)?, &Default::default()).await?;
    let status = Patch::Merge(json!({ "status": { "addresses": [] } }));
    let answer = Api::<Node>::all(config.try_into()?).patch_status(other, &Default::default(), &status).await;
    assert!(answer.is_err_and(|error| error.to_string().contains("only the Node that its pod runs on")));

    // An upgrade with no flags keeps every choice, and restarts nothing.
    let again = world
        .lazuli_line("install --wait -o json")
        .await?
        .exited(0)?
        .saying(&["node-retirer is ready"])?
        .json()?;
    let outcomes = again["objects"].as_array().context("no objects")?;
    assert!(outcomes.iter().all(|object| object["outcome"] == "unchanged"), "{again:#}");
    Ok(())
}

#[tokio::test]
async fn it_takes_over_a_running_providers_settings_and_nothing_that_is_anothers() -> Result {
    let world = World::start().await?;
    let export = world.lazuli_line("install --cluster-name=shop --export --cloud-config=azure.json").await?;
    let export = export.exited(0)?.saying(&["create secret generic"])?;
    let secret = world.config["aadClientSecret"].as_str().context("the simulator's file has a secret")?;
    assert!(!export.stdout.contains("kind: Secret") && !export.to_string().contains(secret));
    world.lazuli_line("install").await?.exited(1)?.saying(&["--cluster-name: is not given"])?;

    let go = "mcr.microsoft.com/oss/kubernetes/azure-cloud-controller-manager:v1.34.3";
    let arguments = ["--cluster-name", "shop", "--cluster-cidr=10.244.0.0/16", "--secure-port=10268"];
    chart(&world, go, &arguments).await?;
    world
        .lazuli_line("install --cluster-name=other")
        .await?
        .exited(1)?
        .saying(&[r#"as "shop", not "other""#])?;
    world.lazuli_line("install -n kube-system").await?.exited(1)?.saying(&["from the Helm release azure"])?;
    assert_eq!(kubectl(&world, "get clusterroles -l app.kubernetes.io/part-of=lazuli -o name").await?, "");

    let late = world.lazuli_line("install --wait --timeout=1s").await?;
    late.exited(1)?.saying(&["shares the Lease", "cloud-controller-manager was not ready in time"])?;
    let get = "get -n lazuli-system deployment cloud-controller-manager -o jsonpath={.spec.template.spec.containers[0].args}";
    let arguments: Value = serde_json::from_str(&kubectl(&world, get).await?)?;
    for expected in ["--cluster-name=shop", "--configure-cloud-routes=true", "--allocate-node-cidrs=false"] {
        assert!(arguments.to_string().contains(expected), "{arguments}");
    }

    // What is exported is what the server accepts, with no field that it does not know.
    let export = world
        .lazuli_line(&format!("install -n gitops --cluster-name=shop --export {ALL}"))
        .await?
        .exited(0)?;
    let file = world.plane.folder().write("lazuli.yaml", export.stdout)?;
    kubectl(&world, &format!("apply --server-side --validate=strict --filename={}", file.display())).await?;
    Ok(())
}

#[tokio::test]
async fn the_command_keeps_the_habits_of_kubectl() -> Result {
    let world = World::start().await?;
    for line in ["--context=nowhere uninstall --dry-run", "uninstall --dry-run --context nowhere"] {
        world.lazuli_line(line).await?.exited(1)?.saying(&["nowhere", "--kubeconfig"])?;
    }
    let files = format!("missing.yaml:{}", world.plane.kubeconfig().display());
    Said::by(world.lazuli_command(&["uninstall", "--dry-run"])?.env("KUBECONFIG", files)).await?.exited(0)?;

    for (no_color, is_coloured) in [("", true), ("1", false)] {
        let mut export = world.lazuli_command(&["install", "--cluster-name=shop", "--export"])?;
        let said = Said::by(export.env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color)).await?.exited(0)?;
        assert_eq!(
            (said.stderr.contains('\u{1b}'), said.stdout.contains('\u{1b}')),
            (is_coloured, false),
            "{said}"
        );
    }
    world.lazuli_line("completion bash").await?.exited(0)?.saying(&["--load-balancers"]).map(drop)
}
