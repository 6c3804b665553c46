//! Stopping a component, and seeing that it has stopped, while its Deployment stays.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use lazuli_error::{Error, Kind, Result};
use lazuli_install::{Address, COMPONENT, Component, INSTANCE, Note, list_all, some_of};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    Fate, Uninstall,
    objects::{Found, Query, if_there},
    run::POLL,
};

/// A pod's grace period, and some. `--force` waits no longer for a kubelet that may be dead.
const FORCED_PATIENCE: Duration = Duration::from_secs(45);

/// A candidate asks for the Lease every 2 seconds, and the Go provider's adds up to 2.4 of jitter.
const STANDBY_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) fn lease(namespace: &str, name: &str) -> Address {
    Address::new("coordination.k8s.io/v1", "Lease", Some(namespace), name)
}

impl Uninstall<'_> {
    /// Scales a component to zero, with `annotations` on its Deployment, and waits until its pods are gone.
    pub(crate) async fn stop(&mut self, component: Component, annotations: Value) -> Result<()> {
        (self.progress)(Note::Working, &format!("stopping {component}"));
        let (client, namespace) = (&self.client, self.options.namespace.as_str());
        let deployment = Address::new("apps/v1", "Deployment", Some(namespace), component.name());
        self.scale_to_zero(&deployment, annotations).await?;

        let forced = self.options.force.then(|| Instant::now() + FORCED_PATIENCE);
        let deadline = forced.into_iter().fold(self.step_deadline(), Instant::min);
        let labels = format!("{INSTANCE}={namespace},{COMPONENT}={component}");
        let pods = Query::labelled(Address::new("v1", "Pod", Some(namespace), ""), &labels);
        let sets = Address::new("apps/v1", "ReplicaSet", Some(namespace), "");
        loop {
            // Kubernetes would do all this, unless kube-controller-manager is what is broken.
            let wants_pods =
                |set: DynamicObject| (set.data.pointer("/spec/replicas")? != 0).then(|| set.name_any());
            let busy = list_all(&sets.api(client), "ReplicaSet", &labels, wants_pods).await?;
            for name in &busy {
                self.scale_to_zero(&Address { name: name.clone(), ..sets.clone() }, json!({})).await?;
            }
            let pods = pods.find(client).await?;
            for pod in pods.iter().filter(|pod| !pod.is_going()) {
                pod.delete(client).await?;
            }
            let names = some_of(pods.iter().map(|pod| &pod.address));
            match Instant::now() >= deadline {
                _ if busy.is_empty() && pods.is_empty() => {
                    let is_its_pod =
                        |it: &mut Found| it.address.kind == "Pod" && it.component() == Some(component);
                    self.report
                        .set(self.objects.extract_if(.., is_its_pod).map(|pod| pod.item()), &Fate::Removed);
                    return Ok(());
                }
                false => {
                    (self.progress)(Note::Working, &format!("stopping {component}: waiting for {names}"))
                }
                true if self.options.force => return Ok(()),
                true => {
                    let problem = format!("{component} was not seen to stop in time: {names} is still there");
                    return Err(Error::new(Kind::Blocked, deployment.subject(), problem).with_advice(
                        "If its node is gone for good, delete the pod with --force. Then run this again.",
                    ));
                }
            }
            sleep(POLL).await;
        }
    }

    async fn scale_to_zero(&self, workload: &Address, annotations: Value) -> Result<()> {
        let patch =
            Patch::Merge(json!({ "metadata": { "annotations": annotations }, "spec": { "replicas": 0 } }));
        let answer = workload.api(&self.client).patch(&workload.name, &PatchParams::default(), &patch).await;
        if_there(answer, "scale", workload).map(drop)
    }

    /// Who goes on renewing a Lease, if anyone: a process that no pod shows. Other machines' clocks are not trusted.
    pub(crate) async fn renewer(&self, address: &Address) -> Result<Option<String>> {
        let Some(first) = self.held(address).await? else { return Ok(None) };
        (self.progress)(Note::Working, &format!("waiting for {address} to be given up or to expire"));
        let seconds = first.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok()).unwrap_or(15);
        let expiry = Instant::now() + Duration::from_secs(seconds);
        let deadline = expiry.min(self.step_deadline());
        loop {
            let is_over = Instant::now() >= deadline;
            match self.held(address).await? {
                None => return Ok(None),
                Some(now) if is_over && now != first => return Ok(now.holder_identity),
                Some(_) if is_over && deadline == expiry => return Ok(None),
                Some(_) if is_over => {
                    let problem =
                        format!("{address} did not expire in time, so its holder may still be at work");
                    return Err(Error::new(Kind::Busy, address.subject(), problem)
                        .with_advice(format_args!("Run this again, with a --timeout over {seconds}s.")));
                }
                Some(_) => sleep(POLL).await,
            }
        }
    }

    /// Who takes a Lease that has just come free, if anyone: a process that no pod shows, and that stood by.
    pub(crate) async fn successor(&self, address: &Address) -> Result<Option<String>> {
        (self.progress)(Note::Working, &format!("waiting to see that nobody takes {address}"));
        let before = self.held(address).await?;
        sleep(STANDBY_PATIENCE).await;
        let after = self.held(address).await?;
        Ok(after.filter(|after| Some(after) != before.as_ref()).and_then(|after| after.holder_identity))
    }

    /// A Lease that has a holder.
    pub(crate) async fn held(&self, address: &Address) -> Result<Option<LeaseSpec>> {
        let api =
            Api::<Lease>::namespaced(self.client.clone(), address.namespace.as_deref().unwrap_or_default());
        let spec = if_there(api.get(&address.name).await, "get", address)?.and_then(|lease| lease.spec);
        Ok(spec.filter(|spec| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())))
    }
}
