//! The controller's reads and writes on the API server.

use std::sync::Arc;

use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use lazuli_error::Error;
use lazuli_runtime::{Heartbeat, Mirror, Watch};
use tokio::sync::Mutex;

use super::plan::{Step, Suspect, Verdict};
use crate::{Context, nodes::Write};

const CONTROLLER: &str = "cloud-node-lifecycle-controller";

/// The Kubernetes side of the controller, so that the Azure side can run without an API server.
pub(super) trait Desk {
    /// `None` without a current view of the Nodes. It is asked in every round.
    fn suspects(&self) -> Option<Vec<Arc<Suspect>>>;

    /// Waits until the suspects have changed.
    async fn changed(&self);

    /// The clock by which Nodes age.
    fn now(&self) -> Timestamp;

    /// Takes the step that the verdict calls for on this very Node as it is now, if any, and returns it.
    async fn carry_out(&self, suspect: &Suspect, verdict: Verdict, expected: Step) -> Option<Step>;

    /// Counts a failed read of Azure.
    fn count(&self, error: &Error);
}

pub(super) struct ApiServer {
    context: Context,
    suspects: Mirror<Suspect>,
    /// The same watch, which keeps its place among the changes.
    changes: Mutex<Mirror<Suspect>>,
    heartbeat: Heartbeat,
}

impl ApiServer {
    pub(super) fn watch(context: Context) -> Self {
        let (suspects, heartbeat) = context.watch("cloud-node-lifecycle", Watch::all(), Suspect::of);
        Self { context, changes: suspects.clone().into(), suspects, heartbeat }
    }
}

impl Desk for ApiServer {
    fn suspects(&self) -> Option<Vec<Arc<Suspect>>> {
        self.heartbeat.beat();
        self.suspects.status().is_ok().then(|| self.suspects.list())
    }

    async fn changed(&self) {
        self.changes.lock().await.changed().await;
    }

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn carry_out(&self, suspect: &Suspect, verdict: Verdict, expected: Step) -> Option<Step> {
        let plan_afresh = |node: &Node| {
            let step = Suspect::of(node).and_then(|suspect| verdict.step(&suspect, self.now()));
            Ok(step.map(|step| match step {
                Step::Delete => (Write::Delete, step),
                Step::Taint(taints) => (Write::Patch(taints.patch(node)), step),
            }))
        };
        let (context, node) = (&self.context, &suspect.node);
        let failure = if expected == Step::Delete { "DeletingNodeFailed" } else { "TaintingNodeFailed" };
        let written = node.write(&context.nodes, plan_afresh).await;
        let step = written.inspect_err(|error| context.complain(CONTROLLER, node, failure, error)).ok()??;
        let (reason, message) = match step {
            Step::Delete => {
                context.deleted.inc();
                ("DeletingNode", format!("Deleting the Node, as {} no longer exists", suspect.machine))
            }
            Step::Taint(taints) => match taints.record() {
                Some(keys) => {
                    ("MachineShutDown", format!("The machine is shut down, so the Node has {keys}"))
                }
                None => ("ShutdownTaintsLifted", "The Node is no longer marked as shut down".into()),
            },
        };
        context.announce(CONTROLLER, node, reason, message);
        Some(step)
    }

    fn count(&self, error: &Error) {
        self.context.count(CONTROLLER, error);
    }
}
