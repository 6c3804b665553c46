//! Settling the Services: seeing that no controller is at work, then releasing or keeping what they hold.

use std::time::Duration;

use futures::{StreamExt, stream};
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_install::{Component, Note};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    Fate, Uninstall,
    azure::PLACE_ANNOTATION,
    objects::Found,
    plan::{check_services, not_ours},
    run::AT_ONCE,
    services::{self, Action, Served},
    stop::lease,
};

/// A controller manager mends a Service's status as soon as it sees the change.
const REWRITE_PATIENCE: Duration = Duration::from_secs(2);

impl Uninstall<'_> {
    /// Whether every Service is settled.
    pub(crate) async fn settle_services(&mut self, mut action: Action) -> Result<bool> {
        if self.plan.controller.is_some() {
            let place = self.azure.as_ref().filter(|azure| azure.has_found_all());
            let annotations = place.map_or(json!({}), |azure| json!({ PLACE_ANNOTATION: azure.place }));
            self.stop(Component::ControllerManager, annotations).await?;
        }
        let mut renewer = None;
        if self.plan.heir.is_none() {
            let default = ("kube-system", Component::ControllerManager.name());
            let (namespace, name) =
                self.plan.controller.as_ref().map(|it| it.lease()).transpose()?.flatten().unwrap_or(default);
            let lease = lease(namespace, name);
            renewer = self.renewer(&lease).await?;
            if renewer.is_none() && self.plan.controller.is_some() && !self.plan.services.is_empty() {
                renewer = self.successor(&lease).await?;
            }
        }

        let services = services::list(&self.client).await?;
        if let Some(holder) = renewer {
            if !services.is_empty() && (action == Action::Release || !self.options.force) {
                let problem = format!("a controller manager that no pod shows is at work, as {holder}");
                return Err(Error::new(Kind::Blocked, Subject::Unknown, problem).with_advice(
                    "Stop it. If it is another provider that is to go on, pass --load-balancers=keep --force.",
                ));
            }
            (self.progress)(
                Note::Warning,
                &format!("the controller manager {holder} goes on with the cluster"),
            );
            action = Action::HandOver;
            (self.plan.action, self.plan.nodes.shutdown_taints) = (Some(action), false);
            let leases = std::mem::take(&mut self.leases);
            let theirs: Vec<_> =
                self.objects.extract_if(.., |found| leases.iter().any(|it| it.covers(found))).collect();
            self.report.set(theirs.iter().map(Found::item), &Fate::Kept(format!("for {holder}")));
        } else if self.plan.controller.is_some() {
            (self.progress)(Note::Done, "cloud-controller-manager has stopped");
            self.unless_forced(check_services(&services, action, &self.options))?;
        }

        // The Services are as the controller left them, which may not be as the first look found them.
        self.report.items.retain(|item, fate| match item.kind.as_str() {
            "Service" => item.part.is_none(),
            "Azure" => *fate != Fate::Planned,
            _ => true,
        });
        services.iter().for_each(|service| self.foresee(service));
        let (count, released) = (services.len(), self.release(services, action).await?);
        let client = &self.client;
        let unmarking =
            released.iter().map(async |it| (it.marks_that_go(action), it.unmark(client, action).await));
        let mut is_settled = released.len() == count;
        for (marks, outcome) in stream::iter(unmarking).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            is_settled &= self.report.settle(marks, outcome);
        }
        if self.plan.controller.is_none() && released.iter().any(|it| it.has_condition) && is_settled {
            self.check_for_disguised_lazuli().await;
        }
        Ok(is_settled)
    }

    /// An image can have any name, the Go provider's too. But only a Lazuli at work puts the condition back.
    async fn check_for_disguised_lazuli(&mut self) {
        (self.progress)(Note::Working, "waiting to see that nobody puts the conditions back");
        sleep(REWRITE_PATIENCE).await;
        let services = self.report.errors.keep(services::list(&self.client).await).unwrap_or_default();
        let back: Vec<_> = services.iter().flat_map(|it| it.marks_that_go(Action::HandOver)).collect();
        if !back.is_empty() {
            let heir = self.plan.heir.as_ref().map(|heir| format!("{heir}, from {}", heir.installer));
            let heir = heir.unwrap_or_else(|| "one that no pod shows".into());
            self.report.settle(back, Err(not_ours(format!("another Lazuli is at work: {heir}"))));
        }
    }

    /// Releases the Services' Azure resources, if that is the action. Returns those whose marks may go.
    async fn release(&mut self, services: Vec<Served>, action: Action) -> Result<Vec<Served>> {
        if action != Action::Release || !services.iter().any(Served::may_hold_resources) {
            return Ok(services);
        }
        let again = |problem: &str| {
            Error::new(Kind::Conflict, Subject::Unknown, problem).with_advice("Run this again.")
        };
        let azure = self.azure.as_ref().ok_or_else(|| again("a Service got a load balancer meanwhile"))?;
        (self.progress)(Note::Working, "releasing the Services' Azure resources");
        let mut outcomes = azure.release(&self.client, &services, self.patience()).await?;
        self.report.errors.keep(azure.writer.finish().await);

        let mut results: Vec<_> = services
            .into_iter()
            .map(|service| {
                let outcome = outcomes
                    .remove(&service.uid)
                    .unwrap_or_else(|| Err(again("a Service changed meanwhile")));
                (outcome.map_err(|error| error.during(format_args!("release {}", service.address))), service)
            })
            .collect();
        // A resource that two Services share is gone only if both are released, so failures have the last word.
        results.sort_by_key(|(outcome, _)| outcome.is_err());
        let has_failed = results.iter().any(|(outcome, _)| outcome.is_err());
        let mut released = Vec::new();
        for (outcome, service) in results {
            let marks = if outcome.is_ok() { Vec::new() } else { service.marks_that_go(action) };
            if self.report.settle(azure.held_by(&service).chain(marks), outcome) {
                released.push(service);
            }
        }
        if has_failed {
            let gone = self.report.errors.keep(azure.gone(&self.client).await);
            self.report.set(gone.into_iter().flatten(), &Fate::Removed);
        }
        Ok(released)
    }
}
