//! Joins the reconciler to Kubernetes: watches in, status and events out.

mod metrics;
mod pace;
mod publisher;
mod status;
mod watches;

use std::{sync::Arc, time::Duration};

use kube::Client;
use lazuli_azure::Arm;
use lazuli_machines::Machines;
use lazuli_runtime::{Events, Health};
use tokio::time::Instant;

pub use self::{metrics::ServiceMetrics, watches::read_cluster};
use self::{pace::Pace, publisher::Publisher, watches::Watches};
use crate::{Reconciler, Settings};

/// The loop comes round every few seconds even when idle, so this much silence means that it is stuck.
const PATIENCE: Duration = Duration::from_secs(120);

/// The Service controller.
pub struct Controller {
    /// It lists and watches Services and Nodes, and patches `services/status`.
    pub client: Client,
    /// Azure.
    pub arm: Arm,
    /// The process's one view of machines.
    pub machines: Machines,
    /// The cluster's name and configuration.
    pub settings: Settings,
    /// Where events on Services go.
    pub events: Events,
    /// It gets a liveness and a readiness check.
    pub health: Health,
    /// The process's metrics for Services.
    pub metrics: ServiceMetrics,
    /// Only Nodes that match this label selector can be in pools.
    pub node_selector: Option<String>,
}

impl Controller {
    /// Runs until it is dropped. Only one may run for a cluster.
    pub async fn run(self) {
        let settings = Arc::new(self.settings);
        let mut watches = Watches::start(&self.client, &settings, self.node_selector);
        let mut reconciler = Reconciler::new(settings, self.arm, self.machines);
        let mut publisher = Publisher::new(self.client, self.events, self.metrics);
        let mut pace = Pace::new();
        let heartbeat = self.health.heartbeat("service", PATIENCE);
        self.health.ready_when("service-watches", watches.check());
        loop {
            // An old view of the cluster must not delete anything.
            heartbeat.idle(watches.current()).await;
            let started = Instant::now();
            let report = reconciler.step(watches.cluster());
            watches.follow_up(&report);
            publisher.publish(&report, watches.services());
            let took = started.elapsed();
            tracing::debug!(?took, services = report.services.len(), "planned");
            let (rested, mut is_due) = (pace.rest_after(took), false);
            loop {
                tokio::select! {
                    () = reconciler.progress(), if !is_due => is_due = true,
                    () = watches.changed(), if !is_due => is_due = true,
                    () = tokio::time::sleep_until(rested), if is_due => break,
                    () = publisher.progress() => publisher.publish(&report, watches.services()),
                }
            }
        }
    }
}
