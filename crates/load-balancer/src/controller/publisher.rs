//! Writes each Service's state to Kubernetes, and tells of changes in events, metrics and the log.

use std::{
    collections::{BTreeMap, HashMap},
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use lazuli_error::{Kind, Result};
use lazuli_runtime::{Events, KubeResultExt, subject_of};
use tokio::{task::JoinSet, time::Instant};

use super::{
    ServiceMetrics,
    status::{Seen, condition_for},
};
use crate::{Orphan, Phase, Report, State, Warning};

const MOST_PATCHES: usize = 32;

/// Most Services are done before anyone could read what they wait for, so a wait is written only after this.
const SHORT_WAIT: Duration = Duration::from_secs(3);

/// A passing failure to read Azure changes no condition before this.
const SHORT_OUTAGE: Duration = Duration::from_secs(10);

const LONGEST_BACKOFF: Duration = Duration::from_secs(20);

/// What we remember of one Service between plans.
struct Track {
    /// The sort of phase that it is in, and since when.
    phase: (Option<Discriminant<Phase>>, Instant),
    /// The revision that the stored condition speaks of.
    judged: u64,
    /// Since when it has waited for its first address.
    pending: Option<Instant>,
    /// Since when it has had work to do.
    working: Option<Instant>,
    failure: Option<String>,
    warnings: Vec<Warning>,
    /// What the last patch was made from, and whether it had the condition. Another waits until the watch shows something newer.
    sent: Option<(Arc<Seen>, State, bool)>,
    is_patching: bool,
    failures: u32,
    not_before: Instant,
}

pub(super) struct Publisher {
    client: Client,
    events: Events,
    metrics: ServiceMetrics,
    tracks: HashMap<String, Track>,
    patches: JoinSet<(String, Result<()>)>,
    /// Whether some Service found no room among them.
    is_behind: bool,
    wake: Option<Instant>,
    orphans: Vec<Orphan>,
    node_warnings: BTreeMap<Arc<str>, Warning>,
}

impl Publisher {
    pub(super) fn new(client: Client, events: Events, metrics: ServiceMetrics) -> Self {
        let (tracks, patches) = (HashMap::new(), JoinSet::new());
        Self {
            client,
            events,
            metrics,
            tracks,
            patches,
            is_behind: false,
            wake: None,
            orphans: Vec::new(),
            node_warnings: BTreeMap::new(),
        }
    }

    /// Waits until [`publish`](Self::publish) has something more to do. It is safe to cancel.
    pub(super) async fn progress(&mut self) {
        let timer = tokio::time::sleep_until(self.wake.unwrap_or_else(Instant::now));
        let mut next = tokio::select! {
            Some(ended) = self.patches.join_next() => Some(ended),
            () = timer, if self.wake.is_some() => None,
            else => std::future::pending().await,
        };
        while let Some(ended) = next {
            if let Some((track, result)) =
                ended.ok().and_then(|(uid, result)| Some((self.tracks.get_mut(&uid)?, result)))
            {
                track.patched(result);
            }
            // Publishing looks at every Service, so it waits until there is room for many.
            next = if self.is_behind && self.patches.len() > MOST_PATCHES / 2 {
                self.patches.join_next().await
            } else {
                self.patches.try_join_next()
            };
        }
    }

    pub(super) fn publish(&mut self, report: &Report, services: &[Arc<Seen>]) {
        let now = Instant::now();
        (self.wake, self.is_behind) = (None, false);
        self.tracks.retain(|uid, _| report.services.contains_key(uid));
        for (seen, state) in
            services.iter().filter_map(|seen| Some((seen, report.services.get(seen.intent.uid())?)))
        {
            let mut track = self.tracks.remove(seen.intent.uid()).unwrap_or_else(|| Track::new(seen, now));
            if track.phase.0 != Some(discriminant(&state.phase)) {
                track.phase = (Some(discriminant(&state.phase)), now);
            }
            self.write(seen, state, &mut track, now);
            self.announce(seen, state, &mut track, now);
            self.tracks.insert(seen.intent.uid().into(), track);
        }
        self.metrics.show(report);
        if let Some(orphans) = &report.orphans {
            for orphan in orphans.iter().filter(|orphan| !self.orphans.contains(orphan)) {
                tracing::warn!(resources = %orphan, "these belong to no Service, and stay until `lazuli gc` releases them");
            }
            self.orphans.clone_from(orphans);
        }
        for (name, warning) in report
            .node_warnings
            .iter()
            .filter(|(name, warning)| self.node_warnings.get(*name) != Some(warning))
        {
            let node = lazuli_runtime::node_reference(name, name);
            self.events.warning(&node, warning.reason, &warning.message);
        }
        self.node_warnings.clone_from(&report.node_warnings);
    }

    fn wake_at(&mut self, instant: Instant) {
        self.wake = Some(self.wake.map_or(instant, |wake| wake.min(instant)));
    }

    fn write(&mut self, seen: &Arc<Seen>, state: &State, track: &mut Track, now: Instant) {
        let revision = seen.intent.wishes.revision;
        let claims_ready = seen.condition.as_ref().is_some_and(|condition| condition.status == "True");
        let due = match &state.phase {
            Phase::Unsure(None) if seen.condition.is_some() && track.judged == revision => None,
            Phase::Waiting(_) if claims_ready && !seen.intent.is_releasing() => Some(now),
            Phase::Waiting(_) | Phase::Unsure(None) => {
                Some(track.working.unwrap_or(track.phase.1) + SHORT_WAIT)
            }
            Phase::Unsure(Some(error)) if error.kind().passes_by_itself() => {
                Some(track.phase.1 + SHORT_OUTAGE)
            }
            _ => Some(now),
        };
        let is_due = due.is_some_and(|due| due <= now);
        due.filter(|_| !is_due)
            .into_iter()
            .chain((track.not_before > now).then_some(track.not_before))
            .for_each(|at| self.wake_at(at));
        let is_sent = track
            .sent
            .as_ref()
            .is_some_and(|(on, sent, was_due)| Arc::ptr_eq(on, seen) && sent == state && *was_due == is_due);
        if is_sent || track.is_patching || track.not_before > now {
            return;
        }
        if self.patches.len() >= MOST_PATCHES {
            self.is_behind = true;
            return;
        }
        let patch = seen.patch(state, condition_for(&seen.intent, state).filter(|_| is_due));
        track.sent = Some((seen.clone(), state.clone(), is_due));
        let Some(patch) = patch else { return track.patched(Ok(())) };
        track.is_patching = true;
        let (namespace, name) = (
            seen.reference.namespace.clone().unwrap_or_default(),
            seen.reference.name.clone().unwrap_or_default(),
        );
        let (api, uid) =
            (Api::<Service>::namespaced(self.client.clone(), &namespace), seen.intent.uid().to_owned());
        self.patches.spawn(async move {
            let patched = api.patch_status(&name, &PatchParams::default(), &Patch::Strategic(patch)).await;
            (
                uid,
                patched
                    .if_present("patch the status of", &subject_of::<Service>(Some(&namespace), &name))
                    .map(drop),
            )
        });
    }

    fn announce(&self, seen: &Seen, state: &State, track: &mut Track, now: Instant) {
        let (events, object, service, is_releasing) =
            (&self.events, &seen.reference, seen.intent.name(), seen.intent.is_releasing());
        match &state.phase {
            Phase::Waiting(_) | Phase::Failing { .. } if track.working.is_none() => {
                track.working = Some(now);
                if is_releasing {
                    events.normal(object, "DeletingLoadBalancer", "Deleting load balancer");
                } else {
                    events.normal(object, "EnsuringLoadBalancer", "Ensuring load balancer");
                }
            }
            Phase::Ready | Phase::Released => {
                track.failure = None;
                if let Some(since) = track.working.take() {
                    self.metrics.finished(is_releasing, now - since);
                    if is_releasing {
                        events.normal(object, "DeletedLoadBalancer", "Deleted load balancer");
                        tracing::info!(service, "released a Service");
                    } else {
                        events.normal(object, "EnsuredLoadBalancer", "Ensured load balancer");
                        tracing::info!(service, addresses = ?state.addresses.as_deref().unwrap_or_default(), "a Service is ready");
                    }
                }
            }
            _ => {}
        }
        if let Some(since) = track.pending.take_if(|_| state.addresses.is_some()) {
            self.metrics.addressed(now - since);
        }
        let failure = match &state.phase {
            Phase::Failing { error, .. } => Some(error),
            Phase::Unsure(error) => error.as_ref().filter(|error| !error.kind().passes_by_itself()),
            _ => None,
        };
        if let Some((error, summary)) = failure
            .map(|error| (error, error.summary()))
            .filter(|(_, summary)| track.failure.as_ref() != Some(summary))
        {
            events.warning(
                object,
                if is_releasing { "DeleteLoadBalancerFailed" } else { "SyncLoadBalancerFailed" },
                &summary,
            );
            tracing::warn!(service, %error, "a Service cannot go on");
            self.metrics.failed(is_releasing);
            track.failure = Some(summary);
        }
        for warning in state.warnings.iter().filter(|warning| !track.warnings.contains(warning)) {
            events.warning(object, warning.reason, &warning.message);
        }
        if !matches!(state.phase, Phase::Unsure(_)) || track.warnings.len() < state.warnings.len() {
            track.warnings.clone_from(&state.warnings);
        }
    }
}

impl Track {
    fn new(seen: &Seen, now: Instant) -> Self {
        Self {
            phase: (None, now),
            judged: seen.intent.wishes.revision,
            pending: seen.intent.published.is_empty().then_some(now),
            working: None,
            failure: None,
            warnings: Vec::new(),
            sent: None,
            is_patching: false,
            failures: 0,
            not_before: now,
        }
    }

    fn patched(&mut self, result: Result<()>) {
        self.is_patching = false;
        match result {
            Ok(()) => {
                self.failures = 0;
                if let Some((seen, _, true)) = &self.sent {
                    self.judged = seen.intent.wishes.revision;
                }
            }
            Err(error) => {
                // A conflict means that the watch is about to show a newer Service.
                if error.kind() != Kind::Conflict {
                    tracing::warn!(%error, "cannot update a Service");
                }
                self.not_before = Instant::now()
                    + (Duration::from_millis(100) * 2_u32.pow(self.failures)).min(LONGEST_BACKOFF);
                self.failures = (self.failures + 1).min(8);
                self.sent = None;
            }
        }
    }
}
