//! `lazuli install`.

use std::{path::PathBuf, process::ExitCode};

use clap::{
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use lazuli_error::Result;
use lazuli_install::{Arguments, Component, Config, ConfigFile, Image, Install, Note, Options, Surroundings};
use serde_json::json;

use crate::{
    failure::Outcome,
    session::{Format, Session},
};

/// Install Lazuli in a cluster, or upgrade it.
///
/// Whatever is not given is taken from the earlier install, or else from the cloud provider that runs.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  # On a new cluster whose pods need routes
  lazuli install --cluster-name shop --image registry.example/lazuli \\
    --cluster-cidr 10.244.0.0/16 --allocate-node-cidrs --configure-cloud-routes --wait

  # Beside the Go provider, with its cluster name and pod network
  lazuli install --image registry.example/lazuli

  # An upgrade to this version
  lazuli install --wait

  # Manifests for Git
  lazuli install --cluster-name shop --image registry.example/lazuli --export > lazuli.yaml")]
pub(crate) struct Flags {
    /// The cluster's name, from which the names of Azure resources are made.
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,

    /// The binaries to run. The default is the two managers.
    #[arg(long, value_delimiter = ',', value_name = "NAMES")]
    #[arg(value_parser = PossibleValuesParser::new(Component::ALL.map(Component::name)).try_map(|name| name.parse::<Component>()))]
    components: Vec<Component>,

    /// REPOSITORY or REPOSITORY:TAG, for the images REPOSITORY/COMPONENT:TAG; or COMPONENT=REFERENCE, for one.
    /// The tag defaults to this version.
    #[arg(long, value_name = "IMAGES")]
    image: Vec<Image>,

    /// An azure.json to put in a Secret, in place of the node's.
    #[arg(long, value_name = "FILE")]
    cloud_config: Option<PathBuf>,

    /// Where the node has its azure.json. The default is /etc/kubernetes/azure.json.
    #[arg(long, value_name = "PATH", conflicts_with = "cloud_config", value_parser = absolute)]
    node_cloud_config: Option<String>,

    /// The API server's address as the nodes reach it, where the kubernetes Service does not work yet.
    #[arg(long, value_name = "URL", value_parser = https_url)]
    api_server: Option<String>,

    /// The Nodes for the components that write to Azure. The default is the control plane.
    #[arg(long, value_delimiter = ',', value_name = "KEY=VALUE", value_parser = label)]
    node_selector: Vec<(String, String)>,

    /// Run the health probe sidecar beside the node manager.
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(hide_possible_values = true)]
    health_probe_proxy: Option<bool>,

    /// Wait until every pod is up to date and ready.
    #[arg(long)]
    wait: bool,

    /// Print the manifests, without the Secret. The cluster is neither read nor changed.
    #[arg(long, conflicts_with = "wait")]
    export: bool,

    #[command(flatten)]
    pod_network: PodNetwork,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Pod network", about = None, long_about = None)]
struct PodNetwork {
    /// The pods' range: one CIDR, or one of each family.
    #[arg(long, value_name = "CIDRS")]
    cluster_cidr: Option<String>,

    /// Give each Node its pod CIDRs.
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(hide_possible_values = true)]
    allocate_node_cidrs: Option<bool>,

    /// Route each Node's pod CIDRs to its machine.
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(hide_possible_values = true)]
    configure_cloud_routes: Option<bool>,

    /// Where the size of a Node's pod CIDRs comes from.
    #[arg(long, value_parser = ["RangeAllocator", "CloudAllocator"], value_name = "TYPE")]
    cidr_allocator_type: Option<String>,

    /// The prefix length of a Node's IPv4 pod CIDR. The default is 24.
    #[arg(long, value_parser = value_parser!(u8).range(1..=32), value_name = "BITS")]
    node_cidr_mask_size_ipv4: Option<u8>,

    /// The prefix length of a Node's IPv6 pod CIDR. The default is 64.
    #[arg(long, value_parser = value_parser!(u8).range(1..=128), value_name = "BITS")]
    node_cidr_mask_size_ipv6: Option<u8>,

    /// The Services' range, which is withheld from Nodes.
    #[arg(long, value_name = "CIDRS")]
    service_cluster_ip_range: Option<String>,
}

impl PodNetwork {
    fn arguments(self) -> Arguments {
        let given = [
            ("cluster-cidr", self.cluster_cidr),
            ("allocate-node-cidrs", self.allocate_node_cidrs.map(|is_on| is_on.to_string())),
            ("configure-cloud-routes", self.configure_cloud_routes.map(|is_on| is_on.to_string())),
            ("cidr-allocator-type", self.cidr_allocator_type),
            ("node-cidr-mask-size-ipv4", self.node_cidr_mask_size_ipv4.map(|bits| bits.to_string())),
            ("node-cidr-mask-size-ipv6", self.node_cidr_mask_size_ipv6.map(|bits| bits.to_string())),
            ("service-cluster-ip-range", self.service_cluster_ip_range),
        ];
        Arguments::parse(given.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?))))
    }
}

impl Flags {
    pub(crate) async fn run(self, session: &Session) -> Outcome {
        let (exports, waits) = (self.export, self.wait);
        let (options, terminal) = (self.options(session)?, &session.terminal);
        let plan = |around: &Surroundings| {
            let install = Install::plan(&options, around)?;
            install.warnings().iter().for_each(|warning| terminal.note(Note::Warning, warning));
            Result::<_>::Ok(install)
        };
        if exports {
            export(session, &plan(&Surroundings::default())?)?;
            return Ok(ExitCode::SUCCESS);
        }

        let (client, progress) = (session.connect().await?, |note, text: &str| terminal.note(note, text));
        let install = plan(&Surroundings::read(&client, &options).await?)?;
        let applied = install.apply(&client, &progress).await?;
        session.result(&json!({ "objects": applied }), || {
            applied.iter().map(|object| format!("{} {}", object.address, object.outcome))
        })?;
        if waits {
            install.wait(&client, session.globals.timeout, &progress).await?;
        }
        let state = if waits { "runs" } else { "is applied, and not yet seen to run," };
        terminal.note(Note::Done, &format!("Lazuli {state} in the namespace {}", options.namespace));
        Ok(ExitCode::SUCCESS)
    }

    fn options(self, session: &Session) -> Result<Options> {
        let secret = self.cloud_config.as_deref().map(ConfigFile::read).transpose()?.map(Config::Secret);
        Ok(Options {
            namespace: session.namespace().into(),
            cluster_name: self.cluster_name,
            components: self.components,
            images: self.image,
            api_server: self.api_server,
            config: secret.or(self.node_cloud_config.map(Config::NodeFile)),
            pod_network: self.pod_network.arguments(),
            node_selector: self.node_selector.into_iter().collect(),
            health_probe_proxy: self.health_probe_proxy,
        })
    }
}

fn export(session: &Session, install: &Install) -> Result<()> {
    if let Some(command) = install.secret_command() {
        session
            .terminal
            .note(Note::Warning, &format!("credentials are never printed. Make the Secret with: {command}"));
    }
    if session.globals.output == Format::Text {
        return session.terminal.print(install.to_yaml()?.lines().map(String::from));
    }
    let items: Vec<_> = install.manifests().into_iter().map(|manifest| manifest.object).collect();
    session.result(&json!({ "apiVersion": "v1", "kind": "List", "items": items }), || [])
}

fn absolute(path: &str) -> Result<String, &'static str> {
    path.starts_with('/').then(|| path.into()).ok_or("a path on the node starts with /")
}

fn https_url(text: &str) -> Result<String, &'static str> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let parsed = url.parse::<http::Uri>().ok().filter(|url| url.scheme_str() == Some("https"));
    let is_plain = parsed.is_some_and(|url| url.host().is_some_and(|host| !host.is_empty()))
        && !url.contains(['@', '$']);
    is_plain.then_some(url).ok_or("write it like https://10.0.0.4:6443")
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
