//! Reading a Node's fields, and writing to exactly the Node that was judged.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{Node, NodeCondition, ObjectReference, Taint},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use lazuli_error::{Kind, Result, Subject};
use lazuli_machines::{MachineId, labels};
use lazuli_runtime::{KubeResultExt, subject_of};
use serde_json::{Value, json};

/// A Node is written to from several sides just when it joins or fails.
const ATTEMPTS: usize = 8;

/// One Node, as distinct from an earlier or later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Identity {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) created: Timestamp,
}

/// A write that holds only for the version of the Node from which it was planned.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Write {
    /// A merge patch of metadata and spec.
    Patch(Value),
    /// A merge patch of the status.
    Status(Value),
    Delete,
}

impl Identity {
    pub(crate) fn of(node: &Node) -> Option<Self> {
        Some(Self {
            name: node.metadata.name.clone()?,
            uid: node.uid()?,
            created: node.creation_timestamp()?.0,
        })
    }

    pub(crate) fn age(&self, now: Timestamp) -> Duration {
        now.duration_since(self.created).try_into().unwrap_or_default()
    }

    pub(crate) fn subject(&self) -> Subject {
        subject_of::<Node>(None, &self.name)
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        lazuli_runtime::node_reference(&self.name, &self.uid)
    }

    /// Reads this Node, plans from what was read, and writes on condition that nothing has changed since.
    /// Returns the plan's own account of the write, or `None` if there was none or the Node has gone.
    pub(crate) async fn write<T>(
        &self,
        api: &Api<Node>,
        plan: impl Fn(&Node) -> Result<Option<(Write, T)>>,
    ) -> Result<Option<T>> {
        let mut attempt = 1;
        loop {
            let node = api.get(&self.name).await.if_present("get", &self.subject())?;
            let Some(node) = node.filter(|node| node.metadata.uid.as_ref() == Some(&self.uid)) else {
                return Ok(None);
            };
            let Some((write, account)) = plan(&node)? else { return Ok(None) };
            match self.send(api, node.resource_version(), write).await {
                Err(error) if error.kind() == Kind::Conflict && attempt < ATTEMPTS => attempt += 1,
                sent => return Ok(sent?.map(|()| account)),
            }
        }
    }

    async fn send(&self, api: &Api<Node>, version: Option<String>, write: Write) -> Result<Option<()>> {
        let conditional = |mut patch: Value| {
            patch["metadata"]["resourceVersion"] = json!(version);
            Patch::Merge(patch)
        };
        let (name, params) = (&self.name, PatchParams::default());
        let (verb, sent) = match write {
            Write::Patch(patch) => ("patch", api.patch(name, &params, &conditional(patch)).await.map(drop)),
            Write::Status(status) => {
                let patch = conditional(json!({ "status": status }));
                ("patch the status of", api.patch_status(name, &params, &patch).await.map(drop))
            }
            Write::Delete => {
                let exactly = Preconditions { uid: Some(self.uid.clone()), resource_version: version };
                ("delete", api.delete(name, &DeleteParams::default().preconditions(exactly)).await.map(drop))
            }
        };
        sent.if_present(verb, &self.subject())
    }
}

pub(crate) fn provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
}

pub(crate) fn machine(node: &Node) -> Option<MachineId> {
    MachineId::from_provider_id(provider_id(node)?)
}

pub(crate) fn is_unmanaged(node: &Node) -> bool {
    labels::is_unmanaged(provider_id(node), node.labels())
}

pub(crate) fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

pub(crate) fn conditions(node: &Node) -> &[NodeCondition] {
    node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

pub(crate) fn condition<'a>(node: &'a Node, type_: &str) -> Option<&'a NodeCondition> {
    conditions(node).iter().find(|condition| condition.type_ == type_)
}
