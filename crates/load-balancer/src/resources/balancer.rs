//! A load balancer, as read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use lazuli_azure::{
    Document, IpFamily, ProvisioningState, ResourceId,
    models::network::{self as model, SubResource},
};
use lazuli_error::Result;
use serde::Deserialize;

use super::{
    Protocol, Tags,
    json::{Envelope, List, address_of, each, family_of, id_of, name_of, word},
};
use crate::name::Name;

#[derive(Clone, Debug)]
pub(crate) struct Balancer {
    pub(crate) document: Document,
    pub(crate) is_basic: bool,
    pub(crate) tags: Tags,
    pub(crate) frontends: BTreeMap<Name, Frontend>,
    pub(crate) rules: BTreeMap<Name, Rule>,
    pub(crate) probes: BTreeMap<Name, Probe>,
    pub(crate) pools: BTreeMap<Name, Pool>,
    /// Outbound rules, NAT rules and NAT pools. They are never ours.
    pub(crate) fixtures: Vec<Fixture>,
    /// The rules and fixtures on each frontend.
    users: BTreeMap<Name, Vec<Name>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Frontend {
    pub(crate) name: Name,
    pub(crate) binding: Binding,
    /// Written only when the frontend is new.
    pub(crate) zones: Vec<String>,
}

/// Where a frontend's address comes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binding {
    Public(ResourceId),
    /// Without an address, Azure picks one.
    Private {
        subnet: ResourceId,
        family: IpFamily,
        address: Option<IpAddr>,
    },
    /// A prefix, or whatever Azure adds.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub(crate) name: Name,
    pub(crate) frontend: Name,
    pub(crate) pool: Option<Name>,
    pub(crate) probe: Option<Name>,
    pub(crate) forwarding: Forwarding,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Forwarding {
    pub(crate) protocol: Protocol,
    /// 0 stands for all ports.
    pub(crate) frontend_port: u16,
    pub(crate) backend_port: u16,
    pub(crate) floats: bool,
    pub(crate) distribution: Name,
    pub(crate) idle_minutes: u16,
    pub(crate) resets_tcp: bool,
    pub(crate) disables_snat: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Probe {
    pub(crate) name: Name,
    pub(crate) protocol: ProbeProtocol,
    pub(crate) port: u16,
    pub(crate) path: Option<Name>,
    pub(crate) interval: u16,
    pub(crate) threshold: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ProbeProtocol {
    Tcp,
    Http,
    Https,
}

#[derive(Clone, Debug)]
pub(crate) struct Pool {
    pub(crate) name: Name,
    /// The members of an IP-based pool.
    pub(crate) addresses: BTreeSet<IpAddr>,
    /// The NICs and Uniform instances in a NIC-based pool.
    pub(crate) holders: BTreeSet<ResourceId>,
    /// For each member that has an admin state to set, whether it is `Down`.
    pub(crate) is_down: BTreeMap<Member, bool>,
    /// Whether we have just been adding members.
    pub(crate) is_being_filled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Member {
    Address(IpAddr),
    Holder(ResourceId),
}

#[derive(Clone, Debug)]
pub(crate) struct Fixture {
    pub(crate) name: Name,
    pub(crate) frontends: Vec<Name>,
    pub(crate) pool: Option<Name>,
    pub(crate) ports: Option<(Protocol, RangeInclusive<u16>)>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Properties {
    #[serde(rename = "frontendIPConfigurations")]
    frontends: List<Envelope<FrontendProperties>>,
    load_balancing_rules: List<Envelope<model::LoadBalancingRulePropertiesFormat>>,
    probes: List<Envelope<model::ProbePropertiesFormat>>,
    backend_address_pools: List<Envelope<PoolProperties>>,
    outbound_rules: List<Envelope<FixtureProperties>>,
    inbound_nat_rules: List<Envelope<FixtureProperties>>,
    inbound_nat_pools: List<Envelope<FixtureProperties>>,
}

#[derive(Deserialize)]
struct FrontendProperties {
    #[serde(rename = "publicIPAddress")]
    public_ip: Option<SubResource>,
    #[serde(rename = "privateIPAddress")]
    address: Option<String>,
    #[serde(rename = "privateIPAddressVersion")]
    version: Option<model::IpVersion>,
    subnet: Option<SubResource>,
}

#[derive(Default, Deserialize)]
struct PoolProperties {
    #[serde(rename = "loadBalancerBackendAddresses")]
    addresses: List<Envelope<model::LoadBalancerBackendAddressPropertiesFormat>>,
    #[serde(rename = "backendIPConfigurations")]
    configurations: List<SubResource>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FixtureProperties {
    #[serde(rename = "frontendIPConfiguration")]
    frontend: Option<SubResource>,
    #[serde(rename = "frontendIPConfigurations")]
    frontends: List<SubResource>,
    backend_address_pool: Option<SubResource>,
    protocol: Option<model::TransportProtocol>,
    frontend_port: Option<i32>,
    frontend_port_range_start: Option<i32>,
    frontend_port_range_end: Option<i32>,
}

fn small(number: impl Into<Option<i32>>) -> Option<u16> {
    number.into()?.try_into().ok()
}

impl Balancer {
    pub(crate) fn read(document: Document) -> Result<Self> {
        let mut envelope: Envelope<Properties> = document.read()?;
        let (is_basic, tags) = (envelope.is_basic(), Tags::of(&mut envelope));
        let children = envelope.properties.unwrap_or_default();
        let rules: BTreeMap<_, _> = each(children.load_balancing_rules).filter_map(Rule::read).collect();
        let fixtures = [children.outbound_rules, children.inbound_nat_rules, children.inbound_nat_pools];
        let fixtures: Vec<_> = fixtures.into_iter().flat_map(each).filter_map(Fixture::read).collect();
        let mut users = BTreeMap::<_, Vec<_>>::new();
        let fixed = fixtures
            .iter()
            .flat_map(|fixture| fixture.frontends.iter().map(|frontend| (frontend, &fixture.name)));
        for (frontend, user) in rules.values().map(|rule| (&rule.frontend, &rule.name)).chain(fixed) {
            users.entry(frontend.clone()).or_default().push(user.clone());
        }
        Ok(Self {
            frontends: each(children.frontends).map(Frontend::read).collect(),
            probes: each(children.probes).filter_map(Probe::read).collect(),
            pools: each(children.backend_address_pools).map(Pool::read).collect(),
            document,
            is_basic,
            tags,
            rules,
            fixtures,
            users,
        })
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.document.state != ProvisioningState::Succeeded
    }

    /// The names of the rules and fixtures that use a frontend.
    pub(crate) fn users(&self, frontend: &Name) -> &[Name] {
        self.users.get(frontend).map_or(&[], Vec::as_slice)
    }
}

impl Frontend {
    fn read(child: Envelope<FrontendProperties>) -> (Name, Self) {
        let binding = child.properties.and_then(|properties| {
            let address = address_of(properties.address);
            let family = address.map_or(family_of(properties.version), IpFamily::of);
            let private = id_of(properties.subnet).map(|subnet| Binding::Private { subnet, family, address });
            id_of(properties.public_ip).map(Binding::Public).or(private)
        });
        let name = Name::new(child.name);
        (
            name.clone(),
            Self { name, binding: binding.unwrap_or(Binding::Other), zones: child.zones.unwrap_or_default() },
        )
    }

    pub(crate) fn public_ip(&self) -> Option<&ResourceId> {
        if let Binding::Public(id) = &self.binding { Some(id) } else { None }
    }

    pub(crate) fn private_address(&self) -> Option<IpAddr> {
        if let Binding::Private { address, .. } = self.binding { address } else { None }
    }
}

impl Rule {
    fn read(child: Envelope<model::LoadBalancingRulePropertiesFormat>) -> Option<(Name, Self)> {
        let (name, rule) = child.named()?;
        let protocol = Protocol::parse(&word(&rule.protocol)).unwrap_or(Protocol::Any);
        let forwarding = Forwarding {
            protocol,
            frontend_port: small(rule.frontend_port).unwrap_or(0),
            backend_port: small(rule.backend_port).unwrap_or(0),
            floats: rule.enable_floating_ip.unwrap_or(false),
            distribution: rule.load_distribution.as_ref().map_or_else(|| Name::new("Default"), word),
            idle_minutes: small(rule.idle_timeout_in_minutes).unwrap_or(4),
            // It means nothing on a UDP rule, where old releases of the Go provider set it.
            resets_tcp: protocol != Protocol::Udp && rule.enable_tcp_reset.unwrap_or(false),
            disables_snat: rule.disable_outbound_snat.unwrap_or(false),
        };
        let pool = name_of(rule.backend_address_pool.or(rule.backend_address_pools.into_iter().next()));
        let frontend = name_of(rule.frontend_ip_configuration).unwrap_or_else(|| Name::new(""));
        Some((name.clone(), Self { name, frontend, pool, probe: name_of(rule.probe), forwarding }))
    }
}

impl Forwarding {
    /// The protocol and the frontend ports that the rule occupies.
    pub(crate) fn ports(&self) -> (Protocol, RangeInclusive<u16>) {
        (
            self.protocol,
            self.frontend_port..=if self.frontend_port == 0 { u16::MAX } else { self.frontend_port },
        )
    }
}

impl Probe {
    fn read(child: Envelope<model::ProbePropertiesFormat>) -> Option<(Name, Self)> {
        let (name, probe) = child.named()?;
        let probe = Self {
            name: name.clone(),
            protocol: ProbeProtocol::parse(word(&probe.protocol).as_str()).unwrap_or(ProbeProtocol::Tcp),
            port: small(probe.port).unwrap_or(0),
            path: probe.request_path.filter(|path| !path.is_empty()).map(Name::new),
            interval: small(probe.interval_in_seconds).unwrap_or(0),
            threshold: small(probe.probe_threshold).unwrap_or(0),
        };
        Some((name, probe))
    }
}

impl ProbeProtocol {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        [Self::Tcp, Self::Http, Self::Https]
            .into_iter()
            .find(|protocol| protocol.word().eq_ignore_ascii_case(text))
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Tcp => "Tcp",
            Self::Http => "Http",
            Self::Https => "Https",
        }
    }
}

impl Pool {
    fn read(child: Envelope<PoolProperties>) -> (Name, Self) {
        let (name, properties) = (Name::new(child.name), child.properties.unwrap_or_default());
        let entries = each(properties.addresses).filter_map(|entry| {
            let entry = entry.properties?;
            let is_down = entry.admin_state.is_some_and(|state| **word(&state).folded() == *"down");
            Some((Member::of(entry.ip_address, entry.network_interface_ip_configuration)?, is_down))
        });
        let is_down: BTreeMap<_, _> = entries.collect();
        let (mut addresses, mut holders) = (BTreeSet::new(), BTreeSet::new());
        let linked =
            each(properties.configurations).filter_map(|reference| Member::of(None, Some(reference)));
        for member in is_down.keys().cloned().chain(linked) {
            match member {
                Member::Address(address) => addresses.insert(address),
                // Azure also lists the NICs that hold an IP-based pool's addresses.
                Member::Holder(holder) => addresses.is_empty() && holders.insert(holder),
            };
        }
        (name.clone(), Self { name, addresses, holders, is_down, is_being_filled: false })
    }

    pub(crate) fn has_members(&self) -> bool {
        !self.addresses.is_empty() || !self.holders.is_empty()
    }
}

impl Member {
    pub(super) fn of(address: Option<String>, configuration: Option<SubResource>) -> Option<Self> {
        address_of(address).map(Self::Address).or_else(|| {
            let nic = id_of(configuration)?.parent()?;
            // A Uniform instance's NIC is written through the instance.
            Some(Self::Holder(if nic.is(super::NICS) { nic } else { nic.parent()? }))
        })
    }
}

impl Fixture {
    fn read(child: Envelope<FixtureProperties>) -> Option<Self> {
        let (name, fixture) = child.named()?;
        let single = small(fixture.frontend_port).filter(|port| *port != 0).map(|port| (port, port));
        let range =
            single.or(small(fixture.frontend_port_range_start).zip(small(fixture.frontend_port_range_end)));
        let protocol =
            fixture.protocol.and_then(|protocol| Protocol::parse(&word(&protocol))).unwrap_or(Protocol::Any);
        Some(Self {
            name,
            frontends: each(fixture.frontends)
                .chain(fixture.frontend)
                .filter_map(|frontend| name_of(Some(frontend)))
                .collect(),
            pool: name_of(fixture.backend_address_pool),
            ports: range.map(|(first, last)| (protocol, first..=last)),
        })
    }
}
