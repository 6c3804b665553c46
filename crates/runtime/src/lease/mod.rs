//! Leases, with only `get`, `create` and `update`, which is all that the Go provider's chart grants.

mod leader;
mod locker;

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use lazuli_error::{Result, ResultExt, Subject};

pub use self::{
    leader::{LeaderFlags, Leadership},
    locker::{Hold, Locker},
};
use crate::{classify::within, subject_of};

/// One Lease on the server.
struct Record {
    api: Api<Lease>,
    name: String,
    subject: Subject,
    deadline: Duration,
}

impl Record {
    fn new(client: Client, namespace: &str, name: &str, deadline: Duration) -> Self {
        let subject = subject_of::<Lease>(Some(namespace), name);
        Self { api: Api::namespaced(client, namespace), name: name.into(), subject, deadline }
    }

    /// The Lease, or a blank one that [`Self::write`] will create.
    async fn read(&self) -> Result<Lease> {
        let found = within(self.deadline, "get", &self.subject, self.api.get(&self.name)).await;
        let mut lease = found.or_absent(&self.subject)?.unwrap_or_default();
        lease.metadata.name = Some(self.name.clone());
        Ok(lease)
    }

    /// Succeeds only if nobody has written since `lease` was read.
    async fn write(&self, lease: &Lease) -> Result<Lease> {
        let (params, subject) = (PostParams::default(), &self.subject);
        match lease.metadata.resource_version {
            Some(_) => {
                within(self.deadline, "update", subject, self.api.replace(&self.name, &params, lease)).await
            }
            None => within(self.deadline, "create", subject, self.api.create(&params, lease)).await,
        }
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn term(spec: &LeaseSpec) -> Duration {
    Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0))
}

/// Makes `identity` the holder for `term` from now.
fn claim<'a>(lease: &'a mut Lease, identity: &str, term: Duration) -> &'a mut LeaseSpec {
    let changes_hands = holder(lease) != Some(identity);
    let existed = lease.metadata.resource_version.is_some();
    let spec = lease.spec.get_or_insert_default();
    spec.renew_time = Some(MicroTime(Timestamp::now()));
    spec.lease_duration_seconds = Some(term.as_secs_f64().ceil() as i32);
    if changes_hands {
        spec.holder_identity = Some(identity.into());
        spec.acquire_time.clone_from(&spec.renew_time);
        spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0).saturating_add(existed.into()));
    }
    spec
}
