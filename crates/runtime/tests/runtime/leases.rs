use std::time::{Duration, Instant};

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use lazuli_error::Kind;
use lazuli_runtime::{Leadership, Locker, Process};
use lazuli_testbed::{Context, ControlPlane, PATIENCE, Result, Signal, ensure, eventually};
use serde_json::{Value, json};
use tokio::{sync::oneshot, task::JoinHandle, time::timeout};

use crate::parse;

const LOCKER: &str = "aks-managed-resource-locker";

struct Replica {
    process: Process,
    elected: oneshot::Receiver<Leadership>,
    outcome: JoinHandle<lazuli_error::Result<()>>,
}

impl Replica {
    fn start(client: Client, lease: &'static str, timings: &str) -> Result<Self> {
        let flags = parse(&format!("--leader-elect-retry-period=200ms {timings}"))?;
        let (process, (sender, elected)) = (Process::default(), oneshot::channel());
        let shared = process.clone();
        let work = async |leadership| {
            sender.send(leadership).unwrap();
            std::future::pending().await
        };
        let outcome = tokio::spawn(async move { flags.leader.lead(lease, client, &shared, work).await });
        Ok(Self { process, elected, outcome })
    }

    async fn leads(&mut self) -> Result<Leadership> {
        Ok(timeout(PATIENCE, &mut self.elected).await??)
    }
}

async fn put(leases: &Api<Lease>, name: &str, spec: Value) -> Result {
    let lease = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec });
    leases.patch(name, &PatchParams::apply("other").force(), &Patch::Apply(lease)).await?;
    Ok(())
}

async fn holder(leases: &Api<Lease>, name: &str) -> Result<String> {
    leases.get(name).await?.spec.and_then(|spec| spec.holder_identity).context("no holder")
}

#[tokio::test]
async fn one_replica_leads_at_a_time_and_shares_the_lease_with_client_go() -> Result {
    let mut cluster = ControlPlane::start().await?;
    let client = cluster.cloud_controller_manager_account().await?.client();
    let leases = Api::<Lease>::namespaced(cluster.client(), "kube-system");
    // The term outlasts the test's patience, so only a hand-over can end it.
    let long = "--leader-elect-lease-duration=10m --leader-elect-renew-deadline=9m";

    let mut first = Replica::start(client.clone(), "lease", long)?;
    let leadership = first.leads().await?;
    let mut second = Replica::start(client.clone(), "lease", long)?;
    let mut versions = std::collections::HashSet::new();
    eventually("renewals", async || {
        versions.insert(leases.get("lease").await?.resource_version());
        ensure!(versions.len() > 4);
        Ok(())
    })
    .await?;
    assert!(leadership.may_write() && second.elected.try_recv().is_err());
    assert!(first.process.metrics.render()?.contains("leader_election_master_status{name=\"lease\"} 1"));
    first.process.shutdown.cancel();
    let successor = second.leads().await?;
    assert!(!leadership.may_write() && first.outcome.await?.is_ok());

    // A rival whose clock is decades behind still gets its whole term.
    let before = Instant::now();
    let rival = json!({ "holderIdentity": "go", "leaseDurationSeconds": 2, "renewTime": "2001-01-01T00:00:00.000000Z" });
    put(&leases, "lease", rival).await?;
    assert_eq!(timeout(PATIENCE, second.outcome).await??.unwrap_err().code(), Some("LeadershipLost"));
    assert!(successor.check().is_err() && holder(&leases, "lease").await? == "go");
    let mut third = Replica::start(client.clone(), "lease", long)?;
    third.leads().await?;
    assert!(before.elapsed() >= Duration::from_secs(2));

    // The real kube-controller-manager waits for us, and takes over when we leave.
    let mut ours = Replica::start(client.clone(), "kube-controller-manager", long)?;
    ours.leads().await?;
    let mut command = std::process::Command::new(lazuli_testbed::tool("kube-controller-manager")?);
    command.args(["--secure-port=0", "--controllers=ttl", "--leader-elect-retry-period=200ms", "--v=4"]);
    command
        .arg("--flex-volume-plugin-dir")
        .arg(cluster.folder().path())
        .arg("--kubeconfig")
        .arg(cluster.kubeconfig());
    let go = lazuli_testbed::Process::start(&mut command)?.showing(10);
    go.logged(&format!("lock is held by {}", holder(&leases, "kube-controller-manager").await?)).await?;
    ours.process.shutdown.cancel();
    go.logged("successfully acquired lease").await?;
    drop(go);

    let mut cut_off = Replica::start(client, "other", "--leader-elect-renew-deadline=3s")?;
    let leadership = cut_off.leads().await?;
    cluster.api_server().unwrap().signal(Signal::STOP)?;
    // This blocks the runtime's one thread, so no task has run when the handle is asked.
    std::thread::sleep(Duration::from_secs(3));
    assert!(!leadership.may_write());
    cluster.stop_api_server();
    assert_eq!(cut_off.outcome.await?.unwrap_err().code(), Some("LeadershipLost"));
    Ok(())
}

#[tokio::test]
async fn the_locker_is_shared_by_our_writes_and_yields_to_another_holder() -> Result {
    let cluster = ControlPlane::start().await?;
    let leases = Api::<Lease>::namespaced(cluster.client(), "kube-system");
    let client = cluster.cloud_controller_manager_account().await?.client();
    let locker = Locker::start(client.clone(), "manager");
    let take = || eventually("the locker", async || Ok(locker.hold().await?));
    let released = || {
        eventually("the release", async || {
            ensure!(holder(&leases, LOCKER).await?.is_empty());
            Ok(())
        })
    };

    let first = locker.hold().await?;
    let taken = leases.get(LOCKER).await?;
    let burst = futures::future::try_join_all((0..100).map(|_| locker.hold())).await?;
    drop(burst);
    locker.release().await?;
    assert_eq!(leases.get(LOCKER).await?, taken, "joining writes nothing, and one hold is enough to keep it");
    assert_eq!(holder(&leases, LOCKER).await?, "cloud-controller-manager");
    drop(first);
    released().await?;
    let previous = &leases.get(LOCKER).await?.annotations()[&format!("{LOCKER}-previous-holder")].clone();
    assert_eq!(previous, "cloud-controller-manager");

    // Of two programs, the last to finish releases it, whichever took it last. A task that is on its way out is waited for.
    let command = Locker::start(client.clone(), "command");
    for (early, late) in [(&locker, &command), (&command, &locker)] {
        let holds = (locker.hold().await?, command.hold().await?);
        let (done, going_on) = if std::ptr::eq(early, &locker) { holds } else { (holds.1, holds.0) };
        drop(done);
        early.release().await?;
        assert_eq!(holder(&leases, LOCKER).await?, "cloud-controller-manager");
        tokio::spawn(async { drop(going_on) });
        late.release().await?;
        assert_eq!(holder(&leases, LOCKER).await?, "");
    }

    // A program that was killed a term ago no longer counts.
    let hold = locker.hold().await?;
    let stale = "lazuli.io/used-by-command=2020-01-01T00:00:00Z/2020-01-01T00:00:00Z";
    cluster.kubectl(&["annotate", "-n", "kube-system", "lease", LOCKER, stale]).await?;
    drop(hold);
    released().await?;

    // The Go provider has the same identity and leaves no mark. A command waits for it, and its successor does not.
    let go = json!({ "holderIdentity": "cloud-controller-manager", "leaseDurationSeconds": 900, "renewTime": MicroTime(Timestamp::now()) });
    put(&leases, LOCKER, go).await?;
    let waiting = Locker::start(client.clone(), "command").hold().await.err();
    assert_eq!(waiting.map(|error| error.kind()), Some(Kind::Busy));
    let successor = Locker::start(client.clone(), "cloud-controller-manager");
    drop(successor.hold().await?);
    released().await?;

    let aks = |seconds| json!({ "holderIdentity": "aks", "leaseDurationSeconds": seconds, "renewTime": MicroTime(Timestamp::now()) });
    put(&leases, LOCKER, aks(900)).await?;
    let busy = locker.hold().await.err().context("it was taken from its holder")?;
    assert!(busy.kind() == Kind::Busy && busy.message().starts_with("aks holds"), "{busy}");
    put(&leases, LOCKER, aks(1)).await?;
    let hold = take().await?;

    // Replicas share one identity. The old leader must not release what the new one has taken.
    let _successors = Locker::start(client.clone(), "manager").hold().await?;
    drop(hold);
    locker.release().await?;
    assert_eq!(holder(&leases, LOCKER).await?, "cloud-controller-manager");

    let nobody = Locker::start(cluster.service_account("default", "nobody", &[]).await?.client(), "manager");
    let denied = nobody.hold().await.err().context("it was taken without the right")?;
    assert!(denied.kind() == Kind::Denied && denied.message().contains(r#"cannot get resource "leases""#));
    Ok(())
}
