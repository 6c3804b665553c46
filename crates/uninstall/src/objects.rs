//! The objects of an install: finding them, and telling whose they are.

use std::{collections::BTreeMap, time::Duration};

use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, ObjectMeta, PartialObjectMeta, Preconditions},
};
use lazuli_error::{Error, Kind, Result};
use lazuli_install::{Address, COMPONENT, Component, INSTANCE, Installer, MANAGED_BY, PART_OF, list_all};
use lazuli_runtime::KubeResultExt;
use tokio::time::sleep;

use crate::Item;

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";

/// What `lazuli install` applies, in the order of deletion: a right goes before the policy that limits it.
/// True where only the install's namespace is looked at.
const APPLIED: [(&str, &str, bool); 11] = [
    ("apps/v1", "Deployment", false),
    ("apps/v1", "DaemonSet", false),
    ("v1", "Service", false),
    ("v1", "Secret", true),
    (RBAC, "ClusterRoleBinding", false),
    (RBAC, "ClusterRole", false),
    (RBAC, "RoleBinding", false),
    (RBAC, "Role", false),
    ("v1", "ServiceAccount", true),
    (ADMISSION, "ValidatingAdmissionPolicyBinding", false),
    (ADMISSION, "ValidatingAdmissionPolicy", false),
];

/// What Kubernetes makes of those. We delete these too, as the garbage collector may be what is broken.
const DERIVED: [(&str, &str); 5] = [
    ("apps/v1", "ReplicaSet"),
    ("apps/v1", "ControllerRevision"),
    ("v1", "Pod"),
    ("v1", "Endpoints"),
    ("discovery.k8s.io/v1", "EndpointSlice"),
];

/// One request's worth of objects: those of a kind that have some labels, or one by its name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Query {
    address: Address,
    labels: String,
}

/// An object, without its contents.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub(crate) address: Address,
    pub(crate) metadata: ObjectMeta,
}

impl Query {
    pub(crate) fn new(address: Address) -> Self {
        Self { address, labels: String::new() }
    }

    pub(crate) fn labelled(address: Address, labels: &str) -> Self {
        Self { address, labels: labels.into() }
    }

    /// Everything that carries the labels of the install in `namespace`.
    pub(crate) fn of_install(namespace: &str) -> Vec<Self> {
        let kinds = APPLIED.into_iter().chain(DERIVED.map(|(version, kind)| (version, kind, true)));
        let query = |(version, kind, is_inside): (_, _, bool)| Self {
            address: Address::new(version, kind, is_inside.then_some(namespace), ""),
            labels: format!("{PART_OF}=lazuli,{MANAGED_BY}=lazuli,{INSTANCE}={namespace}"),
        };
        kinds.map(query).collect()
    }

    pub(crate) fn is_for_derived(&self) -> bool {
        DERIVED.iter().any(|(_, kind)| *kind == self.address.kind)
    }

    pub(crate) fn covers(&self, found: &Found) -> bool {
        self.address.kind == found.address.kind
            && (self.address.name.is_empty() || self.address == found.address)
    }

    pub(crate) async fn find(&self, client: &Client) -> Result<Vec<Found>> {
        let Self { address, labels } = self;
        let api = metadata_api(client, address.namespace.as_deref(), &address.resource());
        let found = |object: PartialObjectMeta<DynamicObject>| {
            let ObjectMeta { namespace, name, .. } = object.metadata.clone();
            let metadata = ObjectMeta { managed_fields: None, ..object.metadata };
            Some(Found { address: Address { namespace, name: name?, ..address.clone() }, metadata })
        };
        if !address.name.is_empty() {
            return Ok(Vec::from_iter(
                if_there(api.get(&address.name).await, "get", address)?.and_then(found),
            ));
        }
        match list_all(&api, &address.kind, labels, found).await {
            // These two groups may be unknown to the server, which then has none of their objects.
            Err(error) if error.code() == Some("ApiNotServed") && is_optional(address) => Ok(Vec::new()),
            listed => listed,
        }
    }
}

fn is_optional(address: &Address) -> bool {
    address.api_version == ADMISSION || address.api_version.starts_with("lazuli.io/")
}

pub(crate) fn metadata_api(
    client: &Client,
    namespace: Option<&str>,
    resource: &ApiResource,
) -> Api<PartialObjectMeta<DynamicObject>> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
        None => Api::all_with(client.clone(), resource),
    }
}

/// `None` if the object does not exist, which it cannot without its namespace or its definition.
pub(crate) fn if_there<T>(answer: kube::Result<T>, verb: &str, address: &Address) -> Result<Option<T>> {
    let namespace =
        lazuli_error::Subject::object("Namespace", None, address.namespace.as_deref().unwrap_or_default());
    match answer.if_present(verb, &address.subject()) {
        Err(error) if error.proves_absent(&namespace) => Ok(None),
        Err(error) if error.code() == Some("ApiNotServed") && is_optional(address) => Ok(None),
        // One missing right is one cause, however many objects it is missing for.
        Err(error) if error.kind() == Kind::Denied => {
            let message = error.message().replace(&format!(" {:?}", address.name), "");
            let general = Error::new(Kind::Denied, error.subject().clone(), message)
                .with_code(error.code().unwrap_or("Forbidden"))
                .with_advice(error.advice().unwrap_or_default());
            Err(general.during(format_args!("{verb} {address}")))
        }
        answer => answer,
    }
}

impl Found {
    pub(crate) fn item(&self) -> Item {
        (&self.address).into()
    }

    pub(crate) fn component(&self) -> Option<Component> {
        self.metadata.labels.as_ref()?.get(COMPONENT)?.parse().ok()
    }

    pub(crate) fn installer(&self) -> Installer {
        Installer::of(&self.metadata)
    }

    pub(crate) fn is_derived(&self) -> bool {
        DERIVED.iter().any(|(_, kind)| *kind == self.address.kind)
    }

    /// Whether it is the install's in `namespace`, given that one of the plan's queries found it.
    pub(crate) fn belongs_to(&self, namespace: &str) -> bool {
        let home = self.address.namespace.as_deref();
        match self.address.kind.as_str() {
            // These carry no label, or that of whichever install applied them last.
            "Lease" | "NodeRetirement" | "CustomResourceDefinition" => true,
            kind => {
                matches!(self.installer(), Installer::Lazuli(_))
                    && home.is_none_or(|home| {
                        home == namespace || (kind.starts_with("Role") && home == "kube-system")
                    })
            }
        }
    }

    /// Why it has to stay for the next run, if it has to.
    pub(crate) fn reason_to_hold(&self, held: &BTreeMap<Component, &'static str>) -> Option<&'static str> {
        let component = match self.address.kind.as_str() {
            // Whichever component is held may need the cloud configuration.
            "Secret" => return held.values().next().copied(),
            "Lease" => self.address.name.parse().unwrap_or(Component::ControllerManager),
            "NodeRetirement" => Component::NodeRetirer,
            _ => self.component()?,
        };
        held.get(&component).copied()
    }

    pub(crate) fn is_going(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Deletes this very object, and no later one of its name.
    pub(crate) async fn delete(&self, client: &Client) -> Result<()> {
        let this_one = Preconditions { uid: self.metadata.uid.clone(), resource_version: None };
        let (api, params) = (self.address.api(client), DeleteParams::background().preconditions(this_one));
        let mut tries = 0..5;
        loop {
            match if_there(api.delete(&self.address.name, &params).await, "delete", &self.address) {
                Err(error) if error.kind() == Kind::Throttled && tries.next().is_some() => {
                    sleep(Duration::from_secs(1)).await
                }
                // The next look finds whichever has the name now.
                Err(error) if error.kind() == Kind::Conflict => return Ok(()),
                outcome => return outcome.map(drop),
            }
        }
    }
}
