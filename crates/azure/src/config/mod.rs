//! `azure.json`.

mod access;
pub(crate) mod keys;
mod load_balancers;
mod resolve;
mod values;

use std::{collections::BTreeMap, fmt, path::Path, time::Duration};

pub use access::{Cloud, Credential, Environment, ManagedIdentity};
pub(crate) use access::{ENVIRONMENT_FILE, endpoint_url, https_url};
use lazuli_error::Result;
pub use load_balancers::{LabelSelector, LoadBalancerConfiguration};
use url::Url;

use crate::{ResourceId, file};

/// The cloud configuration, with overrides applied and defaults resolved. Its `Debug` shows no secret.
///
/// ```
/// use lazuli_azure::{BackendPoolType, CloudConfig, Environment};
///
/// let file = br#"{"subscriptionID": "s", "resourceGroup": "g", "loadBalancerNmae": "edge"}"#;
/// let config = CloudConfig::parse(file, &Environment::default())?;
///
/// assert_eq!(config.load_balancer_group().as_str(), "/subscriptions/s/resourceGroups/g");
/// assert_eq!(config.backend_pool_type, BackendPoolType::NodeIpConfiguration);
/// assert_eq!(config.hints[0].to_string(), "loadBalancerNmae: is ignored; did you mean loadBalancerName?");
/// # Ok::<(), lazuli_error::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloudConfig {
    /// Which Azure to call.
    pub cloud: Cloud,
    /// `None` in a file that is only good for the metadata service.
    pub credential: Option<Credential>,
    /// The Entra tenant. A managed identity needs none.
    pub tenant_id: String,
    /// The application's client ID. A managed identity needs none.
    pub aad_client_id: String,
    /// The machines' subscription. [`Arm`](crate::Arm) refuses an empty one, as it does the next two.
    pub subscription_id: String,
    /// The cluster's resource group, in the case in which it was written.
    pub resource_group: String,
    /// The region, in lower case and without blanks.
    pub location: String,
    /// The edge zone for new resources, which then have no zones.
    pub extended_location: Option<String>,
    /// What Resource Manager is told that we are.
    pub user_agent: String,
    /// Where the metadata service is.
    pub instance_metadata_endpoint: Url,
    /// Whether a reload should stop the controllers.
    pub disable_cloud_provider: bool,

    /// The subscription of load balancers, public IPs, the security group, the network and the route table.
    pub network_resource_subscription_id: String,
    /// That subscription's tenant, where it needs a token of its own.
    pub network_resource_tenant_id: Option<String>,
    /// The virtual network.
    pub vnet_name: Option<String>,
    /// Its resource group.
    pub vnet_resource_group: String,
    /// The default subnet of internal frontends and private links.
    pub subnet_name: Option<String>,
    /// The network security group.
    pub security_group_name: Option<String>,
    /// Its resource group.
    pub security_group_resource_group: String,
    /// The route table.
    pub route_table_name: Option<String>,
    /// Its resource group.
    pub route_table_resource_group: String,
    /// The default group of private link services, which are in the machines' subscription.
    pub private_link_service_resource_group: String,

    /// The kind of VM that the cluster mostly has.
    pub vm_type: VmType,
    /// A Node younger than this is kept although its VM is not found.
    pub node_instance_not_found_grace_period: Duration,

    /// Replaces the cluster's name in the load balancers' names.
    pub load_balancer_name: Option<String>,
    /// Their resource group.
    pub load_balancer_resource_group: String,
    /// How nodes join pools.
    pub backend_pool_type: BackendPoolType,
    /// The load balancers whose pool members someone else manages.
    pub pre_configured_backend_pool_load_balancer_types: PreConfiguredPools,
    /// Whether control-plane nodes stay out of NIC-based pools.
    pub exclude_master_from_standard_lb: bool,
    /// The value of `disableOutboundSnat` on rules.
    pub disable_outbound_snat: bool,
    /// Empty for one load balancer. One entry must bear the cluster's name, which only the caller knows.
    pub multiple_standard_load_balancer_configurations: Vec<LoadBalancerConfiguration>,
    /// Whether Azure's own action turns NIC-based pools into IP-based ones.
    pub enable_migrate_to_ip_based_backend_pool_api: bool,
    /// How Services with the Cluster traffic policy are probed.
    pub health_probe_mode: HealthProbeMode,
    /// The shared probe's port.
    pub shared_probe_port: u16,
    /// The shared probe's path.
    pub shared_probe_path: String,
    /// Whether an existing public IP's IP tags may be changed in place.
    pub enable_ip_tag_mutation_for_existing_public_ip: bool,

    /// `tags` and `tagsMap` together. No two names differ only in case.
    pub tags: BTreeMap<String, String>,
    /// Prefixes of the names of foreign tags to keep. If there are none, every tag is kept.
    pub system_tags: Vec<String>,

    /// The Go provider's keys in the file that have no effect here.
    pub ignored_keys: Vec<String>,
    /// What looks like a mistake in the file, and should be shown as a warning.
    pub hints: Vec<Hint>,
}

/// `vmType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmType {
    /// Uniform scale sets.
    Vmss,
    /// Flexible scale sets.
    VmssFlex,
    /// Availability sets and standalone VMs.
    Standard,
}

/// How nodes join backend pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendPoolType {
    /// Each NIC or scale set refers to the pool.
    NodeIpConfiguration,
    /// The pool lists the nodes' addresses.
    NodeIp,
}

/// The load balancers whose pool members someone else manages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PreConfiguredPools {
    /// The internal ones.
    pub internal: bool,
    /// The public ones.
    pub external: bool,
}

/// How Services with the Cluster traffic policy are probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthProbeMode {
    /// Each port at its node port.
    ServiceNodePort,
    /// All by one probe of kube-proxy.
    Shared,
}

/// Something in the file that was passed over and is probably a mistake.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    /// The key, as it was written.
    pub key: String,
    /// What is wrong with it.
    pub problem: String,
}

impl Hint {
    fn for_unknown_key(key: &str, known: impl Iterator<Item = &'static str>) -> Option<Self> {
        let problem = format!("is ignored; did you mean {}?", keys::nearest(key, known)?);
        Some(Self { key: key.escape_debug().to_string(), problem })
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.key, self.problem)
    }
}

impl CloudConfig {
    /// Reads JSON or YAML. An error names the key, or the line, and never quotes a secret.
    pub fn parse(bytes: &[u8], environment: &Environment) -> Result<Self> {
        resolve::resolve(values::Values::read(bytes, environment)?, environment)
    }

    /// Reads a file, with this process's environment.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&file::read(values::FILE, path)?, &Environment::of_process())
            .map_err(|error| error.during(format_args!("reading {}", path.display())))
    }

    /// Every key with its type, default and meaning, as Markdown tables.
    pub fn key_reference() -> String {
        keys::reference()
    }

    /// The cluster's resource group, in the machines' subscription.
    pub fn cluster_group(&self) -> ResourceId {
        ResourceId::group(&self.subscription_id, &self.resource_group)
    }

    /// A resource group in the network resources' subscription.
    pub fn network_group(&self, name: &str) -> ResourceId {
        ResourceId::group(&self.network_resource_subscription_id, name)
    }

    /// The load balancers' resource group.
    pub fn load_balancer_group(&self) -> ResourceId {
        self.network_group(&self.load_balancer_resource_group)
    }

    /// The network security group.
    pub fn security_group(&self) -> Option<ResourceId> {
        let group = self.network_group(&self.security_group_resource_group);
        Some(group.provided("Microsoft.Network/networkSecurityGroups", self.security_group_name.as_ref()?))
    }

    /// The virtual network.
    pub fn virtual_network(&self) -> Option<ResourceId> {
        let group = self.network_group(&self.vnet_resource_group);
        Some(group.provided("Microsoft.Network/virtualNetworks", self.vnet_name.as_ref()?))
    }

    /// The route table.
    pub fn route_table(&self) -> Option<ResourceId> {
        let group = self.network_group(&self.route_table_resource_group);
        Some(group.provided("Microsoft.Network/routeTables", self.route_table_name.as_ref()?))
    }

    /// The first key that Resource Manager needs and the metadata service does not, if it is not set.
    pub(crate) fn missing_for_arm(&self) -> Option<&'static str> {
        let needed = [
            (keys::SUBSCRIPTION_ID, &self.subscription_id),
            (keys::RESOURCE_GROUP, &self.resource_group),
            (keys::LOCATION, &self.location),
        ];
        needed.iter().find(|(_, value)| value.is_empty()).map(|(key, _)| key.name)
    }
}

/// `West Europe` and `westeurope` are one region.
pub(crate) fn region_name(location: &str) -> String {
    location.replace(' ', "").to_ascii_lowercase()
}
