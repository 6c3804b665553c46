//! Only the Node and the machine that were meant are reached, and only when nothing holds that.

use kube::ResourceExt;
use lazuli_azure_sim::Fault;
use tokio::time::sleep;

use super::*;
use crate::retirement::Risk;

async fn is_refused(scene: &Scene, reason: &str) {
    let status = scene.run_for(HOUR).await;
    assert_eq!((status.step, &*status.reason), (Step::Refused, reason), "{status:?}");
    assert_eq!(scene.sim.writes(), 0);
}

/// Lets the retirement begin, and stops the process during the drain.
async fn begin(scene: &Scene) {
    scene.facts.borrow_mut().remaining = None;
    assert_eq!(scene.run_for(TICK * 5).await.step, Step::Draining);
    scene.facts.borrow_mut().remaining = Some(Remaining::default());
}

/// Deletes the standalone VM with its parts, and makes another under the same names.
fn replace(scene: &Scene) -> SimNode {
    for id in [&scene.vm.vm_id, &scene.vm.nic_id, &scene.os_disk()] {
        scene.sim.remove(id);
    }
    scene.cluster.add_vm("solo").unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_node_cannot_claim_another_machine() {
    for sort in SORTS {
        let scene = Scene::new(sort);
        let neighbour = scene.facts.borrow().members[1].clone();
        // Even one that has no Node to speak for it.
        scene.unregister(&neighbour.node.name);
        let provider_id = neighbour.machine.as_ref().unwrap().provider_id();
        scene.register(&SimNode { provider_id, ..scene.vm.clone() }, |_| ());
        scene.ask(|spec| (spec.force, spec.accept_risks) = (true, Risk::ALL.into()));
        is_refused(&scene, "NotItsMachine").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_two_nodes_rightly_name_is_left_alone() {
    let scene = Scene::new(Sort::Flexible);
    let name = scene.vm.vm_id.rsplit('/').next().unwrap().into();
    scene.register(&SimNode { name, ..scene.vm.clone() }, |_| ());
    is_refused(&scene, "NotItsMachine").await;
}

#[tokio::test(start_paused = true)]
async fn a_namesake_in_another_group_needs_consent() {
    let scene = Scene::new(Sort::Standalone);
    let namesake = scene.cluster.in_group("elsewhere").unwrap().add_vm("solo").unwrap();
    scene.register(&namesake, |_| ());
    scene.ask(|spec| spec.force = true);
    assert_eq!(scene.run_for(HOUR).await.reason, "OtherResourceGroup");
    scene.ask(|spec| spec.accept_risks.push(Risk::OtherResourceGroup));
    scene.finish().await;
    assert!(!scene.has(&namesake.vm_id) && scene.has(&scene.vm.vm_id));
}

#[tokio::test(start_paused = true)]
async fn what_came_after_the_request_is_not_retired() {
    let scene = Scene::new(Sort::Standalone);
    sleep(HOUR).await;
    scene.register(&scene.vm, |_| ());
    is_refused(&scene, "NodeReplaced").await;

    let scene = Scene::new(Sort::Standalone);
    sleep(HOUR).await;
    replace(&scene);
    is_refused(&scene, "MachineReplaced").await;

    let scene = Scene::new(Sort::Standalone);
    scene.ask(|spec| spec.node_uid = Some("earlier".into()));
    is_refused(&scene, "NodeReplaced").await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_during_the_drain_ends_it() {
    let scene = Scene::new(Sort::Standalone);
    begin(&scene).await;
    replace(&scene);
    is_refused(&scene, "MachineReplaced").await;

    let scene = Scene::new(Sort::Standalone);
    begin(&scene).await;
    scene.register(&scene.vm, |node| node.metadata.uid = Some("later".into()));
    is_refused(&scene, "NodeReplaced").await;
}

#[tokio::test(start_paused = true)]
async fn later_namesakes_survive_the_clean_up() {
    for has_later_vm in [true, false] {
        let scene = Scene::new(Sort::Standalone);
        assert_eq!(scene.run_for(TICK * 5).await.step, Step::DeletingMachine);
        sleep(HOUR).await;
        let later = replace(&scene);
        if !has_later_vm {
            // Its NIC and its disk are ready before it is.
            scene.sim.remove(&later.vm_id);
            scene.register(&later, |_| ());
        }
        let before = scene.azure();
        scene.finish().await;
        assert!(scene.azure() == before && scene.has(&later.nic_id) && scene.has_node());
    }
}

#[tokio::test(start_paused = true)]
async fn a_vm_that_is_already_gone_is_cleaned_up_though_its_nic_resists() {
    for was_seen in [true, false] {
        let scene = Scene::new(Sort::Standalone);
        let data = scene.attach("solo-data", "Detach");
        if was_seen {
            begin(&scene).await;
        }
        // The neighbour's names begin with this VM's.
        let others = [
            scene.cluster.network_id("networkInterfaces", "solo-2-nic"),
            scene.cluster.compute_id("disks", "solo-2-os"),
        ];
        scene.sim.remove(&scene.cluster.compute_id("virtualMachines", "solo-2"));
        scene.sim.remove(&scene.vm.vm_id);
        assert_eq!(scene.run_for(HOUR / 10).await.reason, "MachineNotFound");
        assert_eq!(scene.sim.writes(), 0);

        scene.register(&scene.vm, |node| set_ready(node, "Unknown", clock(&scene.sim)));
        let refusals = scene.sim.inject(Fault::conflict().method("DELETE").path("solo-nic").times(2));
        scene.finish().await;
        assert!(refusals.fired() == 2 && !scene.has(&scene.vm.nic_id) && !scene.has(&scene.os_disk()));
        assert!(scene.has(&data) && others.iter().all(|id| scene.has(id)) && !scene.has_node());
    }
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_has_taken_the_address_of_a_vm_that_is_gone_stays() {
    // Its name begins with the VM's, or it is made for the VM's successor.
    for (name, has_served) in [("solo-3", true), ("solo1", false), ("solo", false)] {
        let scene = Scene::new(Sort::Standalone);
        let mut body = scene.sim.get(&scene.vm.nic_id).unwrap();
        scene.sim.remove(&scene.vm.vm_id);
        scene.sim.remove(&scene.vm.nic_id);
        let nic = scene.cluster.network_id("networkInterfaces", &format!("{name}-nic"));
        if has_served {
            scene.sim.remove(&scene.cluster.add_vm(name).unwrap().vm_id);
        } else {
            scene.sim.put(&nic, body).unwrap();
        }
        body = scene.sim.get(&nic).unwrap();
        let address = &body["properties"]["ipConfigurations"][0]["properties"]["privateIPAddress"];
        assert_eq!(*address, scene.vm.ipv4.to_string());

        scene.ask(|spec| spec.force = true);
        scene.finish().await;
        assert!(scene.has(&nic) && !scene.has(&scene.os_disk()), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn time_without_a_cordon_does_not_count_towards_the_drain_timeout() {
    let scene = Scene::new(Sort::Uniform);
    scene.facts.borrow_mut().remaining = None;
    scene.facts.borrow_mut().cordon_failure = Some(lazuli_error::Error::invalid("the cordon", "is refused"));
    assert_eq!(scene.run_for(HOUR * 3).await.step, Step::Draining);
    scene.facts.borrow_mut().cordon_failure = None;
    assert_eq!(scene.run_for(HOUR * 3 / 2).await.step, Step::Draining);
    assert_eq!(scene.run_for(HOUR).await.step, Step::DeletingPods);
}

#[tokio::test(start_paused = true)]
async fn a_hold_outlasts_the_node() {
    let scene = Scene::new(Sort::Uniform);
    let role = ("node-role.kubernetes.io/control-plane".into(), String::new());
    scene.register(&scene.vm, |node| node.labels_mut().extend([role]));
    assert_eq!(scene.run_for(TICK * 5).await.reason, "ControlPlane");
    scene.unregister(&scene.vm.name);
    assert_eq!(scene.run_for(HOUR).await.reason, "ControlPlane");
    assert_eq!(scene.sim.writes(), 0);
}

#[tokio::test(start_paused = true)]
async fn time_on_hold_does_not_count_towards_the_drain_timeout() {
    let scene = Scene::new(Sort::Uniform);
    scene.facts.borrow_mut().remaining = None;
    assert_eq!(scene.run_for(HOUR).await.step, Step::Draining);
    let ailing = ["a", "b", "c"].map(|name| SimNode { name: name.into(), ..scene.vm.clone() });
    ailing.iter().for_each(|vm| scene.register(vm, |node| set_ready(node, "Unknown", clock(&scene.sim))));
    assert_eq!(scene.run_for(HOUR * 2).await.reason, "MostNodesUnhealthy");
    scene.unregister("a");
    assert_eq!(scene.run_for(HOUR * 3 / 2).await.step, Step::Draining);
    assert_eq!(scene.run_for(HOUR).await.step, Step::DeletingPods);
}
