//! From each key's value to the typed configuration, refusing what cannot be honoured.

use std::{collections::BTreeMap, time::Duration};

use lazuli_error::{Error, Result};

use super::{
    BackendPoolType, Cloud, CloudConfig, Credential, Environment, HealthProbeMode, Hint, PreConfiguredPools,
    VmType,
    access::{endpoint_url, network_tenant},
    keys, load_balancers, region_name,
    values::Values,
};

pub(super) fn resolve(mut values: Values, environment: &Environment) -> Result<CloudConfig> {
    refuse_unsupported(&values)?;
    let mut hints = std::mem::take(&mut values.hints);
    let credential = Credential::resolve(&values, environment)?;
    let backend_pool_type = match values.choice(&keys::BACKEND_POOL_TYPE)? {
        "nodeIP" => BackendPoolType::NodeIp,
        _ => BackendPoolType::NodeIpConfiguration,
    };
    let balancers = load_balancers::parse(&values.nested(&keys::LOAD_BALANCERS)?, &mut hints)?;
    if !balancers.is_empty() && backend_pool_type != BackendPoolType::NodeIp {
        let problem = format!("needs {} to be nodeIP", keys::BACKEND_POOL_TYPE.name);
        return Err(Error::invalid(keys::LOAD_BALANCERS.name, problem));
    }
    let imds = &keys::IMDS_ENDPOINT;

    Ok(CloudConfig {
        cloud: Cloud::resolve(&values, environment)?,
        network_resource_tenant_id: network_tenant(&values, credential.as_ref())?,
        credential,
        tenant_id: values.text(&keys::TENANT_ID),
        aad_client_id: values.text(&keys::CLIENT_ID),
        subscription_id: values.text(&keys::SUBSCRIPTION_ID),
        resource_group: values.text(&keys::RESOURCE_GROUP),
        location: region_name(&values.text(&keys::LOCATION)),
        extended_location: extended_location(&values, &mut hints),
        user_agent: values.text(&keys::USER_AGENT),
        instance_metadata_endpoint: endpoint_url(imds.name, &values.text(imds), &["http", "https"])?,
        disable_cloud_provider: values.flag(&keys::DISABLE_CLOUD_PROVIDER)?,

        network_resource_subscription_id: values.text(&keys::NETWORK_SUBSCRIPTION),
        vnet_name: values.optional(&keys::VNET_NAME),
        vnet_resource_group: values.text(&keys::VNET_GROUP),
        subnet_name: values.optional(&keys::SUBNET_NAME),
        security_group_name: values.optional(&keys::SECURITY_GROUP_NAME),
        security_group_resource_group: values.text(&keys::SECURITY_GROUP_GROUP),
        route_table_name: values.optional(&keys::ROUTE_TABLE_NAME),
        route_table_resource_group: values.text(&keys::ROUTE_TABLE_GROUP),
        private_link_service_resource_group: values.text(&keys::PRIVATE_LINK_GROUP),

        vm_type: match values.text(&keys::VM_TYPE).to_ascii_lowercase().as_str() {
            "vmss" => VmType::Vmss,
            "vmssflex" => VmType::VmssFlex,
            _ => VmType::Standard,
        },
        node_instance_not_found_grace_period: Duration::from_secs(
            values.number(&keys::NODE_GRACE, u32::MAX)?.into(),
        ),

        load_balancer_name: values.optional(&keys::LOAD_BALANCER_NAME),
        load_balancer_resource_group: values.text(&keys::LOAD_BALANCER_GROUP),
        backend_pool_type,
        pre_configured_backend_pool_load_balancer_types: pre_configured_pools(&values)?,
        exclude_master_from_standard_lb: values.flag(&keys::EXCLUDE_MASTER)?,
        disable_outbound_snat: values.flag(&keys::DISABLE_OUTBOUND_SNAT)?,
        multiple_standard_load_balancer_configurations: balancers,
        enable_migrate_to_ip_based_backend_pool_api: values.flag(&keys::MIGRATION_API)?,
        health_probe_mode: match values.choice(&keys::PROBE_MODE)? {
            "shared" => HealthProbeMode::Shared,
            _ => HealthProbeMode::ServiceNodePort,
        },
        shared_probe_port: values.number(&keys::SHARED_PROBE_PORT, u16::MAX)?,
        shared_probe_path: values.text(&keys::SHARED_PROBE_PATH),
        enable_ip_tag_mutation_for_existing_public_ip: values.flag(&keys::IP_TAG_MUTATION)?,

        tags: tags(&values, &mut hints)?,
        system_tags: items(&values.text(&keys::SYSTEM_TAGS)).map(Into::into).collect(),

        ignored_keys: values.ignored,
        hints,
    })
}

fn refuse_unsupported(values: &Values) -> Result<()> {
    let (sku, pool_type) = (&keys::LOAD_BALANCER_SKU, &keys::BACKEND_POOL_TYPE);
    let is = |key, word| values.text(key).eq_ignore_ascii_case(word);
    if is(sku, "basic") {
        return Err(Error::invalid(sku.name, "Azure has retired the Basic SKU, and it is not supported")
            .with_advice(
                "Upgrade the load balancers and public IPs to Standard, then set this key to standard.",
            ));
    }
    let gateway = [
        (&keys::SERVICE_GATEWAY, values.flag(&keys::SERVICE_GATEWAY)?),
        (pool_type, is(pool_type, "podIP")),
        (sku, is(sku, "service")),
    ];
    if let Some((key, _)) = gateway.iter().find(|(_, asked)| *asked) {
        return Err(Error::invalid(key.name, "the podIP service gateway is not supported")
            .with_advice("Use the standard SKU, with the pool type nodeIPConfiguration or nodeIP."));
    }
    values.choice(sku).map(drop)
}

fn pre_configured_pools(values: &Values) -> Result<PreConfiguredPools> {
    let key = &keys::PRE_CONFIGURED_POOLS;
    let word = values.choice(key)?;
    // Either guess could take a cluster's nodes out of service.
    if word != values.text(key) {
        return Err(Error::invalid(key.name, "is not in lower case, so the Go provider takes it as not set")
            .with_advice(format_args!(
                "Write {word} to leave those pools' members alone, or remove the key."
            )));
    }
    Ok(PreConfiguredPools {
        internal: matches!(word, "internal" | "all"),
        external: matches!(word, "external" | "all"),
    })
}

fn extended_location(values: &Values, hints: &mut Vec<Hint>) -> Option<String> {
    let (name, kind) = (&keys::EXTENDED_LOCATION_NAME, &keys::EXTENDED_LOCATION_TYPE);
    let location = values.optional(name)?;
    if values.optional(kind).is_none() {
        hints.push(Hint { key: name.name.into(), problem: format!("is ignored without {}", kind.name) });
        return None;
    }
    Some(location)
}

fn tags(values: &Values, hints: &mut Vec<Hint>) -> Result<BTreeMap<String, String>> {
    let (list, map) = (values.text(&keys::TAGS), values.nested::<BTreeMap<String, String>>(&keys::TAGS_MAP)?);
    let mut pairs = Vec::new();
    for (index, item) in items(&list).enumerate() {
        match item.split_once('=').filter(|(name, value)| !name.is_empty() && !value.contains('=')) {
            Some(pair) => pairs.push(pair),
            None => {
                let problem =
                    format!("item {} is ignored, as it is not name=value; tagsMap allows , and =", index + 1);
                hints.push(Hint { key: keys::TAGS.name.into(), problem });
            }
        }
    }
    pairs.extend(map.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    // Azure ignores the case of names, so the last spelling wins.
    let by_folded_name: BTreeMap<_, _> = (pairs.into_iter().filter(|(name, _)| !name.trim().is_empty()))
        .map(|(name, value)| (name.trim().to_lowercase(), (name.trim().into(), value.trim().into())))
        .collect();
    Ok(by_folded_name.into_values().collect())
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
