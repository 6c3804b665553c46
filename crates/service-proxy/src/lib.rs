//! The kube-apiserver's service proxy, served from watches.
//!
//! A request is parsed (`route`), authorised, counted against its caller's share (`load`), resolved to pods
//! (`directory`), cleaned (`headers`) and sent to a pod (`forward`). The answer streams back, with
//! its links rewritten (`links`, `html`). Every refusal is made in `fault`.
//!
//! ```no_run
//! use lazuli_runtime::{Cluster, Process};
//! use lazuli_service_proxy::ProxyFlags;
//!
//! # async fn example(flags: ProxyFlags, config: kube::Config) -> lazuli_error::Result<()> {
//! flags.serve(&Cluster::new(config, "my-proxy"), &Process::default()).await
//! # }
//! ```

mod body;
mod dial;
mod directory;
mod fault;
mod forward;
mod headers;
mod html;
mod links;
mod load;
mod metrics;
mod pool;
mod proxy;
mod route;
mod tunnel;

use std::{num::NonZero, sync::Arc, time::Duration};

use lazuli_error::{Error, Result};
use lazuli_runtime::{
    Cluster, Process,
    flags::{self, ServingFlags},
    serving::Tuning,
};

use self::{
    dial::Dialer,
    directory::Directory,
    forward::Forwarder,
    load::Load,
    metrics::ProxyMetrics,
    pool::Pool,
    proxy::{Proxy, Shared},
};

/// The port that is served unless `--secure-port` names another.
const DEFAULT_PORT: u16 = 8443;

/// The proxy's settings.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Limits", about = None, long_about = None)]
pub struct ProxyFlags {
    /// Requests and upgraded connections under way. More get 429.
    #[arg(long, default_value = "2048", value_name = "COUNT")]
    max_requests_inflight: NonZero<usize>,

    /// The same for one user. The default is half of --max-requests-inflight.
    #[arg(long, value_name = "COUNT")]
    max_requests_per_user: Option<NonZero<usize>>,

    /// Open client connections. A further one displaces an idle one.
    #[arg(long, default_value_t = 4096, value_name = "COUNT")]
    max_connections: usize,

    /// How long a backend may take to begin its answer, counted from the request's last byte.
    #[arg(long, default_value = "5m", value_parser = flags::duration, value_name = "DURATION")]
    backend_timeout: Duration,

    /// How long new connections are still accepted after SIGTERM, while load balancers catch up.
    #[arg(long, default_value = "5s", value_parser = flags::duration, value_name = "DURATION")]
    shutdown_delay_duration: Duration,

    /// How long requests under way then have to finish.
    #[arg(long, default_value = "20s", value_parser = flags::duration, value_name = "DURATION")]
    shutdown_drain_duration: Duration,

    /// Threads that serve requests. The default is one for each core, up to eight.
    #[arg(long, value_name = "COUNT")]
    threads: Option<NonZero<u8>>,

    #[command(flatten)]
    serving: ServingFlags,
}

impl ProxyFlags {
    /// Serves until the process shuts down, and then drains.
    pub async fn serve(&self, cluster: &Cluster, process: &Process) -> Result<()> {
        let requests = self.max_requests_inflight.get();
        if self.max_connections <= requests {
            let problem = "must exceed --max-requests-inflight, so that there is room to say 429";
            return Err(Error::invalid("--max-connections", problem));
        }
        if self.backend_timeout.is_zero() {
            return Err(Error::invalid("--backend-timeout", "must be above zero"));
        }
        let server = self.serving.server(DEFAULT_PORT, cluster, process)?;
        let server = server.ok_or_else(|| Error::invalid("--secure-port", "a proxy needs a port"))?;
        #[cfg(unix)]
        raise_file_limit(self.max_connections.saturating_add(requests));

        let shared = Arc::new(Shared {
            operations: server.operations().clone(),
            directory: Directory::start(cluster.client()?, &process.health),
            load: Load::new(requests, self.max_requests_per_user.map_or(requests.div_ceil(2), NonZero::get)),
        });
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
        let tuning = Tuning {
            threads: self.threads.map_or(cores, |threads| threads.get().into()),
            max_connections: self.max_connections,
            shutdown_delay: self.shutdown_delay_duration,
            drain: self.shutdown_drain_duration,
            ..Tuning::default()
        };
        let mut metrics = ProxyMetrics::register(&process.metrics, &shared.load);
        let dialer = Dialer::new()?;
        let proxy = move || {
            let (dialer, dial_failures) = (dialer.clone(), metrics.dial_failures.clone());
            let forwarder =
                Forwarder { pool: Pool::start(), dialer, timeout: self.backend_timeout, dial_failures };
            Proxy { shared: shared.clone(), forwarder, metrics: metrics.for_next_thread() }
        };
        server.serve(tuning, proxy).await
    }
}

/// Containers often start with a soft limit of 1,024 open files, and expect a server to raise it.
#[cfg(unix)]
fn raise_file_limit(needed: usize) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let raised = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    if let Some(limit) = if raised.is_ok() { maximum } else { current }.filter(|limit| *limit < needed as u64)
    {
        tracing::warn!(limit, needed, "the limit on open files is below what the connection limits allow");
    }
}
