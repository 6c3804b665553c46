//! What is not ours survives, and writers lose none of each other's updates.

use lazuli_azure_sim::{self as sim, Fault, Overlap, Simulator};
use serde_json::{Value, json};

use crate::{
    oracle::{STRANGER, assert_same},
    rig::{Rig, SECOND, one_second_writes},
    service::*,
};

pub(crate) fn security_rule(name: &str, priority: u16, source: &str, destination: &str, port: &str) -> Value {
    let properties = json!({
        "priority": priority, "direction": "Inbound", "access": "Allow", "protocol": "Tcp", "sourcePortRange": "*",
        "sourceAddressPrefix": source, "destinationAddressPrefix": destination, "destinationPortRange": port,
    });
    json!({ "name": name, "properties": properties })
}

pub(crate) fn add_child(sim: &Simulator, id: &str, list: &str, child: Value) {
    sim.edit(id, |resource| resource["properties"][list].as_array_mut().unwrap().push(child)).unwrap();
}

/// A load balancer with an outbound rule, as installers make one before the provider starts.
pub(crate) fn add_outbound_balancer(rig: &Rig, pool: &str) {
    let (id, ip) = (rig.balancer_id("kubernetes"), rig.fixture.add_public_ip("outbound").unwrap());
    let rule = json!({
        "protocol": "All",
        "frontendIPConfigurations": [{ "id": format!("{id}/frontendIPConfigurations/out") }],
        "backendAddressPool": { "id": format!("{id}/backendAddressPools/{pool}") },
    });
    let properties = json!({
        "frontendIPConfigurations": [{ "name": "out", "properties": { "publicIPAddress": { "id": ip } } }],
        "backendAddressPools": [{ "name": pool }],
        "outboundRules": [{ "name": "out", "properties": rule }],
    });
    rig.sim
        .put(
            &id,
            json!({ "location": "westeurope", "sku": { "name": "Standard" }, "properties": properties }),
        )
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_users_public_ip_is_never_written() {
    let mut rig = Rig::with(json!({ "tags": "env=prod", "systemTags": "aks" }), one_second_writes()).await;
    let address = rig.user_ip("mine");
    rig.sim
        .edit(&rig.fixture.network_id("publicIPAddresses", "mine"), |ip| {
            ip["tags"] = json!({ "service": "billing" })
        })
        .unwrap();
    rig.serve([
        service("by-name").with(IP_NAME, "MINE").with("azure-pip-tags", "a=b"),
        service("by-address").ports(&[81]).spec("loadBalancerIP", json!(address)),
    ])
    .await;
    assert_eq!([rig.address("by-name"), rig.address("by-address")], [address; 2]);
    rig.delete_all();
    rig.until(|rig| rig.services.is_empty()).await;
    assert!(!rig.writes().iter().any(|write| write.contains("publicIPAddresses")));
    assert_eq!(rig.azure().names("publicIPAddresses"), ["mine"]);
}

#[tokio::test(start_paused = true)]
async fn two_clusters_in_one_group_leave_each_other_alone() {
    let mut ours = Rig::new().await;
    let mut theirs = Rig::around(&ours.sim, json!({})).await;
    (theirs.cluster_name, theirs.serial) = ("other".into(), 1000);
    theirs.restart().await;
    theirs.register(ours.fixture.add_scale_set("theirs", 1).unwrap());
    let on_nodes =
        || service("nodes").with(NO_FLOATING, true).spec("ports", json!([{ "port": 80, "nodePort": 30080 }]));
    theirs.serve([service("web"), on_nodes()]).await;
    let before = ours.azure().meaning();

    ours.serve([service("web"), on_nodes()]).await;
    assert_eq!(ours.report.orphans, Some(vec![]));
    theirs.assert_quiet().await;
    ours.delete_all();
    ours.until(|rig| rig.services.is_empty()).await;
    assert_same(&ours.azure().meaning(), &before, "the other cluster");
}

#[tokio::test(start_paused = true)]
async fn a_dns_label_changes_only_as_the_annotation_says() {
    const LABEL: &str = "azure-dns-label-name";
    let mut rig = Rig::new().await;
    rig.serve([service("web")]).await;
    let (id, address) = (rig.ip_id("web"), rig.address("web"));
    rig.sim
        .edit(&id, |ip| ip["properties"]["dnsSettings"] = json!({ "domainNameLabel": "by-hand" }))
        .unwrap();
    rig.assert_quiet().await;
    let label = |rig: &Rig| rig.sim.get(&id).unwrap()["properties"]["dnsSettings"]["domainNameLabel"].clone();
    for (manifest, expected) in [
        (service("web").with(LABEL, "shop"), json!("shop")),
        (service("web"), json!("shop")),
        (service("web").with(LABEL, ""), Value::Null),
    ] {
        rig.serve([manifest]).await;
        assert_eq!((label(&rig), rig.address("web")), (expected, address));
    }

    rig.serve([service("web").with(LABEL, "shop")]).await;
    rig.apply(service("guest").ports(&[81]).with(ADDRESS, address).with(LABEL, "other"));
    rig.apply(service("rival").with(LABEL, "shop"));
    rig.expect_failure("guest", &["DnsLabelConflict", "default/web"]).await;
    rig.expect_failure("rival", &["DnsRecordInUse"]).await;
    assert_eq!(label(&rig), "shop");
}

#[tokio::test(start_paused = true)]
async fn linking_a_scale_set_keeps_its_capacity() {
    let mut rig = Rig::new().await;
    let (fixture, id) = (rig.fixture.clone(), rig.fixture.compute_id("virtualMachineScaleSets", "pool"));
    let grow = rig.sim.inject(
        Fault::hook(move |_| _ = fixture.grow_scale_set("pool", 3).unwrap()).writes().path(&id).once(),
    );
    rig.serve([service("web")]).await;
    assert_eq!((grow.fired(), &rig.sim.get(&id).unwrap()["sku"]["capacity"]), (1, &json!(5)));
}

#[tokio::test(start_paused = true)]
async fn foreign_children_and_unknown_fields_survive_every_write() {
    let mut rig = Rig::with(json!({ "disableOutboundSNAT": true }), one_second_writes()).await;
    add_outbound_balancer(&rig, "kubernetes");
    let (id, group) = (rig.balancer_id("kubernetes"), rig.fixture.security_group_id());
    add_child(&rig.sim, &group, "securityRules", security_rule("ssh", 500, "192.0.2.1", "*", "22"));
    let before = rig.azure().meaning();
    rig.serve([service("web")]).await;
    let future = |resource: &mut Value, list: &str| {
        resource["properties"]["futureField"] = 1.into();
        resource["properties"][list]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|child| child["properties"]["futureField"] = 2.into());
    };
    rig.sim.edit(&id, |balancer| future(balancer, "loadBalancingRules")).unwrap();
    rig.sim.edit(&group, |group| future(group, "securityRules")).unwrap();
    rig.serve([service("web").with(TIMEOUT, 30), service("second")]).await;
    for (id, list) in [(&id, "loadBalancingRules"), (&group, "securityRules")] {
        let properties = &rig.sim.get(id).unwrap()["properties"];
        assert_eq!(
            (&properties["futureField"], &properties[list][0]["properties"]["futureField"]),
            (&json!(1), &json!(2))
        );
    }

    rig.delete_all();
    rig.until(|rig| rig.services.is_empty()).await;
    // The pool carries outbound traffic, so its members stay.
    assert_eq!(rig.members("kubernetes", "kubernetes").len(), 5);
    assert_same(
        &rig.azure().meaning().into_iter().filter(|line| !line.starts_with("link ")).collect(),
        &before,
        "the user's",
    );
}

#[tokio::test(start_paused = true)]
async fn someone_elses_rule_on_our_frontend_blocks_only_that_frontend() {
    let mut rig = Rig::new().await;
    rig.serve([service("web"), service("other")]).await;
    let id = rig.balancer_id("kubernetes");
    let frontend = json!({ "id": format!("{id}/frontendIPConfigurations/{}", rig.prefix("web")) });
    let nat = json!({ "frontendIPConfiguration": frontend, "protocol": "Tcp", "frontendPort": 2222, "backendPort": 22 });
    add_child(&rig.sim, &id, "inboundNatRules", json!({ "name": "ssh", "properties": nat }));
    rig.apply(service("web").ports(&[80, 2222]));
    rig.expect_failure("web", &["2222"]).await;
    rig.delete("web");
    rig.until(|rig| rig.failure("web").contains("FrontendInUse: the rule ssh")).await;
    rig.run_for(SECOND * 10).await;
    assert!(rig.azure().served(&rig.prefix("web")).is_empty());
    rig.sim.edit(&id, |balancer| balancer["properties"]["inboundNatRules"] = json!([])).unwrap();
    rig.until(|rig| !rig.exists("web")).await;
}

#[tokio::test(start_paused = true)]
async fn ten_services_at_once_get_ten_frontends() {
    let mut rig = Rig::new().await;
    rig.serve((0..10).map(|n| service(&format!("web-{n}")))).await;
    assert_eq!(rig.azure().child_names("frontendIPConfigurations").len(), 10);
    assert!(
        rig.sim.calls().iter().filter(|call| call.is_write()).all(|call| call.status < 300),
        "{:?}",
        rig.writes()
    );
}

#[tokio::test(start_paused = true)]
async fn a_rule_added_between_our_read_and_our_write_stays() {
    let mut rig = Rig::new().await;
    let group = rig.fixture.security_group_id();
    let race = Fault::hook(move |sim| {
        add_child(sim, &group, "securityRules", security_rule("ssh", 500, "*", "10.224.0.4", "22"))
    });
    let race = rig.sim.inject(race.writes().path("networkSecurityGroups").once());
    rig.serve([service("web")]).await;
    let azure = rig.azure();
    assert!(
        race.fired() == 1
            && azure.admits(STRANGER, rig.address("web"), 80)
            && azure.admits(STRANGER, "10.224.0.4".parse().unwrap(), 22)
    );
}

#[tokio::test(start_paused = true)]
async fn someone_elses_operation_is_waited_for() {
    let mut settings: sim::Settings = one_second_writes();
    settings.unverified.overlap = Overlap::CancelEarlier;
    let mut rig = Rig::with(json!({}), settings).await;
    rig.serve([service("first")]).await;
    for (name, id) in [("second", rig.balancer_id("kubernetes")), ("third", rig.fixture.security_group_id())]
    {
        let ends = rig.sim.elapsed() + SECOND * 45;
        rig.sim.start_operation(&id, SECOND * 45).unwrap();
        rig.sim.clear_calls();
        rig.serve([service(name)]).await;
        let accepted = rig
            .sim
            .calls()
            .into_iter()
            .filter(|call| call.is_write() && call.path == id && call.status < 300);
        assert!(
            accepted
                .map(|call| call.time)
                .min()
                .is_some_and(|first| first >= ends && first < ends + SECOND * 5)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_with_a_class_is_someone_elses() {
    let mut rig = Rig::new().await;
    let mut classed = service("web").spec("loadBalancerClass", "example.com/other".into());
    classed.0["metadata"]["finalizers"] = json!([lazuli_load_balancer::FINALIZER]);
    rig.apply(classed);
    rig.assert_quiet().await;
    assert!(rig.report.services.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_basic_load_balancer_is_reported_and_never_deleted() {
    let mut rig = Rig::new().await;
    let (id, properties) =
        (rig.balancer_id("kubernetes"), json!({ "backendAddressPools": [{ "name": "kubernetes" }] }));
    rig.sim.load([json!({ "id": id, "name": "kubernetes", "location": "westeurope", "sku": { "name": "Basic" }, "properties": properties })]).unwrap();
    rig.apply(service("web"));
    rig.expect_failure("web", &["BasicLoadBalancer"]).await;
    rig.delete("web");
    rig.until(|rig| !rig.exists("web")).await;
    assert_eq!(rig.writes(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_public_ip_of_another_clusters_service_of_the_same_name_is_not_ours() {
    let mut rig = Rig::new().await;
    let theirs = ["web", "gone"].map(|name| {
        let id = rig.fixture.add_public_ip(&format!("neighbour-{name}")).unwrap();
        let tags =
            json!({ "k8s-azure-cluster-name": "neighbour", "k8s-azure-service": format!("default/{name}") });
        rig.sim.edit(&id, |ip| ip["tags"] = tags).unwrap();
        id
    });
    rig.settle().await;
    let before = theirs.each_ref().map(|id| rig.sim.get(id));

    rig.serve([service("web")]).await;
    assert_eq!(rig.report.orphans, Some(vec![]));
    rig.delete("web");
    rig.until(|rig| rig.services.is_empty() && rig.is_at_rest()).await;
    assert_eq!(theirs.each_ref().map(|id| rig.sim.get(id)), before);
}
