//! The `cloud-node` controller: initialises new Nodes, and keeps their addresses current.
//!
//! `cloud-node-manager` runs it for one Node, and `cloud-controller-manager` for all.

mod from_arm;
mod from_imds;
mod plan;
mod refresh;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::{api::core::v1::Node, jiff::Timestamp};
use lazuli_azure::{Imds, ResourceId};
use lazuli_error::{Kind, Result};
use lazuli_machines::Machines;
use lazuli_runtime::{Mirror, Watch};
use tokio::time::{Instant, sleep_until};

use self::plan::Member;
use crate::{
    Context,
    context::PULSE,
    nodes::{Identity, Write},
};

const CONTROLLER: &str = "cloud-node-controller";
const AT_ONCE: usize = 16;
const SHORTEST_WAIT: Duration = Duration::from_millis(500);

/// Where the facts about machines come from, which also settles whose Nodes are served.
#[derive(Clone, Debug)]
pub enum Source {
    /// Resource Manager, for every Node.
    Arm {
        /// The process's view of machines.
        machines: Machines,
        /// Where the machine of a Node is sought that has neither a provider ID nor a group's label.
        group: ResourceId,
    },
    /// Resource Manager, for one Node.
    ArmFor {
        /// The Node's name.
        node: String,
        /// The process's view of machines.
        machines: Machines,
        /// As for [`Source::Arm`].
        group: ResourceId,
    },
    /// The instance metadata service, for the Node of the machine that this process runs on.
    Imds {
        /// The Node's name.
        node: String,
        /// The service.
        imds: Imds,
    },
}

/// How the controller is tuned. The default is that of `cloud-controller-manager`.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How often addresses are compared with Azure's: `--node-status-update-frequency`.
    pub refresh: Duration,
    /// Whether the deprecated beta labels are written beside their successors.
    pub beta_labels: bool,
    /// Whether a new Node is marked `NetworkUnavailable` until its route exists: `--wait-routes`.
    pub wait_for_routes: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { refresh: Duration::from_secs(5 * 60), beta_labels: true, wait_for_routes: false }
    }
}

/// Runs the controller until the future is dropped. It needs to get, list, watch and patch Nodes, and to
/// patch their status.
pub async fn run(context: Context, source: Source, settings: Settings) {
    let watch = match &source {
        Source::Arm { .. } => Watch::all(),
        Source::ArmFor { node, .. } | Source::Imds { node, .. } => Watch::named(node),
    };
    let (mut members, heartbeat) = context.watch("cloud-node", watch, Member::of);
    let controller = Controller { context, source, settings, members: members.clone() };
    let initialise_all = async {
        let mut attempts = BTreeMap::new();
        let mut running = FuturesUnordered::new();
        loop {
            heartbeat.beat();
            let (due, wake) = take_due(&mut attempts, members.list(), AT_ONCE - running.len());
            running.extend(due.into_iter().map(|(member, attempt)| controller.attempt(member, attempt)));
            tokio::select! {
                Some((node, attempt)) = running.next() => drop(attempts.insert(node, attempt)),
                () = members.changed() => {}
                () = sleep_until(wake) => {}
            }
        }
    };
    tokio::join!(initialise_all, controller.refresh_all());
}

/// The disposable history of one Node's initialisation.
#[derive(Clone, Copy)]
struct Attempt {
    made: u32,
    /// Any list that was started after this is new to this Node.
    since: Instant,
    /// `None` while an attempt is under way.
    due: Option<Instant>,
}

/// Marks up to `room` uninitialised Nodes as under way, and says when to look again.
fn take_due(
    attempts: &mut BTreeMap<Identity, Attempt>,
    members: Vec<Arc<Member>>,
    room: usize,
) -> (Vec<(Arc<Member>, Attempt)>, Instant) {
    let now = Instant::now();
    let earlier = std::mem::take(attempts);
    let mut taken = Vec::new();
    for member in members.into_iter().filter(|member| !member.is_initialised) {
        let first = Attempt { made: 0, since: now, due: Some(now) };
        let mut attempt = earlier.get(&member.node).copied().unwrap_or(first);
        if taken.len() < room && attempt.due.take_if(|due| *due <= now).is_some() {
            taken.push((member.clone(), attempt));
        }
        attempts.insert(member.node.clone(), attempt);
    }
    (
        taken,
        attempts
            .values()
            .filter_map(|attempt| attempt.due)
            .filter(|due| *due > now)
            .fold(now + PULSE, Instant::min),
    )
}

struct Controller {
    context: Context,
    source: Source,
    settings: Settings,
    members: Mirror<Member>,
}

impl Controller {
    async fn attempt(&self, member: Arc<Member>, attempt: Attempt) -> (Identity, Attempt) {
        let (context, node) = (&self.context, &member.node);
        let age = || node.age(Timestamp::now()).as_secs_f64();
        if attempt.made == 0 {
            context.first_seen_after.observe(age());
        }
        let mut longest_wait = Duration::from_secs(15);
        match self.initialise(&member, attempt.since).await {
            Ok(None) => {}
            Ok(Some(())) => {
                context.initialised_after.observe(age());
                context.announce(CONTROLLER, node, "Synced", "Node synced successfully");
            }
            Err(error) => {
                context.complain(CONTROLLER, node, "InitializationFailed", &error);
                // A machine that is missing at first usually appears; the rest waits for a person.
                if !error.kind().passes_by_itself() && (error.kind() != Kind::Absent || attempt.made > 20) {
                    longest_wait = Duration::from_secs(60);
                }
            }
        }
        let (now, wait) = (Instant::now(), (SHORTEST_WAIT * (1 << attempt.made.min(8))).min(longest_wait));
        (node.clone(), Attempt { made: attempt.made.saturating_add(1), since: now, due: Some(now + wait) })
    }

    async fn initialise(&self, member: &Member, since: Instant) -> Result<Option<()>> {
        let facts = match &self.source {
            Source::Imds { imds, .. } => from_imds::facts(imds, member).await?,
            Source::Arm { machines, group } | Source::ArmFor { machines, group, .. } => {
                from_arm::facts(machines, group, member, since).await?
            }
        };
        let status = |node: &Node| Ok(plan::first_status(node, &facts, &self.settings)?.map(Write::Status));
        self.write(member, status).await?;
        self.write(member, |node| Ok(plan::initialise(node, &facts, &self.settings).map(Write::Patch))).await
    }

    async fn write(
        &self,
        member: &Member,
        plan: impl Fn(&Node) -> Result<Option<Write>>,
    ) -> Result<Option<()>> {
        member.node.write(&self.context.nodes, |node| Ok(plan(node)?.map(|write| (write, ())))).await
    }
}
