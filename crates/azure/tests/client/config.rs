//! `azure.json` as people really have it.

use std::{collections::BTreeMap, path::Path};

use lazuli_azure::{
    Arm, BackendPoolType, Cloud, CloudConfig, Credential, Environment, HealthProbeMode, ManagedIdentity,
    Options,
};
use lazuli_error::{Result, Subject};
use proptest::prelude::*;

const JSON: &str = include_str!("files/cluster-api.json");
const YAML: &str = include_str!("files/several.yaml");

fn parse(file: impl AsRef<[u8]>) -> Result<CloudConfig> {
    CloudConfig::parse(file.as_ref(), &Environment::default())
}

fn map<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn a_generated_file_is_read_with_its_defaults() {
    let config = parse(JSON).unwrap();
    let identity = ManagedIdentity::ClientId("99999999-2222-3333-4444-555555555555".into());
    assert_eq!(
        (&config.cloud, &config.credential),
        (&Cloud::Public, &Some(Credential::ManagedIdentity(identity)))
    );
    assert_eq!(config.security_group().unwrap().resource_group(), config.cluster_group());
    assert_eq!(config.virtual_network().unwrap().resource_group().name(), "shared-network");
    assert_eq!((config.exclude_master_from_standard_lb, config.disable_outbound_snat), (false, true));
    assert_eq!((config.shared_probe_port, config.shared_probe_path.as_str()), (10256, "/healthz"));
    assert_eq!(config.tags, map([("env", "prod"), ("team", "a=b,c"), ("kubernetes.io-owner", "platform")]));
    assert_eq!(config.system_tags, ["aks-managed", "cost"]);
    assert_eq!((config.ignored_keys.len(), config.hints), (10, vec![]));
}

#[test]
fn yaml_scalars_stay_as_written() {
    let config = parse(YAML).unwrap();
    assert_eq!(config.credential, Some(Credential::ClientSecret("0123".into())));
    assert_eq!(config.load_balancer_group().as_str(), "/subscriptions/network/resourceGroups/no");
    assert_eq!((config.location.as_str(), config.disable_outbound_snat), ("westeurope", true));
    assert_eq!(
        (config.backend_pool_type, config.health_probe_mode),
        (BackendPoolType::NodeIp, HealthProbeMode::Shared)
    );
    assert_eq!(
        (config.tags, config.network_resource_tenant_id),
        (map([("version", "1.10")]), Some("other".into()))
    );

    let [first, second] = &config.multiple_standard_load_balancer_configurations[..] else { panic!() };
    assert!(
        first.allow_service_placement && first.node_selector.is_none() && !second.allow_service_placement
    );
    let selector = second.node_selector.as_ref().unwrap();
    assert!(
        selector.matches(&map([("gpu", "true"), ("zone", "3")])) && selector.matches(&map([("gpu", "true")]))
    );
    assert!(!selector.matches(&map([("gpu", "true"), ("zone", "2")])) && !selector.matches(&map([])));
}

#[test]
fn how_a_file_was_saved_changes_nothing() {
    for clean in [JSON, YAML] {
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            format!("---\n{clean}\n\n"),
            clean.replace("tenantId", "TENANTID").replace("    \"", "\t\""),
        ];
        for file in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(parse(file), Ok(parse(clean).unwrap()));
        }
    }
}

#[test]
fn the_environment_wins_unless_it_is_empty() {
    let with = |variables: &[(&str, &str)]| {
        CloudConfig::parse(YAML.as_bytes(), &variables.iter().copied().collect()).unwrap()
    };
    let config =
        with(&[("AZURE_TENANT_ID", "other"), ("AZURE_CLIENT_ID", ""), ("AZURE_CLIENT_SECRET", "new\n")]);
    assert_eq!((config.aad_client_id.as_str(), config.network_resource_tenant_id), ("app", None));
    assert_eq!(config.credential, Some(Credential::ClientSecret("new".into())));

    let config = with(&[
        ("AZURE_FEDERATED_TOKEN_FILE", "/token"),
        ("AZURE_INSTANCE_METADATA_ENDPOINT", "http://[::1]:1"),
    ]);
    assert_eq!(config.credential, Some(Credential::WorkloadIdentity { token_file: "/token".into() }));
    assert_eq!(config.instance_metadata_endpoint.as_str(), "http://[::1]:1/");
}

#[test]
fn a_bad_value_is_an_error_that_names_its_key() {
    let several =
        "loadBalancerBackendPoolConfigurationType: nodeIP\nmultipleStandardLoadBalancerConfigurations:";
    for (file, key) in [
        ("loadBalancerSKU: Basic", "loadBalancerSku"),
        ("loadBalancerSku: premium", "loadBalancerSku"),
        ("loadBalancerBackendPoolConfigurationType: podIP", "loadBalancerBackendPoolConfigurationType"),
        ("serviceGatewayEnabled: true", "serviceGatewayEnabled"),
        ("cloud: AzureStackCloud\nresourceManagerEndpoint: https://stack.test", "cloud"),
        ("cloud: AzureGermanCloud", "cloud"),
        ("auxiliaryTokenProvider: {vaultName: v}", "auxiliaryTokenProvider"),
        ("useManagedIdentityExtension: true\nnetworkResourceTenantID: other", "networkResourceTenantID"),
        ("resourceManagerEndpoint: http://arm.test", "resourceManagerEndpoint"),
        ("disableOutboundSNAT: maybe", "disableOutboundSNAT"),
        (
            "clusterServiceSharedLoadBalancerHealthProbePort: 70000",
            "clusterServiceSharedLoadBalancerHealthProbePort",
        ),
        ("preConfiguredBackendPoolLoadBalancerTypes: All", "preConfiguredBackendPoolLoadBalancerTypes"),
        ("userAgent: \"a\\r\\nb\"", "userAgent"),
        ("tags: {a: b}", "tags"),
        ("tagsMap: a=b", "tagsMap"),
        ("vnetName: a\nvnetname: b", "vnetName"),
        ("multipleStandardLoadBalancerConfigurations: [{name: a, primaryVMSet: a}]", "Configurations"),
        (&format!("{several} [{{name: a}}]"), "[0].primaryVMSet"),
        (&format!("{several} [{{name: a, primaryVMSet: a}}, {{name: A, primaryVMSet: b}}]"), "[1].name"),
        (&format!("{several} [{{name: a, primaryVMSet: a, nodeSelector: {{gpu: x}}}}]"), "[0].nodeSelector"),
        ("{\n// the group\n\"resourceGroup\": \"g\"}", "cloud configuration"),
        ("{\"resourceGroup\": \"g\", \"loca", "cloud configuration"),
        ("location: a\n---\nlocation: b", "cloud configuration"),
        ("", "cloud configuration"),
        (&" ".repeat(2 << 20), "cloud configuration"),
    ] {
        let error = parse(file).expect_err(file);
        assert!(matches!(error.subject(), Subject::Setting(name) if name.ends_with(key)), "{key}: {error}");
        assert_eq!(error.exit_code(), 2);
    }
}

#[test]
fn each_operator_of_a_selector_means_what_it_does_in_kubernetes() {
    for (test, expected) in [
        ("In, values: [x]", [true, false, false]),
        ("NotIn, values: [x]", [false, true, true]),
        ("Exists", [true, true, false]),
        ("DoesNotExist", [false, false, true]),
    ] {
        let config = parse(format!(
            "loadBalancerBackendPoolConfigurationType: nodeIP\nmultipleStandardLoadBalancerConfigurations: \
             [{{name: a, primaryVMSet: a, nodeSelector: {{matchExpressions: [{{key: k, operator: {test}}}]}}}}]"
        ));
        let selector =
            config.unwrap().multiple_standard_load_balancer_configurations.remove(0).node_selector.unwrap();
        let found = [map([("k", "x")]), map([("k", "y")]), map([])].map(|labels| selector.matches(&labels));
        assert_eq!(found, expected, "{test}");
    }
}

#[test]
fn a_slip_gets_a_hint_and_a_foreign_key_none() {
    let config = parse("resource_group: g\nsecurityGropName: n\nstorageAccountName: x\ntags: a=b,c").unwrap();
    let hints: Vec<_> = config.hints.iter().map(ToString::to_string).collect();
    assert_eq!(hints[0], "resource_group: is ignored; did you mean resourceGroup?");
    assert_eq!(hints[1], "securityGropName: is ignored; did you mean securityGroupName?");
    assert!(hints[2].starts_with("tags: item 2 is ignored") && hints.len() == 3);
}

#[tokio::test]
async fn a_file_for_the_metadata_service_parses_and_cannot_connect() {
    let endpoints = "resourceManagerEndpoint: https://arm.test\ninstanceMetadataEndpoint: http://imds.test";
    for (file, complaint) in [
        ("useInstanceMetadata: true", "names no credential"),
        ("useManagedIdentityExtension: true", "subscriptionId: is not set"),
        ("aadClientSecret: x\ntenantId: t", "aadClientId: is not set"),
        (
            "useFederatedWorkloadIdentityExtension: true\ntenantId: t\naadClientId: c",
            "aadFederatedTokenFile: is not set",
        ),
    ] {
        let config = parse(format!("{file}\n{endpoints}")).unwrap();
        let error = Arm::connect(&config, Options::default()).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[test]
fn the_reference_lists_the_declared_keys() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/configuration.md");
    let page = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (head, rest) = page.split_once("<!-- generated -->\n").unwrap();
    let (_, tail) = rest.split_once("<!-- end -->").unwrap();
    let wanted = format!("{head}<!-- generated -->\n{}<!-- end -->{tail}", CloudConfig::key_reference());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, wanted).unwrap();
    }
    assert!(
        page == wanted,
        "docs/configuration.md is stale: run `UPDATE_DOCS=1 cargo test -p lazuli-azure reference`"
    );
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    /// A slip of the hand can move a secret into a key, or into another key's value.
    #[test]
    fn no_damage_to_a_file_makes_a_panic_or_shows_its_secret(
        json in any::<bool>(),
        edits in prop::collection::vec((0..110usize, 0..3usize, "[ \\n\"'{}\\[\\]:,*&!|>#%\\\\é]{0,2}"), 0..3),
    ) {
        let mut file: Vec<char> = match json {
            true => r#"{"disableOutboundSNAT": true, "aadClientSecret": "hunter2", "aadClientCertPassword": "hunter2"}"#,
            false => "disableOutboundSNAT: true\naadClientSecret: hunter2\naadClientCertPassword: hunter2\n",
        }.chars().collect();
        for (at, removed, inserted) in edits {
            let at = at.min(file.len());
            file.splice(at..(at + removed).min(file.len()), inserted.chars());
        }
        let environment = Environment::from_iter([("AZURE_CLIENT_SECRET", "hunter2")]);
        let outcome = CloudConfig::parse(String::from_iter(file).as_bytes(), &environment);
        let shown = format!("{outcome:?} {environment:?}");
        prop_assert!(!shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn any_bytes_are_read_or_refused(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
        prop_assert!(parse(bytes).err().is_none_or(|error| error.exit_code() == 2));
    }
}
