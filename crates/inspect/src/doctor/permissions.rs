//! Whether the roles of the cluster's identity allow what Lazuli does. Nothing is tried: Azure is asked.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use lazuli_azure::{BackendPoolType, Credential, ManagedIdentity, ResourceId};
use lazuli_error::Result;
use lazuli_install::identity::machine_of;
use lazuli_machines::labels::is_control_plane;
use serde_json::Value;

use super::{Area, Check, Objects, Verdict, annotation, is_on, resources::Found};
use crate::{Inspector, text::listed};

const AREA: Area = Area::Permissions;
/// A provider that may run anywhere is judged by this many of its hosts.
const MOST_HOSTS: usize = 7;

pub(super) async fn check(inspector: &Inspector, objects: &Objects, found: &Found) -> Vec<Check> {
    let (config, mut checks) = (&inspector.config, Vec::new());
    // `None` is the caller. Whoever is signed in to the Azure CLI is not the cluster, and their roles say nothing.
    let principals: BTreeSet<Option<String>> = match &config.credential {
        Some(own) if *own == Credential::on_workstation(Some(own)) => [None].into(),
        Some(Credential::ManagedIdentity(identity)) => {
            principals(inspector, identity, &objects.nodes, &mut checks).await.into_iter().map(Some).collect()
        }
        _ => {
            let finding = "the cluster's credential cannot be used from here, so its roles are not known";
            let remedy = "Run this where its token or certificate file is, or see `az role assignment list --all --assignee ID`.";
            return vec![AREA.found(Verdict::Unchecked, finding, remedy)];
        }
    };
    let needs = needs(inspector, objects, found);
    for (principal, (scope, actions)) in
        principals.iter().flat_map(|it| needs.iter().map(move |need| (it, need)))
    {
        let (roles, who) = match principal {
            Some(id) => (inspector.arm.permissions_of(id, scope).await, format!("the managed identity {id}")),
            None => (inspector.arm.permissions(scope).await, "the application".into()),
        };
        let lacking =
            roles.map(|roles| actions.iter().filter(|action| !roles.allow(action)).collect::<Vec<_>>());
        checks.push(match lacking {
            Err(error) => AREA.of_error(Verdict::Unchecked, &error),
            Ok(none) if none.is_empty() => AREA.passed(format_args!("{who} has what it needs on {}", scope.short())),
            Ok(lacking) => AREA.failed(
                format_args!("{who} lacks {} on {}", listed(lacking), scope.short()),
                format_args!(
                    "Add that to its role, or: az role assignment create --role Contributor --assignee {} --scope {scope}",
                    principal.as_ref().unwrap_or(&config.aad_client_id)
                ),
            ),
        });
    }
    checks
}

/// The object IDs that the identity has on the machines where the controller manager can run.
async fn principals(
    inspector: &Inspector,
    identity: &ManagedIdentity,
    nodes: &[Node],
    checks: &mut Vec<Check>,
) -> BTreeSet<String> {
    let provider = inspector.setup.providers.controller_manager();
    let selector = provider
        .and_then(|it| it.pod.node_selector.as_ref())
        .filter(|it| it.keys().any(|key| key != "kubernetes.io/os"));
    let is_host = |node: &&Node| match selector {
        Some(selector) => selector.iter().all(|(key, value)| node.labels().get(key) == Some(value)),
        None => is_control_plane(node.labels()),
    };
    let hosts: BTreeSet<_> =
        nodes.iter().filter(is_host).filter_map(machine_of).map(|it| it.resource().top_level()).collect();
    if hosts.is_empty() {
        let finding =
            "no Node is known to host the controller manager, so its managed identity was not found";
        checks.push(AREA.found(
            Verdict::Unchecked,
            finding,
            "See `az role assignment list --all --assignee ID`.",
        ));
    }
    let mut principals = BTreeSet::new();
    for host in hosts.iter().take(MOST_HOSTS) {
        let body: Result<_> =
            async { inspector.arm.get(host).await?.map(|it| it.to_value()).transpose() }.await;
        match body.map(|body| principal(&body.unwrap_or_default()["identity"], identity)) {
            Ok(Some(id)) => drop(principals.insert(id)),
            Ok(None) => checks.push(Area::Credentials.failed(
                format_args!(
                    "{} can host the controller manager, and lacks the managed identity that is configured",
                    host.short()
                ),
                "Assign the identity to it, or correct userAssignedIdentityID.",
            )),
            Err(error) => checks.push(AREA.of_error(Verdict::Unchecked, &error)),
        }
    }
    principals
}

fn principal(assigned: &Value, wanted: &ManagedIdentity) -> Option<String> {
    let all = assigned["userAssignedIdentities"].as_object().into_iter().flatten();
    let (mut all, is) = (all.collect::<Vec<_>>().into_iter(), |a: &Value, b: &str| {
        a.as_str().is_some_and(|a| a.eq_ignore_ascii_case(b))
    });
    let entry = match wanted {
        ManagedIdentity::SystemAssigned if assigned["principalId"].is_string() => assigned,
        // Asked for no identity, the metadata service gives that of a machine which has just one.
        ManagedIdentity::SystemAssigned => all.next().filter(|_| all.len() == 0)?.1,
        ManagedIdentity::ClientId(id) => all.find(|(_, entry)| is(&entry["clientId"], id))?.1,
        ManagedIdentity::ResourceId(id) => all.find(|(key, _)| key.eq_ignore_ascii_case(id.as_str()))?.1,
    };
    entry["principalId"].as_str().map(Into::into)
}

/// The actions that this cluster's features take, by the narrowest scope at which a role could give them.
fn needs(inspector: &Inspector, objects: &Objects, found: &Found) -> BTreeMap<ResourceId, BTreeSet<String>> {
    let (config, setup, mut needs) = (&inspector.config, &inspector.setup, BTreeMap::<_, BTreeSet<_>>::new());
    let mut need = |scope: &ResourceId, kind: &str, verbs: &str| {
        if !found.absent.iter().any(|absent| absent.contains(scope)) {
            needs
                .entry(scope.clone())
                .or_default()
                .extend(verbs.split(' ').map(|verb| format!("Microsoft.{kind}/{verb}")));
        }
    };
    let has_nic_pools =
        setup.serves_services && config.backend_pool_type == BackendPoolType::NodeIpConfiguration;
    let on_members = if has_nic_pools { "read write" } else { "read" };
    for machine in objects.nodes.iter().filter_map(machine_of) {
        let group = machine.group();
        if machine.scale_set().is_some() {
            need(&group, "Compute/virtualMachineScaleSets", on_members);
            need(&group, "Compute/virtualMachineScaleSets/virtualMachines", on_members);
            need(&group, "Compute/virtualMachineScaleSets/virtualMachines/networkInterfaces", "read");
        } else {
            need(&group, "Compute/virtualMachines", "read");
            need(&group, "Network/networkInterfaces", on_members);
        }
    }
    if let Some(table) = config.route_table().filter(|_| setup.routes.is_some()) {
        need(
            &if found.route_table.is_some() { table } else { table.resource_group() },
            "Network/routeTables",
            "read write",
        );
    }
    if !setup.serves_services {
        return needs;
    }
    let balancers = config.load_balancer_group();
    need(&balancers, "Network/loadBalancers", "read write delete");
    need(
        &balancers,
        "Network/loadBalancers/backendAddressPools",
        if has_nic_pools { "join/action" } else { "write" },
    );
    let group = |service, key| annotation(service, key).map(str::trim).filter(|name| !name.is_empty());
    let groups =
        objects.services.iter().filter_map(|service| group(service, "azure-load-balancer-resource-group"));
    for name in groups.chain([config.resource_group.as_str()]) {
        need(&config.network_group(name), "Network/publicIPAddresses", "read write delete join/action");
    }
    if let Some(id) = config.security_group() {
        need(&id, "Network/networkSecurityGroups", "read write");
    }
    if let Some((id, _)) = &found.subnet {
        need(id, "Network/virtualNetworks/subnets", "read join/action");
    }
    for service in objects.services.iter().filter(|service| is_on(service, "azure-pls-create")) {
        let name =
            group(service, "azure-pls-resource-group").unwrap_or(&config.private_link_service_resource_group);
        need(
            &ResourceId::group(&config.subscription_id, name),
            "Network/privateLinkServices",
            "read write delete",
        );
    }
    needs
}
