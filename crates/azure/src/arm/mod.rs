//! The Resource Manager client.

mod call;
mod operation;
mod permissions;
mod read;
mod target;

use std::{fmt, sync::Arc};

use azure_core::http::{HttpClient, Method};
use futures::future::BoxFuture;
use lazuli_error::{Error, Result, ResultExt};
pub use permissions::Permissions;
use serde_json::Value;
pub(crate) use target::Target;

use crate::{
    CloudConfig, Credential, Observer, Precondition, ResourceId, auth::Authenticator, budget::Budget,
    transport::Transport,
};

/// Decides whether this process may still write, as a leader whose lease is running out may not.
///
/// It is awaited before a write queues for the request budget, and again just before the write is sent. An
/// error fails the write unsent, and so does a minute without an answer.
pub type WriteGate = Arc<dyn Fn() -> BoxFuture<'static, Result<WritePermit>> + Send + Sync>;

/// What a [`WriteGate`] hands out. The last one given is kept until the write returns.
pub type WritePermit = Box<dyn Permit>;

/// Whatever must be held during a write, such as a lock.
pub trait Permit: Send + Sync {
    /// The write's future was dropped after the write had been sent, so its operation may still be running.
    fn abandon(&self) {}
}

impl Permit for () {}

/// What [`Arm::connect`] takes beside the configuration.
#[derive(Clone, Default)]
pub struct Options {
    /// Carries every request, to Resource Manager, Entra and the metadata service, instead of the network.
    pub http_client: Option<Arc<dyn HttpClient>>,
    /// Is asked before each write.
    pub write_gate: Option<WriteGate>,
    /// Is told of each request to Resource Manager.
    pub observer: Option<Arc<dyn Observer>>,
}

/// A client for Azure Resource Manager. Clones share its tokens, connections and request budget.
///
/// A write returns when its operation has ended, and is never repeated, except once after a 401. However it
/// ends, the resource may have changed: read it again. Dropping a write's future does not stop the operation.
#[derive(Clone)]
pub struct Arm {
    shared: Arc<Shared>,
    bulk: bool,
}

struct Shared {
    transport: Transport,
    authenticator: Authenticator,
    budget: Budget,
    user_agent: String,
    write_gate: Option<WriteGate>,
    observer: Option<Arc<dyn Observer>>,
}

impl Arm {
    /// Checks that the configuration is enough to call Azure. Nothing is sent before the first call, so this
    /// succeeds while Azure is away, and an error here does not pass by itself.
    pub async fn connect(config: &CloudConfig, options: Options) -> Result<Self> {
        let transport = Transport::internet(options.http_client.clone())?;
        let authenticator = Authenticator::new(config, transport.clone(), options.http_client)?;
        if let Some(key) = config.missing_for_arm() {
            return Err(Error::invalid(key, "is not set in the cloud configuration"));
        }
        let shared = Shared {
            transport,
            authenticator,
            budget: Budget::default(),
            user_agent: config.user_agent.clone(),
            write_gate: options.write_gate,
            observer: options.observer,
        };
        Ok(Self { shared: Arc::new(shared), bulk: false })
    }

    /// [`connect`](Self::connect) for a command that a person runs outside the cluster, with the credential
    /// that [`Credential::on_workstation`] picks. It never calls the metadata service.
    pub async fn connect_from_workstation(config: &CloudConfig, options: Options) -> Result<Self> {
        let credential = Some(Credential::on_workstation(config.credential.as_ref()));
        Self::connect(&CloudConfig { credential, ..config.clone() }, options).await
    }

    /// A handle for work that grows with the nodes. Its calls get the budget after polls and ordinary calls,
    /// and leave them a fifth of every burst.
    #[must_use]
    pub fn bulk(&self) -> Self {
        Self { bulk: true, ..self.clone() }
    }

    /// Creates or replaces a resource.
    pub async fn put(&self, id: &ResourceId, body: &Value, precondition: Precondition) -> Result<()> {
        self.write(Method::Put, &Target::resource(id), Some(body), precondition).await
    }

    /// Changes the given fields of a resource. Unlike a PUT, it cannot bring back one that was just deleted.
    pub async fn patch(&self, id: &ResourceId, body: &Value, precondition: Precondition) -> Result<()> {
        self.write(Method::Patch, &Target::resource(id), Some(body), precondition).await
    }

    /// Deletes a resource. One that the answer proves absent counts as deleted.
    pub async fn delete(&self, id: &ResourceId, precondition: Precondition) -> Result<()> {
        let outcome = self.write(Method::Delete, &Target::resource(id), None, precondition).await;
        outcome.or_absent(&id.subject()).map(drop)
    }

    /// Runs an action of a resource, such as `migrateToIpBased`.
    pub async fn post(&self, id: &ResourceId, action: &str, body: Option<&Value>) -> Result<()> {
        self.write(Method::Post, &Target::action(id, action), body, Precondition::None).await
    }
}

impl fmt::Debug for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arm").field("bulk", &self.bulk).finish_non_exhaustive()
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").finish_non_exhaustive()
    }
}
