//! The health probe sidecar's flags and wiring.

use std::{
    net::{IpAddr, SocketAddr},
    process::ExitCode,
};

use lazuli_error::Error;
use lazuli_node_lifecycle::probe_proxy;
use lazuli_runtime::{Process, flags::LogFlags, serving};

pub(crate) const NAME: &str = "health-probe-proxy";

/// Passes load balancer health probes to kube-proxy, without the PROXY-protocol header that a private link
/// service adds.
#[derive(clap::Parser)]
#[command(name = NAME, version)]
pub(crate) struct Flags {
    /// The port that the load balancer probes.
    #[arg(long, default_value_t = 10356, value_name = "PORT")]
    health_check_port: u16,

    /// The port on localhost that answers.
    #[arg(long, default_value_t = 10256, value_name = "PORT")]
    target_port: u16,

    /// The address to listen on. 0.0.0.0 and :: both mean every address of both families.
    #[arg(long, default_value = "0.0.0.0", value_name = "IP")]
    bind_address: IpAddr,

    #[command(flatten)]
    log: LogFlags,
}

pub(crate) fn main(flags: Flags) -> ExitCode {
    Process::run(env!("CARGO_PKG_NAME"), &flags.log, async |process| {
        if flags.target_port == flags.health_check_port {
            return Err(Error::invalid("--target-port", "must differ from --health-check-port"));
        }
        let serve = async {
            let address = SocketAddr::new(flags.bind_address, flags.health_check_port);
            let listener = serving::listen(address, "--bind-address and --health-check-port").await?;
            tracing::info!(%address, target_port = flags.target_port, "passing on health probes");
            probe_proxy::run(listener, flags.target_port).await;
            Ok(())
        };
        process.shutdown.run_until_cancelled(serve).await.unwrap_or(Ok(()))
    })
}
