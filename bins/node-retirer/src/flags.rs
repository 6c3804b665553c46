//! The command line.

use std::{num::NonZeroUsize, time::Duration};

use lazuli_azure::{CloudConfig, ResourceId};
use lazuli_cloud_config::ConfigFlags;
use lazuli_node_lifecycle::retirement::Settings;
use lazuli_runtime::flags::{KubeFlags, LeaderFlags, LogFlags, ServingFlags, duration};

/// Carries out NodeRetirements, and drains Nodes ahead of Azure's scheduled events.
#[derive(clap::Parser)]
#[command(name = crate::PROGRAM, version)]
#[command(after_help = format!("Without --secure-port, health and metrics are served on {}.", crate::DEFAULT_PORT))]
pub(crate) struct Flags {
    /// How many Nodes retire at a time.
    #[arg(long, default_value = "1", value_name = "COUNT")]
    concurrent_retirements: NonZeroUsize,

    /// How long pods are evicted before the rest are deleted, unless a retirement's spec says.
    #[arg(long, default_value = "2h", value_parser = duration, value_name = "DURATION")]
    drain_timeout: Duration,

    /// How long a Node must have been not Ready for its retirement to delete its pods at once.
    #[arg(long, default_value = "10m", value_parser = duration, value_name = "DURATION")]
    node_dead_after: Duration,

    /// The least time from the cordon to the VM's deletion, if the cluster has LoadBalancer Services.
    #[arg(long, default_value = "30s", value_parser = duration, value_name = "DURATION")]
    flow_drain_period: Duration,

    /// How long Kubernetes has to detach a drained Node's volumes.
    #[arg(long, default_value = "2m", value_parser = duration, value_name = "DURATION")]
    volume_detach_timeout: Duration,

    /// How long Azure must have failed to detach a disk before force is used. Force gets as long again.
    #[arg(long, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    force_detach_after: Duration,

    /// Also drain ahead of Reboot and Redeploy events, one Node at a time.
    #[arg(long)]
    drain_for_maintenance: bool,

    /// More resource groups that hold only this cluster's machines, beside that of the cloud configuration.
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    node_resource_groups: Vec<String>,

    #[command(flatten)]
    pub(crate) config: ConfigFlags,
    #[command(flatten)]
    pub(crate) kube: KubeFlags,
    #[command(flatten)]
    pub(crate) leader: LeaderFlags,
    #[command(flatten)]
    pub(crate) serving: ServingFlags,
    #[command(flatten)]
    pub(crate) log: LogFlags,
}

impl Flags {
    pub(crate) fn settings(&self, config: &CloudConfig) -> Settings {
        let home = config.cluster_group();
        let names = self.node_resource_groups.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        Settings {
            groups: names
                .map(|name| ResourceId::group(home.subscription(), name))
                .chain([home.clone()])
                .collect(),
            at_once: self.concurrent_retirements.get(),
            drain_timeout: self.drain_timeout,
            dead_after: self.node_dead_after,
            flow_drain_period: self.flow_drain_period,
            volume_detach_timeout: self.volume_detach_timeout,
            force_detach_after: self.force_detach_after,
            drain_for_maintenance: self.drain_for_maintenance,
        }
    }
}
