//! Kubernetes events, written in the background.

mod book;

use std::{
    fmt::Display,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::{Event, ObjectReference};
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use lazuli_error::{Kind, Result};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use self::book::{Book, Occurrence};
use crate::{
    KubeResultExt,
    pace::{Backoff, Bucket},
    subject_of,
    sync::{Held, Task},
};

/// Records core/v1 events without ever making its caller wait. It needs `create` and `patch` on `events`.
///
/// A repeat raises the count of the first event, at most every 10 s. One object gets a burst of 25 distinct
/// events of a type, then one a minute. Up to 4,096 wait to be written; past that, new ones are dropped.
#[derive(Clone, Debug)]
pub struct Events {
    component: Arc<str>,
    shared: Arc<Shared>,
    _writer: Arc<Task>,
}

#[derive(Debug, Default)]
struct Shared {
    book: Mutex<Book>,
    recorded: Notify,
    /// Whether anything that is due has yet to be written.
    busy: watch::Sender<bool>,
}

impl Events {
    /// Starts a recorder whose events name `component` as their source. Give it a client of its own, so that
    /// events take nothing from the request budget of more important writes.
    pub fn start(client: Client, component: &str) -> Self {
        let shared = Arc::<Shared>::default();
        let writer = Task::spawn(write_all(client, shared.clone()));
        Self { component: component.into(), shared, _writer: Arc::new(writer) }
    }

    /// The same recorder, naming another source.
    #[must_use]
    pub fn for_component(&self, component: &str) -> Self {
        Self { component: component.into(), ..self.clone() }
    }

    /// Records that something went as it should. `kubectl describe` finds it only if `object` has its UID.
    pub fn normal(&self, object: &ObjectReference, reason: &str, message: impl Display) {
        self.record("Normal", object, reason, &message);
    }

    /// Records something that a person should look at.
    pub fn warning(&self, object: &ObjectReference, reason: &str, message: impl Display) {
        self.record("Warning", object, reason, &message);
    }

    fn record(&self, type_: &'static str, object: &ObjectReference, reason: &str, message: &dyn Display) {
        let occurrence = Occurrence::new(self.component.clone(), type_, object, reason, message);
        let mut book = self.shared.book.lock().held();
        if book.record(occurrence) {
            self.shared.busy.send_replace(true);
            self.shared.recorded.notify_one();
        } else {
            tracing::debug!(object = object.name, reason, "dropped an event, as there are too many");
        }
    }

    /// Gives waiting events up to a second to be written. Call it before the process ends.
    pub async fn flush(&self) {
        let mut busy = self.shared.busy.subscribe();
        if timeout(Duration::from_secs(1), busy.wait_for(|busy| !busy)).await.is_err() {
            tracing::debug!("some events were not written");
        }
    }
}

/// A Node as the object of an event. Where its UID is not known, pass its name, as the kubelet does.
pub fn node_reference(name: &str, uid: &str) -> ObjectReference {
    let [api_version, kind, name, uid] = ["v1", "Node", name, uid].map(|part| Some(part.into()));
    ObjectReference { api_version, kind, name, uid, ..ObjectReference::default() }
}

async fn write_all(client: Client, shared: Arc<Shared>) {
    let mut pace = Bucket::new(200, Duration::from_millis(20));
    let mut backoff = Backoff::default();
    loop {
        let (due, wake) = {
            let mut book = shared.book.lock().held();
            let due = book.take_due();
            shared.busy.send_replace(due.is_some());
            (due, book.next_due())
        };
        let Some((occurrence, event, is_repeat)) = due else {
            tokio::select! {
                () = shared.recorded.notified() => {}
                () = sleep_until(wake.unwrap_or_else(Instant::now)), if wake.is_some() => {}
            }
            continue;
        };
        sleep(pace.reserve()).await;
        match write(&client, &event, is_repeat).await {
            Ok(()) => backoff.succeeded(),
            Err(error) if error.kind().passes_by_itself() => {
                shared.book.lock().held().schedule(&occurrence);
                backoff.wait_after(&error).await;
            }
            Err(error) if error.kind() == Kind::Denied => backoff.report(&error),
            // The usual cause is a namespace that went with the object.
            Err(error) => tracing::debug!(%error, "an event was refused"),
        }
    }
}

async fn write(client: &Client, event: &Event, is_repeat: bool) -> Result<()> {
    let (namespace, name) = (event.namespace().unwrap_or_default(), event.name_any());
    let api = Api::<Event>::namespaced(client.clone(), &namespace);
    let subject = subject_of::<Event>(Some(&namespace), &name);
    if is_repeat {
        let count = serde_json::json!({ "count": event.count, "lastTimestamp": event.last_timestamp });
        let patched = api.patch(&name, &PatchParams::default(), &Patch::Merge(count)).await;
        if patched.if_present("patch", &subject)?.is_some() {
            return Ok(());
        }
    }
    let all = subject_of::<Event>(Some(&namespace), "");
    api.create(&PostParams::default(), event).await.about("create", &all).map(drop)
}
