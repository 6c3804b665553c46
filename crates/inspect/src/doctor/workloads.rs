//! Which providers run, and whether every Node has a node manager that can run on it.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use lazuli_install::{Component, Implementation, Provider, some_of};

use super::{Area, Check};
use crate::setup::{CLOUD_NODE, Setup, runs};

const OS: &str = "kubernetes.io/os";

pub(super) fn managers(setup: &Setup) -> Vec<Check> {
    const AREA: Area = Area::Provider;
    let managers: Vec<_> = setup.active(Component::ControllerManager).collect();
    let Some(first) = managers.first() else {
        let remedy = "If it runs outside the cluster, pass its --cluster-name and --cluster-cidr. If not, run `lazuli install`.";
        return vec![AREA.warned("no controller manager is to be seen in the cluster", remedy)];
    };
    let running = Component::ALL.into_iter().flat_map(|component| setup.active(component));
    let mut checks: Vec<_> = running.map(|it| AREA.passed(format_args!("{it} runs {}", it.image))).collect();
    let mut peers = managers.iter().skip(1).filter(|other| other.cluster_name() == first.cluster_name());
    if let Some(rival) =
        peers.find(|other| matches!((first.lease(), other.lease()), (Ok(a), Ok(b)) if a.is_none() || a != b))
    {
        let finding = format!("{first} and {rival} do not share a leader's Lease, so both write to Azure");
        checks
            .push(AREA.failed(finding, "Stop one of them, or give both --leader-elect and the same Lease."));
    }
    if let Some(own) = setup.other_name() {
        let finding = format!(
            "the provider calls the cluster {own}; as {}, no Service finds its address",
            setup.cluster_name
        );
        checks.push(AREA.failed(finding, format_args!("Keep --cluster-name={own}.")));
    }
    if setup.active(Component::NodeManager).next().is_none()
        && !managers.iter().any(|it| runs(&it.arguments, CLOUD_NODE))
    {
        let finding =
            "no node manager runs and the cloud-node controller is off, so new Nodes stay uninitialised";
        checks.push(AREA.failed(finding, "Install cloud-node-manager."));
    }
    checks
}

pub(super) fn windows(setup: &Setup, nodes: &[Node]) -> Vec<Check> {
    const AREA: Area = Area::WindowsNodes;
    let is_windows = |node: &&Node| node.labels().get(OS).is_some_and(|os| os == "windows");
    let names: Vec<_> = nodes.iter().filter(is_windows).map(ResourceExt::name_any).collect();
    if names.is_empty() {
        return vec![AREA.passed("there are none")];
    }
    let (names, remedy) =
        (some_of(names), "Run the Go provider's cloud-node-manager image on them, with its service account.");
    let judge = |manager: &Provider| match manager.implementation {
        Implementation::Lazuli => AREA
            .failed(format_args!("{manager} gives {names} an image of Lazuli's, which is for Linux"), remedy),
        Implementation::Go | Implementation::Unknown => AREA.warned(
            format_args!("{names} must keep the Go node manager"),
            format_args!("Leave {manager}, its image and its service account in place when you swap."),
        ),
    };
    let mut checks: Vec<_> =
        setup.active(Component::NodeManager).filter(|it| it.is_for_windows()).map(judge).collect();
    if checks.is_empty() {
        checks.push(
            AREA.failed(format_args!("no node manager runs on {names}, and Lazuli's is for Linux"), remedy),
        );
    }
    checks
}
