//! An HTTPS server with health and metrics, for HTTP/1.1 and HTTP/2.
//!
//! A controller calls [`ServingFlags::start`]. A program whose job is to serve makes a [`Server`] and gives
//! it a [`Handler`], which passes the paths that it does not know to [`Operations`].

pub(crate) mod certificate;
mod connection;
mod listener;
mod operations;
mod port;
mod stall;
mod tls;

use std::{
    error::Error as StdError,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use lazuli_error::Result;
use tokio_rustls::TlsAcceptor;

pub use self::{
    connection::{Busy, Connection},
    operations::{Operations, method_not_allowed, status_response},
    port::listen,
};
use crate::{
    Cluster, Process,
    access::{AccessFlags, Gate},
    sync::Task,
};

/// Where and how to serve HTTPS.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Serving", about = None, long_about = None)]
pub struct ServingFlags {
    /// The address to listen on. 0.0.0.0 and :: both mean every address of both families.
    #[arg(long, default_value = "0.0.0.0", value_name = "IP")]
    pub bind_address: IpAddr,

    /// The HTTPS port. 0 turns serving off.
    #[arg(long, value_name = "PORT")]
    pub secure_port: Option<u16>,

    /// The serving certificate with its chain, in PEM. It is reloaded when it changes.
    #[arg(long, value_name = "FILE")]
    tls_cert_file: Option<String>,

    /// The key of --tls-cert-file, in PEM.
    #[arg(long, value_name = "FILE")]
    tls_private_key_file: Option<String>,

    /// Where a self-signed certificate is kept when none is given. Without it, one is made in memory.
    #[arg(long, value_name = "DIR")]
    cert_dir: Option<String>,

    /// The TLS 1.2 cipher suites to offer, by their IANA names.
    #[arg(long, value_delimiter = ',', value_name = "SUITES")]
    tls_cipher_suites: Vec<String>,

    /// The oldest TLS to accept. Nothing older than 1.2 ever is.
    #[arg(long, value_name = "VERSION", hide_possible_values = true)]
    #[arg(value_parser = ["", "VersionTLS10", "VersionTLS11", "VersionTLS12", "VersionTLS13"])]
    tls_min_version: Option<String>,

    /// Concurrent requests on one HTTP/2 connection. 0 means 100.
    #[arg(long, default_value_t = 0, value_name = "COUNT")]
    http2_max_streams_per_connection: u32,

    /// Health and metrics paths that need no credential. A trailing * matches any rest.
    #[arg(long, value_delimiter = ',', default_value = "/healthz,/readyz,/livez", value_name = "PATHS")]
    authorization_always_allow_paths: Vec<String>,

    /// There is no Go profiler, so it has no effect.
    #[arg(long, hide = true)]
    profiling: bool,

    /// There is no Go profiler, so it has no effect.
    #[arg(long, hide = true)]
    contention_profiling: bool,

    #[command(flatten)]
    access: AccessFlags,
}

impl ServingFlags {
    /// Serves health and metrics in the background until the process shuts down. A port that is still
    /// held, as by the pod that this one replaces, is waited for there.
    pub fn start(&self, default_port: u16, cluster: &Cluster, process: &Process) -> Result<()> {
        if let Some(server) = self.server(default_port, cluster, process)? {
            let operations = server.operations.clone();
            tokio::spawn(async move {
                if let Err(error) = server.serve(Tuning::default(), || operations.clone()).await {
                    tracing::error!(%error, "health and metrics are not served");
                }
            });
        }
        Ok(())
    }

    /// Checks the flags, loads the certificate and takes the port if it is free. `None` if the port is 0.
    pub fn server(&self, default_port: u16, cluster: &Cluster, process: &Process) -> Result<Option<Server>> {
        let address = SocketAddr::new(self.bind_address, self.secure_port.unwrap_or(default_port));
        if address.port() == 0 {
            return Ok(None);
        }
        let (tls, reloader) = tls::configure(self, &cluster.program)?;
        let gate = Gate::new(&self.access, cluster.client()?)?;
        Ok(Some(Server {
            address,
            listener: port::bind(address, port::ADDRESS_FLAGS)?,
            tls: Arc::new(tls).into(),
            _reloader: reloader,
            max_streams: Some(self.http2_max_streams_per_connection)
                .filter(|count| *count > 0)
                .unwrap_or(100),
            operations: Operations::new(gate, process.clone(), self.authorization_always_allow_paths.clone()),
        }))
    }
}

/// A server that is ready to [`serve`](Self::serve).
pub struct Server {
    address: SocketAddr,
    listener: Option<tokio::net::TcpListener>,
    tls: TlsAcceptor,
    _reloader: Option<Task>,
    max_streams: u32,
    operations: Operations,
}

impl Server {
    /// The health and metrics paths, and the gate that guards them.
    pub fn operations(&self) -> &Operations {
        &self.operations
    }
}

/// How much a [`Server`] takes on. The default suits health and metrics.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Threads of the server's own, each with its own handler and a share of the connections. With 0,
    /// connections are served on the caller's runtime.
    pub threads: usize,
    /// Past this, each new connection displaces one that is not [busy](Connection::busy): the oldest that
    /// has never been, or else the one that has been idle longest.
    pub max_connections: usize,
    /// How long a new connection has for its handshake and the head of an authorised request.
    pub greeting: Duration,
    /// How long a connection may be idle after that.
    pub idle: Duration,
    /// How long a client may leave an answer unread. For HTTP/1.1 this holds only on Linux.
    pub stall: Duration,
    /// How long new connections are still accepted after shutdown has begun and `/readyz` fails.
    pub shutdown_delay: Duration,
    /// How long requests under way then have to finish.
    pub drain: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            threads: 0,
            max_connections: 64,
            greeting: Duration::from_secs(10),
            idle: Duration::from_secs(90),
            stall: Duration::from_secs(300),
            shutdown_delay: Duration::ZERO,
            drain: Duration::from_secs(1),
        }
    }
}

/// Answers requests.
pub trait Handler: Send + Sync + 'static {
    /// The body of an answer.
    type Body: Body<Data = Bytes, Error: Into<Box<dyn StdError + Send + Sync>>> + Send + 'static;

    /// Answers one request. Nothing has been authenticated yet.
    fn handle(
        &self,
        request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}
