//! The Instance Metadata Service of one VM.

use std::time::Duration;

use azure_core::time::{OffsetDateTime, to_rfc7231};
use serde_json::{Value, json};

use crate::{
    Simulator, TENANT_ID,
    compute::{data_disks, nic_references},
    entra::{is_arm_audience, unix_time},
    json::Json,
    model::{Id, Kind, Resource, World},
    network::{pool_holds, subnet_ranges},
    transport::{Reply, Request},
};

/// Maintenance or an eviction that Azure announces.
#[derive(Clone, Debug)]
pub struct ScheduledEvent {
    /// `Freeze`, `Reboot`, `Redeploy`, `Preempt` or `Terminate`.
    pub event_type: String,
    /// The resource IDs of the machines that it is about. Their whole scale set or availability set sees it.
    pub vm_ids: Vec<String>,
    /// How long it is `Scheduled` before it is `Started`, unless it is approved.
    pub notice: Duration,
}

struct Announced {
    id: String,
    event: ScheduledEvent,
    names: Vec<Value>,
    /// The keys of the sets, or lone VMs, that see it.
    audience: Vec<String>,
    not_before: OffsetDateTime,
    starts: Option<tokio::time::Instant>,
}

#[derive(Default)]
pub(crate) struct Events {
    incarnation: u64,
    announced: Vec<Announced>,
}

impl Simulator {
    /// Announces an event, and returns its `EventId`. The event itself does nothing to the machines.
    pub fn schedule_event(&self, event: ScheduledEvent) -> String {
        let mut world = self.world();
        let machines = event.vm_ids.iter().filter_map(|id| world.find(id));
        let (names, audience) = machines.map(|(vm, body)| (body["name"].clone(), neighbourhood(vm))).unzip();
        let (id, starts) = (world.guid().to_uppercase(), Some(world.now + event.notice));
        let not_before = OffsetDateTime::now_utc() + event.notice;
        world.events.announced.push(Announced { id: id.clone(), event, names, audience, not_before, starts });
        world.events.incarnation += 1;
        id
    }

    /// Makes an event disappear, as one does that has finished or is cancelled.
    pub fn end_event(&self, event_id: &str) {
        let events = &mut self.world().events;
        events.announced.retain(|event| event.id != event_id);
        events.incarnation += 1;
    }
}

fn set_of(machine: &Resource) -> Option<Id> {
    match machine.kind {
        Kind::Instance => Some(machine.id.top()),
        _ => machine.body.props().reference("virtualMachineScaleSet").map(Id::new),
    }
}

fn neighbourhood(machine: &Resource) -> String {
    let set = set_of(machine).or_else(|| machine.body.props().reference("availabilitySet").map(Id::new));
    set.map_or_else(|| machine.id.key.clone(), |set| set.key)
}

fn refusal(status: u16, error: &str) -> Reply {
    Reply { code: Some(error.into()), ..Reply::json(status, &json!({ "error": error })) }
}

impl World {
    pub(crate) fn serve_imds(&mut self, request: &Request, vm: Option<&Id>) -> Reply {
        if !request.header("metadata").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return refusal(400, "Bad request. Required metadata header not specified");
        }
        if request.header("x-forwarded-for").is_some() {
            return refusal(400, "Bad request. Request cannot be forwarded by a proxy");
        }
        if request.parameter("api-version").is_none() {
            return refusal(400, "Bad request. api-version was not specified in the request");
        }
        let segments = request.path.segments();
        let (service, below) =
            (segments.get(1).copied().unwrap_or_default(), segments.get(2..).unwrap_or_default());
        let rate = if service == "identity" { 20 } else { 5 };
        let bucket = format!("imds {rate} {}", vm.map_or("", |vm| &vm.key));
        if self.settings.throttling && self.throttle.take(bucket, rate, rate.into(), self.now).is_err() {
            return refusal(429, "Too many requests");
        }
        if service == "identity" {
            return self.serve_identity(request);
        }
        let Some(machine) = vm.and_then(|vm| self.resources.get(&vm.key)) else {
            return refusal(404, "Not found");
        };
        match service {
            "instance" => {
                let document = json!({
                    "compute": self.compute_metadata(machine), "network": self.network_metadata(machine),
                });
                let pointer: String = below.iter().flat_map(|segment| ["/", segment]).collect();
                match (document.pointer(&pointer), request.parameter("format")) {
                    (None, _) => refusal(404, "Not found"),
                    (Some(Value::String(leaf)), Some("text")) => Reply::text(200, leaf.clone()),
                    (Some(Value::String(_)), _) => {
                        refusal(400, "Bad request. Query format must be text for a leaf node")
                    }
                    (Some(part), _) => Reply::json(200, part),
                }
            }
            "loadbalancer" => self.load_balancer_metadata(machine),
            "scheduledevents" => self.serve_events(request, &neighbourhood(machine)),
            _ => refusal(404, "Not found"),
        }
    }

    fn serve_identity(&mut self, request: &Request) -> Reply {
        let refuse = |error: &str, text: &str| Reply {
            code: Some(error.into()),
            ..Reply::json(400, &json!({ "error": error, "error_description": text }))
        };
        let mut chosen = ["client_id", "object_id", "msi_res_id", "mi_res_id"]
            .iter()
            .filter_map(|name| request.parameter(name));
        if chosen.any(|id| !self.directory.identities.contains(&id.to_ascii_lowercase())) {
            return refuse("invalid_request", "Identity not found");
        }
        let Some(resource) = request.parameter("resource").filter(|resource| is_arm_audience(resource))
        else {
            return refuse(
                "invalid_resource",
                "AADSTS500011: The resource principal was not found in the tenant.",
            );
        };
        let (now, lifetime) = (unix_time(), self.settings.token_lifetime.as_secs());
        let body = json!({
            "access_token": self.issue(TENANT_ID), "token_type": "Bearer", "resource": resource,
            "expires_in": lifetime.to_string(), "expires_on": (now + lifetime).to_string(),
            "not_before": now.to_string(),
        });
        Reply::json(200, &body)
    }

    fn compute_metadata(&self, machine: &Resource) -> Value {
        let (body, properties, set) = (&machine.body, machine.body.props(), set_of(machine));
        let zone = body["zones"][0].as_str().unwrap_or_default();
        let tags = body["tags"].as_object().into_iter().flatten();
        let tag_list: Value =
            tags.clone().map(|(name, value)| json!({ "name": name, "value": value })).collect();
        let tags: Vec<_> =
            tags.map(|(name, value)| format!("{name}:{}", value.as_str().unwrap_or_default())).collect();
        let disks = data_disks(body)
            .iter()
            .map(|disk| json!({ "name": disk.text("name"), "lun": disk["lun"].to_string() }));
        let profile =
            set.as_ref().map_or(properties, |set| &self.body(&set.text).props()["virtualMachineProfile"]);
        json!({
            "azEnvironment": "AzurePublicCloud", "provider": "Microsoft.Compute",
            "name": body["name"], "location": body["location"], "vmId": properties["vmId"],
            "resourceId": machine.id.text, "resourceGroupName": machine.id.group_name(),
            "subscriptionId": machine.id.subscription(),
            "zone": zone,
            "physicalZone": if zone.is_empty() { String::new() } else { format!("{}-az{zone}", body.text("location")) },
            "platformFaultDomain": machine.fault_domain.to_string(), "platformUpdateDomain": "0",
            "platformSubFaultDomain": "",
            "vmSize": properties["hardwareProfile"].text("vmSize"),
            "vmScaleSetName": set.as_ref().map_or("", Id::name),
            "virtualMachineScaleSet": { "id": set.as_ref().map_or("", |set| &set.text) },
            "osType": properties["storageProfile"]["osDisk"].text("osType"),
            "osProfile": { "computerName": properties["osProfile"].text("computerName") },
            "priority": profile.text("priority"), "evictionPolicy": profile.text("evictionPolicy"),
            "tags": tags.join(";"), "tagsList": tag_list,
            "storageProfile": { "dataDisks": disks.collect::<Value>() },
        })
    }

    fn nics_of<'a>(&'a self, machine: &'a Resource) -> impl Iterator<Item = &'a Value> {
        nic_references(&machine.body).iter().map(|nic| self.body(nic.text("id")))
    }

    fn network_metadata(&self, machine: &Resource) -> Value {
        let interface = |nic: &Value| {
            let family = |v6: bool| {
                let configs = nic.props().items("ipConfigurations").iter().map(Json::props);
                let configs: Vec<_> =
                    configs.filter(|config| config.is("privateIPAddressVersion", "IPv6") == v6).collect();
                let addresses = configs.iter().map(|config| {
                    // A Standard address shows only in the load balancer's metadata.
                    let public = self.body(config["publicIPAddress"].text("id"));
                    let public =
                        if public["sku"].is("name", "Basic") { public.props().text("ipAddress") } else { "" };
                    json!({ "privateIpAddress": config["privateIPAddress"], "publicIpAddress": public })
                });
                let ranges =
                    configs.first().map(|config| subnet_ranges(self.body(config["subnet"].text("id"))));
                let ranges = ranges.into_iter().flatten().filter(|range| range.addr().is_ipv6() == v6);
                let subnets = ranges.map(
                    |r| json!({ "address": r.network().to_string(), "prefix": r.prefix_len().to_string() }),
                );
                json!({ "ipAddress": addresses.collect::<Value>(), "subnet": subnets.collect::<Value>() })
            };
            json!({
                "ipv4": family(false), "ipv6": family(true),
                "macAddress": nic.props().text("macAddress").replace('-', ""),
            })
        };
        json!({ "interface": self.nics_of(machine).map(interface).collect::<Value>() })
    }

    fn load_balancer_metadata(&self, machine: &Resource) -> Reply {
        let lists = self.lists.iter().filter(|(list, _)| list.ends_with("/loadbalancers"));
        let load_balancers: Vec<_> = lists.flat_map(|(list, _)| self.listed(list)).collect();
        let (mut public, mut inbound, mut outbound, mut is_member) =
            (Vec::new(), Vec::new(), Vec::new(), false);
        let address_of = |frontend: &str| {
            let frontend = self.body(frontend).props();
            frontend
                .get("privateIPAddress")
                .unwrap_or(&self.body(frontend["publicIPAddress"].text("id")).props()["ipAddress"])
        };
        for config in self.nics_of(machine).flat_map(|nic| nic.props().items("ipConfigurations")) {
            let private = &config.props()["privateIPAddress"];
            let entry =
                |frontend: &Value| json!({ "frontendIpAddress": frontend, "privateIpAddress": private });
            public.extend(
                config
                    .props()
                    .reference("publicIPAddress")
                    .map(|id| entry(&self.body(id).props()["ipAddress"])),
            );
            for load_balancer in load_balancers.iter().map(|stored| stored.body.props()) {
                for pool in
                    load_balancer.items("backendAddressPools").iter().filter(|pool| pool_holds(pool, config))
                {
                    is_member = true;
                    let rules = |collection| {
                        let all = load_balancer.items(collection).iter().map(Json::props);
                        all.filter(|rule| rule["backendAddressPool"].is("id", pool.text("id")))
                    };
                    for rule in rules("loadBalancingRules") {
                        let mut entry = entry(address_of(rule["frontendIPConfiguration"].text("id")));
                        ["protocol", "frontendPort", "backendPort"]
                            .iter()
                            .for_each(|key| entry.copy(key, rule));
                        inbound.push(entry);
                    }
                    let frontends =
                        rules("outboundRules").flat_map(|rule| rule.references("frontendIPConfigurations"));
                    outbound.extend(frontends.map(|frontend| entry(address_of(frontend))));
                }
            }
        }
        if !is_member && public.is_empty() {
            return refusal(404, "No load balancer metadata is found.");
        }
        let document =
            json!({ "publicIpAddresses": public, "inboundRules": inbound, "outboundRules": outbound });
        Reply::json(200, &json!({ "loadbalancer": document }))
    }

    fn serve_events(&mut self, request: &Request, neighbourhood: &String) -> Reply {
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let approved = body.items("StartRequests");
        if request.method == "POST" && approved.is_empty() {
            return refusal(400, "Bad request. StartRequests is missing");
        }
        for event in &mut self.events.announced {
            let is_approved = approved.iter().any(|approval| approval.is("EventId", &event.id));
            if event.starts.take_if(|starts| is_approved || *starts <= self.now).is_some() {
                self.events.incarnation += 1;
            }
        }
        let seen = self.events.announced.iter().filter(|event| event.audience.contains(neighbourhood));
        let events = seen.map(|event| {
            let is_waiting = event.starts.is_some();
            json!({
                "EventId": event.id, "EventType": event.event.event_type, "ResourceType": "VirtualMachine",
                "Resources": event.names, "EventStatus": if is_waiting { "Scheduled" } else { "Started" },
                "NotBefore": if is_waiting { to_rfc7231(&event.not_before) } else { String::new() },
                "Description": "", "EventSource": "Platform", "DurationInSeconds": -1,
            })
        });
        Reply::json(
            200,
            &json!({ "DocumentIncarnation": self.events.incarnation, "Events": events.collect::<Value>() }),
        )
    }
}
