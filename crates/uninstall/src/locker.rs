//! The Lease that is shared with AKS. It goes with the install, unless someone else is using it.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::{
    Api,
    api::{DeleteParams, Preconditions},
};
use lazuli_error::{Kind, Result};
use lazuli_install::{Address, Component};
use lazuli_runtime::Locker;

use crate::{
    Fate, Item, Uninstall,
    objects::{Query, if_there},
    stop::lease,
};

const NAMESPACE: &str = "kube-system";

pub(crate) fn address() -> Address {
    lease(NAMESPACE, Locker::LEASE)
}

pub(crate) fn is_anothers(spec: &LeaseSpec) -> bool {
    let holder = spec.holder_identity.as_deref().unwrap_or_default();
    !holder.is_empty() && holder != Component::ControllerManager.name()
}

impl Uninstall<'_> {
    /// It is deleted only as it was just read, and only once: AKS may take it, or make it anew, at any moment.
    pub(crate) async fn remove_locker(&mut self) {
        let address = address();
        let is_planned =
            self.leases.extract_if(.., |query| *query == Query::new(address.clone())).count() > 0;
        if !is_planned || self.plan.held.contains_key(&Component::ControllerManager) {
            return;
        }
        let item = Item::from(&address);
        match self.delete_if_unused(&address).await {
            Ok(None) if !self.report.items.contains_key(&item) => {}
            Ok(fate) => self.report.set([item], &fate.unwrap_or(Fate::Removed)),
            Err(error) => drop(self.report.settle([item], Err(error))),
        }
    }

    /// `None` if it does not exist.
    async fn delete_if_unused(&self, address: &Address) -> Result<Option<Fate>> {
        let api = Api::<Lease>::namespaced(self.client.clone(), NAMESPACE);
        let in_use = Some(Fate::Kept("someone else is using it".into()));
        let Some(lease) = if_there(api.get(&address.name).await, "get", address)? else { return Ok(None) };
        if lease.spec.as_ref().is_some_and(is_anothers) {
            return Ok(in_use);
        }
        let as_read =
            Preconditions { uid: lease.metadata.uid, resource_version: lease.metadata.resource_version };
        let deleted = api.delete(&address.name, &DeleteParams::default().preconditions(as_read)).await;
        match if_there(deleted, "delete", address) {
            Err(error) if error.kind() == Kind::Conflict => Ok(in_use),
            // The server answers with the object only if that is still there.
            Ok(Some(answer)) if answer.is_left() => Ok(Some(Fate::Remains("a finalizer holds it".into()))),
            outcome => outcome.map(|_| Some(Fate::Removed)),
        }
    }
}
