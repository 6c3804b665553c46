//! `node-retirer`: flags and wiring.

mod flags;

use std::{process::ExitCode, sync::Arc};

use lazuli_azure::{Arm, ArmMetrics, Options, WriteGate, WritePermit};
use lazuli_error::Result;
use lazuli_machines::Machines;
use lazuli_node_lifecycle::retirement::{LEASE, Retirer};
use lazuli_runtime::{Events, Process};

use self::flags::Flags;

const PROGRAM: &str = "node-retirer";
const DEFAULT_PORT: u16 = 10269;

fn main() -> ExitCode {
    let flags: Flags = lazuli_runtime::flags::parse();
    Process::run(PROGRAM, &flags.log, async |process| run(&flags, &process).await)
}

async fn run(flags: &Flags, process: &Process) -> Result<()> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let cluster = flags.kube.connect(PROGRAM).await?;
    flags.serving.start(DEFAULT_PORT, &cluster, process)?;
    let loading = flags.config.load(cluster.client()?, process, |_| Ok(()));
    let Some(configuration) = process.shutdown.run_until_cancelled(loading).await.transpose()? else {
        return Ok(());
    };

    let events = Events::start(cluster.client()?, PROGRAM);
    let retirer = Retirer::new(cluster.client()?, events.clone(), process.health.clone(), &process.metrics);
    let observer = process.metrics.with_registry(ArmMetrics::register);
    let leading = flags.leader.lead(LEASE, cluster.client()?, process, async |leadership| {
        // The Lease that is shared with AKS is not taken: a slow deletion would keep load balancers waiting.
        let gate: WriteGate = Arc::new(move || {
            Box::pin(std::future::ready(leadership.check().map(|()| Box::new(()) as WritePermit)))
        });
        let options = Options { write_gate: Some(gate), observer: Some(observer), http_client: None };
        let working = configuration.run(async |config| {
            let machines = Machines::new(Arm::connect(config, options.clone()).await?);
            retirer.run(machines, flags.settings(config)).await;
            Ok(())
        });
        working.await
    });
    let outcome = leading.await;
    events.flush().await;
    outcome
}
