//! The usual fixture: a cluster's network, and machines of all four kinds.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Value, json};

use crate::{
    ArmError, CLIENT_ID, CLIENT_SECRET, SUBSCRIPTION_ID, Simulator, TENANT_ID,
    compute::{attach_detach_patch, computer_name, is_flexible, model_nics, nic_from_model, nic_references},
    error::Result,
    json::{Json, link},
    model::{Edit, Id, Source},
};

const VM_SIZE: &str = "Standard_D4s_v5";

/// A machine, as much of it as a Kubernetes Node needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SimNode {
    /// The computer name, which is the Node's name.
    pub name: String,
    /// `azure://` and the resource ID.
    pub provider_id: String,
    /// The resource ID of the VM or instance.
    pub vm_id: String,
    /// `properties.vmId`, which differs between two VMs of one name.
    pub unique_id: String,
    /// The resource ID of its NIC.
    pub nic_id: String,
    /// Its private IPv4 address.
    pub ipv4: Ipv4Addr,
    /// Its private IPv6 address.
    pub ipv6: Ipv6Addr,
    /// Its availability zone, such as `1`.
    pub zone: Option<String>,
    /// Its size.
    pub vm_size: String,
}

/// A cluster's resources in a [`Simulator`], under the names that the recorded clusters have too.
///
/// Each method that adds something fails with what Azure would refuse it with.
#[derive(Clone, Debug)]
pub struct Cluster {
    sim: Simulator,
    /// Where machines are added, and what IDs are built in.
    group: String,
}

impl Cluster {
    /// The resource group.
    pub const GROUP: &str = "k8s-rg";
    /// The region.
    pub const LOCATION: &str = "westeurope";
    const VNET: &str = "k8s-vnet";
    const SECURITY_GROUP: &str = "k8s-nsg";
    const ROUTE_TABLE: &str = "k8s-routes";

    /// Creates the group, the network, the security group and the route table, with no machine yet.
    pub fn new(sim: &Simulator) -> Result<Self> {
        let cluster = Self::existing(sim).in_group(Self::GROUP)?;
        let security_group = cluster.create(&cluster.security_group_id(), json!({}))?;
        let route_table = cluster.create(&cluster.route_table_id(), json!({}))?;
        let subnet = |name, prefixes: [&str; 2], route_table: Option<Value>| {
            json!({ "name": name, "properties": {
                "addressPrefixes": prefixes, "networkSecurityGroup": security_group, "routeTable": route_table,
                "privateLinkServiceNetworkPolicies": "Disabled",
            } })
        };
        let properties = json!({
            "addressSpace": { "addressPrefixes": ["10.224.0.0/12", "fd00::/16"] },
            "subnets": [
                subnet("nodes", ["10.224.0.0/16", "fd00:224::/64"], Some(route_table)),
                subnet("ingress", ["10.225.0.0/24", "fd00:225::/64"], None),
            ],
        });
        cluster.create(&cluster.vnet_id(), json!({ "properties": properties }))?;
        Ok(cluster)
    }

    /// The cluster whose resources the simulator has already, as after [`Simulator::load`].
    pub fn existing(sim: &Simulator) -> Self {
        Self { sim: sim.clone(), group: Self::GROUP.into() }
    }

    /// The same cluster, adding machines to another group. Creates the group if it is missing.
    pub fn in_group(&self, group: &str) -> Result<Self> {
        let cluster = Self { sim: self.sim.clone(), group: group.into() };
        cluster.create(&cluster.group_id(), json!({})).map(|_| cluster)
    }

    /// The resource group's ID.
    pub fn group_id(&self) -> String {
        format!("/subscriptions/{SUBSCRIPTION_ID}/resourceGroups/{}", self.group)
    }

    /// The ID of a Network resource in the group, such as `network_id("loadBalancers", "kubernetes")`.
    pub fn network_id(&self, type_name: &str, name: &str) -> String {
        format!("{}/providers/Microsoft.Network/{type_name}/{name}", self.group_id())
    }

    /// The ID of a Compute resource in the group, such as `compute_id("virtualMachineScaleSets", "pool")`.
    pub fn compute_id(&self, type_name: &str, name: &str) -> String {
        format!("{}/providers/Microsoft.Compute/{type_name}/{name}", self.group_id())
    }

    /// The ID of the virtual network, which has the subnets `nodes` (10.224.0.0/16, fd00:224::/64) and
    /// `ingress` (10.225.0.0/24, fd00:225::/64).
    pub fn vnet_id(&self) -> String {
        Self::existing(&self.sim).network_id("virtualNetworks", Self::VNET)
    }

    /// A subnet's ID.
    pub fn subnet_id(&self, name: &str) -> String {
        format!("{}/subnets/{name}", self.vnet_id())
    }

    /// The ID of the security group, which is on both subnets.
    pub fn security_group_id(&self) -> String {
        Self::existing(&self.sim).network_id("networkSecurityGroups", Self::SECURITY_GROUP)
    }

    /// The ID of the route table, which is on the subnet `nodes`.
    pub fn route_table_id(&self) -> String {
        Self::existing(&self.sim).network_id("routeTables", Self::ROUTE_TABLE)
    }

    /// `azure.json` with a client secret and no endpoint, for a client whose transport is the simulator.
    /// Any other client needs [`Server::cloud_config`](crate::Server::cloud_config).
    pub fn cloud_config(&self) -> Value {
        json!({
            "cloud": "AzurePublicCloud", "tenantId": TENANT_ID, "subscriptionId": SUBSCRIPTION_ID,
            "aadClientId": CLIENT_ID, "aadClientSecret": CLIENT_SECRET,
            "resourceGroup": Self::GROUP, "location": Self::LOCATION, "vmType": "vmss",
            "vnetName": Self::VNET, "subnetName": "nodes", "securityGroupName": Self::SECURITY_GROUP,
            "routeTableName": Self::ROUTE_TABLE, "loadBalancerSku": "standard", "useInstanceMetadata": false,
        })
    }

    /// Adds a Uniform scale set across the zones, with a manual upgrade policy.
    pub fn add_scale_set(&self, name: &str, count: usize) -> Result<Vec<SimNode>> {
        self.add_set(name, "Uniform", count)
    }

    /// Adds a Flexible scale set across the zones. Its VMs take their NIC and OS disk with them.
    pub fn add_flexible_scale_set(&self, name: &str, count: usize) -> Result<Vec<SimNode>> {
        self.add_set(name, "Flexible", count)
    }

    fn add_set(&self, name: &str, mode: &str, count: usize) -> Result<Vec<SimNode>> {
        let zones = Some(self.sim.world().settings.zones.clone()).filter(|zones| !zones.is_empty());
        let profile = json!({
            "osProfile": { "computerNamePrefix": name },
            "storageProfile": { "osDisk": { "osType": "Linux", "createOption": "FromImage" } },
            "networkProfile": { "networkInterfaceConfigurations": [self.nic_model(name)] },
        });
        let properties = json!({
            "orchestrationMode": mode, "upgradePolicy": { "mode": "Manual" }, "singlePlacementGroup": false,
            "virtualMachineProfile": profile,
        });
        let body =
            json!({ "sku": { "name": VM_SIZE, "capacity": 0 }, "zones": zones, "properties": properties });
        self.create(&self.compute_id("virtualMachineScaleSets", name), body)?;
        self.grow_scale_set(name, count)
    }

    /// Adds machines to a scale set of either kind. They copy its model as it is now, pools included.
    pub fn grow_scale_set(&self, name: &str, count: usize) -> Result<Vec<SimNode>> {
        let id = Id::new(self.compute_id("virtualMachineScaleSets", name));
        let set = self.sim.world().resource(&id)?.body.clone();
        let add = |_| {
            let node = if is_flexible(&set) {
                let (number, zones) = self.sim.world().next_member(&id)?;
                let vm = json!({ "zones": zones, "properties": {
                    "virtualMachineScaleSet": link(&id.text),
                    "osProfile": { "computerName": computer_name(name, number) },
                } });
                let model = model_nics(&set).first().unwrap_or(&Value::Null);
                self.add_machine(&format!("{name}_{:08x}", 0x5eed_0000 + number), model, "Delete", vm)?
            } else {
                let instance = self.sim.world().add_instance(&id)?;
                self.node(&instance.text)?
            };
            self.sim.world().add_capacity(&id, 1);
            Ok(node)
        };
        (0..count).map(add).collect()
    }

    /// Adds VMs named `<name>-<n>` to an availability set, over three fault domains. Creates the set if it is
    /// missing.
    pub fn add_availability_set(&self, name: &str, count: usize) -> Result<Vec<SimNode>> {
        let id = Id::new(self.compute_id("availabilitySets", name));
        let domains = json!({ "platformFaultDomainCount": 3, "platformUpdateDomainCount": 5 });
        let set = self.create(&id.text, json!({ "sku": { "name": "Aligned" }, "properties": domains }))?;
        let add = |_| {
            let (number, _) = self.sim.world().next_member(&id)?;
            let vm = json!({ "properties": { "availabilitySet": set } });
            let node = self.add_machine(&format!("{name}-{number}"), &self.nic_model(name), "Detach", vm)?;
            self.sim.world().change(&node.vm_id.to_ascii_lowercase(), |vm| vm.fault_domain = number % 3);
            Ok(node)
        };
        (0..count).map(add).collect()
    }

    /// Adds a standalone VM in the first zone. Its NIC `<name>-nic` and its OS disk outlive it.
    pub fn add_vm(&self, name: &str) -> Result<SimNode> {
        let zones = self.sim.world().settings.zones.first().map(|zone| json!([zone]));
        self.add_machine(name, &self.nic_model(name), "Detach", json!({ "zones": zones }))
    }

    /// Creates a managed disk and attaches it, as a CSI driver does. Returns the disk's ID.
    pub fn attach_disk(&self, node: &SimNode, name: &str) -> Result<String> {
        let id = self.compute_id("disks", name);
        self.create(
            &id,
            json!({ "properties": { "creationData": { "createOption": "Empty" }, "diskSizeGB": 32 } }),
        )?;
        self.change_disks(node, &json!({ "dataDisksToAttach": [{ "diskId": id }] })).map(|()| id)
    }

    /// Detaches a disk, as a CSI driver does.
    pub fn detach_disk(&self, node: &SimNode, disk_id: &str) -> Result<()> {
        self.change_disks(node, &json!({ "dataDisksToDetach": [{ "diskId": disk_id }] }))
    }

    fn change_disks(&self, node: &SimNode, request: &Value) -> Result<()> {
        let (mut world, id) = (self.sim.world(), Id::new(&node.vm_id));
        let patch = attach_detach_patch(&world.resource(&id)?.body, request);
        world.apply(&id, Edit::Patch(patch), Source::Outside)
    }

    /// Adds a static Standard public IPv4 address, as a user would, and returns its ID.
    pub fn add_public_ip(&self, name: &str) -> Result<String> {
        let id = self.network_id("publicIPAddresses", name);
        let body =
            json!({ "sku": { "name": "Standard" }, "properties": { "publicIPAllocationMethod": "Static" } });
        self.create(&id, body).map(|_| id)
    }

    /// Gives a machine a public IPv4 address of its own, and returns the address.
    pub fn give_public_ip(&self, node: &SimNode) -> Result<Ipv4Addr> {
        let (id, pointer, field, value) = if node.nic_id.starts_with(&node.vm_id) {
            let nic = "/properties/networkProfileConfiguration/networkInterfaceConfigurations/0";
            (&node.vm_id, nic, "publicIPAddressConfiguration", json!({ "name": "public" }))
        } else {
            (&node.nic_id, "", "publicIPAddress", link(&self.add_public_ip(&format!("{}-ip", node.name))?))
        };
        let config = "/properties/ipConfigurations/0/properties";
        self.sim.edit(id, |body| {
            body.pointer_mut(&format!("{pointer}{config}"))
                .into_iter()
                .for_each(|at| at.set(field, value.clone()));
        })?;
        let world = self.sim.world();
        let public_ip =
            world.body(&node.nic_id).pointer(config).and_then(|at| at.reference("publicIPAddress"));
        let address = world.body(public_ip.unwrap_or_default()).props().text("ipAddress");
        address.parse().map_err(|_| ArmError::not_found(&node.nic_id))
    }

    /// Describes a machine that has an address of each family.
    pub fn node(&self, vm_id: &str) -> Result<SimNode> {
        let world = self.sim.world();
        let machine = world.resource(&Id::new(vm_id))?;
        let (body, properties) = (&machine.body, machine.body.props());
        let nic_id = nic_references(body).first().map_or("", |nic| nic.text("id"));
        let configs = world.body(nic_id).props().items("ipConfigurations").iter();
        let addresses = configs.map(|config| config.props().text("privateIPAddress"));
        let missing = || ArmError::not_found(&format!("{nic_id}/ipConfigurations"));
        Ok(SimNode {
            name: properties["osProfile"].text("computerName").to_ascii_lowercase(),
            provider_id: format!("azure://{}", machine.id),
            vm_id: machine.id.text.clone(),
            unique_id: properties.text("vmId").into(),
            nic_id: nic_id.into(),
            ipv4: addresses.clone().find_map(|text| text.parse().ok()).ok_or_else(missing)?,
            ipv6: addresses.clone().find_map(|text| text.parse().ok()).ok_or_else(missing)?,
            zone: body["zones"][0].as_str().map(String::from),
            vm_size: properties["hardwareProfile"].text("vmSize").into(),
        })
    }

    fn nic_model(&self, name: &str) -> Value {
        let config = |name, version| {
            let subnet = link(&self.subnet_id("nodes"));
            let properties =
                json!({ "primary": version == "IPv4", "privateIPAddressVersion": version, "subnet": subnet });
            json!({ "name": name, "properties": properties })
        };
        let configs = [config("ipconfig1", "IPv4"), config("ipconfig2", "IPv6")];
        json!({ "name": name, "properties": { "primary": true, "ipConfigurations": configs } })
    }

    fn add_machine(
        &self,
        name: &str,
        nic_model: &Value,
        delete_option: &str,
        particulars: Value,
    ) -> Result<SimNode> {
        let nic_id = self.network_id("networkInterfaces", &format!("{name}-nic"));
        let mut nic = self.create(&nic_id, nic_from_model(nic_model, &Value::Null))?;
        nic.set("properties", json!({ "primary": true, "deleteOption": delete_option }));
        let mut vm = json!({ "properties": {
            "hardwareProfile": { "vmSize": VM_SIZE },
            "osProfile": { "computerName": name },
            "storageProfile": { "osDisk": { "name": format!("{name}-os"), "deleteOption": delete_option } },
            "networkProfile": { "networkInterfaces": [nic] },
        } });
        vm.merge(particulars);
        let id = self.compute_id("virtualMachines", name);
        self.create(&id, vm)?;
        self.node(&id)
    }

    /// Writes a resource in the cluster's region, and returns a reference to it.
    fn create(&self, id: &str, mut body: Value) -> Result<Value> {
        body.set("location", Self::LOCATION);
        self.sim.put(id, body).map(|()| link(id))
    }
}
