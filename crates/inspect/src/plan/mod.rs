//! `lazuli plan`: every write that the controllers would make.

mod diff;
mod edits;
mod manifests;
mod text;

use std::net::IpAddr;

use lazuli_azure::ResourceId;
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_install::identity::{check_same_cluster, nodes};
use lazuli_load_balancer::{Cluster, Phase, PlannedChange};
use lazuli_pod_network::{
    Backing,
    routes::{self, State},
};
use serde::Serialize;
use serde_json::Value;

pub use self::{
    diff::{Action, Difference, Field},
    manifests::Manifests,
};
use crate::{Inspector, Orphan, Remark, inspector::orphans_in, text::counted};

/// What Lazuli would do to Azure, if Azure accepted every write.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    /// The name under which it was made.
    pub cluster_name: String,
    /// How many Services it looked at.
    pub services: usize,
    /// Every write, in order.
    pub changes: Vec<Change>,
    /// The Services that would lose an address.
    pub address_changes: Vec<AddressChange>,
    /// What Lazuli could not serve, or could not tell. The plan is incomplete for these.
    pub problems: Vec<Remark>,
    /// What would work, but perhaps not as it was meant.
    pub warnings: Vec<Remark>,
    /// What belongs to no Service, and would stay.
    pub orphans: Vec<Orphan>,
}

/// One write.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    /// What happens to the resource.
    pub action: Action,
    /// The resource.
    pub resource: ResourceId,
    /// The planner's own words for it.
    pub reason: String,
    /// Whom it is for, as `namespace/name`.
    pub services: Vec<String>,
    /// Empty where the reason says it all, as when a machine joins a pool.
    pub differences: Vec<Difference>,
}

/// A Service that would lose an address.
#[derive(Clone, Debug, Serialize)]
pub struct AddressChange {
    /// As `namespace/name`.
    pub service: String,
    /// What it has.
    pub from: Vec<IpAddr>,
    /// What it would have. `None` is an address that Azure would pick.
    pub to: Vec<Option<IpAddr>>,
}

impl Inspector {
    /// The plan for the cluster as it is, or as it would be with the Services in `manifests`.
    pub async fn plan(&self, manifests: Option<&Manifests>) -> Result<Plan> {
        let mut plan = Plan { cluster_name: self.setup.cluster_name.clone(), ..Plan::default() };
        if let Err(error) = check_same_cluster(&nodes(&self.client).await?, &self.config) {
            plan.problems.push(Remark::of_error("the cluster", &error));
        }
        if self.setup.serves_services {
            let mut cluster = self.cluster().await?;
            if let Some(manifests) = manifests {
                plan.warnings = edits::apply(self, manifests, &mut cluster).await?;
            }
            self.plan_services(&cluster, &mut plan).await?;
        } else {
            let message = "its --controllers leaves out the service controller, so no Service is planned";
            plan.warnings.push(Remark::new("the provider", "ServicesOff", message));
        }
        if let Some(routes) = self.routes().await? {
            plan.add_routes(routes);
        }
        Ok(plan)
    }

    async fn plan_services(&self, cluster: &Cluster, plan: &mut Plan) -> Result<()> {
        let preview = self.reconciler().preview(cluster).await?;
        let mask = |text: &str| diff::masked(text, |address| preview.is_placeholder(address));
        plan.services = cluster.intents.len();
        plan.orphans = orphans_in(&preview.outcome)?.iter().map(Orphan::from).collect();
        plan.changes.extend(preview.changes.iter().map(|change| {
            let PlannedChange { resource, reason, services, before, after } = change;
            let bodies = [before.as_ref(), after.as_ref()];
            Change { services: services.clone(), ..Change::new(resource, &mask(reason), bodies, &mask) }
        }));
        plan.address_changes.extend(preview.address_changes.iter().map(|change| AddressChange {
            service: change.service.clone(),
            from: change.from.clone(),
            to: change.to.clone(),
        }));
        let (problems, warnings) = Remark::all(cluster, &preview.outcome);
        plan.problems.extend(problems);
        plan.warnings.extend(warnings);
        for intent in &cluster.intents {
            if let Some(Phase::Waiting(step)) = preview.outcome.services.get(intent.uid()).map(|it| &it.phase)
            {
                let about = format!("Service {}", intent.name());
                plan.warnings.push(Remark::new(
                    about,
                    "Waiting",
                    format_args!("it would still wait for {step}"),
                ));
            }
        }
        Ok(())
    }
}

impl Change {
    fn new(
        resource: &ResourceId,
        reason: &str,
        [before, after]: [Option<&Value>; 2],
        mask: &dyn Fn(&str) -> String,
    ) -> Self {
        let (action, differences) = (Action::of(before, after), diff::between(resource, before, after, mask));
        Self { action, resource: resource.clone(), reason: reason.into(), services: Vec::new(), differences }
    }
}

impl Plan {
    fn add_routes(&mut self, mut routes: routes::Preview) {
        // A back reference, which a write leaves out and Azure keeps.
        routes
            .before
            .as_mut()
            .and_then(|table| table.get_mut("properties")?.as_object_mut()?.remove("subnets"));
        let is_written = routes.reason.is_some();
        let bodies = [routes.before.as_ref(), routes.after.as_ref()];
        self.changes
            .extend(routes.reason.map(|reason| Change::new(&routes.table, &reason, bodies, &str::to_owned)));
        for (node, state) in routes.report.nodes {
            let about = format!("Node {}", node.name);
            self.problems.extend(match state {
                State::Unknown(error) | State::Unrouted(error) => Some(Remark::of_error(about, &error)),
                State::Pending if !is_written && node.backing != Backing::Unknown => {
                    Some(Remark::busy(about))
                }
                State::Pending | State::Routed => None,
            });
        }
    }

    /// Whether anything would change, in Azure or in a Service's address. A plan with problems says neither.
    pub fn has_changes(&self) -> Result<bool> {
        if self.problems.is_empty() {
            return Ok(!self.changes.is_empty() || !self.address_changes.is_empty());
        }
        let message = format!("the plan is incomplete: it has {}", counted(self.problems.len(), "problem"));
        Err(Error::new(Kind::Blocked, Subject::Unknown, message)
            .with_advice("Each is listed with its cause. Lazuli leaves what it cannot serve as it is."))
    }
}
