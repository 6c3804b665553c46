//! `service-proxy`: see docs/service-proxy.md.

use std::process::ExitCode;

use lazuli_runtime::{
    Process,
    flags::{self, KubeFlags, LogFlags},
};
use lazuli_service_proxy::ProxyFlags;

const PROGRAM: &str = "service-proxy";

/// Serves /api/v1/namespaces/NAMESPACE/services/SERVICE/proxy/... as the kube-apiserver does, on port 8443.
#[derive(clap::Parser)]
#[command(name = PROGRAM, version)]
struct Flags {
    #[command(flatten)]
    proxy: ProxyFlags,
    #[command(flatten)]
    kube: KubeFlags,
    #[command(flatten)]
    log: LogFlags,
}

fn main() -> ExitCode {
    let flags: Flags = flags::parse();
    // This thread only watches and accepts. Requests have threads of their own.
    Process::run(PROGRAM, &flags.log, async |process| {
        flags.proxy.serve(&flags.kube.connect(PROGRAM).await?, &process).await
    })
}
