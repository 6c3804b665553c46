//! The facts about the machine that this process runs on, from the instance metadata service.

use lazuli_azure::{Imds, IpFamily};
use lazuli_error::{Error, Kind, Result};
use lazuli_machines::{MachineId, labels};

use super::plan::{Address, Facts, Member};

const INTERCONNECT_TAG: &str = "Platform_Interconnect_Group";

pub(super) async fn facts(imds: &Imds, member: &Member) -> Result<Facts> {
    let instance = imds.instance().await?;
    let machine = MachineId::from_resource(&instance.resource_id).ok_or_else(|| {
        let message = format!("the metadata service names {}, which is no VM", instance.resource_id);
        Error::new(Kind::Invalid, instance.resource_id.subject(), message)
    })?;

    let (zone, fault_domain) = (instance.zone.as_deref(), instance.fault_domain.as_deref());
    let mut labels = Facts::place(&instance.vm_size, &instance.location, zone, fault_domain);
    let interconnect = instance.tags.iter().find(|(name, _)| name.eq_ignore_ascii_case(INTERCONNECT_TAG));
    labels.extend(interconnect.map(|(_, group)| (labels::INTERCONNECT_GROUP, group.clone())));
    labels.extend(instance.sub_fault_domain.map(|domain| (labels::SUB_FAULT_DOMAIN, domain)));

    let nic = instance.interfaces.into_iter().next().unwrap_or_default();
    let first_of = |family| nic.iter().find(|address| IpFamily::of(address.private) == family);
    let main: Vec<_> = [IpFamily::V4, IpFamily::V6].into_iter().filter_map(first_of).collect();
    // Standard public IPs are told apart from the rest, by a part of the service that is less reliable.
    let standard = if main.iter().all(|address| address.public.is_none()) {
        imds.load_balancer()
            .await
            .inspect_err(|error| tracing::warn!(%error, "public addresses stay as they are"))
    } else {
        Ok(None)
    };

    let mut addresses = vec![Address::Hostname(member.node.name.clone())];
    for address in main {
        addresses.push(Address::Internal(address.private));
        let public = address.public.or_else(|| match &standard {
            Ok(pairs) => {
                pairs.iter().flatten().find(|pair| pair.private == address.private).map(|pair| pair.frontend)
            }
            Err(_) => member.addresses.iter().find_map(|known| match *known {
                Address::External(ip) if IpFamily::of(ip) == IpFamily::of(address.private) => Some(ip),
                _ => None,
            }),
        });
        addresses.extend(public.map(Address::External));
    }
    Ok(Facts { machine, labels, addresses })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use azure_core::http::{AsyncRawResponse, HttpClient, Request, StatusCode, headers::Headers};
    use lazuli_azure_sim::{Cluster, Fault, Settings, SimNode, Simulator};
    use serde_json::json;

    use super::*;
    use crate::simulated::{clock, node_of};

    fn one_vm() -> (Simulator, SimNode, Member) {
        let sim = Simulator::new(Settings::default());
        let vm = Cluster::new(&sim).unwrap().add_vm("vm").unwrap();
        let member = Member::of(&node_of(&vm, clock(&sim))).unwrap();
        (sim, vm, member)
    }

    #[tokio::test(start_paused = true)]
    async fn a_standard_public_ip_comes_from_the_load_balancer_and_outlasts_its_failure() {
        let (sim, vm, mut member) = one_vm();
        let public = Address::External(Cluster::existing(&sim).give_public_ip(&vm).unwrap().into());
        let imds = Imds::new("http://imds.test", Some(Arc::new(sim.on_vm(&vm.vm_id)))).unwrap();
        let addresses = facts(&imds, &member).await.unwrap().addresses;
        assert!(addresses.contains(&public), "{addresses:?}");

        let outage = sim.inject(Fault::internal_error().path("/metadata/loadbalancer"));
        assert!(!facts(&imds, &member).await.unwrap().addresses.contains(&public));
        member.addresses.clone_from(&addresses);
        assert_eq!(facts(&imds, &member).await.unwrap().addresses, addresses);

        outage.lift();
        sim.remove(&Cluster::existing(&sim).network_id("publicIPAddresses", "vm-ip"));
        assert!(!facts(&imds, &member).await.unwrap().addresses.contains(&public));
    }

    /// Gives every request the same answer.
    #[derive(Debug)]
    struct Canned(String);

    #[async_trait::async_trait]
    impl HttpClient for Canned {
        async fn execute_request(&self, _: &Request) -> azure_core::Result<AsyncRawResponse> {
            Ok(AsyncRawResponse::from_bytes(StatusCode::Ok, Headers::new(), self.0.clone()))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_sub_fault_domain_becomes_a_label_unless_it_is_empty() {
        let (_, vm, member) = one_vm();
        for (domain, label) in [("2", Some("2")), ("", None)] {
            let compute = json!({
                "resourceId": vm.vm_id, "name": vm.name, "location": "westeurope", "vmSize": vm.vm_size,
                "platformSubFaultDomain": domain,
            });
            let service = Arc::new(Canned(json!({ "compute": compute }).to_string()));
            let imds = Imds::new("http://imds.test", Some(service)).unwrap();
            let labels = facts(&imds, &member).await.unwrap().labels;
            assert_eq!(
                labels.get("topology.kubernetes.azure.com/sub-fault-domain").map(String::as_str),
                label
            );
        }
    }
}
