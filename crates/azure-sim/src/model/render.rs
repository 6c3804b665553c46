//! What a GET shows: a stored body with its etags, states and back references.

use serde_json::{Value, json};

use super::{Id, Kind, Resource, Role, World};
use crate::{
    Casing,
    json::{Json, link},
    network::NIC_MEMBER,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum View {
    Plain,
    /// With a machine's instance view.
    Expanded,
}

/// The read-only fields of a resource (`""`) or of a child in `collection`, and the links that fill them.
pub(super) fn back_references(kind: Kind, collection: &str) -> &'static [(&'static str, Role)] {
    match (kind, collection) {
        (Kind::LoadBalancer, "frontendIPConfigurations" | "backendAddressPools" | "probes") => &[
            ("loadBalancingRules", Role::Rule),
            ("inboundNatRules", Role::NatRule),
            ("inboundNatPools", Role::NatPool),
            ("outboundRules", Role::OutboundRule),
            ("backendIPConfigurations", Role::Member),
        ],
        (Kind::LoadBalancer, "inboundNatRules") => &[("backendIPConfiguration", Role::NatTarget)],
        (Kind::PublicIp | Kind::InstancePublicIp, "") => &[("ipConfiguration", Role::PublicIp)],
        (Kind::Prefix, "") => &[("publicIPAddresses", Role::Prefix)],
        (Kind::SecurityGroup | Kind::RouteTable, "") => {
            &[("subnets", Role::OnSubnet), ("networkInterfaces", Role::OnNic)]
        }
        (Kind::Vnet, "subnets") => &[("ipConfigurations", Role::InSubnet)],
        (Kind::Nic | Kind::InstanceNic, "") => &[("virtualMachine", Role::Nic)],
        (Kind::AvailabilitySet, "") => &[("virtualMachines", Role::InSet)],
        _ => &[],
    }
}

impl World {
    pub(crate) fn etag(&self, resource: &Resource) -> Option<String> {
        match resource.kind {
            Kind::Group | Kind::Disk | Kind::AvailabilitySet => None,
            kind if kind.is_network() => Some(format!("W/\"{}\"", self.guid_of(resource.version))),
            _ => Some(format!("\"{}\"", resource.version)),
        }
    }

    pub(crate) fn render(&self, resource: &Resource, view: View) -> Value {
        let mut body = resource.body.clone();
        let etag = self.etag(resource);
        let dress = |part: &mut Value, collection: &str| {
            let fields = back_references(resource.kind, collection);
            let key = if fields.is_empty() { String::new() } else { part.text("id").to_ascii_lowercase() };
            for &(field, role) in fields {
                let from = self.referrers(&key, role);
                match from.first() {
                    None => {}
                    Some(only) if !field.ends_with('s') => part.props_mut().set(field, link(only)),
                    Some(_) => part.props_mut().set(field, from.iter().map(|id| link(id)).collect::<Value>()),
                }
            }
            if resource.kind != Kind::AvailabilitySet {
                part.props_mut().set("provisioningState", resource.state.as_str());
            }
            if let Some(etag) = &etag {
                part.set("etag", etag.as_str());
            }
        };
        dress(&mut body, "");
        for collection in resource.kind.collections() {
            body.props_mut().items_mut(collection).iter_mut().for_each(|child| dress(child, collection));
        }
        match resource.kind {
            Kind::LoadBalancer => {
                body.props_mut().items_mut("backendAddressPools").iter_mut().for_each(show_addresses);
            }
            Kind::PublicIp if resource.is_new => drop(body.props_mut().unset("ipAddress")),
            Kind::Prefix if resource.is_new => drop(body.props_mut().unset("ipPrefix")),
            Kind::Nic if !body.props()["virtualMachine"].is_null() => {
                body.props_mut().fill(&json!({ "primary": true }))
            }
            Kind::Nic if !resource.has_served => drop(body.props_mut().unset("macAddress")),
            kind if kind.is_derived() => ["location", "type"].iter().for_each(|key| drop(body.unset(key))),
            Kind::PrivateLink => {
                let configs = body.props_mut().items_mut("ipConfigurations").iter_mut().map(Json::props_mut);
                for dynamic in configs.filter(|config| config.is("privateIPAllocationMethod", "Dynamic")) {
                    dynamic.unset("privateIPAddress");
                }
            }
            Kind::AvailabilitySet => body.props_mut().fill(&json!({ "virtualMachines": [] })),
            Kind::Disk => self.show_attachment(resource, &mut body),
            Kind::Vm | Kind::Instance if view == View::Expanded => {
                body.props_mut().set("instanceView", self.instance_view(resource));
            }
            _ => {}
        }
        body
    }

    /// What a GET of `id`, a resource or a child, shows.
    pub(crate) fn show(&self, id: &Id, view: View) -> Option<Value> {
        let (resource, _) = self.find(&id.text)?;
        let mut body = self.render(resource, view);
        let place = id.place()?;
        let Some((collection, name)) = place.child() else { return Some(body) };
        body.props_mut()
            .items_mut(collection)
            .iter_mut()
            .find(|child| child.is("name", name))
            .map(Value::take)
    }

    /// A resource as it is sent.
    pub(crate) fn text<'a>(&self, resource: &'a Resource, view: View) -> &'a str {
        let [plain, expanded] = &resource.rendered;
        let cell = if view == View::Plain { plain } else { expanded };
        cell.get_or_init(|| self.sent(self.render(resource, view)))
    }

    pub(crate) fn forget_renderings(&mut self) {
        self.resources.values_mut().for_each(|resource| resource.rendered = Default::default());
    }

    pub(crate) fn sent(&self, mut body: Value) -> String {
        recase(&mut body, self.settings.casing);
        serde_json::to_string(&body).unwrap_or_default()
    }
}

/// Lists a pool's NIC members among its addresses, and gives each address its server-side fields.
fn show_addresses(pool: &mut Value) {
    let stored = pool.props_mut().unset("loadBalancerBackendAddresses").unwrap_or_default();
    let Value::Array(stored) = stored else { return };
    let (with_state, mut addresses): (Vec<_>, Vec<_>) =
        stored.into_iter().partition(|address| address.props().reference(NIC_MEMBER).is_some());
    for member in pool.props().references("backendIPConfigurations") {
        let segments: Vec<_> = member.split('/').skip(4).step_by(2).collect();
        let name =
            segments.iter().filter(|name| !name.starts_with("Microsoft.")).copied().collect::<Vec<_>>();
        let mut address = json!({ "name": name.join("_"), "properties": { NIC_MEMBER: link(member) } });
        if let Some(state) = with_state.iter().find(|stored| stored.props()[NIC_MEMBER].is("id", member)) {
            address.props_mut().copy("adminState", state.props());
        }
        addresses.push(address);
    }
    for address in &mut addresses {
        address
            .set("id", format!("{}/loadBalancerBackendAddresses/{}", pool.text("id"), address.text("name")));
        address
            .set("type", "Microsoft.Network/loadBalancers/backendAddressPools/loadBalancerBackendAddresses");
        address.copy("etag", pool);
        address.props_mut().copy("provisioningState", pool.props());
        address.props_mut().set("inboundNatRulesPortMapping", json!([]));
    }
    pool.props_mut().set("loadBalancerBackendAddresses", addresses);
}

fn recase(value: &mut Value, casing: Casing) {
    match value {
        _ if casing == Casing::AsWritten => {}
        Value::String(id) if id.starts_with("/subscriptions/") => {
            let is_name =
                |at: usize| at == 4 || (casing == Casing::UpperNames && at >= 8 && at.is_multiple_of(2));
            let segments = id.split('/').enumerate();
            let segments =
                segments.map(|(at, s)| if is_name(at) { s.to_ascii_uppercase() } else { s.to_owned() });
            *id = segments.collect::<Vec<_>>().join("/");
        }
        Value::Object(fields) => {
            let has_id = fields.contains_key("id");
            for (key, value) in fields {
                match (key.as_str(), value) {
                    ("name", Value::String(name)) if has_id && casing == Casing::UpperNames => {
                        name.make_ascii_uppercase();
                    }
                    ("tags", _) => {}
                    (_, value) => recase(value, casing),
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| recase(item, casing)),
        _ => {}
    }
}
