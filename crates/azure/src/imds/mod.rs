//! The instance metadata service: what a VM can learn about itself without a credential.

mod answers;

use std::{
    fmt,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use azure_core::http::{HttpClient, Method, Request};
use lazuli_error::{Error, Kind, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use url::Url;

pub use self::answers::{
    EventType, Instance, InterfaceAddress, LoadBalancerAddress, ScheduledEvent, ScheduledEvents,
};
use crate::{
    ResourceId,
    budget::Limit,
    config::{endpoint_url, keys},
    lock,
    transport::{Reply, Transport, server, url_under},
};

const DEADLINE: Duration = Duration::from_secs(10);
/// The first call switches the service on, which may take two minutes.
const EVENTS_DEADLINE: Duration = Duration::from_secs(130);

/// A client for the metadata service. It bypasses proxies, and clones share its pace.
#[derive(Clone)]
pub struct Imds {
    endpoint: Url,
    transport: Transport,
    limit: Arc<Mutex<Limit>>,
}

impl Imds {
    /// Where every Azure VM finds the service.
    pub const DEFAULT_ENDPOINT: &str = "http://169.254.169.254";
    /// The environment variable that names another address.
    pub const ENDPOINT_VARIABLE: &str = "AZURE_INSTANCE_METADATA_ENDPOINT";

    /// A client for the service at `endpoint`, through `http_client` if one is given.
    pub fn new(endpoint: &str, http_client: Option<Arc<dyn HttpClient>>) -> Result<Self> {
        Ok(Self {
            endpoint: endpoint_url(keys::IMDS_ENDPOINT.name, endpoint, &["http", "https"])?,
            transport: Transport::link_local(http_client)?,
            // All the processes of a VM share five calls a second.
            limit: Arc::new(Mutex::new(Limit::bucket(2.0, 2.5))),
        })
    }

    /// This VM's identity, place and addresses.
    pub async fn instance(&self) -> Result<Instance> {
        let body: Value = self.read("instance", "2021-10-01", DEADLINE).await?;
        let optional = |field: &str| text(&body, &format!("/compute/{field}")).map(String::from);
        let required =
            |field| optional(field).ok_or_else(|| self.unreadable(format!("compute.{field} is empty")));
        let addresses = |interface| {
            let entries = items(interface, "/ipv4/ipAddress").chain(items(interface, "/ipv6/ipAddress"));
            let pairs = self.address_pairs(entries, "/publicIpAddress")?;
            Ok(pairs.into_iter().map(|(private, public)| InterfaceAddress { private, public }).collect())
        };
        let tag = |tag| Some((text(tag, "/name")?.into(), text(tag, "/value").unwrap_or_default().into()));
        Ok(Instance {
            resource_id: ResourceId::parse(&required("resourceId")?)
                .map_err(|error| self.unreadable(error))?,
            name: required("name")?,
            computer_name: optional("osProfile/computerName"),
            vm_id: optional("vmId"),
            location: required("location")?,
            zone: optional("zone"),
            fault_domain: optional("platformFaultDomain"),
            sub_fault_domain: optional("platformSubFaultDomain"),
            tags: items(&body, "/compute/tagsList").filter_map(tag).collect(),
            vm_size: required("vmSize")?,
            scale_set_name: optional("vmScaleSetName"),
            interfaces: items(&body, "/network/interface").map(addresses).collect::<Result<_>>()?,
        })
    }

    /// The Standard public IPs that lead to this VM. `None` if the service has nothing to say, which is so
    /// behind no Standard load balancer, and also for a while after the VM joined one.
    pub async fn load_balancer(&self) -> Result<Option<Vec<LoadBalancerAddress>>> {
        let reply = self.send("loadbalancer", &[("api-version", "2020-10-01")], DEADLINE).await?;
        if reply.status == 404 {
            return Ok(None);
        }
        let body: Value = decode(&reply, "loadbalancer")?;
        let pairs =
            self.address_pairs(items(&body, "/loadbalancer/publicIpAddresses"), "/frontendIpAddress")?;
        let public =
            |(private, frontend): (_, Option<_>)| Some(LoadBalancerAddress { frontend: frontend?, private });
        Ok(Some(pairs.into_iter().filter_map(public).collect()))
    }

    /// The announced maintenance. Azure advises asking once a second.
    pub async fn scheduled_events(&self) -> Result<ScheduledEvents> {
        self.read("scheduledevents", "2020-07-01", EVENTS_DEADLINE).await
    }

    async fn read<T: DeserializeOwned>(&self, path: &str, version: &str, deadline: Duration) -> Result<T> {
        decode(&self.send(path, &[("api-version", version)], deadline).await?, path)
    }

    pub(crate) async fn send(&self, path: &str, query: &[(&str, &str)], deadline: Duration) -> Result<Reply> {
        let url = url_under(&self.endpoint, ["metadata"].into_iter().chain(path.split('/')), query);
        let mut request = Request::new(url, Method::Get);
        request.insert_header("metadata", "true");
        let give_up = Instant::now() + deadline;
        while let Some(ready_at) = self.take_turn() {
            if ready_at > give_up {
                let message = "the metadata service's request budget is spent, so the call was not sent";
                let error = Error::new(Kind::Throttled, server(&self.endpoint), message);
                return Err(error.with_retry_after(ready_at.duration_since(Instant::now())));
            }
            sleep_until(ready_at).await;
        }
        let reply = self.transport.send(&request, deadline).await.map_err(|error| {
            error.during(format_args!("GET metadata/{path}")).with_advice(
                "The metadata service answers only on an Azure VM, and a network policy may keep pods from it.",
            )
        })?;
        if reply.status == 429 {
            lock(&self.limit).pause(reply.retry_after().unwrap_or(Duration::from_secs(1)));
        }
        Ok(reply)
    }

    /// `None` if the call may go now, else when to ask again.
    fn take_turn(&self) -> Option<Instant> {
        let mut limit = lock(&self.limit);
        let later = Some(limit.ready_at(0.0)).filter(|at| *at > Instant::now());
        if later.is_none() {
            limit.take();
        }
        later
    }

    /// Each entry's private address, if it has one yet, with the address in its field `other`.
    fn address_pairs<'a>(
        &self,
        entries: impl Iterator<Item = &'a Value>,
        other: &str,
    ) -> Result<Vec<(IpAddr, Option<IpAddr>)>> {
        // The load balancer's answer puts IPv6 addresses in brackets.
        let parse = |text: &str| {
            text.trim_matches(['[', ']'])
                .parse()
                .map_err(|_| self.unreadable(format!("{text:?} is no IP address")))
        };
        let known = entries.filter_map(|entry| Some((text(entry, "/privateIpAddress")?, text(entry, other))));
        known.map(|(private, other)| Ok((parse(private)?, other.map(parse).transpose()?))).collect()
    }

    fn unreadable(&self, problem: impl fmt::Display) -> Error {
        crate::document::unreadable(server(&self.endpoint), problem)
    }
}

impl fmt::Debug for Imds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Imds").field("endpoint", &self.endpoint.as_str()).finish_non_exhaustive()
    }
}

/// The service writes a missing value as `""`.
fn text<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
}

fn items<'a>(value: &'a Value, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    value.pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}

/// No answer of this service shows that anything is absent: a VM that asks exists.
fn decode<T: DeserializeOwned>(reply: &Reply, path: &str) -> Result<T> {
    let refusal = |kind| {
        let body = reply.json::<Value>().unwrap_or_default();
        let message = text(&body, "/error").unwrap_or("the metadata service gave no reason");
        let error =
            Error::new(kind, reply.server.clone(), message).with_code(format_args!("Http{}", reply.status));
        Err(reply.annotate(error))
    };
    let outcome = match reply.status {
        200 => reply.json(),
        400 | 405 => refusal(Kind::Invalid),
        401 | 403 => refusal(Kind::Denied),
        429 => refusal(Kind::Throttled),
        _ => refusal(Kind::Transient),
    };
    outcome.map_err(|error| error.during(format_args!("GET metadata/{path}")))
}
