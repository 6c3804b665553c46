//! The `cloud-node-lifecycle` controller: taints follow a machine's power state, and a Node goes with
//! its machine. Only Nodes that are not Ready cost calls to Azure.

mod desk;
mod plan;
mod schedule;
#[cfg(test)]
mod simulation;
mod survey;
mod taints;

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use lazuli_machines::Machines;
use tokio::time::{Instant, sleep, sleep_until};

use self::{
    desk::{ApiServer, Desk},
    schedule::Schedule,
    survey::Survey,
};
use crate::{Context, context::PULSE};

/// Lets Nodes that fail together be asked about together.
const GATHER: Duration = Duration::from_millis(100);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

/// How the controller is tuned.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How often the machines of Nodes that are not Ready are looked at: `--node-monitor-period`.
    /// It stretches where Compute's limits demand it.
    pub period: Duration,
    /// No Node younger than this is deleted: `nodeInstanceNotFoundGracePeriodInSeconds`.
    pub grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { period: Duration::from_secs(5), grace: Duration::ZERO }
    }
}

/// Runs the controller until the future is dropped. It needs to get, list, watch, patch and delete Nodes.
pub async fn run(context: Context, machines: Machines, settings: Settings) {
    follow(&ApiServer::watch(context), &machines, &settings).await;
}

async fn follow(desk: &impl Desk, machines: &Machines, settings: &Settings) {
    let survey = Survey { desk, machines, grace: settings.grace };
    let mut schedule = Schedule::new(settings.period.max(GATHER));
    let mut running = FuturesUnordered::new();
    let mut warned = BTreeMap::new();
    loop {
        let (turns, wake) = match desk.suspects() {
            Some(suspects) => schedule.start(suspects, Instant::now()),
            // No answer could be acted on. The watch reports the cause.
            None => (Vec::new(), Instant::now() + Duration::from_secs(1)),
        };
        running.extend(turns.into_iter().map(|turn| survey.take(turn)));
        let changed = async {
            desk.changed().await;
            sleep(GATHER).await;
        };
        let outcome = tokio::select! {
            // A random choice would keep a simulation from being replayed.
            biased;
            Some(outcome) = running.next() => outcome,
            () = changed => continue,
            () = sleep_until(wake.min(Instant::now() + PULSE)) => continue,
        };
        schedule.finish(outcome.task, outcome.cost);
        for error in outcome.failed_reads {
            desk.count(&error);
            let cause = (error.kind(), error.code().map(String::from));
            if warned.get(&cause).is_none_or(|at: &Instant| at.elapsed() >= BETWEEN_WARNINGS) {
                warned.insert(cause, Instant::now());
                tracing::warn!(%error, advice = error.advice(), "machines cannot be read, so their Nodes stay");
            }
        }
    }
}
