//! One request to Resource Manager: gate, budget, token, exchange, classification, record.

use std::time::Duration;

use azure_core::http::{Method, Request};
use lazuli_error::{Error, Kind, Result, Subject};
use tokio::time::{Instant, timeout};
use url::Url;

use super::{Arm, Target, WritePermit};
use crate::{
    CallRecord,
    budget::{Class, Demand},
    classify::Failure,
    transport::{Reply, server, url_under},
};

/// Resource Manager itself gives up on a provider after 60 s, and its answer says more than our timeout.
const CALL_DEADLINE: Duration = Duration::from_secs(70);
const GATE_DEADLINE: Duration = Duration::from_secs(60);

/// What Azure answered, and the failure that it means, if any.
pub(super) struct Answer {
    pub(super) reply: Reply,
    pub(super) error: Option<Error>,
}

impl Answer {
    pub(super) fn into_result(self) -> Result<Reply> {
        self.error.map_or(Ok(self.reply), Err)
    }
}

impl Arm {
    pub(super) async fn url(&self, target: &Target<'_>, query: &[(&str, &str)]) -> Result<Url> {
        let base = &self.shared.authenticator.endpoints().await?.resource_manager;
        let mut query = query.to_vec();
        if query.iter().all(|(key, _)| *key != "api-version") {
            query.insert(0, ("api-version", target.api_version));
        }
        Ok(url_under(base, target.path().iter().map(String::as_str), &query))
    }

    /// An `Err` means that Azure did not answer. A write leaves its permit in `held` as it is sent.
    pub(super) async fn call(
        &self,
        target: &Target<'_>,
        class: Class,
        mut request: Request,
        held: &mut Option<WritePermit>,
    ) -> Result<Answer> {
        request.insert_header("user-agent", self.shared.user_agent.clone());
        request.insert_header("accept", "application/json");
        let answer = self.attempt(target, class, &mut request, held).await?;
        if answer.reply.status != 401 {
            return Ok(answer);
        }
        // A 401 comes before any work is done, so even a write is safe to repeat.
        *held = None;
        self.shared.authenticator.forget_tokens_of(&request);
        self.attempt(target, class, &mut request, held).await
    }

    async fn attempt(
        &self,
        target: &Target<'_>,
        class: Class,
        request: &mut Request,
        held: &mut Option<WritePermit>,
    ) -> Result<Answer> {
        let shared = &self.shared;
        let Target { subscription, id: resource, provider, .. } = *target;
        let demand = Demand { subscription, resource, provider, class, bulk: self.bulk };

        // Both come before the budget, or the calls that they held up would leave in one burst. Both come
        // after it too, since a lease or a token can run out during the wait.
        self.clear_to_send(&demand, request).await?;
        let queued = Instant::now();
        shared.budget.admit(&demand).await?;
        let waited = queued.elapsed();
        *held = self.clear_to_send(&demand, request).await?;

        let sent = Instant::now();
        let answer = shared.transport.send(request, CALL_DEADLINE).await.map(|reply| {
            let failure = Failure::of(&reply, class);
            shared.budget.learn(&demand, &reply, failure.as_ref().and_then(Failure::throttler));
            Answer { error: failure.map(|failure| failure.classify(target)), reply }
        });

        let error = answer.as_ref().map_or_else(Some, |answer| answer.error.as_ref());
        let record = CallRecord {
            method: request.method().as_str(),
            resource_type: if class == Class::Poll { "operations" } else { target.metric_label() },
            status: answer.as_ref().ok().map(|answer| answer.reply.status),
            code: error.and_then(Error::code),
            duration: sent.elapsed(),
            waited,
            throttled: error.is_some_and(|error| error.kind() == Kind::Throttled),
        };
        tracing::trace!(%target, ?record, "called Azure");
        if let Some(observer) = &shared.observer {
            observer.observe(&record);
        }
        answer
    }

    async fn clear_to_send(&self, demand: &Demand<'_>, request: &mut Request) -> Result<Option<WritePermit>> {
        self.shared.authenticator.authorize(request, demand.subscription).await?;
        let Some(gate) = self.shared.write_gate.as_ref().filter(|_| demand.class.writes()) else {
            return Ok(None);
        };
        let permit = timeout(GATE_DEADLINE, gate()).await.unwrap_or_else(|_| {
            let message = "this process may not write at present, so the write was not sent";
            Err(Error::new(Kind::Transient, Subject::Caller, message).with_code("WritesFenced"))
        });
        permit.map(Some)
    }
}

/// A GET of a link from an answer to `origin`. A token goes only to the configured host, whatever a link says.
pub(super) fn follow(origin: &Url, link: &str) -> Result<Request> {
    match origin.join(link) {
        Ok(url) if url.origin() == origin.origin() && url.scheme() == origin.scheme() => {
            Ok(Request::new(url, Method::Get))
        }
        other => {
            let elsewhere = other.map_or("no valid address".into(), |url| server(&url).to_string());
            let message = format!("the answer links to {elsewhere}, which is not the configured host");
            Err(Error::new(Kind::Transient, server(origin), message).with_code("ForeignLink").with_advice(
                "Set resourceManagerEndpoint to the address by which Resource Manager names itself.",
            ))
        }
    }
}
