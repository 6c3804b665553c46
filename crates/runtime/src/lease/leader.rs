//! Leader election that client-go's candidates can take part in.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::builder::NonEmptyStringValueParser;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::Client;
use lazuli_error::{Error, Kind, Result, Subject};
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::{Record, claim, holder, term};
use crate::{Process, flags, pace::Backoff, sync::Held};

/// `--leader-elect` and its settings.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Leader election", about = None, long_about = None)]
pub struct LeaderFlags {
    /// Work only while holding a Lease, so that several replicas can run.
    #[arg(long, default_value_t = true)]
    pub leader_elect: bool,

    /// How long others wait for a silent leader.
    #[arg(long = "leader-elect-lease-duration", default_value = "15s", value_parser = flags::duration)]
    #[arg(value_name = "DURATION")]
    lease_duration: Duration,

    /// How long a leader that cannot renew goes on working.
    #[arg(long = "leader-elect-renew-deadline", default_value = "10s", value_parser = flags::duration)]
    #[arg(value_name = "DURATION")]
    renew_deadline: Duration,

    /// The time between renewals, and between tries to take the Lease.
    #[arg(long = "leader-elect-retry-period", default_value = "2s", value_parser = flags::duration)]
    #[arg(value_name = "DURATION")]
    retry_period: Duration,

    #[arg(long = "leader-elect-resource-lock", hide = true, value_parser = ["leases"])]
    resource_lock: Option<String>,

    /// The Lease's name. The default is the program's.
    #[arg(long = "leader-elect-resource-name", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    lease_name: Option<String>,

    /// The Lease's namespace.
    #[arg(long = "leader-elect-resource-namespace", default_value = "kube-system", value_name = "NAMESPACE")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    lease_namespace: String,
}

/// Says whether this process may still write. It reads the clock, so a starved renewal cannot prolong it.
#[derive(Clone, Debug)]
pub struct Leadership(Option<Arc<Mutex<Instant>>>);

impl Leadership {
    /// For a process that runs without an election.
    pub fn unopposed() -> Self {
        Self(None)
    }

    /// False from the renew deadline on, and from then for ever.
    pub fn may_write(&self) -> bool {
        self.0.as_ref().is_none_or(|until| Instant::now() < *until.lock().held())
    }

    /// [`may_write`](Self::may_write) as a result. Call it just before each write.
    pub fn check(&self) -> Result<()> {
        if self.may_write() { Ok(()) } else { Err(lost("this process is no longer the leader")) }
    }
}

fn lost(why: impl std::fmt::Display) -> Error {
    Error::new(Kind::Busy, Subject::Caller, why).with_code("LeadershipLost")
}

impl LeaderFlags {
    /// Waits to become the leader, then runs `work` until it ends, the process shuts down (`Ok`) or the Lease
    /// is lost (`Err`). In the last two cases `work` is dropped. The Lease is then handed over at once.
    ///
    /// Give it a client of its own, so that renewals never queue behind other requests.
    pub async fn lead(
        &self,
        default_name: &str,
        client: Client,
        process: &Process,
        work: impl AsyncFnOnce(Leadership) -> Result<()>,
    ) -> Result<()> {
        let shutdown = &process.shutdown;
        if !self.leader_elect {
            return shutdown.run_until_cancelled(work(Leadership::unopposed())).await.unwrap_or(Ok(()));
        }
        let name = self.lease_name.as_deref().unwrap_or(default_name);
        let mut candidate = Candidate::new(self, client, name)?;
        let contact = candidate.contact.clone();
        process.health.ready_when("leader-election", move || contact.lock().held().clone());
        let family = Family::<[(&str, String); 1], Gauge>::default();
        let family = process.metrics.register("leader_election_master_status", "1 on the leader", family);
        let is_leader = family.get_or_create_owned(&[("name", name.to_owned())]);

        tracing::info!(lease = %candidate.record.subject, identity = candidate.identity, "waiting to lead");
        let mut outcome = Ok(());
        if let Some(until) = shutdown.run_until_cancelled(candidate.acquire()).await {
            tracing::info!(lease = %candidate.record.subject, "became the leader");
            is_leader.set(1);
            let until = Arc::new(Mutex::new(until));
            let _revoked_however_this_ends = Revoke(&until);
            outcome = tokio::select! {
                biased;
                () = shutdown.cancelled() => Ok(()),
                error = candidate.keep(&until) => Err(error),
                outcome = work(Leadership(Some(until.clone()))) => outcome,
            };
            is_leader.set(0);
        }
        if let Err(error) = candidate.release().await {
            tracing::warn!(%error, "the Lease was not handed over, so it will have to expire");
        }
        outcome
    }
}

struct Revoke<'a>(&'a Mutex<Instant>);

impl Drop for Revoke<'_> {
    fn drop(&mut self) {
        let mut until = self.0.lock().held();
        *until = Instant::now().min(*until);
    }
}

struct Candidate<'a> {
    flags: &'a LeaderFlags,
    record: Record,
    identity: String,
    /// Our last successful write, on which the next can build without a read.
    written: Option<Lease>,
    /// Whether any write of ours may have arrived.
    has_claimed: bool,
    /// Another's record, and when we first saw it so. Other machines' clocks are never trusted.
    rival: Option<(LeaseSpec, Instant)>,
    contact: Arc<Mutex<Result<()>>>,
    backoff: Backoff,
}

impl<'a> Candidate<'a> {
    fn new(flags: &'a LeaderFlags, client: Client, name: &str) -> Result<Self> {
        let LeaderFlags { lease_duration, renew_deadline, retry_period, .. } = *flags;
        if lease_duration <= renew_deadline {
            let problem = "must be longer than --leader-elect-renew-deadline";
            return Err(Error::invalid("--leader-elect-lease-duration", problem));
        }
        if retry_period.is_zero() || renew_deadline <= retry_period.mul_f64(1.2) {
            let problem =
                "must be above zero, and more than 1.2 times shorter than --leader-elect-renew-deadline";
            return Err(Error::invalid("--leader-elect-retry-period", problem));
        }
        Ok(Self {
            flags,
            // One request that hangs leaves time for another.
            record: Record::new(client, &flags.lease_namespace, name, renew_deadline / 2),
            identity: format!("{}_{}", crate::host_name()?, uuid::Uuid::new_v4()),
            written: None,
            has_claimed: false,
            rival: None,
            contact: Arc::new(Mutex::new(Ok(()))),
            backoff: Backoff::default(),
        })
    }

    /// Returns the time until which we may write.
    async fn acquire(&mut self) -> Instant {
        loop {
            let until = Instant::now() + self.flags.renew_deadline;
            if self.attempt().await == Ok(true) && Instant::now() + self.flags.retry_period < until {
                return until;
            }
            sleep(self.flags.retry_period.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Renews until that is no longer possible, and returns why.
    async fn keep(&mut self, until: &Mutex<Instant>) -> Error {
        loop {
            let deadline = *until.lock().held();
            sleep_until(deadline.min(Instant::now() + self.flags.retry_period)).await;
            // Others count from when they see the write, which is later than this.
            let started = Instant::now();
            let renewed =
                if started < deadline { timeout_at(deadline, self.attempt()).await.ok() } else { None };
            let (mut until, lease) = (until.lock().held(), &self.record.subject);
            match renewed {
                _ if Instant::now() >= deadline => {
                    let cause = self.contact.lock().held().clone().err().map(|error| format!(": {error}"));
                    let (limit, cause) = (self.flags.renew_deadline, cause.unwrap_or_default());
                    return lost(format_args!("{lease} could not be renewed within {limit:?}{cause}"));
                }
                Some(Ok(true)) => *until = started + self.flags.renew_deadline,
                Some(Ok(false)) => return lost(format_args!("another process has taken {lease}")),
                Some(Err(_)) | None => {}
            }
        }
    }

    /// One try to take or renew the Lease. `Ok(false)` if another holds it.
    async fn attempt(&mut self) -> Result<bool> {
        let mut result = self.claim_if_free().await;
        if result.as_ref().is_err_and(|error| matches!(error.kind(), Kind::Conflict | Kind::Absent)) {
            result = self.claim_if_free().await;
        }
        match &result {
            Ok(_) => self.backoff.succeeded(),
            Err(error) => self.backoff.report(error),
        }
        *self.contact.lock().held() = result.clone().map(drop);
        result
    }

    async fn claim_if_free(&mut self) -> Result<bool> {
        let mut lease = match self.written.take() {
            Some(lease) => lease,
            None => self.record.read().await?,
        };
        match &lease.spec {
            // A Lease that was deleted has not ended its holder's term.
            None => {}
            Some(_) if holder(&lease).is_none_or(|holder| holder == self.identity) => self.rival = None,
            Some(spec) if self.rival.as_ref().is_some_and(|(seen, _)| seen == spec) => {}
            Some(spec) => self.rival = Some((spec.clone(), Instant::now())),
        }
        if self.rival.as_ref().is_some_and(|(spec, since)| since.elapsed() < term(spec)) {
            return Ok(false);
        }
        claim(&mut lease, &self.identity, self.flags.lease_duration);
        self.has_claimed = true;
        self.written = Some(self.record.write(&lease).await?);
        Ok(true)
    }

    async fn release(&mut self) -> Result<()> {
        self.record.deadline = Duration::from_secs(2);
        // A renewal that was cut short may still arrive, and make the first try conflict.
        for is_last_try in [false, true].into_iter().filter(|_| self.has_claimed) {
            let mut lease = self.record.read().await?;
            if holder(&lease) != Some(&self.identity) {
                break;
            }
            claim(&mut lease, &self.identity, Duration::from_secs(1)).holder_identity = Some(String::new());
            match self.record.write(&lease).await {
                Err(error) if error.kind() == Kind::Conflict && !is_last_try => {}
                result => return result.map(|_| tracing::info!("handed over the Lease")),
            }
        }
        Ok(())
    }
}
