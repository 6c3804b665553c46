//! Writes, and waiting for the operations that they start.

use std::time::Duration;

use azure_core::http::{Method, Request};
use lazuli_error::{Error, Kind, Result, Subject};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Arm, Target, WritePermit,
    call::{Answer, follow},
};
use crate::{
    Precondition, ProvisioningState, ResourceId,
    budget::{Class, Provider},
    classify::operation_status,
    document::Head,
    transport::Reply,
};

const LARGEST_BODY: usize = 4 << 20;
/// Few operations end sooner, and a poll that comes too early is a wasted read.
const FIRST_POLL: Duration = Duration::from_secs(1);
/// Compute sustains one poll of an operation in 4 s.
const SLOWEST_POLL: Duration = Duration::from_secs(5);

/// The three ways in which Azure reports on an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Monitor {
    /// `Azure-AsyncOperation`: answers 200 with a status, also for a failure.
    Status,
    /// `Location`: answers 202 until it gives the write's own answer.
    Location,
    /// The resource's `provisioningState`.
    Resource,
}

enum Progress {
    Running,
    Ended(Result<()>),
    /// The poll failed, which says nothing of the operation.
    Unknown(Error),
}

struct Operation<'a> {
    method: Method,
    target: &'a Target<'a>,
    monitor: Monitor,
    poll: Request,
}

/// The permit of a write that has been sent and has not returned.
struct Sent(Option<WritePermit>);

impl Drop for Sent {
    fn drop(&mut self) {
        if let Some(permit) = &self.0 {
            permit.abandon();
        }
    }
}

impl Arm {
    pub(super) async fn write(
        &self,
        method: Method,
        target: &Target<'_>,
        body: Option<&Value>,
        precondition: Precondition,
    ) -> Result<()> {
        let class = if method == Method::Delete { Class::Delete } else { Class::Write };
        let mut sent = Sent(None);
        let outcome = async {
            let url = self.url(target, &[]).await?;
            let request = write_request(Request::new(url.clone(), method), target, body, precondition)?;
            let reply = self.call(target, class, request, &mut sent.0).await?.into_result()?;
            let (monitor, link) = match first_monitor(method, target, &reply)? {
                Some((monitor, link)) => (monitor, link.unwrap_or(url.as_str())),
                None => return Ok(()),
            };
            let operation = Operation { method, target, monitor, poll: follow(&url, link)? };
            let retry_after = reply.retry_after();
            drop(reply);
            self.await_end(operation, retry_after).await
        };
        // Boxed, so that callers that join many writes do not hold this state in every future.
        let outcome = Box::pin(outcome).await;
        sent.0 = None;
        outcome.map_err(|error| error.during(format_args!("{method} {target}")))
    }

    async fn await_end(&self, mut operation: Operation<'_>, mut retry_after: Option<Duration>) -> Result<()> {
        // The slowest on record took 198 s in Network and 1,405 s in Compute.
        let minutes = if operation.target.provider == Provider::Network { 15 } else { 60 };
        let started = Instant::now();
        let mut last_failure = None;
        let polling = async {
            let mut pace = FIRST_POLL;
            loop {
                // A wait of zero, again and again, must not become a busy loop.
                let least = (started.elapsed() / 2).clamp(Duration::from_millis(50), FIRST_POLL);
                sleep(retry_after.unwrap_or(pace).max(least)).await;
                let answer =
                    self.call(operation.target, Class::Poll, operation.poll.clone(), &mut None).await;
                retry_after = answer.as_ref().ok().and_then(|answer| answer.reply.retry_after());
                pace = (started.elapsed() / 2).min(SLOWEST_POLL);
                last_failure = match answer.map_or_else(Progress::Unknown, |answer| operation.read(answer)) {
                    Progress::Ended(outcome) => return outcome,
                    Progress::Running => None,
                    Progress::Unknown(error) => {
                        if last_failure.is_none() {
                            tracing::warn!(target = %operation.target, %error, "cannot poll an operation; trying on");
                        }
                        Some(error)
                    }
                };
            }
        };
        timeout(Duration::from_secs(60 * minutes), polling).await.unwrap_or_else(|_| {
            let cause = last_failure.map(|error| format!("; the last poll failed: {}", error.summary()));
            let message = format!(
                "the operation was not seen to end in {minutes} minutes{}",
                cause.unwrap_or_default()
            );
            Err(Error::new(Kind::Transient, subject(operation.target), message)
                .with_code("OperationTimedOut"))
        })
    }
}

fn write_request(
    mut request: Request,
    target: &Target<'_>,
    body: Option<&Value>,
    precondition: Precondition,
) -> Result<Request> {
    match precondition {
        Precondition::Matches(etag) => request.insert_header("if-match", etag.to_string()),
        Precondition::Absent => request.insert_header("if-none-match", "*"),
        Precondition::None => {}
    }
    if let Some(body) = body.map(Value::to_string) {
        if body.len() > LARGEST_BODY {
            let message = format!("the request has {} bytes, and Azure's limit is 4 MiB", body.len());
            return Err(Error::new(Kind::Invalid, subject(target), message).with_code("RequestTooLarge"));
        }
        request.insert_header("content-type", "application/json");
        request.set_body(body);
    } else if request.method() == Method::Post {
        request.insert_header("content-length", "0");
    }
    Ok(request)
}

/// How to follow a write that Azure accepted, and at which link. `None` if it has already succeeded.
fn first_monitor<'a>(
    method: Method,
    target: &Target<'_>,
    reply: &'a Reply,
) -> Result<Option<(Monitor, Option<&'a str>)>> {
    let accepted = reply.status == 202;
    let returns_resource =
        matches!(method, Method::Put | Method::Patch) && !accepted && !reply.body.is_empty();
    let head = returns_resource.then(|| reply.json::<Head>());
    let state = head.as_ref().and_then(|head| head.as_ref().ok()?.state());

    // Network sends a link even when it has finished. Compute's state may still be the last operation's.
    if target.provider == Provider::Network && state == Some(ProvisioningState::Succeeded) {
        return Ok(None);
    }
    if let Some(link) = reply.header("azure-asyncoperation") {
        return Ok(Some((Monitor::Status, Some(link))));
    }
    if let Some(link) = reply.header("location").filter(|_| accepted) {
        return Ok(Some((Monitor::Location, Some(link))));
    }
    if accepted && method == Method::Post {
        let message = "Azure accepted the action, and gave no link by which to follow it";
        return Err(Error::new(Kind::Transient, subject(target), message).with_code("OutcomeUnknown"));
    }
    head.transpose()?;
    match progress_of(state, target) {
        Progress::Ended(outcome) if !accepted => outcome.map(|()| None),
        _ => Ok(Some((Monitor::Resource, None))),
    }
}

impl Operation<'_> {
    fn read(&mut self, Answer { reply, error }: Answer) -> Progress {
        match (self.monitor, error) {
            (Monitor::Status, Some(error)) if reply.is_success() => Progress::Ended(Err(error)),
            (Monitor::Status, None) => match operation_status(&reply) {
                Ok(ProvisioningState::Succeeded) => Progress::Ended(Ok(())),
                Ok(_) => Progress::Running,
                Err(error) => Progress::Unknown(error),
            },

            (Monitor::Location, None) if reply.status == 202 => {
                match reply.header("location").map(|link| follow(self.poll.url(), link)) {
                    Some(Err(error)) => return Progress::Ended(Err(error)),
                    Some(Ok(poll)) => self.poll = poll,
                    None => {}
                }
                Progress::Running
            }
            (Monitor::Location, None) => Progress::Ended(Ok(())),
            (Monitor::Location, Some(error)) if is_the_writes_answer(&reply, &error) => {
                Progress::Ended(Err(error))
            }

            (Monitor::Resource, None) => match reply.json::<Head>().map(|head| head.state()) {
                Err(error) => Progress::Unknown(error),
                // A deletion has ended well only when the resource is gone.
                Ok(None | Some(ProvisioningState::Succeeded)) if self.method == Method::Delete => {
                    Progress::Running
                }
                Ok(state) => progress_of(state, self.target),
            },
            (Monitor::Resource, Some(error)) if error.proves_absent(&subject(self.target)) => {
                Progress::Ended(Err(error))
            }

            (_, Some(error)) => Progress::Unknown(error),
        }
    }
}

/// A `Location` link gives the write's failure and its own in the same form.
fn is_the_writes_answer(reply: &Reply, error: &Error) -> bool {
    let about_the_poll = reply.status == 429
        || error.kind() == Kind::Transient
        || matches!(error.subject(), Subject::Caller)
        || (error.kind() == Kind::Absent && !matches!(error.subject(), Subject::Resource(_)));
    reply.is_success() || !about_the_poll
}

fn progress_of(state: Option<ProvisioningState>, target: &Target<'_>) -> Progress {
    let (kind, code, message) = match state {
        None | Some(ProvisioningState::Succeeded) => return Progress::Ended(Ok(())),
        Some(ProvisioningState::InProgress | ProvisioningState::Deleting) => return Progress::Running,
        Some(ProvisioningState::Failed) => (Kind::Transient, "Failed", "the resource is in the state Failed"),
        Some(ProvisioningState::Canceled) => (Kind::Conflict, "Canceled", "a later operation took over"),
    };
    Progress::Ended(Err(Error::new(kind, subject(target), message).with_code(code)))
}

fn subject(target: &Target<'_>) -> Subject {
    target.id.map_or(Subject::Unknown, ResourceId::subject)
}
