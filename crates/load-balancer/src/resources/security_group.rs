//! The network security group.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::IpNet;
use lazuli_azure::{Document, ProvisioningState, models::network::SubResource};
use lazuli_error::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Edits, Effect, Grant, Port, Protocol, Tags,
    json::{Envelope, List, describe, each, edit_children, set_properties, write_reason},
};
use crate::name::Name;

/// The priorities that new rules take. 4096 is left for a rule of the user's that comes after all of ours.
pub(crate) const PRIORITIES: RangeInclusive<u16> = 500..=4095;

#[derive(Debug)]
pub(crate) struct SecurityGroup {
    pub(crate) document: Document,
    pub(crate) tags: Tags,
    /// The rules with our kind of name. Other clusters may have destinations in them.
    pub(crate) managed: BTreeMap<Name, ManagedRule>,
    pub(crate) foreign: BTreeMap<Name, ForeignRule>,
    /// What the managed rules say of each destination.
    grants: HashMap<IpAddr, Vec<Arc<Grant>>>,
}

#[derive(Clone, Debug, Hash)]
pub(crate) struct ManagedRule {
    pub(crate) grant: Arc<Grant>,
    pub(crate) priority: u16,
    pub(crate) destinations: BTreeSet<IpAddr>,
    pub(crate) description: Option<String>,
}

#[derive(Debug)]
pub(crate) struct ForeignRule {
    pub(crate) name: Name,
    pub(crate) priority: u16,
    pub(crate) is_inbound: bool,
    pub(crate) allows: bool,
    protocol: Option<Protocol>,
    pub(crate) sources: Vec<Name>,
    pub(crate) destinations: Vec<String>,
    ports: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Properties {
    security_rules: List<Envelope<RuleProperties>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuleProperties {
    description: Option<String>,
    protocol: String,
    access: String,
    direction: String,
    priority: u16,
    source_port_range: Option<String>,
    source_address_prefix: Option<String>,
    source_address_prefixes: List<String>,
    destination_address_prefix: Option<String>,
    destination_address_prefixes: List<String>,
    destination_port_range: Option<String>,
    destination_port_ranges: List<String>,
    destination_application_security_groups: List<SubResource>,
}

fn one_or_many(one: Option<String>, many: List<String>) -> Vec<String> {
    one.into_iter().chain(each(many)).filter(|text| !text.is_empty()).collect()
}

/// A range or a single address, as security rules write them.
pub(crate) fn network(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()
}

impl SecurityGroup {
    pub(crate) fn read(document: Document) -> Result<Self> {
        let mut envelope: Envelope<Properties> = document.read()?;
        let tags = Tags::of(&mut envelope);
        let mut group = Self {
            document,
            tags,
            managed: BTreeMap::new(),
            foreign: BTreeMap::new(),
            grants: HashMap::new(),
        };
        for (name, rule) in
            each(envelope.properties.unwrap_or_default().security_rules).filter_map(Envelope::named)
        {
            let has_our_shape = rule.source_port_range.as_deref() == Some("*")
                && rule.destination_application_security_groups.is_none_or(|groups| groups.is_empty());
            let sources = one_or_many(rule.source_address_prefix, rule.source_address_prefixes).into_iter();
            let read = ForeignRule {
                name: name.clone(),
                priority: rule.priority,
                is_inbound: rule.direction.eq_ignore_ascii_case("Inbound"),
                allows: rule.access.eq_ignore_ascii_case("Allow"),
                protocol: Protocol::parse(&Name::new(rule.protocol)),
                sources: sources
                    .map(|text| Name::new(text.parse::<IpNet>().map_or(text, |net| net.to_string())))
                    .collect(),
                destinations: one_or_many(rule.destination_address_prefix, rule.destination_address_prefixes),
                ports: one_or_many(rule.destination_port_range, rule.destination_port_ranges),
            };
            if name.folded().starts_with("k8s-azure-lb_") {
                let managed = read.into_managed(has_our_shape, rule.description);
                for destination in &managed.destinations {
                    group.grants.entry(*destination).or_default().push(managed.grant.clone());
                }
                group.managed.insert(name, managed);
            } else {
                group.foreign.insert(name, read);
            }
        }
        Ok(group)
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.document.state != ProvisioningState::Succeeded
    }

    pub(crate) fn grants(&self, destination: IpAddr) -> &[Arc<Grant>] {
        self.grants.get(&destination).map_or(&[], Vec::as_slice)
    }
}

impl ForeignRule {
    fn into_managed(self, has_our_shape: bool, description: Option<String>) -> ManagedRule {
        let hosts = self
            .destinations
            .iter()
            .filter_map(|text| network(text).filter(|net| net.prefix_len() == net.max_prefix_len()));
        let hosts: Vec<_> = hosts.map(|net| net.addr()).collect();
        let numbers: Vec<u16> = self.ports.iter().filter_map(|text| text.parse().ok()).collect();
        let is_everything = self.protocol == Some(Protocol::Any)
            && self.ports == ["*"]
            && self.sources.iter().all(|source| source.as_str() == "*");
        let effect = match (self.allows, self.protocol) {
            _ if !(has_our_shape && self.is_inbound && hosts.len() == self.destinations.len()) => {
                Effect::Other
            }
            _ if self.sources.is_empty() => Effect::Other,
            (true, Some(_)) if numbers.len() == self.ports.len() => Effect::Allow,
            (false, _) if is_everything => Effect::DenyAll,
            _ => Effect::Other,
        };
        let mut ports: BTreeSet<_> = numbers
            .into_iter()
            .map(|number| Port::new(self.protocol.unwrap_or(Protocol::Any), number))
            .collect();
        if ports.is_empty() {
            ports.insert(Port::ALL);
        }
        let mut sources: BTreeSet<_> = self.sources.into_iter().collect();
        if sources.is_empty() {
            sources.insert(Name::new("*"));
        }
        let grant = Arc::new(Grant { name: self.name, effect, sources: Arc::new(sources), ports });
        ManagedRule { grant, priority: self.priority, destinations: hosts.into_iter().collect(), description }
    }

    /// Whether the rule speaks for inbound traffic to this address and port, from some source.
    pub(crate) fn applies_to(&self, address: IpAddr, port: Port) -> bool {
        let has_port = |text: &String| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            text == "*"
                || first
                    .parse()
                    .ok()
                    .zip(last.parse().ok())
                    .is_some_and(|(first, last)| (first..=last).contains(&port.number))
        };
        self.is_inbound
            && self.protocol.is_some_and(|protocol| protocol.overlaps(port.protocol))
            && self.ports.iter().any(has_port)
            && self
                .destinations
                .iter()
                .any(|text| text == "*" || network(text).is_some_and(|net| net.contains(&address)))
    }
}

#[derive(Debug, Default, Hash)]
pub(crate) struct SecurityEdit {
    pub(crate) rules: Edits<ManagedRule>,
    pub(crate) tags: Option<Tags>,
}

impl SecurityEdit {
    pub(crate) fn body(&self, read: &Document) -> Result<Value> {
        let mut body = read.to_value()?;
        Tags::write(self.tags.as_ref(), &mut body);
        set_properties(&mut body, json!({ "subnets": null, "networkInterfaces": null, "flowLogs": null }));
        edit_children(&mut body, "securityRules", &self.rules, write_rule);
        Ok(body)
    }
}

fn write_rule(rule: &ManagedRule, child: &mut Value) {
    let mut destinations: Vec<_> = rule.destinations.iter().map(IpAddr::to_string).collect();
    destinations.sort();
    let one = |texts: &[String]| if let [text] = texts { json!(text) } else { Value::Null };
    let many = |texts: &[String]| if texts.len() > 1 { json!(texts) } else { Value::Null };
    let fields = json!({
        "description": rule.description,
        "priority": rule.priority,
        "destinationAddressPrefix": one(&destinations),
        "destinationAddressPrefixes": many(&destinations),
    });
    set_properties(child, fields);
    // We are only taking our address out of a rule that someone else has reshaped.
    if rule.grant.effect == Effect::Other {
        return;
    }
    let (grant, allows) = (&rule.grant, rule.grant.effect == Effect::Allow);
    let sources: Vec<_> = grant.sources.iter().map(Name::to_string).collect();
    let fields = json!({
        "direction": "Inbound",
        "access": if allows { "Allow" } else { "Deny" },
        "protocol": grant.protocol().word(),
        "sourceAddressPrefix": one(&sources),
        "sourceAddressPrefixes": many(&sources),
        "sourcePortRange": "*",
        "sourcePortRanges": null,
        "destinationPortRange": (!allows).then_some("*"),
        "destinationPortRanges": allows.then(|| grant.port_texts()),
        "sourceApplicationSecurityGroups": null,
        "destinationApplicationSecurityGroups": null,
    });
    set_properties(child, fields);
}

impl fmt::Display for SecurityEdit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_reason(f, [describe("security rules", &self.rules), self.tags.as_ref().map(|_| "tags".into())])
    }
}
