//! What a state means for the Service object: its finalizer, record, addresses and condition.

use k8s_openapi::{
    api::core::v1::{ObjectReference, Service},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::Resource;
use lazuli_runtime::{condition, set_condition};
use serde_json::{Map, Value, json};

use crate::{FINALIZER, Intent, Phase, READY_CONDITION, RECORD_ANNOTATION, Settings, State};

/// The parts of a Service that we read or write.
#[derive(Debug, PartialEq)]
pub(super) struct Seen {
    pub(super) intent: Intent,
    pub(super) reference: ObjectReference,
    pub(super) condition: Option<Condition>,
    generation: Option<i64>,
    has_finalizer: bool,
    has_class: bool,
    ingress_entries: usize,
    record: Option<String>,
}

impl Seen {
    pub(super) fn of(service: &Service, settings: &Settings) -> Option<Self> {
        let (intent, metadata, status) =
            (Intent::of(service, settings)?, &service.metadata, service.status.as_ref());
        let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
        // Only the finalizer's removal depends on the version, so other changes of it wake nobody.
        let resource_version = metadata.resource_version.clone().filter(|_| intent.is_releasing());
        Some(Self {
            reference: ObjectReference { resource_version, ..service.object_ref(&()) },
            condition: conditions.find(|condition| condition.type_ == READY_CONDITION).cloned(),
            generation: metadata.generation,
            has_finalizer: metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER),
            has_class: service.spec.as_ref()?.load_balancer_class.is_some(),
            ingress_entries: status
                .and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref())
                .map_or(0, Vec::len),
            record: metadata.annotations.as_ref().and_then(|all| all.get(RECORD_ANNOTATION)).cloned(),
            intent,
        })
    }

    /// The strategic merge patch for `services/status` that brings the Service in line, if it is not.
    pub(super) fn patch(&self, state: &State, condition: Option<Condition>) -> Option<Value> {
        let (mut metadata, mut status) = (Map::new(), Map::new());
        let record = state.record.encode(self.intent.uid());
        if record != self.record {
            metadata.insert("annotations".into(), json!({ RECORD_ANNOTATION: record }));
        }
        if state.phase == Phase::Released {
            // It may have become a LoadBalancer again since we looked.
            metadata.insert("resourceVersion".into(), json!(self.reference.resource_version));
            metadata.insert("$deleteFromPrimitiveList/finalizers".into(), json!([FINALIZER]));
            if self.condition.is_some() {
                status.insert("conditions".into(), json!([{ "type": READY_CONDITION, "$patch": "delete" }]));
            }
            if !self.has_class {
                status.insert("loadBalancer".into(), json!({ "ingress": null }));
            }
        } else if !self.has_finalizer && !self.intent.is_releasing() {
            metadata.insert("finalizers".into(), json!([FINALIZER]));
        }
        let published = &self.intent.published;
        let is_news = |addresses: &&Vec<_>| {
            addresses.len() != self.ingress_entries
                || !addresses.iter().all(|address| published.contains(address))
        };
        if let Some(addresses) = state.addresses.as_ref().filter(is_news) {
            let ingress: Vec<_> = addresses.iter().map(|address| json!({ "ip": address })).collect();
            status.insert("loadBalancer".into(), json!({ "ingress": ingress }));
        }
        let mut conditions = Vec::from_iter(self.condition.clone());
        if condition.is_some_and(|condition| {
            set_condition(&mut conditions, Condition { observed_generation: self.generation, ..condition })
        }) {
            status.insert("conditions".into(), json!(conditions));
        }
        if metadata.is_empty() && status.is_empty() {
            return None;
        }
        // The patch must never reach a later Service of the same name.
        metadata.insert("uid".into(), json!(self.intent.uid()));
        Some(json!({ "metadata": metadata, "status": status }))
    }
}

/// `None` once the Service is released.
pub(super) fn condition_for(intent: &Intent, state: &State) -> Option<Condition> {
    let waiting = |step| {
        let reason = if intent.is_releasing() { "Deleting" } else { "Provisioning" };
        condition(READY_CONDITION, false, reason, format!("Waiting for {step}."))
    };
    let mut wanted = match &state.phase {
        Phase::Released => return None,
        Phase::Ready => condition(READY_CONDITION, true, "Ready", "The load balancer serves this Service."),
        Phase::Waiting(step) => waiting(*step),
        Phase::Unsure(None) => waiting("an operation or an answer of Azure's"),
        Phase::Failing { reason, error } => condition(READY_CONDITION, false, reason, error.summary()),
        Phase::Unsure(Some(error)) => {
            let unknown = condition(
                READY_CONDITION,
                false,
                &format!("Azure{}", error.kind().reason()),
                error.summary(),
            );
            // A Service that has an address probably still serves on it.
            let may_serve = !intent.published.is_empty() && !intent.is_releasing();
            if may_serve { Condition { status: "Unknown".into(), ..unknown } } else { unknown }
        }
    };
    const MOST_WARNINGS: usize = 5;
    for warning in state.warnings.iter().take(MOST_WARNINGS) {
        wanted.message += &format!(" Warning: {}.", warning.message.trim_end_matches('.'));
    }
    Some(wanted)
}

#[cfg(test)]
mod tests {
    use kube::{
        Api, ResourceExt,
        api::{Patch, PatchParams},
    };
    use lazuli_azure::{CloudConfig, Environment};
    use lazuli_azure_sim::{Cluster, Simulator};
    use lazuli_testbed::{Context, ControlPlane, Result};

    use super::*;

    #[tokio::test]
    async fn a_patch_reaches_no_later_service_and_takes_no_finalizer_that_is_needed_again() -> Result {
        let plane = ControlPlane::start().await?;
        let config = Cluster::new(&Simulator::new(Default::default()))?.cloud_config().to_string();
        let settings = Settings::new(&CloudConfig::parse(config.as_bytes(), &Environment::default())?, "c")?;
        let api = Api::<Service>::default_namespaced(plane.client());
        let publish = async |service: &Service, phase| -> Result {
            let state = State {
                phase,
                addresses: None,
                balancer: None,
                record: Default::default(),
                warnings: vec![],
            };
            let patch = Seen::of(service, &settings).and_then(|seen| seen.patch(&state, None));
            let patch = Patch::Strategic(patch.context("there is nothing to patch")?);
            Ok(api.patch_status("web", &PatchParams::default(), &patch).await.map(drop)?)
        };
        let create = async || -> Result<Service> {
            plane.kubectl(&["create", "service", "loadbalancer", "web", "--tcp=80"]).await?;
            Ok(api.get("web").await?)
        };
        let retype = async |to| {
            api.patch("web", &PatchParams::default(), &Patch::Merge(json!({ "spec": { "type": to } }))).await
        };

        let earlier = create().await?;
        api.delete("web", &Default::default()).await?;
        let later = create().await?;
        assert!(publish(&earlier, Phase::Ready).await.is_err());
        publish(&later, Phase::Ready).await?;

        let releasing = retype("NodePort").await?;
        retype("LoadBalancer").await?;
        assert!(publish(&releasing, Phase::Released).await.is_err());
        assert_eq!(api.get("web").await?.finalizers(), [FINALIZER]);
        publish(&retype("NodePort").await?, Phase::Released).await?;
        assert!(api.get("web").await?.finalizers().is_empty());
        Ok(())
    }
}
