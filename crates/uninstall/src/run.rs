//! The steps of an uninstall. One that fails holds back only what a later run needs in order to try it again.

use std::time::Duration;

use futures::{StreamExt, stream};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use lazuli_error::Result;
use lazuli_install::{Component, Note, interrupted};
use lazuli_node_lifecycle::retirement::FINALIZER;
use serde_json::json;
use tokio::time::Instant;

use crate::{Fate, Report, Uninstall, nodes, objects::if_there, plan::check_retirements, survey};

pub(crate) const POLL: Duration = Duration::from_millis(250);
pub(crate) const AT_ONCE: usize = 16;

/// What a step may still wait when earlier ones have used up the time.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);

const HALFWAY: &str = "run this again to finish, or `lazuli install` to have a cloud provider again";

impl Uninstall<'_> {
    /// Removes the install. The time allowed starts now.
    pub async fn run(self) -> Report {
        self.run_until(std::future::pending()).await
    }

    /// Like [`run`](Self::run), but it ends early once `stop` has. What was not yet seen to be gone then remains.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) -> Report {
        self.started = Instant::now();
        let reason = tokio::select! {
            () = self.steps() => "an earlier step failed",
            () = stop => {
                self.report.errors.push(interrupted());
                if self.plan.controller.is_some() {
                    (self.progress)(Note::Warning, HALFWAY);
                }
                if let Some(azure) = &self.azure {
                    self.report.errors.keep(azure.writer.finish().await);
                }
                "interrupted"
            }
        };
        for fate in self.report.items.values_mut().filter(|fate| **fate == Fate::Planned) {
            *fate = Fate::Remains(reason.into());
        }
        self.report
    }

    async fn steps(&mut self) {
        if self.plan.owns_retirements && !self.plan.held.contains_key(&Component::NodeRetirer) {
            let settled = self.settle_retirements().await;
            if self.report.errors.keep(settled).is_none() {
                self.plan.held.insert(Component::NodeRetirer, "a retirement is not settled");
                // It counts on the controller manager to keep new flows off its Node.
                self.plan.held.insert(Component::ControllerManager, "a retirement is not settled");
            }
        }
        if let Some(action) =
            self.plan.action.filter(|_| !self.plan.held.contains_key(&Component::ControllerManager))
        {
            let settled = self.settle_services(action).await;
            if self.report.errors.keep(settled) != Some(true) {
                let reason = "the Services are not settled";
                self.plan.held.insert(Component::ControllerManager, reason);
                (self.progress)(Note::Warning, HALFWAY);
            }
        }
        self.remove_objects().await;
        self.clean_nodes().await;
        self.remove_namespace().await;
    }

    pub(crate) fn patience(&self) -> Duration {
        const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
        self.options.timeout.saturating_sub(self.started.elapsed()).clamp(LEAST_PATIENCE, LONGEST)
    }

    pub(crate) fn step_deadline(&self) -> Instant {
        Instant::now() + self.patience()
    }

    pub(crate) fn unless_forced(&self, check: Result<()>) -> Result<()> {
        if self.options.force { Ok(()) } else { check }
    }

    async fn settle_retirements(&mut self) -> Result<()> {
        // One may have begun while the user read the prompt, or while the retirer stopped.
        self.unless_forced(check_retirements(survey::retirements(&self.client).await?.iter()))?;
        if self.plan.has_retirer {
            self.stop(Component::NodeRetirer, json!({})).await?;
        }
        let retirements = survey::retirements(&self.client).await?;
        self.unless_forced(check_retirements(retirements.iter()))?;
        for retirement in &retirements {
            let others: Vec<_> = retirement.finalizers().iter().filter(|name| *name != FINALIZER).collect();
            if others.len() == retirement.finalizers().len() {
                continue;
            }
            let patch = json!({ "metadata": { "resourceVersion": retirement.resource_version(), "finalizers": others } });
            let address = survey::retirement(&retirement.name_any());
            let answer = address
                .api(&self.client)
                .patch(&address.name, &PatchParams::default(), &Patch::Merge(patch))
                .await;
            if_there(answer, "remove our finalizer from", &address)?;
        }
        Ok(())
    }

    async fn remove_objects(&mut self) {
        self.note_what_is_held();
        (self.progress)(Note::Working, "removing the components");
        // The Leases go first, since only the Deployment tells a later run that they are ours.
        self.remove_locker().await;
        let queries = self.leases.iter().chain(&self.plan.queries).cloned().collect();
        let (namespace, held) = (self.options.namespace.clone(), self.plan.held.clone());
        self.remove(queries, |found| found.belongs_to(&namespace) && found.reason_to_hold(&held).is_none())
            .await;
    }

    async fn clean_nodes(&mut self) {
        let mut scope = self.plan.nodes;
        if self.plan.held.contains_key(&Component::ControllerManager) {
            (scope.controller, scope.shutdown_taints) = (false, false);
        }
        scope.retirer &= !self.plan.held.contains_key(&Component::NodeRetirer);
        let Some(nodes) = self.report.errors.keep(nodes::list(&self.client).await) else { return };
        // Only the marks that are still there are anything to remove.
        self.report.items.retain(|item, _| item.kind != "Node");
        self.report.set(nodes.iter().flat_map(|node| node.marks(self.plan.nodes)), &Fate::Planned);
        let (client, marked) = (&self.client, nodes.iter().filter(|node| !node.marks(scope).is_empty()));
        let cleaning = marked.map(async |node| (node.marks(scope), node.unmark(client, scope).await));
        for (marks, outcome) in stream::iter(cleaning).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
            self.report.settle(marks, outcome);
        }
    }

    async fn remove_namespace(&mut self) {
        let Some(namespace) = self.namespace.take() else { return };
        let fate = self.fate_of_namespace(&namespace).await;
        self.report.set([namespace.item()], &fate);
        if fate == Fate::Planned {
            let (query, uid) = (survey::namespace(&namespace.address.name), namespace.metadata.uid.clone());
            self.objects = vec![namespace];
            self.remove(vec![query], |found| found.metadata.uid == uid).await;
        }
    }
}
