//! Public IP addresses.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    net::IpAddr,
    sync::Arc,
};

use lazuli_azure::{
    Document, IpFamily, ResourceId,
    models::network::{self as model, SubResource},
};
use lazuli_error::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Placement, Tags,
    json::{
        Envelope, List, address_of, each, family_of, id_of, reference, set_fields, set_properties,
        write_reason,
    },
};
use crate::name::Name;

/// Pairs of type and tag.
pub(crate) type IpTags = BTreeSet<(String, String)>;

#[derive(Clone, Debug)]
pub(crate) struct PublicIp {
    pub(crate) document: Document,
    pub(crate) name: Name,
    pub(crate) location: String,
    pub(crate) is_basic: bool,
    pub(crate) family: IpFamily,
    pub(crate) address: Option<IpAddr>,
    /// The frontend, NIC or NAT gateway that holds it.
    pub(crate) holder: Option<ResourceId>,
    pub(crate) prefix: Option<ResourceId>,
    pub(crate) dns_label: Option<Name>,
    pub(crate) ip_tags: IpTags,
    pub(crate) tags: Tags,
    /// The Services in its ownership tag, as `namespace/name`.
    pub(crate) services: Vec<Name>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Properties {
    ip_address: Option<String>,
    #[serde(rename = "publicIPAddressVersion")]
    version: Option<model::IpVersion>,
    #[serde(rename = "publicIPPrefix")]
    prefix: Option<SubResource>,
    ip_configuration: Option<SubResource>,
    nat_gateway: Option<SubResource>,
    dns_settings: Option<DnsSettings>,
    ip_tags: List<model::IpTag>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DnsSettings {
    domain_name_label: Option<String>,
}

impl PublicIp {
    pub(crate) fn read(document: Document) -> Result<Self> {
        let mut envelope: Envelope<Properties> = document.read()?;
        let (is_basic, tags) = (envelope.is_basic(), Tags::of(&mut envelope));
        let properties = envelope.properties.unwrap_or_default();
        let services = tags.owner(Tags::SERVICES).into_iter().flat_map(|list| list.as_str().split(','));
        Ok(Self {
            name: Name::of(&document.id),
            location: envelope.location.unwrap_or_default(),
            family: family_of(properties.version),
            address: address_of(properties.ip_address),
            holder: id_of(properties.ip_configuration.or(properties.nat_gateway)),
            prefix: id_of(properties.prefix),
            dns_label: properties.dns_settings.and_then(|dns| dns.domain_name_label).map(Name::new),
            ip_tags: each(properties.ip_tags).filter_map(|tag| tag.ip_tag_type.zip(tag.tag)).collect(),
            services: services.map(str::trim).filter(|name| !name.is_empty()).map(Name::new).collect(),
            document,
            is_basic,
            tags,
        })
    }

    pub(crate) fn id(&self) -> &ResourceId {
        &self.document.id
    }
}

/// The public IPs of one resource group.
#[derive(Clone, Debug, Default)]
pub(crate) struct PublicIps {
    pub(crate) by_name: BTreeMap<Name, Arc<PublicIp>>,
    pub(crate) by_address: HashMap<IpAddr, Arc<PublicIp>>,
    pub(crate) by_service: HashMap<Name, Vec<Arc<PublicIp>>>,
}

impl PublicIps {
    pub(crate) fn insert(&mut self, ip: PublicIp) {
        let ip = Arc::new(ip);
        self.by_address.extend(ip.address.map(|address| (address, ip.clone())));
        for service in &ip.services {
            self.by_service.entry(service.clone()).or_default().push(ip.clone());
        }
        self.by_name.insert(ip.name.clone(), ip);
    }

    pub(crate) fn remove(&mut self, name: &Name) -> Option<Arc<PublicIp>> {
        let ip = self.by_name.remove(name)?;
        if let Some(address) = &ip.address {
            self.by_address.remove(address);
        }
        for service in &ip.services {
            self.by_service.entry(service.clone()).or_default().retain(|other| other.name != *name);
        }
        Some(ip)
    }
}

impl FromIterator<PublicIp> for PublicIps {
    fn from_iter<I: IntoIterator<Item = PublicIp>>(ips: I) -> Self {
        let mut all = Self::default();
        ips.into_iter().for_each(|ip| all.insert(ip));
        all
    }
}

/// Each `None` leaves that part as it is.
#[derive(Debug, Default, PartialEq, Hash)]
pub(crate) struct PublicIpEdit {
    pub(crate) creation: Option<(IpFamily, Vec<String>, Option<ResourceId>)>,
    /// An empty label clears it.
    pub(crate) dns_label: Option<String>,
    pub(crate) ip_tags: Option<IpTags>,
    pub(crate) tags: Option<Tags>,
}

impl PublicIpEdit {
    pub(crate) fn body(&self, read: Option<&Document>, placement: &Placement) -> Result<Value> {
        let mut body = placement.body(read, json!({ "sku": { "name": "Standard" } }))?;
        Tags::write(self.tags.as_ref(), &mut body);
        set_properties(&mut body, json!({ "ipConfiguration": null }));
        if let Some((family, zones, prefix)) = &self.creation {
            set_fields(&mut body, json!({ "zones": (!zones.is_empty()).then_some(zones) }));
            let (version, prefix) = (family.to_string(), prefix.as_ref().map(reference));
            let fields = json!({ "publicIPAllocationMethod": "Static", "publicIPAddressVersion": version, "publicIPPrefix": prefix });
            set_properties(&mut body, fields);
        }
        if let Some(label) = &self.dns_label {
            let mut dns = body.pointer("/properties/dnsSettings").cloned().unwrap_or_default();
            set_fields(&mut dns, json!({ "domainNameLabel": label, "fqdn": null }));
            set_properties(&mut body, json!({ "dnsSettings": (!label.is_empty()).then_some(dns) }));
        }
        if let Some(ip_tags) = &self.ip_tags {
            let ip_tags: Vec<_> =
                ip_tags.iter().map(|(kind, tag)| json!({ "ipTagType": kind, "tag": tag })).collect();
            set_properties(&mut body, json!({ "ipTags": ip_tags }));
        }
        Ok(body)
    }
}

impl fmt::Display for PublicIpEdit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let creation = self.creation.as_ref().map(|(family, ..)| format!("a new {family} address"));
        let label = self.dns_label.as_ref().map(|label| format!("DNS label {label:?}"));
        let tags = self.tags.as_ref().filter(|_| creation.is_none()).map(|_| "tags".into());
        write_reason(f, [creation, label, self.ip_tags.as_ref().map(|_| "IP tags".into()), tags])
    }
}
