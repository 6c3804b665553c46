//! `lazuli uninstall`: exit code 0 means that all of the install was seen to be gone, and nothing else was touched.

use std::{collections::BTreeSet, time::Duration};

use kube::ResourceExt;
use lazuli_azure_sim::Fault;
use lazuli_e2e::{Machinery, Running, Said, World, internal, load_balancer};
use lazuli_testbed::{Context, Kubelet, Process, Result, Signal, ensure, eventually, rule};
use serde_json::json;

use crate::install::{ALL, chart, interrupt_while_writing, is_well, kubectl};

const MANAGER: &str = "cloud-controller-manager";
const DELETE: &str = "uninstall --silent --load-balancers=delete";
const SUCCESS: &str = "Lazuli is uninstalled";

/// An install whose controller manager serves the Services `web` and `db`.
async fn serving(flags: &str) -> Result<(World, Machinery, Running)> {
    let mut world = World::start().await?;
    let machinery = world.start_machinery().await?;
    world.lazuli_line(&format!("install --cluster-name=kubernetes {flags}")).await?.exited(0)?;
    let manager = world.run_installed(MANAGER, &world.machines.uniform[0]).await?;
    for service in [load_balancer("web", 80), internal(load_balancer("db", 5432))] {
        world.plane.create(&service).await?;
        manager.while_running(world.address(&service.name_any())).await?;
    }
    for balancer in ["kubernetes", "kubernetes-internal"] {
        world.joined(&world.machines.all().collect::<Vec<_>>(), balancer).await?;
    }
    Ok((world, machinery, manager))
}

/// Every object that has Lazuli in its name or its labels.
async fn traces(world: &World) -> Result<Vec<String>> {
    let kinds = "namespaces,clusterroles,clusterrolebindings,roles,rolebindings,deployments,daemonsets,pods,secrets,\
                 serviceaccounts,crds,validatingadmissionpolicies,validatingadmissionpolicybindings,leases";
    let columns = "custom-columns=A:.kind,B:.metadata.namespace,C:.metadata.name,D:.metadata.labels";
    let all = kubectl(world, &format!("get {kinds} --all-namespaces --output={columns}")).await?;
    let is_ours =
        |line: &&str| line.contains("lazuli") || (line.starts_with("Lease") && !line.contains("apiserver"));
    Ok(all
        .lines()
        .filter(is_ours)
        .map(|line| line.split_whitespace().take(3).collect::<Vec<_>>().join(" "))
        .collect())
}

/// The items that have this fate, under `-o json`.
fn items(said: &Said, fate: &str) -> Result<BTreeSet<String>> {
    let report = said.json()?;
    let all = report["items"].as_array().context("no items")?.iter().filter(|item| item["fate"] == fate);
    Ok(all
        .map(|item| format!("{} {} {} {}", item["kind"], item["namespace"], item["name"], item["part"]))
        .collect())
}

fn failed_once(said: Said, cause: &str) -> Result<Said> {
    ensure!(said.stderr.matches(cause).count() == 1, "it should say {cause:?} once:\n{said}");
    ensure!(!said.stderr.contains(SUCCESS) && !said.stderr.contains("nothing is left"), "{said}");
    Ok(said)
}

#[tokio::test]
async fn a_deletion_of_load_balancers_that_is_interrupted_is_finished_by_the_next_run() -> Result {
    let (world, _machinery, manager) = serving("--cloud-config=azure.json").await?;
    let mut wrong = world.config.clone();
    wrong["loadBalancerResourceGroup"] = "elsewhere".into();
    wrong["resourceGroup"] = "elsewhere".into();
    let group = format!(
        "/subscriptions/{}/resourceGroups/elsewhere",
        wrong["subscriptionId"].as_str().context("none")?
    );
    world.sim.put(&group, json!({ "location": wrong["location"] }))?;
    // That cluster has the same name, and a Service `web` too.
    let theirs = json!({
        "location": wrong["location"], "sku": { "name": "Standard" },
        "tags": { "k8s-azure-cluster-name": "kubernetes", "k8s-azure-service": "default/web" },
        "properties": { "publicIPAllocationMethod": "Static" },
    });
    let ip = format!("{group}/providers/Microsoft.Network/publicIPAddresses/kubernetes-a{}", "1".repeat(31));
    world.sim.put(&ip, theirs)?;
    let before = (traces(&world).await?, world.inventory());
    world.plane.folder().write("wrong.json", wrong.to_string())?;
    for (line, refusal) in [
        ("uninstall --silent", "Services hold Azure resources: Service default/db"),
        ("uninstall --load-balancers=delete", "no terminal"),
        (&format!("{DELETE} --cloud-config=wrong.json"), "has nothing for Service default/db"),
    ] {
        world.lazuli_line(line).await?.exited(1)?.saying(&[refusal])?;
    }
    let blind = world.sim.inject(Fault::forbidden().reads().path("loadBalancers"));
    world.lazuli_line(DELETE).await?.exited(1)?.saying(&["loadBalancers/read"])?;
    blind.lift();
    world
        .lazuli_line(&format!("{DELETE} --dry-run"))
        .await?
        .exited(0)?
        .saying(&["to remove  Azure", "no cloud provider"])?;
    assert_eq!((traces(&world).await?, world.inventory()), before);

    // What was never found is not seen to be gone, whatever is forced.
    let forced = format!("{DELETE} --force --cloud-config=wrong.json");
    world.lazuli_line(&format!("{forced} --dry-run")).await?.exited(1)?.saying(&["remains    address"])?;
    let said = world.stopping(MANAGER, &manager, world.lazuli_line(&forced)).await?;
    failed_once(said, "NotFoundInAzure: the cluster")?
        .exited(1)?
        .saying(&["remains    address", "remains    Deployment"])?;
    assert_eq!(world.inventory(), before.1);
    assert!(world.sim.remove(&ip), "the other cluster has lost its address");

    let log = interrupt_while_writing(&world, &format!("{DELETE} --ignore-errors"), Signal::INT).await?;
    for line in ["remains    Azure", "remains    address", "remains    Deployment"] {
        assert!(log.contains(line), "{log}");
    }

    // It is killed when Azure is empty and the Services do not say so yet, which is the worst moment.
    let slow = world.sim.inject(Fault::delay(Duration::from_millis(500)).reads());
    let uninstall =
        Process::start(world.lazuli_command(&DELETE.split(' ').collect::<Vec<_>>())?.as_std_mut())?;
    let emptied = eventually("the public IP is gone", async || {
        ensure!(world.inventory().public_ips.is_empty(), "{}", world.inventory());
        uninstall.signal(Signal::KILL)
    });
    emptied.await?;
    assert!(!uninstall.exited().await?.success());
    assert_eq!(world.services().get("web").await?.finalizers().len(), 1);
    slow.lift();

    world.lazuli_line(DELETE).await?.exited(0)?.saying(&[SUCCESS])?;
    assert!(world.inventory().is_empty(), "{}", world.inventory());
    assert_eq!(traces(&world).await?, [""; 0]);
    for name in ["web", "db"] {
        let service = world.services().get(name).await?;
        assert_eq!((service.finalizers().len(), json!(service.status)), (0, json!({ "loadBalancer": {} })));
    }
    world.lazuli_line("uninstall --silent").await?.exited(0)?.saying(&["nothing is left"])?;
    Ok(())
}

#[tokio::test]
async fn kept_load_balancers_serve_on_and_no_service_changes_while_a_controller_may_run() -> Result {
    let (world, _machinery, manager) = serving("").await?;
    let (azure, address) = (world.inventory(), world.address("web").await?);
    world.lazuli_line(DELETE).await?.exited(1)?.saying(&["--cloud-config: is not given"])?;

    let pod = world.pod_of(MANAGER, &world.machines.uniform[0]).await?.name_any();
    kubectl(&world, &format!("annotate -n lazuli-system pod {pod} {}=yes", Kubelet::STUCK)).await?;
    let keep = "uninstall --silent --load-balancers=keep --cloud-config=azure.json";
    let stuck = world.lazuli_line(&format!("{keep} --timeout=1s")).await?;
    stuck.exited(1)?.saying(&[
        "was not seen to stop",
        &pod,
        "removed    DaemonSet",
        "remains    Deployment",
    ])?;
    assert_eq!(world.services().get("web").await?.finalizers().len(), 1);

    kubectl(&world, &format!("delete -n lazuli-system pod {pod} --force")).await?;
    let kept = format!("kept       address {address} of Service default/web");
    let finished = world.stopping(MANAGER, &manager, world.lazuli_line(keep)).await?;
    finished.exited(0)?.saying(&[SUCCESS, &kept, "/publicIPAddresses/kubernetes-a"])?;
    assert_eq!((world.inventory(), world.address("web").await?), (azure.clone(), address));
    assert_eq!(traces(&world).await?, [""; 0]);
    let web = world.services().get("web").await?;
    assert!(web.finalizers().is_empty() && !json!(web.status).to_string().contains("conditions"));

    // The next provider finds everything as it needs it.
    world.sim.clear_calls();
    let next = world.controller_manager(&[])?;
    next.while_running(eventually("web is served again", async || {
        let status = json!(world.services().get("web").await?.status);
        ensure!(status["conditions"][0]["status"] == "True", "{status}");
        Ok(())
    }))
    .await?;
    assert_eq!((world.inventory(), world.sim.writes()), (azure, 0));

    // That provider is a Lazuli, though its image bears the Go provider's name.
    chart(&world, "registry.example/azure-cloud-controller-manager:0.1.0", &[]).await?;
    let said = world.lazuli_line("uninstall --silent").await?;
    failed_once(said, "from the Helm release azure")?.exited(1)?;
    Ok(())
}

#[tokio::test]
async fn nothing_is_released_while_a_provider_that_no_pod_shows_stands_by() -> Result {
    let (world, _machinery, manager) = serving("--cloud-config=azure.json").await?;
    let (azure, standby) = (world.inventory(), world.controller_manager(&["--leader-elect=true"])?);
    is_well(&world, &standby).await?;
    let said = world.stopping(MANAGER, &manager, world.lazuli_line(DELETE)).await?;
    failed_once(said, "that no pod shows is at work")?.exited(1)?;
    assert_eq!(world.inventory(), azure);
    Ok(())
}

#[tokio::test]
async fn the_shared_lease_stays_if_aks_takes_it_meanwhile() -> Result {
    let (world, _machinery, manager) = serving("").await?;
    let lease = "-n kube-system lease aks-managed-resource-locker";
    let aks = async {
        eventually("the uninstall has begun", async || {
            let replicas =
                format!("get -n lazuli-system deployment {MANAGER} -o jsonpath={{.spec.replicas}}");
            (kubectl(&world, &replicas).await? == "0").then_some(()).context("it has not")
        })
        .await?;
        kubectl(&world, &format!(r#"patch {lease} --patch={{"spec":{{"holderIdentity":"aks"}}}}"#)).await?;
        manager.terminate().await.map(drop)
    };
    let (said, ()) = tokio::try_join!(world.lazuli_line("uninstall --silent --load-balancers=keep"), aks)?;
    said.exited(0)?.saying(&["kept       Lease kube-system/aks-managed-resource-locker"])?;
    assert_eq!(kubectl(&world, &format!("get {lease} -o jsonpath={{.spec.holderIdentity}}")).await?, "aks");
    Ok(())
}

#[tokio::test]
async fn a_broken_cluster_gets_each_cause_once_and_every_independent_step() -> Result {
    let mut world = World::start().await?;
    let _machinery = world.start_machinery().await?;
    world.lazuli_line(&format!("install --cluster-name=kubernetes {ALL}")).await?.exited(0)?;

    // This user may not list Services or admission policies, nor delete ClusterRoles.
    let any = ["get", "list", "patch", "delete"];
    let core = ["namespaces", "nodes", "pods", "secrets", "serviceaccounts", "endpoints"];
    let mut rules = vec![rule("", &core, &any), rule("rbac.authorization.k8s.io", &["*"], &["list"])];
    rules.push(rule("rbac.authorization.k8s.io", &["roles", "rolebindings", "clusterrolebindings"], &any));
    let groups = "apps discovery.k8s.io coordination.k8s.io apiextensions.k8s.io lazuli.io";
    rules.extend(groups.split(' ').map(|group| rule(group, &["*"], &any)));
    rules.push(rule("admissionregistration.k8s.io", &["validatingadmissionpolicybindings"], &any));
    let user = world.plane.service_account("default", "operator", &rules).await?;
    let line = format!("uninstall --silent --kubeconfig={}", user.kubeconfig().display());
    let said = failed_once(world.lazuli_line(&line).await?, r#"cannot list resource "services""#)?;
    let said = failed_once(said, r#"cannot list resource "validatingadmissionpolicies""#)?;
    failed_once(said, r#"cannot delete resource "clusterroles""#)?.exited(1)?.saying(&[
        "removed    DaemonSet lazuli-system/cloud-node-manager",
        "removed    CustomResourceDefinition",
        "remains    Deployment lazuli-system/cloud-controller-manager",
        "remains    ClusterRole lazuli:lazuli-system:service-proxy",
        "remains    Namespace",
    ])?;
    let ignoring = world.lazuli_line(&format!("{line} --ignore-errors")).await?;
    failed_once(ignoring, r#"cannot list resource "services""#)?.exited(0)?;

    let held = "-n lazuli-system serviceaccount cloud-controller-manager --type=merge";
    kubectl(
        &world,
        &format!(r#"patch {held} --patch={{"metadata":{{"finalizers":["example.com/audit"]}}}}"#),
    )
    .await?;
    let said = failed_once(world.lazuli_line("uninstall --silent --timeout=1s").await?, "example.com/audit")?;
    said.exited(1)?.saying(&[
        "remains    ServiceAccount lazuli-system/cloud-controller-manager",
        "removed    Deployment",
    ])?;
    kubectl(&world, &format!(r#"patch {held} --patch={{"metadata":{{"finalizers":null}}}}"#)).await?;
    world.lazuli_line("uninstall --silent").await?.exited(0)?.saying(&[SUCCESS])?;
    assert_eq!(traces(&world).await?, [""; 0]);

    world.plane.stop_api_server();
    for (flags, code) in [("", 1), ("--force --keep-namespace", 1), ("--dry-run", 1), ("--ignore-errors", 0)]
    {
        let said = failed_once(world.lazuli_line(&format!("uninstall --silent {flags}")).await?, "refused")?;
        assert_eq!(said.exited(code)?.saying(&[&world.plane.url()])?.stdout, "");
    }
    Ok(())
}

#[tokio::test]
async fn what_is_anothers_survives_and_a_dry_run_lists_exactly_what_goes() -> Result {
    let mut world = World::start().await?;
    let _machinery = world.start_machinery().await?;
    chart(&world, "registry.example/lazuli/cloud-controller-manager:0.1.0", &[]).await?;
    for flags in ["", "--force"] {
        let said = world.lazuli_line(&format!("uninstall --silent {flags}")).await?;
        failed_once(said, "the Helm release azure: Deployment kube-system/cloud-controller-manager")?
            .exited(1)?;
    }
    kubectl(
        &world,
        "set image -n kube-system deployment/cloud-controller-manager main=azure-cloud-controller-manager",
    )
    .await?;

    world.lazuli_line("install -n second --components=service-proxy --wait").await?.exited(0)?;
    let second = traces(&world).await?;
    world.lazuli_line(&format!("install {ALL} --wait")).await?.exited(0)?;
    kubectl(&world, "create -n lazuli-system configmap mine").await?;
    let mut web = load_balancer("web", 80);
    web.finalizers_mut().push("service.kubernetes.io/load-balancer-cleanup".into());
    world.plane.create(&web).await?;

    // A retirement that the retirer has begun.
    let node = &world.machines.uniform[0].name;
    let retirement = json!({
        "apiVersion": "lazuli.io/v1alpha1", "kind": "NodeRetirement", "spec": {},
        "metadata": { "name": node, "finalizers": ["lazuli.io/retirement"] },
    });
    let file = world.plane.folder().write("retirement.json", retirement.to_string())?;
    kubectl(&world, &format!("create --filename={}", file.display())).await?;
    kubectl(&world, &format!("taint node {node} dedicated=db:NoSchedule")).await?;
    let untouched =
        kubectl(&world, &format!("get node {node} -o jsonpath={{.spec}}{{.metadata.annotations}}")).await?;
    for line in ["cordon", "annotate node", "taint node"].iter().zip([
        "",
        "lazuli.io/cordoned=true",
        "lazuli.io/no-new-flows=node-retirer:PreferNoSchedule",
    ]) {
        kubectl(&world, &format!("{} {node} {}", line.0, line.1)).await?;
    }
    let keep = "uninstall --silent --load-balancers=keep";
    world.lazuli_line(keep).await?.exited(1)?.saying(&["Nodes are being retired", node])?;
    world
        .lazuli_line(&format!("{DELETE} --force"))
        .await?
        .exited(1)?
        .saying(&["would make the load balancers anew"])?;

    let planned = world.lazuli_line(&format!("{keep} --force --dry-run -o json")).await?.exited(0)?;
    let done = world
        .lazuli_line(&format!("{keep} --force -o json"))
        .await?
        .exited(0)?
        .saying(&["it holds ConfigMap lazuli-system/mine"])?;
    assert_eq!(items(&planned, "planned")?, items(&done, "removed")?);
    assert_eq!(items(&planned, "kept")?, items(&done, "kept")?);
    assert!(!done.stderr.contains("no cloud provider"), "{done}");

    let left: Vec<_> = traces(&world).await?.into_iter().filter(|trace| !second.contains(trace)).collect();
    assert_eq!(left, ["Namespace <none> lazuli-system", "ServiceAccount lazuli-system default"]);
    assert!(
        second.iter().all(|trace| !trace.contains("lazuli-system"))
            && second.len() + 2 == traces(&world).await?.len()
    );
    assert_eq!(
        kubectl(&world, &format!("get node {node} -o jsonpath={{.spec}}{{.metadata.annotations}}")).await?,
        untouched
    );
    assert_eq!(world.services().get("web").await?.finalizers().len(), 1, "it is the Go provider's to remove");

    kubectl(&world, "delete -n lazuli-system configmap mine").await?;
    world
        .lazuli_line("uninstall --silent --keep-namespace")
        .await?
        .exited(0)?
        .saying(&["kept       Namespace"])?;
    world
        .lazuli_line("uninstall --silent")
        .await?
        .exited(0)?
        .saying(&["removed    Namespace lazuli-system"])?;
    Ok(())
}
