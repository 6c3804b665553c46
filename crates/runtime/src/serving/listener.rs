//! Accepting connections, and serving each until it ends.

use std::{convert::Infallible, error::Error as StdError, io, pin::pin, sync::Arc, time::Duration};

use hyper::service::service_fn;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto,
};
use lazuli_error::{Error, Kind, Result, Subject};
use prometheus_client::metrics::gauge::Gauge;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::TcpStream,
    runtime::Handle,
    time::{Instant, MissedTickBehavior, interval, sleep},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    Connection, Handler, Server, Tuning,
    connection::Table,
    port::{ADDRESS_FLAGS, listen},
    stall::{Streams, Watched},
};
use crate::access::ClientCertificate;

/// The most that is buffered in each direction, and so the hard limit on a request's head.
const BUFFER: u32 = 128 * 1024;

struct Worker<H> {
    runtime: Handle,
    handler: H,
    tls: TlsAcceptor,
    http: auto::Builder<Streams>,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    stall: Duration,
}

impl Server {
    /// Waits for the port, serves until the process shuts down, and drains.
    pub async fn serve<H: Handler>(mut self, tuning: Tuning, mut handler: impl FnMut() -> H) -> Result<()> {
        let process = self.operations.process().clone();
        let bound = self.listener.take();
        let port = async {
            if let Some(bound) = bound { Ok(bound) } else { listen(self.address, ADDRESS_FLAGS).await }
        };
        let Some(listener) = process.shutdown.run_until_cancelled(port).await.transpose()? else {
            return Ok(());
        };
        tracing::info!(address = %self.address, "serving HTTPS");

        let stop = CancellationToken::new();
        let _ends_the_threads = stop.clone().drop_guard();
        let runtimes = match tuning.threads {
            0 => vec![Handle::current()],
            count => {
                (0..count).map(|_| thread(stop.clone())).collect::<io::Result<_>>().map_err(|error| {
                    Error::caused_by(Kind::Blocked, Subject::Unknown, &error).during("start a serving thread")
                })?
            }
        };
        let workers: Vec<_> =
            runtimes.into_iter().map(|runtime| self.worker(runtime, handler(), tuning.stall)).collect();
        for (index, worker) in workers.iter().enumerate().filter(|_| tuning.threads > 0) {
            let heartbeat =
                process.health.heartbeat(&format!("serving-thread-{index}"), Duration::from_secs(30));
            worker.runtime.spawn(async move {
                loop {
                    sleep(Duration::from_secs(5)).await;
                    heartbeat.beat();
                }
            });
        }

        let open =
            process.metrics.register("https_connections", "Open client connections", Gauge::<i64>::default());
        let (mut table, mut sweeps) = (Table::default(), interval(Duration::from_secs(1)));
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut closing = pin!(async {
            process.shutdown.cancelled().await;
            sleep(tuning.shutdown_delay).await;
        });
        loop {
            let accepted = tokio::select! {
                () = &mut closing => break,
                _ = sweeps.tick() => {
                    table.sweep(&tuning);
                    open.set(table.open() as i64);
                    continue;
                }
                accepted = listener.accept() => accepted,
            };
            match accepted.and_then(|(stream, peer)| Ok((stream.into_std()?, peer))) {
                Ok((stream, peer)) => {
                    // Each open connection holds a reference to its worker.
                    let least_loaded = workers.iter().min_by_key(|worker| Arc::strong_count(worker));
                    match table.admit(peer.ip(), tuning.max_connections).zip(least_loaded) {
                        Some((connection, worker)) => {
                            drop(worker.runtime.spawn(worker.clone().serve(stream, connection)))
                        }
                        None => tracing::debug!(%peer, "refused a connection, as all others are busy"),
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Most likely there are no file descriptors left.
                Err(error) => {
                    tracing::warn!(%error, freed_one = table.displace(), "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(listener);
        drain(table, tuning.drain).await;
        Ok(())
    }

    fn worker<H>(&self, runtime: Handle, handler: H, stall: Duration) -> Arc<Worker<H>> {
        let mut http = auto::Builder::new(Streams(stall));
        // The table times idle connections, at no cost to a request.
        http.http1().max_buf_size(BUFFER as usize).header_read_timeout(None);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(Duration::from_secs(60))
            .max_concurrent_streams(self.max_streams)
            .max_header_list_size(BUFFER)
            .max_send_buf_size(BUFFER as usize)
            // One upload to a slow backend leaves room for the connection's other requests.
            .initial_stream_window_size(2 * BUFFER)
            .initial_connection_window_size(16 * BUFFER);
        Arc::new(Worker { runtime, handler, tls: self.tls.clone(), http, stall })
    }
}

/// A runtime on a thread of its own. A connection never leaves it, so no request waits for another core.
fn thread(stop: CancellationToken) -> io::Result<Handle> {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::Builder::new().name("serving".into()).spawn(move || {
        match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                sender.send(Ok(runtime.handle().clone())).map(|()| runtime.block_on(stop.cancelled()))
            }
            Err(error) => sender.send(Err(error)),
        }
    })?;
    receiver.recv().map_err(io::Error::other)?
}

async fn drain(mut table: Table, limit: Duration) {
    table.connections().for_each(|connection| connection.close.cancel());
    let started = Instant::now();
    while table.open() > 0 && started.elapsed() < limit {
        sleep(Duration::from_millis(20)).await;
    }
    if table.open() > 0 {
        tracing::warn!(
            connections = table.open(),
            "cutting the connections that did not finish within {limit:?}"
        );
        table.connections().for_each(|connection| connection.cut.cancel());
    }
}

impl<H: Handler> Worker<H> {
    async fn serve(self: Arc<Self>, stream: std::net::TcpStream, connection: Arc<Connection>) {
        if let Err(error) = self.converse(stream, &connection).await {
            tracing::debug!(peer = ?connection.peer(), %error, "a connection ended early");
        }
    }

    async fn converse(
        self: &Arc<Self>,
        stream: std::net::TcpStream,
        connection: &Arc<Connection>,
    ) -> Result<(), Box<dyn StdError + Send + Sync>> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
        // The kernel gives up on a client that has taken none of our bytes for this long.
        #[cfg(target_os = "linux")]
        SockRef::from(&stream).set_tcp_user_timeout(Some(self.stall))?;

        let handshake = self.tls.accept(TcpStream::from_std(stream)?);
        let handshake = Box::pin(connection.close.run_until_cancelled(handshake));
        let Some(stream) = handshake.await.transpose()? else { return Ok(()) };
        if let Some(chain) = stream.get_ref().1.peer_certificates() {
            connection.certificate.get_or_init(|| ClientCertificate::new(chain));
        }

        let service = service_fn(|request| {
            let (worker, connection) = (self.clone(), connection.clone());
            async move { Ok::<_, Infallible>(worker.handler.handle(request, &connection).await.map(Watched::new)) }
        });
        let mut exchange = pin!(self.http.serve_connection_with_upgrades(TokioIo::new(stream), service));
        if let Some(ended) = connection.close.run_until_cancelled(&mut exchange).await {
            return ended;
        }
        exchange.as_mut().graceful_shutdown();
        connection.cut.run_until_cancelled(exchange).await.unwrap_or(Ok(()))
    }
}
