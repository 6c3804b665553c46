//! When in doubt, admit less. The security group is judged by the packets that it admits.

use lazuli_azure_sim::Fault;
use serde_json::json;

use crate::{
    foreign::{add_child, security_rule},
    oracle::{NEIGHBOUR, STRANGER},
    rig::{MINUTE, Rig, SECOND},
    service::*,
};

const FRIEND: &str = "192.0.2.10";
const FRIENDS: &str = "192.0.2.0/24";

/// Fails as soon as a rule with this prefix lets a stranger or a neighbour through.
pub(crate) fn assert_closed(rig: &Rig, prefix: &str) {
    let azure = rig.azure();
    for (address, _, front, back, floats) in
        azure.served(prefix).into_iter().filter(|(address, ..)| address.is_ipv4())
    {
        let nodes = rig.machines.iter().take(1).map(|machine| (machine.ipv4.into(), back));
        for (destination, port) in if floats { vec![(address, front)] } else { nodes.collect() } {
            let is_open =
                azure.admits(STRANGER, destination, port) || azure.admits(NEIGHBOUR, destination, port);
            assert!(!is_open, "{prefix} is open on {destination}:{port}\n{azure}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_restricted_service_is_open_at_no_moment_of_its_life() {
    let mut rig = Rig::new().await;
    let (mine, closed) = (rig.user_ip("mine"), || service("web").only_for(FRIENDS));
    rig.apply(closed().internal());
    let prefix = rig.prefix("web");
    rig.check = Some(Box::new(move |rig| assert_closed(rig, &prefix)));
    for manifest in [
        closed().internal(),
        closed().internal().ports(&[81, 82]),
        closed().internal().with(ADDRESS, "10.224.9.9"),
        closed().internal().with(SUBNET, "ingress"),
        closed(),
        closed().with(ADDRESS, mine),
        closed().with(NO_FLOATING, true),
        closed().internal(),
    ] {
        rig.serve([manifest]).await;
        let (address, _, front, back, floats) = rig.azure().served(&rig.prefix("web")).pop_first().unwrap();
        assert!(if floats {
            rig.azure().admits(FRIEND, address, front)
        } else {
            rig.azure().admits(FRIEND, rig.machines[0].ipv4.into(), back)
        });
    }
    let fault = rig.sim.inject(Fault::forbidden().writes().path("loadBalancers"));
    rig.delete("web");
    rig.run_for(MINUTE).await;
    fault.lift();
    rig.until(|rig| !rig.exists("web")).await;
    assert_eq!(rig.azure().security_rules().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_invalid_range_narrows_and_is_named() {
    let mut rig = Rig::new().await;
    rig.serve([service("web")]).await;
    for manifest in [
        service("web").with(RANGES, "192.0.2.0/24, 198.51.100.1/24"),
        service("web").spec("loadBalancerSourceRanges", json!([FRIENDS, "198.51.100.1/24"])),
    ] {
        rig.serve([manifest]).await;
        let admitted =
            [FRIEND, STRANGER, NEIGHBOUR].map(|source| rig.azure().admits(source, rig.address("web"), 80));
        assert_eq!(admitted, [true, false, false]);
        assert!(rig.warnings("web").contains("\"198.51.100.1/24\""), "{}", rig.warnings("web"));
    }
    for (key, value) in [(RANGES, ""), (RANGES, "nonsense"), ("azure-allowed-service-tags", " ")] {
        rig.serve([service("web").with(key, value)]).await;
        assert!(![FRIEND, STRANGER, NEIGHBOUR].iter().any(|source| rig.azure().admits(
            source,
            rig.address("web"),
            80
        )));
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalid_edit_keeps_the_service_but_still_narrows_it() {
    let mut rig = Rig::new().await;
    rig.serve([service("web")]).await;
    let (address, served) = (rig.address("web"), rig.azure().served(&rig.prefix("web")));
    rig.apply(service("web").ports(&[81]).with(TIMEOUT, 1));
    rig.assert_quiet().await;
    rig.apply(service("web").ports(&[81]).with(TIMEOUT, 1).with(RANGES, FRIENDS));
    rig.settle().await;
    assert_eq!(rig.azure().served(&rig.prefix("web")), served);
    assert_eq!([FRIEND, STRANGER].map(|source| rig.azure().admits(source, address, 80)), [true, false]);
    // Nor does it widen.
    rig.apply(service("web").with(TIMEOUT, 1));
    rig.assert_quiet().await;
    rig.apply(
        service("web").with(RANGES, "198.51.100.0/24").spec("loadBalancerSourceRanges", json!([FRIENDS])),
    );
    rig.assert_quiet().await;
    rig.expect_failure("web", &["InvalidAnnotation", RANGES, "not in both"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_sibling_on_the_address_never_opens_a_closed_service() {
    let mut rig = Rig::new().await;
    rig.serve([service("closed").only_for(FRIENDS)]).await;
    let (address, prefix) = (rig.address("closed"), rig.prefix("closed"));
    rig.check = Some(Box::new(move |rig| assert_closed(rig, &prefix)));
    for ports in [[81], [82]] {
        rig.serve([service("open").ports(&ports).with(ADDRESS, address)]).await;
        assert!(rig.azure().admits(STRANGER, address, ports[0].into()));
    }
    rig.delete("open");
    rig.settle().await;
    assert!(rig.azure().admits(FRIEND, address, 80) && !rig.azure().admits(STRANGER, address, 82));
}

#[tokio::test(start_paused = true)]
async fn a_shared_rule_goes_with_its_last_service() {
    let mut rig = Rig::new().await;
    rig.serve([service("a"), service("b"), service("c")]).await;
    for (name, rules) in [("a", 1), ("b", 1), ("c", 0)] {
        let address = rig.address(name);
        rig.delete(name);
        rig.settle().await;
        assert!(rig.azure().security_rules().count() == rules && !rig.azure().admits(STRANGER, address, 80));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_of_someone_elses_that_opens_wider_is_named() {
    let mut rig = Rig::new().await;
    let group = rig.fixture.security_group_id();
    add_child(&rig.sim, &group, "securityRules", security_rule("web-for-all", 200, "*", "*", "80-90"));
    add_child(&rig.sim, &group, "securityRules", security_rule("friends", 201, FRIEND, "*", "*"));
    rig.serve([
        service("wide").only_for(FRIENDS),
        service("tight").ports(&[443]).only_for(FRIENDS),
        service("open"),
    ])
    .await;
    assert!(rig.warnings("wide").starts_with("AccessWiderThanAsked: the security rule web-for-all"));
    assert_eq!([rig.warnings("tight"), rig.warnings("open")], ["", ""]);
}

#[tokio::test(start_paused = true)]
async fn rules_in_the_style_of_release_1_28_go_with_their_replacement() {
    let mut rig = Rig::new().await;
    rig.serve([service("web")]).await;
    let (address, dead) = (rig.address("web"), format!("a{:031}-TCP-80-Internet", 9));
    let old = security_rule(
        &format!("{}-TCP-80-Internet", rig.prefix("web")),
        500,
        "Internet",
        &address.to_string(),
        "80",
    );
    let rules = json!([old, security_rule(&dead, 501, "Internet", "203.0.113.1", "80")]);
    rig.sim
        .edit(&rig.fixture.security_group_id(), |group| group["properties"]["securityRules"] = rules)
        .unwrap();
    rig.check = Some(Box::new(move |rig| assert!(rig.azure().admits(STRANGER, address, 80))));
    rig.run_for(MINUTE).await;
    let names: Vec<_> = rig.azure().security_rules().map(|rule| rule["name"].clone()).collect();
    assert_eq!(names, [dead.as_str(), "k8s-azure-lb_allow_IPv4_d39272f7f57ed937951650d93992ad77"]);
}

#[tokio::test(start_paused = true)]
async fn rule_names_are_the_go_providers() {
    let mut rig = Rig::new().await;
    rig.sim.configure(|settings| settings.unverified.all_protocols_on_one_port = true);
    let ranges = "192.168.0.0/16,10.0.1.0/24,10.0.0.0/24,10.0.0.128/25,2001:db8::/32";
    let sctp = service("sctp")
        .internal()
        .with("azure-allowed-service-tags", "Internet")
        .spec("ports", json!([{ "port": 9000, "protocol": "SCTP" }]));
    rig.serve([
        service("ranges").dual_stack().ports(&[8080, 80, 443]).with(RANGES, ranges),
        service("all").with(RANGES, "0.0.0.0/0"),
        sctp,
    ])
    .await;
    let names: String = rig.azure().security_rules().map(|rule| rule["name"].to_string()).collect();
    for name in [
        "IPv4_82f48c4766c9bd09fe621c45737de4cc",
        "IPv4_171627efadb2d53e9804aac21fa6e380",
        "IPv4_9c8fbe438b46861e6bed7d43ba33e067",
        "allow_IPv6_",
    ] {
        assert!(names.contains(name), "{name} is not in {names}");
    }
    assert!(
        rig.azure().admits("2001:db8::1", rig.addresses("ranges")[1], 443)
            && !rig.azure().admits("2001:db9::1", rig.addresses("ranges")[1], 443)
    );
}

#[tokio::test(start_paused = true)]
async fn a_node_that_left_while_we_were_stopped_loses_its_entry() {
    let mut rig = Rig::new().await;
    rig.serve([service("web").with(NO_FLOATING, true)]).await;
    for restarts in [false, true] {
        let machine = rig.machines.last().unwrap().clone();
        assert!(rig.azure().to_string().contains(&format!("security {} ", machine.ipv4)));
        rig.sim.remove(&machine.vm_id);
        rig.delete_node(&machine.name);
        if restarts {
            rig.restart().await;
        }
        rig.serve([]).await;
        assert!(!rig.azure().to_string().contains(&format!("security {} ", machine.ipv4)));
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_security_group_only_services_that_need_one_fail() {
    let mut rig = Rig::new().await;
    rig.config["securityGroupName"] = "missing".into();
    rig.restart().await;
    rig.apply(service("open").internal());
    rig.apply(service("closed").internal().only_for(FRIENDS));
    rig.apply(service("own-rules").with("azure-disable-load-balancer-nsg-rule", true));
    rig.settle().await;
    rig.expect_failure("closed", &["SecurityGroupNotFound"]).await;
    assert!(
        rig.is_ready("open")
            && rig.is_ready("own-rules")
            && rig.azure().served(&rig.prefix("closed")).is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_neighbour_on_its_next_address_does_not_move_a_restricted_service_ahead_of_its_entries() {
    let mut rig = Rig::new().await;
    let (shared, closed) = (rig.user_ip("shared"), || service("closed").only_for("192.0.2.0/24"));
    rig.serve([closed()]).await;
    let prefix = rig.prefix("closed");
    rig.check = Some(Box::new(move |rig| assert_closed(rig, &prefix)));
    rig.sim.inject(Fault::delay(SECOND * 5).writes().path("networkSecurityGroups"));
    rig.serve([closed().with(IP_NAME, "shared"), service("open").ports(&[81]).with(IP_NAME, "shared")]).await;
    assert_eq!([rig.address("closed"), rig.address("open")], [shared; 2]);
}

#[tokio::test(start_paused = true)]
async fn an_address_that_is_being_deleted_gets_no_entries() {
    for crashes in [false, true] {
        let mut rig = Rig::new().await;
        rig.serve([service("web")]).await;
        let old = rig.address("web");
        rig.apply(service("web").internal());
        while !rig.writes().iter().any(|write| write.starts_with("DELETE publicIPAddresses")) {
            assert!(rig.sim.elapsed() < MINUTE);
            rig.run_for(SECOND / 10).await;
        }
        if crashes {
            rig.restart().await;
        }
        rig.serve([service("web")]).await;
        assert_ne!(rig.address("web"), old);
        assert!(!rig.azure().admits(STRANGER, old, 80), "{}", rig.azure());
    }
}
