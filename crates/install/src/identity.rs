//! Whether a cloud configuration is this cluster's. With another's, everything looks gone or orphaned.

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use lazuli_azure::{CloudConfig, ResourceId};
use lazuli_error::{Error, Kind, Result};
use lazuli_machines::{MachineId, labels};

use crate::list_all;

/// Every Node, less what is bulky.
pub async fn nodes(client: &Client) -> Result<Vec<Node>> {
    let slim = |mut node: Node| {
        node.metadata.managed_fields = None;
        node.status.iter_mut().for_each(|status| status.images = None);
        [node]
    };
    list_all(&Api::all(client.clone()), "Node", "", slim).await
}

/// The machine of a Node that a cloud provider looks after.
pub fn machine_of(node: &Node) -> Option<MachineId> {
    let id = node.spec.as_ref()?.provider_id.as_deref();
    MachineId::from_provider_id(id.filter(|_| !labels::is_unmanaged(id, node.labels()))?)
}

/// An error if the cluster has machines, and the configuration is about none of them.
pub fn check_same_cluster(nodes: &[Node], config: &CloudConfig) -> Result<()> {
    let home = config.cluster_group();
    require_a_node(nodes, &home, |node, group| {
        let named = node.labels().get(labels::RESOURCE_GROUP);
        *group == home || named.is_some_and(|name| *group == ResourceId::group(home.subscription(), name))
    })
}

/// The same, before anything is deleted. A Node that names its own resource group fits every configuration
/// of its subscription, and so proves nothing.
pub fn prove_same_cluster(nodes: &[Node], config: &CloudConfig) -> Result<()> {
    let home = config.cluster_group();
    require_a_node(nodes, &home, |_, group| *group == home)
}

fn require_a_node(
    nodes: &[Node],
    home: &ResourceId,
    fits: impl Fn(&Node, &ResourceId) -> bool,
) -> Result<()> {
    let belongs = |node: &Node| machine_of(node).is_some_and(|machine| fits(node, &machine.group()));
    let ids = nodes.iter().filter_map(|node| node.spec.as_ref()?.provider_id.as_deref());
    match ids.into_iter().find(|id| !id.is_empty()).filter(|_| !nodes.iter().any(belongs)) {
        None => Ok(()),
        Some(id) => Err(Error::new(
            Kind::Blocked,
            home.subject(),
            format_args!("no Node runs in {home}; one is {id}"),
        )
        .with_code("OtherCluster")
        .with_advice(
            "Check that the kubeconfig's context and the cloud configuration are of the same cluster.",
        )),
    }
}

/// Whether any of these resources is named after the Service with this UID.
///
/// Tags prove nothing, since another cluster's Service may have the same name.
pub fn bears_uid(resources: &[ResourceId], uid: &str) -> bool {
    let digits: String = uid.chars().filter(|c| *c != '-').take(31).collect();
    resources.iter().any(|id| id.name().to_ascii_lowercase().contains(&digits))
}
