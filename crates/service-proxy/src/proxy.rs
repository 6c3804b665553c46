//! One request, from its head to its answer.

use std::{io, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::{
    body::{Body, Incoming},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use lazuli_runtime::{
    access::Action,
    serving::{Connection, Handler, Operations, status_response},
};
use tokio::time::Instant;

use crate::{
    body::{Download, Passing},
    directory::Directory,
    fault::Fault,
    forward::{Answer, Forwarder},
    headers::{self, Forwarding},
    html,
    links::Links,
    load::{Load, Ticket},
    metrics::ThreadMetrics,
    pool::Loan,
    route::{self, Route},
    tunnel,
};

const LARGEST_HEAD: usize = 64 * 1024;

/// What all threads share.
pub(crate) struct Shared {
    pub(crate) operations: Operations,
    pub(crate) directory: Arc<Directory>,
    pub(crate) load: Arc<Load>,
}

/// One thread's proxy.
pub(crate) struct Proxy {
    pub(crate) shared: Arc<Shared>,
    pub(crate) forwarder: Forwarder,
    pub(crate) metrics: ThreadMetrics,
}

impl Handler for Proxy {
    type Body = Download;

    async fn handle(
        &self,
        mut request: Request<Incoming>,
        connection: &Arc<Connection>,
    ) -> Response<Download> {
        let uri = std::mem::take(request.uri_mut());
        let Some(route) = Route::parse(&uri) else {
            *request.uri_mut() = uri;
            return made(Box::pin(self.shared.operations.handle(request, connection)).await);
        };
        let upgrade = headers::upgrade(request.headers());
        let wants_upgrade = upgrade.is_some();
        let mut response = self.proxy(request, &route, upgrade, connection).await.unwrap_or_else(|fault| {
            self.metrics.failed(&fault);
            let status = fault.status();
            tracing::debug!(path = route.prefix, status.code, status.message, "refused a request");
            made(status_response(status))
        });
        // What the client sends next may be meant for the other protocol, and must reach nobody.
        if wants_upgrade && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

impl Proxy {
    async fn proxy(
        &self,
        mut request: Request<Incoming>,
        route: &Route<'_>,
        upgrade: Option<HeaderValue>,
        connection: &Arc<Connection>,
    ) -> Result<Response<Download>, Fault> {
        let started = Instant::now();
        let url_size = route.uri.path_and_query().map_or(0, |url| url.as_str().len());
        if url_size + headers::size(request.headers()) > LARGEST_HEAD {
            return Err(Fault::HeadTooLarge { limit: LARGEST_HEAD });
        }
        headers::lift_websocket_token(request.headers_mut());
        let ticket = self.admit(request.method(), request.headers(), route, connection).await?;
        if route.is_dry_run() {
            return Err(Fault::DryRun);
        }
        let backends = self.shared.directory.resolve(&route.namespace, route.target()?)?;
        if route.rest.is_empty()
            && upgrade.is_none()
            && matches!(*request.method(), Method::GET | Method::HEAD)
        {
            return backends.pick().and_then(|_| to_directory(route));
        }

        let client_side = upgrade.is_some().then(|| hyper::upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        let has_body = !body.is_end_stream();
        let (path, authority) = (route.clean_path(), route.uri.authority());
        let forwarding =
            Forwarding { method: &head.method, authority, path: &path, peer: connection.peer(), has_body };
        headers::for_backend(&mut head.headers, &forwarding);
        if let Some(protocol) = upgrade {
            headers::set_upgrade(&mut head.headers, protocol);
        }
        let host = head.headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost")).clone();
        (head.uri, head.version) = (route.backend_uri(&path).ok_or(Fault::BadPath)?, Version::HTTP_11);

        let Answer { response, backend, sender } =
            self.forwarder.send(head, has_body.then_some(body), &backends).await?;
        self.metrics.answered(response.status(), started.elapsed());
        let is_switching = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sender = match client_side {
            Some(client_side) if is_switching => return Ok(switch(client_side, response, ticket)),
            Some(_) if response.status().as_u16() < 400 => {
                return Err(Fault::UpgradeIgnored(response.status().into()));
            }
            // A backend that refused an upgrade may have changed its state all the same.
            Some(_) => None,
            None if is_switching => return Err(Fault::Unreachable("it switched protocols unasked".into())),
            None => Some(sender),
        };
        let companion = (self.forwarder.pool.lend(backend, sender), ticket);
        let links = || Links {
            prefix: route.prefix.into(),
            host: host.to_str().unwrap_or_default().into(),
            backend: backend.address(),
        };
        Ok(relay(response.map(|body| Passing { body, companion }), links))
    }

    async fn admit(
        &self,
        method: &Method,
        headers: &HeaderMap,
        route: &Route<'_>,
        connection: &Arc<Connection>,
    ) -> Result<Ticket, Fault> {
        let gate = self.shared.operations.gate();
        let caller = gate.authenticate(connection.certificate(), headers).await?;
        let verb = route::verb(method).ok_or(Fault::Method)?;
        let (namespace, name) = (&route.namespace, &route.id);
        let action =
            Action::Resource { verb, group: "", resource: "services", subresource: "proxy", namespace, name };
        gate.authorize(&caller, action).await?;
        self.shared.load.admit(caller.name(), connection.busy())
    }
}

fn made(response: Response<Full<Bytes>>) -> Response<Download> {
    response.map(|body| Either::Right(body.map_err(io::Error::other).boxed_unsync()))
}

/// Relative links in the backend's front page work only under a trailing slash.
fn to_directory(route: &Route<'_>) -> Result<Response<Download>, Fault> {
    let location = route.with_query(&format!("{}/", route.prefix));
    let response =
        Response::builder().status(StatusCode::MOVED_PERMANENTLY).header(header::LOCATION, location);
    let mut response = response.body(Full::default()).map_err(|_| Fault::BadPath)?;
    headers::for_client(response.headers_mut());
    Ok(made(response))
}

fn relay(response: Response<Passing<(Loan, Ticket)>>, links: impl FnOnce() -> Links) -> Response<Download> {
    let (mut head, body) = response.into_parts();
    head.version = Version::HTTP_11;
    headers::for_client(&mut head.headers);
    if let Some(location) = head.headers.get_mut(header::LOCATION) {
        let rewritten = str::from_utf8(location.as_bytes()).ok().and_then(|link| links().rewrite(link));
        if let Some(rewritten) = rewritten.and_then(|link| link.try_into().ok()) {
            *location = rewritten;
        }
    } else if let Some(coding) = html::coding(&head) {
        head.headers.remove(header::CONTENT_LENGTH);
        if !body.is_end_stream() {
            return Response::from_parts(head, Either::Right(html::rewrite(body, coding, links())));
        }
    }
    Response::from_parts(head, Either::Left(body))
}

/// Joins the two connections once the client has been told of the switch.
fn switch(client_side: OnUpgrade, mut response: Response<Incoming>, ticket: Ticket) -> Response<Download> {
    let backend_side = hyper::upgrade::on(&mut response);
    tokio::spawn(async move {
        let copy = async {
            let (client, backend) = tokio::try_join!(client_side, backend_side).map_err(io::Error::other)?;
            tunnel::join(TokioIo::new(client), TokioIo::new(backend)).await
        };
        if let Err(error) = copy.await {
            tracing::debug!(%error, "an upgraded connection ended early");
        }
        drop(ticket);
    });
    made(response.map(|_| Full::default()))
}
