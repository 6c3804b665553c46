//! What each of Azure's answers proves, and what the asking costs.

use lazuli_azure_sim::{ArmError, Call, Casing};

use super::*;

fn scene(page_size: usize) -> Scene {
    Scene::new(sim::Settings { page_size, casing: Casing::UpperGroups, ..Default::default() })
}

fn four_kinds(scene: &Scene, group: &str) -> Vec<SimNode> {
    (0..4).map(|kind| add_machine(&scene.sim, group, kind)).collect()
}

fn remove(scene: &Scene, machines: &[SimNode]) {
    machines.iter().for_each(|vm| assert!(scene.sim.remove(&vm.vm_id)));
}

fn is_list(call: &Call) -> bool {
    call.path.ends_with("/virtualMachines")
}

fn was_read(scene: &Scene, vm: &SimNode) -> bool {
    scene.sim.calls().iter().any(|call| call.path.eq_ignore_ascii_case(&vm.vm_id))
}

#[tokio::test(start_paused = true)]
async fn nodes_go_with_their_scale_set_or_group_and_despite_stale_refused_or_broken_lists() {
    let scene = scene(50);
    let Scene { sim, cluster, .. } = &scene;
    sim.configure(|settings| {
        settings.unverified.deleted_instance_is_400 = true;
        settings.unverified.lists_keep_deleted_for = MINUTE * 60;
    });
    let (set, vms) =
        (cluster.add_scale_set("pool", 5).unwrap(), cluster.add_availability_set("set", 5).unwrap());
    scene.register(&[&set[..], &four_kinds(&scene, "doomed"), &vms].concat());
    let story = async {
        remove(&scene, &[set[0].clone(), vms[0].clone()]);
        scene.settle_within(MINUTE * 2).await;

        // This identity has rights on its resource groups alone.
        let refusal = sim.inject(Fault::forbidden().when(|call| call.query.contains("statusOnly")));
        sim.remove(&cluster.compute_id("virtualMachineScaleSets", "pool"));
        sim.remove(&cluster.in_group("doomed").unwrap().group_id());
        remove(&scene, &vms[1..2]);
        sim.set_power_state(&vms[2].vm_id, "deallocated").unwrap();
        scene.settle_within(MINUTE).await;
        assert!(refusal.fired() > 0 && scene.names().len() == 3);

        sim.inject(Fault::internal_error().when(is_list));
        remove(&scene, &vms[2..3]);
        scene.settle_within(MINUTE).await;
    };
    scene.during(story).await;
    assert_eq!(scene.names(), ["set-3", "set-4"]);
}

#[tokio::test(start_paused = true)]
async fn no_failure_of_azure_deletes_a_node() {
    let scene = scene(2);
    // The first scale set is read singly, and the rest by lists.
    let machines = [four_kinds(&scene, "k8s-rg"), scene.cluster.add_scale_set("listed", 3).unwrap()].concat();
    scene.register(&machines);
    scene.cluster.in_group("other-cluster").unwrap().add_scale_set("listed", 0).unwrap();

    let error = |status, code| Fault::error(ArmError::new(status, code, "No."));
    for fault in [
        Fault::subscription_not_found(),
        error(401, "InvalidAuthenticationToken"),
        Fault::forbidden(),
        Fault::throttled(SECOND),
        Fault::internal_error(),
        Fault::cut_off(),
        Fault::not_found_about(&scene.cluster.vnet_id()),
        error(404, "NotFound"),
        error(404, "NotFound").when(|call| !is_list(call)),
        error(404, "ResourceNotFound").when(|call| call.query.contains("skiptoken")),
    ] {
        let fault = scene.sim.inject(fault.reads());
        scene.sim.clear_calls();
        scene.during(sleep(MINUTE)).await;
        assert!(fault.fired() > 0 && was_read(&scene, &machines[0]));
        fault.lift();
    }

    scene.sim.configure(|settings| settings.unverified.lists_miss_new_for = MINUTE * 60);
    scene.sim.clear_calls();
    scene.during(sleep(MINUTE)).await;
    assert!(machines.iter().all(|vm| was_read(&scene, vm)));
    assert_eq!(scene.names().len(), machines.len());
}

#[tokio::test(start_paused = true)]
async fn a_list_alone_puts_no_node_out_of_service() {
    let scene = scene(50);
    let machines =
        [four_kinds(&scene, "k8s-rg"), scene.cluster.grow_scale_set("k8s-rg-0", 2).unwrap()].concat();
    scene.register(&machines);

    // The lists say that every machine is off, and each machine itself says that it runs.
    let all_are = |state: &'static str| {
        let machines = machines.clone();
        Fault::hook(move |sim| machines.iter().for_each(|vm| sim.set_power_state(&vm.vm_id, state).unwrap()))
    };
    scene.sim.inject(all_are("deallocated").when(is_list));
    let running = scene.sim.inject(all_are("running").when(|call| !is_list(call)));
    let before = scene.suspects();
    let is_untouched = async {
        for _ in 0..60 {
            sleep(SECOND).await;
            assert_eq!(scene.suspects(), before);
        }
    };
    scene.during(is_untouched).await;
    assert!(machines.iter().all(|vm| was_read(&scene, vm)));

    running.lift();
    scene.during(sleep(SECOND * 10)).await;
    assert!(scene.nodes.borrow().values().all(|entry| Taints::of(&entry.node).is_out_of_service()));
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_has_waited_for_the_api_server_is_not_acted_on() {
    let scene = scene(50);
    let vm = [add_machine(&scene.sim, "k8s-rg", 3)];
    scene.register(&vm);
    remove(&scene, &vm);
    scene.delay.set(SECOND * 20);
    let story = async {
        sleep(SECOND).await;
        assert!(was_read(&scene, &vm[0]));
        add_machine(&scene.sim, "k8s-rg", 3);
        sleep(MINUTE).await;
    };
    scene.during(story).await;
    assert_eq!(scene.names().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn five_hundred_nodes_that_are_not_ready_cost_list_pages() {
    let scene = scene(50);
    let Scene { sim, cluster, .. } = &scene;
    let machines = [cluster.add_scale_set("pool", 400), cluster.add_availability_set("set", 100)];
    let machines = machines.map(Result::unwrap).concat();
    scene.register(&machines);
    let story = async {
        sleep(SECOND * 9).await;
        let lists = sim.calls().iter().filter(|call| is_list(call)).count();
        assert_eq!((lists, sim.reads() - lists), (2 * 10, 2), "the pages and the single reads of two rounds");
        remove(&scene, &machines[390..410]);
        sleep(SECOND * 10).await;
    };
    scene.during(story).await;
    assert_eq!(scene.names().len(), 480);
    assert!(sim.calls().iter().all(|call| call.status != 429));
}
