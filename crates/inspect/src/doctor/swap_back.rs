//! What the Go provider would treat differently. None of it is wrong under Lazuli, so each is a warning.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use lazuli_azure::{Document, ResourceId, VmType};
use lazuli_error::Result;
use lazuli_install::{Component, Implementation};
use lazuli_install::{identity::machine_of, some_of};
use lazuli_load_balancer::{Phase, READY_CONDITION, Report};
use lazuli_machines::labels::NO_NEW_FLOWS_TAINT;
use serde_json::Value;

use super::{Area, Check, DOMAIN, Objects, Verdict, annotation, is_on, resources::Found};
use crate::{
    Inspector,
    inspector::{addresses_of, name_of},
};

const AREA: Area = Area::SwapBack;
const INTERNAL: &str = "azure-load-balancer-internal";
const DENY_REST: &str = "azure-deny-all-except-load-balancer-source-ranges";

/// The ends of the keys whose values Lazuli trims and the Go provider does not.
const UNTRIMMED: [&str; 16] = [
    "azure-load-balancer-internal-subnet",
    "azure-load-balancer-ipv4",
    "azure-load-balancer-ipv6",
    "azure-pip-name",
    "azure-pip-name-ipv6",
    "azure-pip-prefix-id",
    "azure-pip-prefix-id-ipv6",
    "azure-additional-public-ips",
    "azure-dns-label-name",
    "azure-load-balancer-disable-tcp-reset",
    "azure-disable-load-balancer-floating-ip",
    "azure-load-balancer-enable-high-availability-ports",
    "azure-disable-load-balancer-nsg-rule",
    DENY_REST,
    "_no_lb_rule",
    "_no_probe_rule",
];

/// Flags of Lazuli's that the Go provider does not know.
const OWN_FLAGS: [&str; 2] = ["load-balancer-limits", "route-table-limit"];

#[derive(Default)]
struct Differences(Vec<Check>);

impl Differences {
    /// Adds a warning if anything is `affected`. The finding reads "`affected`: `what`".
    fn add(&mut self, affected: impl IntoIterator<Item = String>, what: &str, remedy: &str) {
        let affected: Vec<_> = affected.into_iter().collect();
        self.0.extend(
            (!affected.is_empty())
                .then(|| AREA.warned(format_args!("{}: {what}", some_of(affected)), remedy)),
        );
    }
}

pub(super) async fn check(
    inspector: &Inspector,
    objects: &Objects,
    report: &Report,
    found: &Found,
) -> Vec<Check> {
    let mut all = Differences::default();
    in_services(&mut all, inspector, &objects.services, report);
    in_nodes(&mut all, inspector, objects);
    in_flags(&mut all, inspector);
    in_shared_resources(&mut all, inspector, objects, report, found);
    match foreign_private_links(inspector, report).await {
        Ok(links) => all.add(
            links,
            "this cluster did not make it, but the Go provider deletes it with its frontend, connections and all",
            "Move its consumers off before that Service is deleted.",
        ),
        Err(error) => all.0.push(AREA.of_error(Verdict::Unchecked, &error)),
    }
    if all.0.is_empty() {
        all.0.push(AREA.passed("no known difference applies to this cluster"));
    }
    let conditions =
        objects.services.iter().flat_map(|it| it.status.iter().flat_map(|it| it.conditions.iter().flatten()));
    if conditions.into_iter().any(|condition| condition.type_ == READY_CONDITION) {
        all.0.push(AREA.passed(format_args!(
            "the Services' {READY_CONDITION} condition would go stale, and do no harm"
        )));
    }
    all.0
}

fn in_services(all: &mut Differences, inspector: &Inspector, services: &[Service], report: &Report) {
    let those = |test: &dyn Fn(&Service) -> bool| {
        services.iter().filter(|it| test(it)).map(|it| format!("Service {}", name_of(it))).collect::<Vec<_>>()
    };
    let state = |service: &Service| report.services.get(service.metadata.uid.as_ref()?);
    let fails_for = |service: &Service, reasons: &[&str]| matches!(state(service).map(|it| &it.phase), Some(Phase::Failing { reason, .. }) if reasons.contains(&reason.as_str()));
    all.add(
        those(&|service| {
            let balancer = state(service).and_then(|state| state.balancer.as_ref());
            let is_public = balancer.is_some_and(|id| !id.name().to_ascii_lowercase().ends_with("-internal"));
            let is_odd = |value: &str| value != "true" && !value.trim().eq_ignore_ascii_case("false");
            annotation(service, INTERNAL).is_some_and(is_odd) && !is_public
        }),
        &format!("the Go provider would give it a PUBLIC address, as {INTERNAL} is not exactly \"true\""),
        "Write the value as \"true\".",
    );
    all.add(
        those(&|service| fails_for(service, &["AddressWouldChange", "AddressNotFound"])),
        "Lazuli holds its address, which the Go provider would replace without asking",
        "Undo the edit that asks for it, or take the new address first. `lazuli status` shows the cause.",
    );
    all.add(
        those(&|service| fails_for(service, &["BasicLoadBalancer"])),
        "its load balancer is Basic, which the Go provider deletes and rebuilds",
        "Upgrade the load balancer and its public IPs to Standard first.",
    );
    let padded = services.iter().flat_map(|service| {
        let is_padded = |(key, value): &(&String, &String)| {
            key.starts_with(DOMAIN)
                && UNTRIMMED.iter().any(|end| key.ends_with(end))
                && !value.trim().is_empty()
                && value.split(',').any(|item| item != item.trim())
        };
        service
            .annotations()
            .iter()
            .filter(is_padded)
            .map(|(key, _)| format!("{key} of Service {}", name_of(service)))
    });
    all.add(padded, "the value has blanks, which the Go provider does not trim", "Remove the blanks.");

    let mut by_address = BTreeMap::<IpAddr, Vec<&Service>>::new();
    for service in services {
        addresses_of(service)
            .into_iter()
            .for_each(|address| by_address.entry(address).or_default().push(service));
    }
    all.add(
        those(&|service| {
            let addresses = addresses_of(service);
            let mut sharers = addresses.iter().filter_map(|address| by_address.get(address)).flatten();
            is_on(service, DENY_REST) && sharers.any(|sharer| !is_on(sharer, DENY_REST))
        }),
        "the Go provider drops its deny-all rule whenever it serves another Service on the same address",
        &format!("Put {DENY_REST} on every Service that shares the address."),
    );

    let has_pools = !inspector.config.multiple_standard_load_balancer_configurations.is_empty();
    let is_local = |it: &&Service| {
        it.spec.as_ref().and_then(|it| it.external_traffic_policy.as_deref()) == Some("Local")
    };
    let mut by_pool = BTreeMap::<String, Vec<String>>::new();
    for name in services.iter().filter(|_| has_pools).filter(is_local).map(name_of) {
        by_pool.entry(name.replace('/', "-")).or_default().push(format!("Service {name}"));
    }
    all.add(
        by_pool.into_values().filter(|names| names.len() > 1).flatten(),
        "the Go provider gives them one backend pool, as their names differ only in where the namespace ends",
        "Rename one of them.",
    );
}

fn in_nodes(all: &mut Differences, inspector: &Inspector, objects: &Objects) {
    let nodes = || objects.nodes.iter().map(|node| (format!("Node {}", node.name_any()), node));
    let is_drained = |taints: &Vec<k8s_openapi::api::core::v1::Taint>| {
        taints.iter().any(|it| it.key == NO_NEW_FLOWS_TAINT)
    };
    all.add(
        nodes()
            .filter(|(_, it)| it.spec.as_ref().and_then(|it| it.taints.as_ref()).is_some_and(is_drained))
            .map(|it| it.0),
        "it gets no new load-balanced flows, and the Go provider would never restore them",
        "Let its retirement end, or cancel it, before the swap.",
    );
    let of_kind = |is_uniform: bool| {
        let is_it = move |node| machine_of(node).is_some_and(|it| it.scale_set().is_some() == is_uniform);
        nodes().filter(move |(_, node)| is_it(node)).map(|it| it.0)
    };
    match inspector.config.vm_type {
        VmType::Vmss => all.add(
            of_kind(false),
            "it is in no Uniform scale set, so under vmType vmss the Go provider can miss that its VM is stopped or gone",
            "Watch for NotReady Nodes whose VM is gone, and delete them by hand.",
        ),
        VmType::VmssFlex | VmType::Standard => all.add(
            of_kind(true),
            "it is in a Uniform scale set, which the Go provider finds only under vmType vmss",
            "Set vmType to vmss.",
        ),
    }
}

fn in_flags(all: &mut Differences, inspector: &Inspector) {
    let setup = &inspector.setup;
    for manager in
        setup.active(Component::ControllerManager).filter(|it| it.implementation == Implementation::Lazuli)
    {
        let is_refused = |(name, value): &(&str, &str)| {
            OWN_FLAGS.contains(name) || (*name == "concurrent-service-syncs" && *value != "1")
        };
        let refused =
            manager.arguments.iter().filter(is_refused).map(|(name, value)| format!("--{name}={value}"));
        all.add(
            refused,
            "the Go provider does not start with it",
            &format!("Remove it from {manager} with the swap."),
        );
        all.add(
            setup.active(Component::NodeManager).next().is_none().then(|| manager.to_string()),
            "no node manager runs, and the Go provider's cloud-node controller initialises no Node",
            "Install the Go provider's cloud-node-manager with the swap.",
        );
    }
}

/// The Go provider takes a security group's managed rules, and a route table's pod range, to be all its own.
fn in_shared_resources(
    all: &mut Differences,
    inspector: &Inspector,
    objects: &Objects,
    report: &Report,
    found: &Found,
) {
    let children = |resource: &Option<(ResourceId, Value)>, collection: &str| {
        resource
            .iter()
            .flat_map(|(_, body)| body["properties"][collection].as_array().cloned())
            .flatten()
            .collect::<Vec<_>>()
    };
    let name = |child: &Value| child["name"].as_str().unwrap_or_default().to_owned();
    let of_nodes =
        objects.nodes.iter().flat_map(|node| node.status.iter().flat_map(|it| it.addresses.iter().flatten()));
    let ours: HashSet<IpAddr> = (objects.services.iter().flat_map(addresses_of))
        .chain(of_nodes.filter_map(|it| it.address.parse().ok()))
        .chain(report.services.values().flat_map(|state| state.addresses.iter().flatten().copied()))
        .chain(report.orphans.iter().flatten().flat_map(|orphan| orphan.addresses.iter().copied()))
        .collect();
    let rules = children(&found.security_group, "securityRules");
    let destinations = rules.iter().filter(|rule| name(rule).starts_with("k8s-azure-lb")).flat_map(|rule| {
        let properties = &rule["properties"];
        properties["destinationAddressPrefixes"]
            .as_array()
            .into_iter()
            .flatten()
            .chain([&properties["destinationAddressPrefix"]])
    });
    let foreign =
        destinations.filter_map(|it| it.as_str()?.parse().ok()).filter(|address| !ours.contains(address));
    all.add(
        foreign.collect::<std::collections::BTreeSet<IpAddr>>().iter().map(ToString::to_string),
        "the security group admits traffic to it and it is not this cluster's, so the Go provider would remove it",
        "If another cluster shares the group, give each its own before the swap.",
    );

    let ranges = inspector.setup.routes.iter().flat_map(|routes| routes.cluster.ranges()).collect::<Vec<_>>();
    let nodes: HashSet<_> = objects.nodes.iter().map(ResourceExt::name_any).collect();
    let is_doomed = |route: &&Value| {
        let prefix = route["properties"]["addressPrefix"].as_str().and_then(|it| it.parse::<IpNet>().ok());
        let touches = |prefix: IpNet| {
            ranges.iter().any(|it| it.contains(&prefix.network()) || it.contains(&prefix.broadcast()))
        };
        prefix.is_some_and(touches) && !name(route).contains("____") && !nodes.contains(&name(route))
    };
    all.add(
        children(&found.route_table, "routes")
            .iter()
            .filter(is_doomed)
            .map(|route| format!("route {}", name(route))),
        "it lies in the pods' range and is no Node's, so the Go provider would delete it",
        "Move it out of that range, or to another table.",
    );
}

/// Private link services on our frontends that lack this cluster's tag.
async fn foreign_private_links(inspector: &Inspector, report: &Report) -> Result<Vec<String>> {
    let held: HashSet<_> = report.holdings.values().flatten().collect();
    let config = &inspector.config;
    let group = ResourceId::group(&config.subscription_id, &config.private_link_service_resource_group);
    let foreign = |link: Document| {
        let body = link.to_value()?;
        let mut frontends =
            body["properties"]["loadBalancerFrontendIpConfigurations"].as_array().into_iter().flatten();
        let is_on_ours = frontends.any(|it| {
            it["id"].as_str().and_then(|id| id.parse().ok()).is_some_and(|id: ResourceId| held.contains(&id))
        });
        let is_tagged = body["tags"]["k8s-azure-cluster-name"]
            .as_str()
            .is_some_and(|it| it.eq_ignore_ascii_case(&inspector.setup.cluster_name));
        Ok((is_on_ours && !is_tagged).then(|| link.id.short().to_owned()))
    };
    let links = inspector.arm.list(&group, "Microsoft.Network/privateLinkServices", &[], foreign).await?;
    Ok(links.into_iter().flatten().flatten().collect())
}
