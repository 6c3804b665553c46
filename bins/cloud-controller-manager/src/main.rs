//! `cloud-controller-manager`: flags and wiring.

mod controllers;
mod flags;
mod pod_network;
mod selection;

use std::process::ExitCode;

use lazuli_cloud_config::write_gate;
use lazuli_error::Result;
use lazuli_runtime::{Locker, Process};

use self::{controllers::Controllers, flags::Flags};

const PROGRAM: &str = "cloud-controller-manager";
const DEFAULT_PORT: u16 = 10258;

fn main() -> ExitCode {
    let flags: Flags = lazuli_runtime::flags::parse();
    Process::run(PROGRAM, &flags.log, async |process| run(&flags, &process).await)
}

async fn run(flags: &Flags, process: &Process) -> Result<()> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), cluster = flags.cluster_name, "starting");
    let cluster = flags.kube.connect(PROGRAM).await?;
    let controllers = Controllers::new(flags, &cluster, process)?;
    flags.serving.start(DEFAULT_PORT, &cluster, process)?;

    let secrets = flags.accounts.client(&cluster, "cloud-provider-azure")?;
    let loading = flags.config.load(secrets, process, controllers.config_check());
    let Some(configuration) = process.shutdown.run_until_cancelled(loading).await.transpose()? else {
        return Ok(());
    };

    let locker = Locker::start(flags.accounts.client(&cluster, "azure-cloud-provider")?, PROGRAM);
    let leading = flags.leader.lead(PROGRAM, cluster.client()?, process, async |leadership| {
        let gate = write_gate(move || leadership.check(), locker.clone());
        configuration.run(async |config| controllers.run(config, gate.clone()).await).await
    });
    let outcome = leading.await;

    let (released, ()) = tokio::join!(locker.release(), controllers.flush_events());
    if let Err(error) = released {
        tracing::warn!(%error, "the Lease that is shared with AKS was not released");
    }
    outcome
}
