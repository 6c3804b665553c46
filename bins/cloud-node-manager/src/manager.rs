//! The node manager's flags and wiring.

use std::{env, process::ExitCode, time::Duration};

use lazuli_azure::{Arm, ArmMetrics, CloudConfig, Imds, Options};
use lazuli_error::{Error, Result};
use lazuli_machines::Machines;
use lazuli_node_lifecycle::{
    Context,
    cloud_node::{self, Settings, Source},
    scheduled_events,
};
use lazuli_runtime::{
    Process,
    flags::{self, KubeFlags, LogFlags, ServingFlags},
    host_name,
};

const NAME: &str = "cloud-node-manager";

/// Gives the Node of this Azure VM its provider ID, labels and addresses.
#[derive(clap::Parser)]
#[command(name = NAME, version)]
#[command(after_help = "For the health probe sidecar, see: cloud-node-manager health-probe-proxy --help")]
pub(crate) struct Flags {
    /// The Node's name. Without it, NODE_NAME or else the host name.
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,

    /// Ask the instance metadata service. If false, ask Resource Manager, which needs --cloud-config.
    #[arg(long, default_value_t = true)]
    use_instance_metadata: bool,

    /// The cloud configuration, azure.json.
    #[arg(long, value_name = "FILE")]
    cloud_config: Option<String>,

    /// Mark a new Node NetworkUnavailable until the route controller has made its route.
    #[arg(long)]
    wait_routes: bool,

    /// How often the Node's addresses are compared with Azure's.
    #[arg(long, default_value = "5m", value_parser = flags::duration, value_name = "DURATION")]
    node_status_update_frequency: Duration,

    /// Also write the beta labels for instance type, region and zone.
    #[arg(long)]
    enable_deprecated_beta_topology_labels: bool,

    /// Show Azure's scheduled events as a Node condition. This needs the instance metadata service.
    #[arg(long, default_value_t = true)]
    scheduled_events: bool,

    /// Run under the Windows service control manager.
    #[cfg(windows)]
    #[arg(long)]
    windows_service: bool,

    #[command(flatten)]
    kube: KubeFlags,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    log: LogFlags,
}

pub(crate) fn main(flags: Flags) -> ExitCode {
    Process::run(NAME, &flags.log, async |process| {
        #[cfg(windows)]
        if flags.windows_service {
            let shutdown = process.shutdown.clone();
            crate::windows::serve(move || shutdown.cancel());
        }
        let source = source(&flags, &process).await?;
        let cluster = flags.kube.connect(NAME).await?;
        flags.serving.start(0, &cluster, &process)?;
        // The chart gives this account no right to record events.
        let context = Context::new(cluster.client()?, process.health.clone(), &process.metrics);
        let settings = Settings {
            refresh: flags.node_status_update_frequency,
            beta_labels: flags.enable_deprecated_beta_topology_labels,
            wait_for_routes: flags.wait_routes,
        };
        let announcements = async {
            if let (true, Source::Imds { node, imds }) = (flags.scheduled_events, &source) {
                scheduled_events::run(context.clone(), node.clone(), imds.clone()).await;
            }
        };
        let both =
            async { tokio::join!(cloud_node::run(context.clone(), source.clone(), settings), announcements) };
        process.shutdown.run_until_cancelled(both).await;
        Ok::<(), Error>(())
    })
}

async fn source(flags: &Flags, process: &Process) -> Result<Source> {
    let this_host = given(env::var("NODE_NAME").ok()).map_or_else(host_name, Ok)?;
    let node = given(flags.node_name.clone()).unwrap_or_else(|| this_host.clone()).to_lowercase();
    let config = given(flags.cloud_config.clone()).map(CloudConfig::load);

    // The metadata service speaks of this machine, whichever Node it is asked about.
    if flags.use_instance_metadata && node.eq_ignore_ascii_case(&this_host) {
        // Deployments pass --cloud-config without mounting the file, as this mode needs nothing from it.
        let config = config
            .and_then(|read| read.inspect_err(|error| tracing::warn!(%error, "going on without it")).ok());
        let endpoint = config
            .map(|config| config.instance_metadata_endpoint.to_string())
            .or_else(|| given(env::var(Imds::ENDPOINT_VARIABLE).ok()));
        let imds = Imds::new(endpoint.as_deref().unwrap_or(Imds::DEFAULT_ENDPOINT), None)?;
        tracing::info!(node, "following the Node, with facts from the instance metadata service");
        return Ok(Source::Imds { node, imds });
    }

    let config = config.unwrap_or_else(|| {
        Err(if flags.use_instance_metadata {
            Error::invalid("--node-name", format_args!("{node} is not this machine, which is {this_host}"))
                .with_advice(
                    "Set NODE_NAME to the Node's name if it is, or pass --cloud-config to ask Azure.",
                )
        } else {
            Error::invalid("--cloud-config", "is needed with --use-instance-metadata=false")
        })
    })?;
    let observer = process.metrics.with_registry(ArmMetrics::register);
    let arm = Arm::connect(&config, Options { observer: Some(observer), ..Options::default() }).await?;
    tracing::info!(node, "following the Node, with facts from Resource Manager");
    Ok(Source::ArmFor { node, machines: Machines::new(arm), group: config.cluster_group() })
}

/// Manifests pass an empty value for one that they do not have.
fn given(value: Option<String>) -> Option<String> {
    value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
