//! Random histories of edits, node churn, outside writers, faults and restarts.
//!
//! `LAZULI_SEEDS=FIRST..LAST` chooses the seeds, and a failure prints the one that replays it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Mutex,
};

use fastrand::Rng;
use lazuli_azure_sim::{self as sim, Casing, Fault, FaultHandle, Latencies, Overlap};
use lazuli_load_balancer::Phase;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{
    access::assert_closed,
    foreign::{add_child, security_rule},
    oracle::{NEIGHBOUR, STRANGER, assert_same},
    rig::{MINUTE, Rig, SECOND},
    service::*,
};

const FRIEND: &str = "192.0.2.10";

pub(crate) fn on_paused_clock(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test);
}

#[derive(Clone, Copy, Debug)]
enum Event {
    /// Creates the Service, or gives it another shape and perhaps another place.
    Apply(u8, u8, Option<u8>),
    Delete(u8),
    Retype(u8),
    /// Someone removes the finalizer. The controller sees the deletion, and lives long enough to act on it.
    ForceDelete(u8),
    AddNode(bool),
    RemoveNode(u8),
    Wait(u16),
    Fault(u8),
    Tamper(u8),
    Restart,
}

struct History {
    rig: Rig,
    places: BTreeMap<u8, u8>,
    /// The address that each Service has had since it last asked for another.
    addresses: BTreeMap<String, IpAddr>,
    foreign: BTreeSet<String>,
    faults: Vec<FaultHandle>,
    added: u16,
}

fn name(index: u8) -> String {
    format!("{}-{index}", if index.is_multiple_of(2) { "open" } else { "closed" })
}

/// Each Service has ports of its own, so that sharing an address is never a conflict.
fn manifest(index: u8, shape: u8, place: u8, has_nic_pools: bool) -> Manifest {
    let port = 100 * (u16::from(index) + 1);
    let mut manifest = service(&name(index))
        .ports(&[port, port + 1, port + 2][usize::from(shape % 2)..][..=usize::from(shape / 2 % 2)]);
    manifest = match place % 6 {
        0 => manifest,
        1 => manifest.internal(),
        2 => manifest.internal().with(SUBNET, "ingress"),
        3 => manifest.with(IP_NAME, "shared"),
        4 => manifest.internal().with(ADDRESS, "10.224.9.9"),
        _ => manifest.dual_stack(),
    };
    manifest = match shape / 4 % 8 {
        0 => manifest.local(),
        1 => manifest.with(TIMEOUT, 30).with("azure-pip-tags", format!("by={index}")),
        2 if index.is_multiple_of(2) && place % 6 != 5 => manifest.with(NO_FLOATING, true),
        3 => manifest.with(TIMEOUT, "invalid"),
        4 => manifest.with("azure-additional-public-ips", format!("203.0.113.{}", 10 + index)),
        5 if has_nic_pools && [1, 2, 4].contains(&(place % 6)) => manifest.with(LINK, true),
        _ => manifest,
    };
    if index.is_multiple_of(2) && shape >= 192 {
        manifest.with(RANGES, "192.0.2.0/24")
    } else if index.is_multiple_of(2) {
        manifest
    } else {
        manifest.only_for(if shape.is_multiple_of(3) { "192.0.2.0/24" } else { "192.0.2.0/25" })
    }
}

impl History {
    async fn start(world: u64) -> Self {
        let mut dice = Rng::with_seed(world);
        let latencies =
            dice.choice([Latencies::Every(SECOND), Latencies::Every(SECOND * 8), Latencies::Azure]).unwrap();
        let casing = dice.choice([Casing::AsWritten, Casing::UpperGroups, Casing::UpperNames]).unwrap();
        let mut settings = sim::Settings {
            latencies,
            casing,
            seed: world,
            page_size: dice.usize(2..9),
            round_trip: SECOND / 50 * dice.u32(..3),
            ..Default::default()
        };
        settings.unverified.overlap =
            dice.choice([Overlap::Conflict, Overlap::Retryable, Overlap::CancelEarlier]).unwrap();
        let pair = json!([{ "name": "kubernetes", "primaryVMSet": "pool" }, { "name": "second", "primaryVMSet": "avset" }]);
        let mut config = dice
            .choice([
                json!({}),
                json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP" }),
                json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP", "multipleStandardLoadBalancerConfigurations": pair }),
            ])
            .unwrap();
        config["clusterServiceLoadBalancerHealthProbeMode"] =
            dice.choice(["shared", "servicenodeport"]).into();
        // What is not known of Azure must not matter.
        let unknown = &mut settings.unverified;
        for switch in [
            &mut unknown.cancelled_pool_write_is_undone,
            &mut unknown.if_none_match,
            &mut unknown.if_match_on_delete,
            &mut unknown.if_match_everywhere,
            &mut unknown.nic_write_reaches_siblings,
            &mut unknown.etag_in_body,
            &mut unknown.omitted_is_kept,
            &mut unknown.strict_security_rules,
            &mut unknown.retry_after_when_throttled,
        ] {
            *switch = dice.bool();
        }
        unknown.lists_miss_new_for = SECOND * dice.choice([0, 0, 5]).unwrap();
        let (unverified, latencies) = (settings.unverified.clone(), settings.latencies);
        let mut rig = Rig::with(config, settings).await;
        tracing::info!(?latencies, ?unverified, config = %rig.config["loadBalancerBackendPoolConfigurationType"]);
        rig.user_ip("shared");
        // Another cluster's entry, in the rule that ours will want for port 100.
        let name = "k8s-azure-lb_allow_IPv4_e36eb68201eda9f27111e10e735a6d8d";
        add_child(
            &rig.sim,
            &rig.fixture.security_group_id(),
            "securityRules",
            security_rule(name, 500, "Internet", "203.0.113.1", "100"),
        );
        rig.after_each_write(|rig| {
            let closed = rig.services.keys().filter(|name| name.contains("closed"));
            closed.for_each(|name| assert_closed(rig, &rig.prefix(name)));
        });
        Self {
            foreign: rig.azure().meaning(),
            rig,
            places: BTreeMap::new(),
            addresses: BTreeMap::new(),
            faults: Vec::new(),
            added: 0,
        }
    }

    fn is_alive(&self, index: u8) -> bool {
        let stored = self.rig.services.get(&format!("default/{}", name(index)));
        stored.is_some_and(|stored| stored.object["metadata"]["deletionTimestamp"].is_null())
    }

    async fn play(&mut self, event: Event) {
        tracing::info!(at = ?self.rig.sim.elapsed(), ?event);
        match event {
            Event::Apply(index, shape, place) if self.is_alive(index) || !self.rig.exists(&name(index)) => {
                let earlier = self.places.get(&index).copied();
                let place = place.or(earlier).unwrap_or(0);
                if earlier != Some(place) {
                    self.addresses.remove(&name(index));
                }
                self.places.insert(index, place);
                let has_nic_pools = self.rig.config["loadBalancerBackendPoolConfigurationType"] != "nodeIP";
                self.rig.apply(manifest(index, shape, place, has_nic_pools));
                self.rig.set_endpoints(&name(index), &["pool000000"]);
            }
            Event::Delete(index) | Event::Retype(index) if self.is_alive(index) => {
                self.places.remove(&index);
                self.addresses.remove(&name(index));
                match event {
                    Event::Delete(_) => self.rig.delete(&name(index)),
                    _ => self.rig.apply(service(&name(index)).spec("type", "ClusterIP".into())),
                }
            }
            Event::ForceDelete(index) if self.is_alive(index) => {
                self.places.remove(&index);
                self.addresses.remove(&name(index));
                self.rig.force_delete(&name(index));
            }
            Event::AddNode(is_instance) => {
                self.added += 1;
                let (fixture, name) = (&self.rig.fixture, format!("vm-{}", self.added));
                let machines = if is_instance {
                    fixture.grow_scale_set("pool", 1)
                } else {
                    fixture.add_vm(&name).map(|vm| vec![vm])
                };
                self.rig.register(machines.unwrap_or_default());
            }
            Event::RemoveNode(index) if self.rig.machines.len() > 4 => {
                let machine =
                    self.rig.machines[4 + usize::from(index) % (self.rig.machines.len() - 4)].clone();
                self.rig.sim.remove(&machine.vm_id);
                self.rig.sim.remove(&machine.nic_id);
                self.rig.delete_node(&machine.name);
            }
            Event::Wait(tenths) => self.rig.run_for(SECOND / 10 * tenths.into()).await,
            Event::Fault(kind) => self.inject(kind),
            Event::Tamper(kind) => self.tamper(kind),
            Event::Restart if !self.rig.is_mourning() => {
                self.rig.restart().await;
                // Only the process that made a resource knows to look for it while lists do not show it.
                let mut lag = Default::default();
                self.rig.sim.configure(|settings| lag = settings.unverified.lists_miss_new_for);
                tokio::time::sleep(lag).await;
            }
            _ => {}
        }
        self.rig.run_for(SECOND / 100).await;
        self.check_throughout();
    }

    fn inject(&mut self, kind: u8) {
        let faults = [
            Fault::forbidden,
            Fault::conflict,
            Fault::precondition_failed,
            Fault::internal_error,
            Fault::failed_operation,
            Fault::lost_answer,
            Fault::cut_off,
            Fault::subscription_not_found,
            || Fault::throttled(SECOND * 5),
        ];
        let path = [
            "/subscriptions/",
            "loadBalancers",
            "publicIPAddresses",
            "networkSecurityGroups",
            "Microsoft.Compute",
        ][usize::from(kind) % 5];
        self.faults.push(
            self.rig.sim.inject(
                faults[usize::from(kind) % faults.len()]().path(path).times(usize::from(kind) % 7 + 1),
            ),
        );
    }

    /// Outside writers add what is theirs, and remove rules of ours. Azure may refuse them while it is busy.
    fn tamper(&mut self, kind: u8) {
        self.added += 1;
        let rig = &self.rig;
        let push = |list: &'static str, child: Value| {
            move |resource: &mut Value| resource["properties"][list].as_array_mut().unwrap().push(child)
        };
        if kind.is_multiple_of(2) {
            let rule = security_rule(
                &format!("user-{}", self.added),
                100 + self.added,
                "203.0.113.0/24",
                "10.224.0.4",
                &self.added.to_string(),
            );
            if rig.sim.edit(&rig.fixture.security_group_id(), push("securityRules", rule)).is_ok() {
                self.foreign.insert(format!("security 10.224.0.4 tcp/{} allow 203.0.113.0/24", self.added));
            }
        } else if rig.sim.is_idle() {
            let id = rig.balancer_id(if kind % 4 == 1 { "kubernetes" } else { "kubernetes-internal" });
            let _refused = rig.sim.edit(&id, |balancer| {
                drop(balancer["properties"]["loadBalancingRules"].as_array_mut().map(Vec::pop))
            });
        }
    }

    fn check_throughout(&mut self) {
        let meaning = self.rig.azure().meaning();
        assert!(self.foreign.is_subset(&meaning), "lost {:?}", self.foreign.difference(&meaning));
        for name in self.places.keys().map(|index| name(*index)) {
            let known = self.addresses.get(&name).copied();
            assert!(
                known.is_none_or(|address| self.rig.addresses(&name).contains(&address)),
                "{name} lost {known:?}"
            );
            if self.rig.is_ready(&name) {
                self.addresses.insert(name.clone(), self.rig.address(&name));
            }
        }
    }

    async fn finish(mut self) {
        self.faults.iter().for_each(FaultHandle::lift);
        self.rig.run_for(MINUTE).await;
        self.rig
            .until(|rig| {
                rig.is_at_rest()
                    && rig.services.keys().all(|name| {
                        rig.phases().get(name.as_str()).is_none_or(|phase| !matches!(phase, Phase::Unsure(_)))
                    })
            })
            .await;
        self.check_throughout();
        let (azure, rig) = (self.rig.azure(), &mut self.rig);
        let mut served = BTreeSet::new();
        for (index, name) in self.places.keys().map(|index| (index, name(*index))) {
            let object = &rig.services[&format!("default/{name}")].object;
            let is_restricted = object.to_string().contains(RANGES);
            if object.to_string().contains("invalid") {
                assert!(rig.failure(&name).starts_with("InvalidAnnotation"));
                let rules =
                    azure.served(&rig.prefix(&name)).into_iter().filter(|rule| is_restricted && rule.4);
                assert!(
                    rules.into_iter().all(|rule| !azure.admits(STRANGER, rule.0, rule.2)),
                    "{name}\n{azure}"
                );
                continue;
            }
            assert!(rig.is_ready(&name), "{name}: {:?}\n{azure}", rig.state(&name));
            let ports: Vec<_> = object["spec"]["ports"]
                .as_array()
                .unwrap()
                .iter()
                .map(|port| port["port"].as_u64().unwrap())
                .collect();
            let wanted: BTreeSet<_> = rig
                .addresses(&name)
                .into_iter()
                .filter(|address| !address.to_string().starts_with("203."))
                .flat_map(|address| ports.iter().map(move |port| (address, *port)))
                .collect();
            let rules = azure.served(&rig.prefix(&name));
            assert_eq!(rules.iter().map(|rule| (rule.0, rule.2)).collect::<BTreeSet<_>>(), wanted, "{name}");
            for (address, _, port, _, _) in rules.into_iter().filter(|rule| rule.4 && rule.0.is_ipv4()) {
                let is_public = !address.to_string().starts_with("10.");
                assert_eq!(
                    azure.admits(FRIEND, address, port),
                    is_public || is_restricted,
                    "{name}\n{azure}"
                );
                assert_eq!(
                    azure.admits(STRANGER, address, port),
                    is_public && !is_restricted,
                    "{name}\n{azure}"
                );
                assert!(index.is_multiple_of(2) || !azure.admits(NEIGHBOUR, address, port));
            }
            served.extend(ports.iter().map(|port| format!("tcp/{port} ")));
        }
        // Without invalid Services, which keep what they had, the group admits nothing else.
        if self.places.keys().all(|index| rig.is_ready(&name(*index))) {
            let is_asked = |line: &String| {
                line.contains("deny")
                    || line.contains("tcp/30")
                    || served.iter().any(|port| line.contains(port))
            };
            let meaning = azure.meaning();
            let surplus: Vec<_> = meaning
                .difference(&self.foreign)
                .filter(|line| line.starts_with("security") && !is_asked(line))
                .collect();
            assert!(surplus.is_empty(), "{surplus:?}");
        }
        assert_eq!(rig.report.orphans, Some(vec![]));
        rig.restart().await;
        rig.assert_quiet().await;
        rig.delete_all();
        rig.until(|rig| rig.services.is_empty() && rig.is_at_rest()).await;
        assert_same(&rig.azure().meaning(), &self.foreign, "after deleting everything");
    }
}

fn run(world: u64, events: &[Event]) {
    on_paused_clock(async {
        let mut history = History::start(world).await;
        for event in events {
            history.play(*event).await;
        }
        history.finish().await;
    });
}

fn events(seed: u64) -> Vec<Event> {
    let mut dice = Rng::with_seed(seed);
    let event = |_| match dice.u8(..20) {
        0..7 => Event::Apply(dice.u8(..6), dice.u8(..), dice.bool().then(|| dice.u8(..6))),
        7 => Event::Delete(dice.u8(..6)),
        8 => dice.choice([Event::Delete, Event::ForceDelete]).unwrap()(dice.u8(..6)),
        9 => Event::Retype(dice.u8(..6)),
        10 => Event::AddNode(dice.bool()),
        11 => Event::RemoveNode(dice.u8(..)),
        12..16 => Event::Wait(dice.choice([5, 12, 30, 100, 900]).unwrap()),
        16 | 17 => Event::Fault(dice.u8(..)),
        18 => Event::Tamper(dice.u8(..)),
        _ => Event::Restart,
    };
    (0..50).map(event).collect()
}

#[test]
fn seeded_chaos() {
    let seeds = std::env::var("LAZULI_SEEDS").unwrap_or_else(|_| "0..24".into());
    let (first, last) = seeds.split_once("..").unwrap();
    let seeds = Mutex::new(first.parse::<u64>().unwrap()..last.parse().unwrap());
    let fails = |seed: &u64| std::panic::catch_unwind(|| run(*seed, &events(*seed))).is_err();
    let work =
        || std::iter::from_fn(|| seeds.lock().unwrap().next()).filter(fails).take(5).collect::<Vec<_>>();
    let failed: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    let replays: Vec<_> =
        failed.iter().map(|seed| format!("cargo xtask soak {seed}..{}", seed + 1)).collect();
    assert!(replays.is_empty(), "replay with RUST_LOG=info and: {replays:#?}");
}

fn calm_event() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => (0..6_u8, any::<u8>(), proptest::option::of(0..6_u8)).prop_map(|(index, shape, place)| Event::Apply(index, shape, place)),
        2 => (0..6_u8).prop_map(Event::Delete),
        1 => (0..6_u8).prop_map(Event::Retype),
        1 => any::<bool>().prop_map(Event::AddNode),
        1 => any::<u8>().prop_map(Event::RemoveNode),
        4 => (1..200_u16).prop_map(Event::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, max_shrink_iters: 50, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// A second plan is empty, foreign parts survive, the group admits what was asked, and deletion leaves nothing.
    #[test]
    fn any_history_of_services_and_nodes_settles(world in 0..1000_u64, events in proptest::collection::vec(calm_event(), 1..30)) {
        run(world, &events);
    }
}
