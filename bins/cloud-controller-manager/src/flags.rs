//! The command line, which is the Go provider's.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use lazuli_cloud_config::ConfigFlags;
use lazuli_load_balancer::Limits;
use lazuli_runtime::flags::{KubeFlags, LeaderFlags, LogFlags, ServiceAccountFlags, ServingFlags, duration};

use crate::{
    pod_network::PodNetworkFlags,
    selection::{Choice, Controller, chosen},
};

/// Runs a Kubernetes cluster's Azure controllers: load balancers, nodes, routes and pod CIDRs.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = crate::PROGRAM, version)]
#[command(after_help = format!("Without --secure-port, health and metrics are served on {}.", crate::DEFAULT_PORT))]
pub(crate) struct Flags {
    /// The cluster's name, from which the names of Azure resources are made.
    #[arg(long, default_value = "kubernetes", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub(crate) cluster_name: String,

    /// Which of cloud-node, cloud-node-lifecycle, service, route and node-ipam to run. * means all, and
    /// -NAME leaves one out.
    #[arg(long, default_value = "*", value_delimiter = ',', value_name = "NAMES")]
    controllers: Vec<Choice>,

    /// The pause between the starts of two controllers.
    #[arg(long, default_value = "0s", value_parser = duration, value_name = "DURATION")]
    pub(crate) controller_start_interval: Duration,

    /// How often the machines of Nodes that are not Ready are looked at.
    #[arg(long, default_value = "5s", value_parser = duration, value_name = "DURATION")]
    pub(crate) node_monitor_period: Duration,

    /// How often cloud-node compares the Nodes' addresses with Azure's.
    #[arg(long, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub(crate) node_status_update_frequency: Duration,

    /// A label selector. Only the Nodes that match it are served.
    #[arg(long, value_name = "SELECTOR")]
    node_filter_requirements: Option<String>,

    /// Azure's limits, where yours are higher: rules-per-nic=300, frontends=600, security-rules=1000,
    /// security-prefixes=4000.
    #[arg(long, default_value = "", hide_default_value = true, value_name = "NAME=NUMBER,...")]
    pub(crate) load_balancer_limits: Limits,

    #[command(flatten)]
    inert: InertFlags,
    #[command(flatten)]
    pub(crate) config: ConfigFlags,
    #[command(flatten)]
    pub(crate) pod_network: PodNetworkFlags,
    #[command(flatten)]
    pub(crate) kube: KubeFlags,
    #[command(flatten)]
    pub(crate) accounts: ServiceAccountFlags,
    #[command(flatten)]
    pub(crate) leader: LeaderFlags,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
    #[command(flatten)]
    pub(crate) log: LogFlags,
}

/// Flags that deployments of the Go provider pass, and that have no effect here.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
struct InertFlags {
    #[arg(long, hide = true, value_parser = NonEmptyStringValueParser::new())]
    cloud_provider: Option<String>,
    #[arg(long, hide = true)]
    concurrent_service_syncs: Option<u32>,
    #[arg(long, hide = true)]
    feature_gates: Option<String>,
    #[arg(long, hide = true)]
    allow_untagged_cloud: bool,
    #[arg(long, hide = true)]
    external_cloud_volume_plugin: Option<String>,
    #[arg(long, hide = true, value_parser = duration)]
    node_sync_period: Option<Duration>,
    /// Turned off plain HTTP, which is never served.
    #[arg(long, hide = true, value_parser = ["0"])]
    port: Option<String>,
}

impl Flags {
    /// The controllers that `--controllers` names and no other flag turns off.
    pub(crate) fn controllers(&self) -> impl Iterator<Item = Controller> {
        chosen(&self.controllers).filter(|controller| match controller {
            Controller::Route => self.pod_network.configure_cloud_routes,
            Controller::NodeIpam => self.pod_network.allocate_node_cidrs,
            Controller::CloudNode | Controller::CloudNodeLifecycle | Controller::Service => true,
        })
    }

    pub(crate) fn node_selector(&self) -> Option<String> {
        self.node_filter_requirements.clone().filter(|selector| !selector.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use lazuli_runtime::flags::try_parse;

    use super::{Controller::*, *};

    fn parse(line: &str) -> Result<Flags, clap::Error> {
        try_parse([crate::PROGRAM].into_iter().chain(line.split_whitespace()))
    }

    #[test]
    fn controllers_are_chosen_by_name_or_alias() {
        for (line, expected) in [
            ("", &[CloudNode, CloudNodeLifecycle, Service, Route][..]),
            ("--controllers=*,-cloud-node --configure-cloud-routes=false", &[CloudNodeLifecycle, Service]),
            ("--controllers -service-lb-controller,service,route", &[Route]),
            ("--controllers=node-ipam --controllers=service --allocate-node-cidrs", &[Service, NodeIpam]),
        ] {
            assert_eq!(parse(line).unwrap().controllers().collect::<Vec<_>>(), expected, "{line}");
        }
    }

    #[test]
    fn every_flag_of_the_go_provider_parses() {
        let line = "--cloud-provider=azure --cloud-config= --enable-dynamic-reloading
            --cloud-config-secret-name=a --cloud-config-secret-namespace=b --cloud-config-key=c
            --cluster-name d --controllers=* --configure-cloud-routes=false --cluster-cidr=10.244.0.0/16,fd00::/48
            --route-reconciliation-period=10s --node-monitor-period=5s --node-status-update-frequency=2m
            --allocate-node-cidrs --cidr-allocator-type=CloudAllocator --node-cidr-mask-size=24
            --node-cidr-mask-size-ipv4=25 --node-cidr-mask-size-ipv6=80 --service-cluster-ip-range=10.0.0.0/16
            --concurrent-service-syncs=10 --node-filter-requirements=a!=b --leader-elect
            --leader-elect-lease-duration=137s --leader-elect-renew-deadline=107s --leader-elect-retry-period=26s
            --leader-elect-resource-lock=leases --leader-elect-resource-name=e --leader-elect-resource-namespace=f
            --kubeconfig=g --master=h --kube-api-qps=20 --kube-api-burst=30 --kube-api-content-type=application/json
            --use-service-account-credentials --secure-port=10258 --bind-address=127.0.0.1 --cert-dir=i
            --tls-cert-file=j --tls-private-key-file=k --tls-cipher-suites=TLS_AES_128_GCM_SHA256
            --tls-min-version=VersionTLS12 --http2-max-streams-per-connection=47 --authentication-kubeconfig=l
            --authorization-kubeconfig=m --authorization-always-allow-paths=/healthz,/metrics --v=2 --vmodule=n=4
            --feature-gates=A=true,B=false --profiling=false --contention-profiling --min-resync-period=12h
            --controller-start-interval=1s --allow-untagged-cloud --external-cloud-volume-plugin=azure
            --node-sync-period=0s --port=0 --version=false --log-flush-frequency=5s";
        let flags = parse(line).unwrap();
        assert_eq!((&*flags.cluster_name, flags.node_selector().as_deref()), ("d", Some("a!=b")));
        for line in ["--version --v 2", "-version", "--version=true", "--version=raw"] {
            assert_eq!(parse(line).unwrap_err().kind(), clap::error::ErrorKind::DisplayVersion, "{line}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, named) in [
            ("--controllers=*,-cloud-nodes", "cloud-node-lifecycle, service"),
            ("--cluster-nmae=a", "--cluster-name"),
            ("--cloud-provider=", "--cloud-provider"),
            ("--node-monitor-period=", "no number"),
            ("--leader-elect-resource-name=", "--leader-elect-resource-name"),
            ("--cluster-cidr=10.0.0.0/8,11.0.0.0/8", "one of each family"),
            ("--node-cidr-mask-size-ipv4=33", "--node-cidr-mask-size-ipv4"),
        ] {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_list_parses_or_its_flag_is_named(
            flag in "--(controllers|load-balancer-limits|cluster-cidr|service-cluster-ip-range)",
            value in r"([-*,= /]|route|frontends|10\.0\.0\.0|fd00::|[0-9]{1,22}|\PC){0,8}",
        ) {
            if let Err(error) = try_parse::<Flags>([crate::PROGRAM, &format!("{flag}={value}")]) {
                assert!(error.exit_code() == 2 && error.to_string().contains(&flag), "{error}");
            }
        }
    }
}
