//! What VMs and scale set instances share.

use std::time::Duration;

use serde_json::{Value, json};

use super::{disks, model_nics, nic_references};
use crate::{
    ArmError,
    error::{Result, require},
    json::{Json, link},
    model::{Id, Kind, Resource, Role, Source, World, Write},
};

const NIC_RESERVATION: Duration = Duration::from_secs(180);

impl World {
    pub(super) fn complete_machine(&self, write: &Write, body: &mut Value) -> Result<()> {
        let id = write.id;
        body.props_mut().unset("instanceView");
        if write.kind == Kind::Instance {
            body.set("name", format!("{}_{}", id.top().name(), id.name()));
            body.set("instanceId", id.name());
            if write.source == Source::Client {
                body.copy("tags", write.old);
            }
            let nics =
                model_nics(body).iter().map(|nic| link(&id.join("networkInterfaces", nic.text("name")).text));
            let nics: Vec<_> = nics.collect();
            if !nics.is_empty() {
                body.props_mut().slot("networkProfile").set("networkInterfaces", nics);
            }
        } else if write.is_checked() {
            for (key, present) in [
                ("hardwareProfile", !body.props()["hardwareProfile"].text("vmSize").is_empty()),
                ("networkProfile", !nic_references(body).is_empty()),
            ] {
                if !present {
                    return Err(ArmError::invalid_parameter(
                        key,
                        format!("Required parameter '{key}' is missing (null)."),
                    ));
                }
            }
            nic_references(body)
                .iter()
                .try_for_each(|nic| self.check_nic_is_free(id, &Id::new(nic.text("id"))))?;
        }
        self.complete_disks(write, body)
    }

    fn check_nic_is_free(&self, vm: &Id, nic: &Id) -> Result<()> {
        self.find(&nic.text).ok_or_else(|| ArmError::not_found(&nic.text))?;
        let other = self.referrers(&nic.key, Role::Nic).iter().find(|user| **user != vm.text);
        require!(
            other.is_none(),
            "NicInUse",
            "Network Interface {nic} is used by existing resource {}.",
            other.map_or("", String::as_str)
        );
        self.check_not_reserved(nic, Some(vm))
    }

    /// Refuses a NIC that is still held for a VM other than `claimant`.
    pub(crate) fn check_not_reserved(&self, nic: &Id, claimant: Option<&Id>) -> Result<()> {
        let Some((until, vm)) = self.reserved_nics.get(&nic.key) else { return Ok(()) };
        require!(
            *until <= self.now || claimant.is_some_and(|claimant| claimant.key == vm.key),
            "NicReservedForAnotherVm",
            "Nic(s) in request is reserved for another Virtual Machine for 180 seconds. Please provide \
             another nic(s) or retry after 180 seconds. Reserved VM: {vm}"
        );
        Ok(())
    }

    pub(crate) fn instance_view(&self, machine: &Resource) -> Value {
        let state = machine.state.to_ascii_lowercase();
        let (detail, level) =
            if state == "failed" { ("/InternalExecutionError", "Error") } else { ("", "Info") };
        let status = |code: String, level: &str, text: String| {
            json!({
                "code": code, "level": level, "displayStatus": text,
            })
        };
        let provisioning =
            status(format!("ProvisioningState/{state}{detail}"), level, format!("Provisioning {state}"));
        let power = machine
            .power
            .iter()
            .map(|power| status(format!("PowerState/{power}"), "Info", format!("VM {power}")));
        let disks: Value = disks::all(&machine.body).map(|disk| json!({ "name": disk["name"] })).collect();
        json!({
            "platformUpdateDomain": 0,
            "platformFaultDomain": machine.fault_domain,
            "computerName": machine.body.props()["osProfile"]["computerName"],
            "disks": disks,
            "statuses": std::iter::once(provisioning).chain(power).collect::<Value>(),
        })
    }

    /// What Azure deletes together with a resource, besides what is below it.
    pub(crate) fn goes_with(&self, resource: &Resource) -> Vec<Id> {
        let body = &resource.body;
        let nics = nic_references(body).iter().filter(|nic| nic.props().is("deleteOption", "Delete"));
        let disks = disks::all(body)
            .filter(|disk| disk.is("deleteOption", "Delete"))
            .map(|disk| &disk["managedDisk"]);
        let members =
            self.referrers(&resource.id.key, Role::InSet).iter().filter(|_| resource.kind == Kind::ScaleSet);
        nics.chain(disks).map(|part| Id::new(part.text("id"))).chain(members.map(Id::new)).collect()
    }

    pub(crate) fn machine_removed(&mut self, machine: &Resource) {
        for nic in nic_references(&machine.body) {
            let key = nic.text("id").to_ascii_lowercase();
            if let Some(nic) = self.resources.get_mut(&key) {
                nic.has_served |= !machine.is_new;
            }
            if machine.is_new || self.settings.unverified.nics_stay_reserved {
                self.reserved_nics.insert(key, (self.now + NIC_RESERVATION, machine.id.clone()));
            }
        }
        match machine.body.props().reference("virtualMachineScaleSet") {
            Some(set) => self.add_capacity(&Id::new(set), -1),
            None if machine.kind == Kind::Instance => self.add_capacity(&machine.id.top(), -1),
            None => {}
        }
    }

    pub(crate) fn deletion_hangs(&self, resource: &Resource) -> bool {
        self.settings.hang_deletion_with_disks && !disks::data_disks(&resource.body).is_empty()
    }
}
