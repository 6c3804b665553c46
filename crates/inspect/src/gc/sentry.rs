//! Keeps a release from writing once the Services are no longer those that it was planned for.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, ResourceExt};
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_load_balancer::RECORD_ANNOTATION;
use lazuli_runtime::{Mirror, Watch};
use serde_json::json;

#[derive(Clone)]
pub(super) struct Sentry {
    /// What each LoadBalancer Service asks for.
    wishes: Mirror<String>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    accepted: HashSet<Arc<String>>,
    has_refused: bool,
}

impl Sentry {
    pub(super) async fn start(client: &Client) -> Result<Self> {
        let wishes = Mirror::start(Api::all(client.clone()), Watch::all(), |mut service: Service| {
            // The controller writes this one.
            service.annotations_mut().remove(RECORD_ANNOTATION);
            let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() == Some("LoadBalancer"))?;
            Some(json!([service.uid(), service.annotations(), spec]).to_string())
        });
        wishes.answered().await?;
        Ok(Self { wishes, state: Arc::default() })
    }

    /// Call it before the cluster is read for a plan, so that the plan knows all that is accepted.
    pub(super) fn accept_services(&self) {
        *self.state() = State { accepted: self.wishes.list().into_iter().collect(), has_refused: false };
    }

    pub(super) fn has_refused(&self) -> bool {
        self.state().has_refused
    }

    /// Whether a write may be sent now.
    pub(super) fn check(&self) -> impl Fn() -> Result<()> + Send + Sync + use<> {
        let sentry = self.clone();
        move || {
            sentry.wishes.status()?;
            let mut state = sentry.state();
            state.has_refused |= !sentry.wishes.list().iter().all(|wish| state.accepted.contains(wish));
            if !state.has_refused {
                return Ok(());
            }
            // This kind neither passes by itself nor blames one orphan, so the release gives up its plan at once.
            Err(Error::new(Kind::Denied, Subject::Caller, "a Service was created or edited meanwhile")
                .with_advice("Run this again."))
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
