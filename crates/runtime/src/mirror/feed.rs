//! List, then watch, for ever.

use std::{fmt::Debug, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Resource,
    api::{ListParams, WatchEvent, WatchParams},
};
use lazuli_error::{Error, Kind, Result};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Key, Watch,
    store::{Objects, Store},
};
use crate::{KubeResultExt, api_server, classify::within, pace::Backoff};

const PAGE_DEADLINE: Duration = Duration::from_secs(60);

/// Kubernetes supports 150,000 pods in a cluster, and no kind that is watched here is more numerous.
const MOST_OBJECTS: usize = 1_000_000;
const MOST_PAGES: usize = 20_000;

/// A watch that ends or fails sooner than this, with nothing delivered, has not worked.
const PROBATION: Duration = Duration::from_secs(1);

pub(super) struct Feed<K, T, P> {
    pub(super) api: Api<K>,
    pub(super) watch: Watch,
    pub(super) project: P,
    pub(super) store: Arc<Store<T>>,
}

impl<K, T, P> Feed<K, T, P>
where
    K: Resource + Clone + Debug + DeserializeOwned,
    T: PartialEq,
    P: Fn(K) -> Option<T>,
{
    pub(super) async fn run(self) {
        let mut backoff = Backoff::default();
        loop {
            // After any failure only a new list shows that the view has caught up.
            let Err(error) = self.follow(&mut backoff).await;
            self.store.standing.send_modify(|standing| standing.error = Some(error.clone()));
            backoff.wait_after(&error).await;
        }
    }

    async fn follow(&self, backoff: &mut Backoff) -> Result<std::convert::Infallible> {
        let mut version = self.list().await?;
        loop {
            let started = Instant::now();
            self.watch(&mut version, backoff).await?;
            // Something in between that ends every watch early must not make us spin.
            sleep_until(started + PROBATION).await;
        }
    }

    /// Replaces the view, and returns the version from which to watch.
    async fn list(&self) -> Result<String> {
        let mut params = ListParams::default().limit(self.watch.page_size);
        params.label_selector.clone_from(&self.watch.labels);
        params.field_selector.clone_from(&self.watch.fields);
        let (mut objects, mut count) = (Objects::new(), 0);
        for _ in 0..MOST_PAGES {
            let page = within(PAGE_DEADLINE, "list", &self.store.subject, self.api.list(&params)).await?;
            count += page.items.len();
            if count > MOST_OBJECTS {
                break;
            }
            for object in page.items {
                let key = key_of(&object);
                if let Some(value) = (self.project)(object) {
                    let value = self.store.share(&key, value);
                    objects.entry(key.namespace).or_default().insert(key.name, value);
                }
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.store.replace(objects);
                return Ok(page.metadata.resource_version.unwrap_or_default());
            }
        }
        let message = format!("the list is over the limit of {MOST_PAGES} pages or {MOST_OBJECTS} objects");
        let error = Error::new(Kind::Blocked, api_server(), message).with_code("ListTooLong");
        Err(error.during(format_args!("list {}", self.store.subject)))
    }

    /// Applies one watch's events. `Ok` means that another may carry on from `version`.
    async fn watch(&self, version: &mut String, backoff: &mut Backoff) -> Result<()> {
        let params = WatchParams {
            label_selector: self.watch.labels.clone(),
            field_selector: self.watch.fields.clone(),
            timeout: Some(fastrand::u32(300..600)),
            ..WatchParams::default()
        };
        let (from, deadline) = (version.clone(), self.watch.silence.min(Duration::from_secs(15)));
        let events = within(deadline, "watch", &self.store.subject, self.api.watch(&params, &from)).await?;
        let mut events = pin!(events.peekable());
        match timeout(PROBATION, events.as_mut().peek()).await {
            Ok(None) => {
                let error = Error::new(Kind::Transient, api_server(), "the watch ended at once");
                return Err(error.during(format_args!("watch {}", self.store.subject)));
            }
            // The waits must go on growing, as each failure costs the server a whole list.
            Ok(Some(Err(_) | Ok(WatchEvent::Error(_)))) => {}
            Ok(Some(Ok(_))) | Err(_) => backoff.succeeded(),
        }
        // A dead connection looks like a quiet one. Opening the next watch tells them apart.
        while let Ok(Some(event)) = timeout(self.watch.silence, events.next()).await {
            let (object, exists) = match event.about("watch", &self.store.subject)? {
                WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                WatchEvent::Deleted(object) => (object, false),
                WatchEvent::Bookmark(bookmark) => {
                    *version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => {
                    return Err(kube::Error::Api(status)).about("watch", &self.store.subject);
                }
            };
            if let Some(reached) = &object.meta().resource_version {
                version.clone_from(reached);
            }
            match exists {
                true => self.store.set(key_of(&object), (self.project)(object)),
                false => self.store.delete(key_of(&object)),
            }
        }
        Ok(())
    }
}

fn key_of(object: &impl Resource) -> Key {
    let meta = object.meta();
    Key {
        namespace: meta.namespace.as_deref().unwrap_or_default().into(),
        name: meta.name.as_deref().unwrap_or_default().into(),
    }
}
