//! The one declaration of the keys. Parsing, defaults, overrides, hints and the reference all come from it.

use crate::Imds;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// A scalar of one line, without the blanks around it.
    Text,
    /// Any scalar, exactly as written.
    Verbatim,
    Flag,
    /// A whole number, where 0 means the default.
    Number,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// Names with text values.
    Map,
    /// Nested values.
    Tree,
}

#[derive(Clone, Copy)]
pub(crate) enum Fallback {
    Nothing,
    Value(&'static str),
    SameAs(&'static Key),
}

#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub(crate) name: &'static str,
    pub(crate) shape: Shape,
    pub(crate) default: Fallback,
    /// The environment variable that wins over the file.
    pub(crate) variable: Option<&'static str>,
    pub(crate) help: &'static str,
}

macro_rules! keys {
    ($($id:ident = $name:literal, $shape:expr, $default:expr, $(env $variable:expr,)? help $help:literal;)*) => {
        $(pub(crate) const $id: Key = Key {
            name: $name,
            shape: $shape,
            default: $default,
            variable: keys!(@optional $($variable)?),
            help: $help,
        };)*
        pub(crate) const ALL: &[Key] = &[$($id),*];
    };
    (@optional) => { None };
    (@optional $value:expr) => { Some($value) };
}

use Fallback::{Nothing, SameAs, Value};
use Shape::{Choice, Flag, Map, Number, Text, Tree, Verbatim};

keys! {
    SUBSCRIPTION_ID = "subscriptionId", Text, Nothing, help "The subscription of the cluster's machines. Required.";
    RESOURCE_GROUP = "resourceGroup", Text, Nothing, help "The cluster's resource group. Required.";
    LOCATION = "location", Text, Nothing, help "The region, such as `westeurope`. Required.";
    CLOUD = "cloud", Text, Nothing, help "The cloud's name; the public cloud if empty.";
    RESOURCE_MANAGER_ENDPOINT = "resourceManagerEndpoint", Text, Nothing,
        help "The HTTPS address of a custom cloud's Resource Manager.";
    DISABLE_AZURE_STACK = "disableAzureStackCloud", Flag, Value("false"),
        help "Says that `AzureStackCloud` is a custom cloud with current API versions.";
    USER_AGENT = "userAgent", Text, Value(concat!("lazuli/", env!("CARGO_PKG_VERSION"))),
        help "Sent to Resource Manager.";
    IMDS_ENDPOINT = "instanceMetadataEndpoint", Text, Value(Imds::DEFAULT_ENDPOINT), env Imds::ENDPOINT_VARIABLE,
        help "The metadata service's address. The Go provider has no such key.";
    DISABLE_CLOUD_PROVIDER = "disableCloudProvider", Flag, Value("false"),
        help "Stops the controllers when the file is reloaded.";

    TENANT_ID = "tenantId", Text, Nothing, env "AZURE_TENANT_ID", help "The Entra tenant, or `adfs`.";
    CLIENT_ID = "aadClientId", Text, Nothing, env "AZURE_CLIENT_ID", help "The application's client ID.";
    USE_WORKLOAD_IDENTITY = "useFederatedWorkloadIdentityExtension", Flag, Value("false"),
        help "Selects workload identity.";
    FEDERATED_TOKEN_FILE = "aadFederatedTokenFile", Text, Nothing, env "AZURE_FEDERATED_TOKEN_FILE",
        help "The service account token. The variable also selects workload identity.";
    USE_MANAGED_IDENTITY = "useManagedIdentityExtension", Flag, Value("false"), help "Selects managed identity.";
    USER_ASSIGNED_IDENTITY = "userAssignedIdentityID", Text, Nothing,
        help "A managed identity's client ID or resource ID; the system-assigned one if empty.";
    CLIENT_SECRET = "aadClientSecret", Verbatim, Nothing, env "AZURE_CLIENT_SECRET", help "The application's secret.";
    CLIENT_CERT_PATH = "aadClientCertPath", Text, Nothing, help "A PEM or PKCS#12 file with a certificate and its RSA key.";
    CLIENT_CERT_PASSWORD = "aadClientCertPassword", Verbatim, Nothing, help "The PKCS#12 file's password.";
    IDENTITY_PATH = "aadMSIDataPlaneIdentityPath", Text, Nothing,
        help "A file with a user-assigned identity's own credentials.";

    NETWORK_SUBSCRIPTION = "networkResourceSubscriptionID", Text, SameAs(&SUBSCRIPTION_ID),
        help "The subscription of load balancers, public IPs, the security group, the network and the route table.";
    NETWORK_TENANT = "networkResourceTenantID", Text, SameAs(&TENANT_ID), help "That subscription's tenant.";
    VNET_NAME = "vnetName", Text, Nothing, help "The virtual network.";
    VNET_GROUP = "vnetResourceGroup", Text, SameAs(&RESOURCE_GROUP), help "Its resource group.";
    SUBNET_NAME = "subnetName", Text, Nothing, help "The default subnet of internal frontends and private links.";
    SECURITY_GROUP_NAME = "securityGroupName", Text, Nothing, help "The network security group, which must exist.";
    SECURITY_GROUP_GROUP = "securityGroupResourceGroup", Text, SameAs(&RESOURCE_GROUP), help "Its resource group.";
    ROUTE_TABLE_NAME = "routeTableName", Text, Nothing, help "The route table for pod routes.";
    ROUTE_TABLE_GROUP = "routeTableResourceGroup", Text, SameAs(&RESOURCE_GROUP), help "Its resource group.";
    PRIVATE_LINK_GROUP = "privateLinkServiceResourceGroup", Text, SameAs(&RESOURCE_GROUP),
        help "The default resource group of private link services.";
    EXTENDED_LOCATION_NAME = "extendedLocationName", Text, Nothing, help "The edge zone for new resources.";
    EXTENDED_LOCATION_TYPE = "extendedLocationType", Text, Nothing, help "Must be set too for that name to count.";

    VM_TYPE = "vmType", Text, Value("vmss"),
        help "`vmss`, `vmssflex`, or anything else for plain VMs. Every kind of VM works whatever it says.";
    NODE_GRACE = "nodeInstanceNotFoundGracePeriodInSeconds", Number, Value("0"),
        help "A Node younger than this is kept although its VM is not found.";

    LOAD_BALANCER_SKU = "loadBalancerSku", Choice(&["standard"]), Value("standard"), help "The load balancers' SKU.";
    LOAD_BALANCER_NAME = "loadBalancerName", Text, Nothing, help "Names the load balancers instead of the cluster's name.";
    LOAD_BALANCER_GROUP = "loadBalancerResourceGroup", Text, SameAs(&RESOURCE_GROUP), help "Their resource group.";
    BACKEND_POOL_TYPE = "loadBalancerBackendPoolConfigurationType", Choice(&["nodeIPConfiguration", "nodeIP"]),
        Value("nodeIPConfiguration"), help "Whether nodes join pools by NIC or by address.";
    PRE_CONFIGURED_POOLS = "preConfiguredBackendPoolLoadBalancerTypes", Choice(&["internal", "external", "all"]), Nothing,
        help "The load balancers whose pool members someone else manages. Lower case only.";
    EXCLUDE_MASTER = "excludeMasterFromStandardLB", Flag, Value("true"),
        help "Keeps control-plane nodes out of NIC-based pools.";
    DISABLE_OUTBOUND_SNAT = "disableOutboundSNAT", Flag, Value("false"), help "Sets `disableOutboundSnat` on rules.";
    LOAD_BALANCERS = "multipleStandardLoadBalancerConfigurations", Tree, Nothing,
        help "Several load balancers; see below.";
    MIGRATION_API = "enableMigrateToIPBasedBackendPoolAPI", Flag, Value("false"),
        help "Uses Azure's own action to turn NIC-based pools into IP-based ones.";
    PROBE_MODE = "clusterServiceLoadBalancerHealthProbeMode", Choice(&["servicenodeport", "shared"]),
        Value("servicenodeport"), help "How Services with the Cluster traffic policy are probed.";
    SHARED_PROBE_PORT = "clusterServiceSharedLoadBalancerHealthProbePort", Number, Value("10256"),
        help "The shared probe's port.";
    SHARED_PROBE_PATH = "clusterServiceSharedLoadBalancerHealthProbePath", Text, Value("/healthz"),
        help "The shared probe's path.";
    IP_TAG_MUTATION = "enableIPTagMutationForExistingPublicIP", Flag, Value("false"),
        help "Changes an existing public IP's IP tags in place.";

    TAGS = "tags", Verbatim, Nothing, help "Tags for the resources that Lazuli manages, as `a=b,c=d`.";
    TAGS_MAP = "tagsMap", Map, Nothing, help "More tags, which win over `tags` and may hold `,` and `=`.";
    SYSTEM_TAGS = "systemTags", Verbatim, Nothing,
        help "Prefixes of tag names, separated by commas. If set, tags that are neither configured nor match are removed.";

    SERVICE_GATEWAY = "serviceGatewayEnabled", Flag, Value("false"), help "Refused if true.";
    AUXILIARY_TOKEN = "auxiliaryTokenProvider", Tree, Nothing, help "Refused if set.";
}

/// The Go provider's keys that have no effect here. `*` stands for any text.
pub(crate) const IGNORED: &[(&str, &[&str])] = &[
    (
        "Its caches",
        &[
            "*CacheTTLInSeconds",
            "disableAPICallCache",
            "disableAvailabilitySetNodes",
            "enableVmssFlexNodes",
            "listVmssVirtualMachinesWithoutInstanceView",
        ],
    ),
    (
        "Its batches",
        &[
            "loadBalancerBackendPoolUpdateIntervalInSeconds",
            "putVMSSVMBatchSize",
            "routeUpdateIntervalInSeconds",
            "routeUpdateWaitingInSeconds",
        ],
    ),
    (
        "Its backoff and rate limits",
        &["cloudProviderBackoff*", "cloudProviderRateLimit*", "*RateLimit", "enableMinimumRetryAfter"],
    ),
    (
        "Basic load balancers",
        &["maximumLoadBalancerRuleCount", "primaryAvailabilitySetName", "primaryScaleSetName"],
    ),
    (
        "Its source of a node's facts, which only `cloud-node-manager --use-instance-metadata` chooses",
        &["useInstanceMetadata"],
    ),
    (
        "Without effect there too",
        &[
            "cloudConfigType",
            "identitySystem",
            "enableMultipleStandardLoadBalancers",
            "nodePoolsWithoutDedicatedSLB",
        ],
    ),
];

pub(crate) fn find(name: &str) -> Option<&'static Key> {
    ALL.iter().find(|key| key.name.eq_ignore_ascii_case(name))
}

pub(crate) fn is_ignored(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    IGNORED.iter().flat_map(|(_, patterns)| *patterns).any(|pattern| {
        let pattern = pattern.to_ascii_lowercase();
        pattern
            .split_once('*')
            .map_or(name == pattern, |(start, end)| name.starts_with(start) && name.ends_with(end))
    })
}

/// The one of `known` that `name` is probably a slip for.
pub(crate) fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let bare = |name: &str| name.replace(['_', '-', ' '], "").to_ascii_lowercase();
    let name = Some(name).filter(|name| name.len() <= 80).map(bare)?;
    let distances = known.map(|known| (strsim::osa_distance(&name, &bare(known)), known));
    distances
        .filter(|(distance, known)| *distance <= (known.len() / 6).clamp(1, 3))
        .min()
        .map(|(_, known)| known)
}

/// The tables of the reference page.
pub(crate) fn reference() -> String {
    let code = |words: &[&str]| words.iter().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ");
    let mut page = String::from("| Key | Value | Default | Meaning |\n|---|---|---|---|\n");
    for Key { name, shape, default, variable, help } in ALL {
        let shape = match shape {
            Text | Verbatim => "text".into(),
            Flag => "boolean".into(),
            Number => "number".into(),
            Choice(words) => code(words),
            Map => "map".into(),
            Tree => "nested".into(),
        };
        let default = match default {
            Nothing => String::new(),
            Value(value) => format!("`{value}`"),
            SameAs(key) => format!("as `{}`", key.name),
        };
        let variable = variable.map(|name| format!(" `{name}` overrides it.")).unwrap_or_default();
        page += &format!("| `{name}` | {shape} | {default} | {help}{variable} |\n");
    }
    page += "\nThese keys of the Go provider are accepted and have no effect:\n\n| For | Keys |\n|---|---|\n";
    page.extend(IGNORED.iter().map(|(purpose, names)| format!("| {purpose} | {} |\n", code(names))));
    page
}
