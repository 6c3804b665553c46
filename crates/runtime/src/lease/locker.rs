//! The Lease by which AKS and the cloud provider take turns at writing to the cloud.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use kube::{Client, ResourceExt};
use lazuli_error::{Error, Kind, Result};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout},
};

use super::{Record, claim, holder, term};
use crate::{pace::Backoff, sync::Task};

const NAME: &str = "aks-managed-resource-locker";
const PREVIOUS_HOLDER: &str = "aks-managed-resource-locker-previous-holder";
const IDENTITY: &str = "cloud-controller-manager";
/// With a program's name after it, the annotation that says `since/renewed` while that program uses the Lease.
const MARK: &str = "lazuli.io/used-by-";
const TERM: Duration = Duration::from_secs(900);
const RENEW_AFTER: Duration = Duration::from_secs(60);
/// How long the Lease is kept after the last write, and how long a refusal is remembered.
const LINGER: Duration = Duration::from_secs(1);

/// The gate before each write to the cloud: the Lease `kube-system/aks-managed-resource-locker`.
///
/// Concurrent writes share it, and it is released a second after the last, so a burst costs four requests.
/// Programs share it too, under the controller manager's identity, so that one that was killed holds up no
/// other. The last to finish releases it.
#[derive(Clone)]
pub struct Locker {
    shared: Arc<Shared>,
    _keeper: Arc<Task>,
}

/// Keeps the Lease ours until it is dropped.
#[must_use = "the Lease may be released as soon as this is dropped"]
pub struct Hold(Locker);

struct Shared {
    record: Record,
    mark: String,
    state: Mutex<State>,
    holds: watch::Sender<Holds>,
}

#[derive(Default)]
struct Holds {
    count: usize,
    abandoned: Option<Instant>,
}

impl Holds {
    fn is_idle(&self) -> bool {
        self.count == 0 && self.abandoned.is_none_or(|at| at.elapsed() >= TERM)
    }
}

#[derive(Default)]
struct State {
    /// Tells this process's mark from that of another replica of its program. It is set before the
    /// write, so that one with an unknown outcome is released too.
    acquired: Option<Timestamp>,
    renewed: Option<Instant>,
    refusal: Option<(Error, Instant)>,
}

impl Locker {
    /// The Lease's name, in `kube-system`.
    pub const LEASE: &str = NAME;

    /// Sends no request until the first [`hold`](Self::hold). A process takes the place of an earlier one
    /// of the same `program`.
    pub fn start(client: Client, program: &str) -> Self {
        let record = Record::new(client, "kube-system", NAME, Duration::from_secs(10));
        let mark = format!("{MARK}{program}");
        let shared =
            Arc::new(Shared { record, mark, state: Mutex::default(), holds: watch::Sender::default() });
        Self { _keeper: Arc::new(Task::spawn(shared.clone().keep())), shared }
    }

    /// Takes the Lease, or joins those of our writes that have it. While another has it, this fails as
    /// [`Kind::Busy`] and names the holder. It is safe to cancel.
    pub async fn hold(&self) -> Result<Hold> {
        self.shared.holds.send_modify(|holds| holds.count += 1);
        let hold = Hold(self.clone());
        self.shared.ensure().await.map(|()| hold)
    }

    /// Releases the Lease now, unless a [`Hold`] remains or was abandoned. Call it before the process ends.
    pub async fn release(&self) -> Result<()> {
        // An aborted task keeps its hold until the runtime comes round to it.
        if timeout(LINGER, self.shared.holds.subscribe().wait_for(|holds| holds.count == 0)).await.is_err() {
            return Ok(());
        }
        let late = |_| crate::classify::no_answer(3 * LINGER).during(format_args!("release {NAME}"));
        let release = async {
            match self.shared.release_if_idle().await {
                Err(error) if error.kind() == Kind::Conflict => self.shared.release_if_idle().await,
                outcome => outcome,
            }
        };
        timeout(3 * LINGER, release).await.map_err(late)?
    }
}

impl Hold {
    /// Says that the write may go on in the cloud with nobody waiting for its end. The Lease is then not
    /// released for a whole term of 15 minutes, so a process that ends meanwhile leaves it to expire.
    pub fn abandon(&self) {
        self.0.shared.holds.send_modify(|holds| holds.abandoned = Some(Instant::now()));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.shared.holds.send_modify(|holds| holds.count -= 1);
    }
}

impl Shared {
    async fn ensure(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        if state.renewed.is_some_and(|at| at.elapsed() < RENEW_AFTER) {
            return Ok(());
        }
        if let Some((error, _)) = state.refusal.as_ref().filter(|(_, at)| at.elapsed() < LINGER) {
            return Err(error.clone());
        }
        let mut taken = self.take(&mut state).await;
        if taken.as_ref().is_err_and(|error| error.kind() == Kind::Conflict) {
            taken = self.take(&mut state).await;
        }
        state.refusal = taken.clone().err().map(|error| (error, Instant::now()));
        taken
    }

    async fn take(&self, state: &mut State) -> Result<()> {
        let started = Instant::now();
        let mut lease = self.record.read().await?;
        // The Go provider has our identity and leaves no mark. Only its successor may take the Lease from it.
        let is_ours =
            |holder: &str| holder == IDENTITY && (self.mark.ends_with(IDENTITY) || is_marked(&lease));
        if let Some((other, until)) = holder(&lease).filter(|holder| !is_ours(holder)).zip(expiry(&lease))
            && Timestamp::now() < until
        {
            let subject = &self.record.subject;
            let message = format!("{other} holds {subject}, so writes to the cloud wait for it");
            let busy = Error::new(Kind::Busy, subject.clone(), message).with_code("LockedByAnother");
            return Err(busy.with_retry_after(2 * LINGER));
        }
        let (was_ours, now) = (holder(&lease) == Some(IDENTITY), Timestamp::now());
        let marks = lease.annotations_mut();
        marks.retain(|name, _| was_ours || !name.starts_with(MARK));
        marks.insert(self.mark.clone(), format!("{}/{now}", state.acquired.get_or_insert(now)));
        claim(&mut lease, IDENTITY, TERM);
        self.record.write(&lease).await?;
        state.renewed = Some(started);
        Ok(())
    }

    async fn release_if_idle(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        let Some(acquired) = state.acquired.filter(|_| self.holds.borrow().is_idle()) else { return Ok(()) };
        state.renewed = None;
        let mut lease = self.record.read().await?;
        let mark = lease.annotations_mut().remove(&self.mark);
        if holder(&lease) == Some(IDENTITY)
            && mark.is_some_and(|mark| mark.starts_with(&format!("{acquired}/")))
        {
            if !is_marked(&lease) {
                lease.spec.get_or_insert_default().holder_identity = Some(String::new());
                lease.annotations_mut().insert(PREVIOUS_HOLDER.into(), IDENTITY.into());
            }
            self.record.write(&lease).await?;
        }
        state.acquired = None;
        Ok(())
    }

    /// Renews under long writes, and releases when idle.
    async fn keep(self: Arc<Self>) {
        let (mut holds, mut backoff) = (self.holds.subscribe(), Backoff::default());
        loop {
            let is_idle = holds.borrow_and_update().is_idle();
            let quiet = if is_idle { LINGER } else { RENEW_AFTER / 4 };
            if timeout(quiet, holds.changed()).await.is_ok() {
                continue;
            }
            let result = if is_idle { self.release_if_idle().await } else { self.ensure().await };
            match result {
                Err(error) => backoff.wait_after(&error).await,
                Ok(()) => {
                    backoff.succeeded();
                    if is_idle && holds.changed().await.is_err() {
                        return;
                    }
                }
            }
        }
    }
}

/// Whether a program has used the Lease within a term, and has not finished.
fn is_marked(lease: &Lease) -> bool {
    let marks = lease.annotations().iter().filter(|(name, _)| name.starts_with(MARK));
    let mut renewals = marks.filter_map(|(_, mark)| mark.split_once('/')?.1.parse::<Timestamp>().ok());
    renewals.any(|renewed| Timestamp::now().duration_since(renewed).unsigned_abs() < TERM)
}

/// The term is long enough that the difference between two machines' clocks does not matter.
fn expiry(lease: &Lease) -> Option<Timestamp> {
    let spec = lease.spec.as_ref()?;
    let since = spec.renew_time.as_ref().or(spec.acquire_time.as_ref());
    let since = since.map(|time| time.0).or(lease.creation_timestamp().map(|time| time.0))?;
    let term = if spec.lease_duration_seconds.is_some() { term(spec) } else { TERM };
    Some(since.checked_add(term).unwrap_or(Timestamp::MAX))
}
