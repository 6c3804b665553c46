//! NICs and IP configurations. A real NIC and a scale set's template for one have the same shape.

use std::net::IpAddr;

use lazuli_azure::{Document, IpFamily, ProvisioningState, ResourceId};
use serde::Deserialize;

use crate::{
    Ips,
    view::{self, Reference, SharedIds, id_of, nullable},
};

/// The load balancer pools of a NIC, a Uniform instance or a scale set's model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolLinks {
    /// Every pool on any of its IP configurations.
    pub pools: Vec<ResourceId>,
    /// Whether it has an IP configuration that can join an IPv4 pool.
    pub ipv4: bool,
    /// Whether it has one that can join an IPv6 pool.
    pub ipv6: bool,
}

/// A network interface of a VM or of a Uniform instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nic {
    /// Its ID.
    pub id: ResourceId,
    /// How its last operation stands.
    pub state: ProvisioningState,
    /// The machine that it is attached to.
    pub vm: Option<ResourceId>,
    /// The address of its primary IP configuration, and the first one of the other family.
    pub private: Ips,
    /// The public IP resources on those two configurations.
    pub public_ips: Vec<ResourceId>,
    /// Its pools.
    pub links: PoolLinks,
    pub(crate) is_primary: bool,
}

impl Nic {
    pub(crate) fn project(document: &Document, ids: &mut SharedIds) -> Self {
        let interfaces = Interfaces::Real(view::or_blank(document));
        let main = [IpFamily::V4, IpFamily::V6].into_iter().filter_map(|family| interfaces.main(family));
        let main: Vec<_> = main.map(|(_, configuration)| configuration).collect();
        let nic = interfaces.all().first().map(|nic| &nic.properties);
        Self {
            id: document.id.clone(),
            state: document.state,
            vm: nic.and_then(|nic| id_of(nic.virtual_machine.as_ref()?)),
            is_primary: nic.is_some_and(|nic| nic.primary),
            private: main.iter().filter_map(|configuration| configuration.address()).collect(),
            public_ips: main
                .iter()
                .filter_map(|configuration| id_of(configuration.public_ip.as_ref()?))
                .collect(),
            links: interfaces.links(ids),
        }
    }
}

/// Whatever holds pool links.
pub(crate) enum Interfaces {
    Real(Interface),
    Templates(Vec<Interface>),
}

/// The positions of an interface, and of an IP configuration in it.
pub(crate) type Place = (usize, usize);

impl Interfaces {
    fn all(&self) -> &[Interface] {
        match self {
            Self::Real(nic) => std::slice::from_ref(nic),
            Self::Templates(templates) => templates,
        }
    }

    pub(crate) fn configurations(&self) -> impl Iterator<Item = (Place, &Configuration)> {
        self.all().iter().enumerate().flat_map(|(nic, interface)| {
            let configurations = interface.properties.ip_configurations.iter().enumerate();
            configurations.map(move |(index, configuration)| ((nic, index), &configuration.properties))
        })
    }

    /// The IP configuration that carries a node's traffic of one family.
    pub(crate) fn main(&self, family: IpFamily) -> Option<(Place, &Configuration)> {
        let primary_nic = view::primary(self.all(), |nic| nic.properties.primary)?;
        let family_of = |configuration: &Configuration| match self {
            Self::Real(_) => configuration.address().map(IpFamily::of),
            Self::Templates(_) if configuration.version.eq_ignore_ascii_case("IPv6") => Some(IpFamily::V6),
            Self::Templates(_) => Some(IpFamily::V4),
        };
        self.configurations()
            .filter(|((nic, _), configuration)| {
                *nic == primary_nic && family_of(configuration) == Some(family)
            })
            .min_by_key(|(_, configuration)| !configuration.primary)
    }

    pub(crate) fn links(&self, ids: &mut SharedIds) -> PoolLinks {
        let pools = self.configurations().flat_map(|(_, configuration)| configuration.pools());
        let mut pools: Vec<_> = pools.map(|pool| ids.share(pool)).collect();
        pools.sort();
        pools.dedup();
        PoolLinks { pools, ipv4: self.main(IpFamily::V4).is_some(), ipv6: self.main(IpFamily::V6).is_some() }
    }
}

/// The network profile of a scale set's model or of one instance.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Profile {
    #[serde(rename = "networkInterfaceConfigurations", deserialize_with = "nullable")]
    templates: Vec<Interface>,
}

impl Profile {
    pub(crate) fn interfaces(self) -> Option<Interfaces> {
        (!self.templates.is_empty()).then_some(Interfaces::Templates(self.templates))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Interface {
    #[serde(deserialize_with = "nullable")]
    properties: InterfaceProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InterfaceProperties {
    #[serde(deserialize_with = "nullable")]
    primary: bool,
    virtual_machine: Option<Reference>,
    #[serde(deserialize_with = "nullable")]
    ip_configurations: Vec<NamedConfiguration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NamedConfiguration {
    #[serde(deserialize_with = "nullable")]
    properties: Configuration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Configuration {
    #[serde(deserialize_with = "nullable")]
    primary: bool,
    #[serde(rename = "privateIPAddress")]
    address: Option<String>,
    #[serde(rename = "privateIPAddressVersion", deserialize_with = "nullable")]
    version: String,
    #[serde(rename = "publicIPAddress")]
    public_ip: Option<Reference>,
    #[serde(rename = "loadBalancerBackendAddressPools", deserialize_with = "nullable")]
    pools: Vec<Reference>,
}

impl Configuration {
    fn address(&self) -> Option<IpAddr> {
        self.address.as_deref()?.parse().ok()
    }

    pub(crate) fn pools(&self) -> impl Iterator<Item = ResourceId> {
        self.pools.iter().filter_map(id_of)
    }
}
