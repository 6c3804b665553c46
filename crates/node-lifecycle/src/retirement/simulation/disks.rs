//! Data disks outlive the machine.

use lazuli_azure_sim::{ArmError, Casing, Detach, Fault, Lock};

use super::*;
use crate::retirement::{
    plan::{Action, Azure, plan},
    sight::Sight,
};

fn attach_volume(scene: &Scene) {
    scene.attach("data", "Detach");
    let (name, uid, volume) = ("csi-1".into(), "1".into(), "pv-data".into());
    let attachment = Attachment { name, uid, node: scene.vm.name.clone(), volume, is_being_deleted: false };
    scene.facts.borrow_mut().attachments.push(Arc::new(attachment));
}

fn first_write(scene: &Scene, is_wanted: impl Fn(&str) -> bool) -> Option<Duration> {
    let text = |call: &sim::Call| format!("{} {:?}", call.method, call.body);
    scene.sim.calls().iter().find(|call| call.is_write() && is_wanted(&text(call))).map(|call| call.time)
}

#[tokio::test(start_paused = true)]
async fn another_writer_gets_no_disk_back_and_its_own_is_detached_too() {
    for sort in SORTS {
        let scene = Scene::new(sort);
        scene.sim.configure(|settings| settings.latencies = Latencies::Every(Duration::from_secs(90)));
        let (taken, stays) = (scene.attach("taken", "Detach"), scene.attach("stays", "Detach"));
        let (cluster, vm, disk) = (scene.cluster.clone(), scene.vm.clone(), taken.clone());
        scene.sim.inject(Fault::hook(move |_| cluster.detach_disk(&vm, &disk).unwrap()).writes().once());
        let (cluster, vm) = (scene.cluster.clone(), scene.vm.clone());
        scene.sim.inject(
            Fault::hook(move |_| drop(cluster.attach_disk(&vm, "late").unwrap())).method("DELETE").once(),
        );
        scene.finish().await;

        for disk in [taken, stays, scene.cluster.compute_id("disks", "late")] {
            assert!(scene.has(&disk), "{sort:?} lost {disk}");
        }
        let accepted = scene.sim.calls().into_iter().filter(|call| call.is_write() && call.status < 300);
        assert!(accepted.filter_map(|call| call.body).all(|body| !body.to_string().contains("taken")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_operation_is_waited_for_and_can_still_be_cancelled() {
    let scene = Scene::new(Sort::Standalone);
    scene.attach("data", "Detach");
    scene.facts.borrow_mut().remaining = None;
    assert_eq!(scene.run_for(HOUR).await.step, Step::Draining);
    scene.facts.borrow_mut().remaining = Some(Remaining::default());
    scene.sim.start_operation(&scene.vm.vm_id, Duration::from_secs(300)).unwrap();
    let status = scene.run_for(Duration::from_secs(290)).await;
    assert_eq!(
        (&*status.reason, status.step.can_be_cancelled(), scene.sim.writes()),
        ("MachineBusy", true, 0)
    );
    scene.finish().await;
}

#[tokio::test(start_paused = true)]
async fn kubernetes_gets_its_time_to_detach_and_no_more() {
    let scene = Scene::new(Sort::Flexible);
    attach_volume(&scene);
    scene.facts.borrow_mut().has_load_balancers = true;

    assert_eq!(scene.run_for(Duration::from_secs(29)).await.reason, "FlowsDraining");
    let status = scene.run_for(Duration::from_secs(119)).await;
    assert!(status.step == Step::WaitingForVolumes && status.message.contains("pv-data"), "{status:?}");
    assert_eq!(scene.sim.writes(), 0);
    scene.finish().await;
    assert_eq!(scene.facts.borrow().attachments, []);
}

#[tokio::test(start_paused = true)]
async fn force_is_the_last_resort() {
    for sort in SORTS {
        let scene = Scene::new(sort);
        let disk = scene.attach("data", "Detach");
        scene.sim.stick_disk(&disk, Some(Detach::NeedsForce));
        scene.finish().await;
        assert!(scene.has(&disk) && scene.saw("ForceDetaching") && scene.saw("DiskDetachFailed"));
        assert!(
            first_write(&scene, |write| write.contains("ForceDetach")).unwrap()
                > scene.settings.force_detach_after
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_disk_is_not_forced_for_an_earlier_ones_failure() {
    let scene = Scene::new(Sort::Standalone);
    scene.sim.stick_disk(&scene.attach("first", "Detach"), Some(Detach::NeedsForce));
    let (sim, cluster, vm) = (scene.sim.clone(), scene.cluster.clone(), scene.vm.clone());
    let attach =
        move |_: &_| sim.stick_disk(&cluster.attach_disk(&vm, "late").unwrap(), Some(Detach::NeedsForce));
    scene.sim.inject(Fault::hook(attach).method("DELETE").once());
    scene.finish().await;
    let first_try = first_write(&scene, |write| write.contains("\"late\"")).unwrap();
    let forced = first_write(&scene, |write| write.contains("\"late\"") && write.contains("ForceDetach"));
    assert!(forced.unwrap() >= first_try + scene.settings.force_detach_after);
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_never_detaches_holds_unless_it_is_sure_to_survive() {
    for (sort, option, is_safe) in [
        (Sort::Standalone, "Detach", true),
        (Sort::Flexible, "Detach", true),
        (Sort::Standalone, "Delete", false),
        (Sort::Uniform, "Detach", false),
    ] {
        let scene = Scene::new(sort);
        scene.sim.configure(|settings| settings.hang_deletion_with_disks = false);
        let disk = scene.attach("precious", option);
        scene.sim.stick_disk(&disk, Some(Detach::Never));
        let status = scene.run_for(HOUR).await;
        if is_safe {
            let deleted = first_write(&scene, |write| write.starts_with("DELETE")).unwrap();
            assert!(deleted > scene.settings.force_detach_after * 2 && scene.saw("ForceDetaching"));
        } else {
            assert_eq!((status.step, &*status.reason), (Step::DetachingDisks, "DiskWouldBeLost"), "{sort:?}");
            assert!(status.message.contains("precious") && scene.has(&scene.vm.vm_id));
            assert!(scene.sim.calls().iter().all(|call| call.status != 429), "the retries are too eager");
            scene.sim.stick_disk(&disk, None);
        }
        scene.finish().await;
        assert!(scene.has(&disk), "{sort:?} with {option}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_vm_that_refuses_every_update_is_judged_by_its_disks() {
    for (option, step) in [("Detach", Step::Done), ("Delete", Step::DetachingDisks)] {
        let scene = Scene::new(Sort::AvailabilitySet);
        scene.sim.configure(|settings| settings.hang_deletion_with_disks = false);
        let disk = scene.attach("data", option);
        scene.sim.set_provisioning_state(&scene.vm.vm_id, "Failed").unwrap();
        let refusal = ArmError::new(409, "OperationNotAllowed", "The VM is in a failed state.");
        scene.sim.inject(Fault::error(refusal).method("PATCH"));
        assert_eq!(scene.run_for(HOUR).await.step, step);
        assert!(scene.has(&disk));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deletion_that_hangs_is_reported() {
    let scene = Scene::new(Sort::Standalone);
    scene.sim.stick_disk(&scene.attach("data", "Detach"), Some(Detach::Never));
    let status = scene.run_for(HOUR).await;
    assert_eq!(
        (status.step, &*status.reason, status.blocked),
        (Step::DeletingMachine, "DeletionOverdue", true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_disk_of_the_machines_own_stays_if_a_volume_names_it() {
    let scene = Scene::new(Sort::Standalone);
    scene.sim.configure(|settings| settings.casing = Casing::UpperNames);
    let (adopted, scratch) = (scene.create_disk("adopted", "Delete"), scene.create_disk("scratch", "Delete"));
    scene.facts.borrow_mut().volumes.push(volume(&adopted));
    scene.finish().await;
    assert!(scene.has(&adopted) && !scene.has(&scratch));
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_its_owner_saves_during_the_drain_stays() {
    for also_deletes_the_vm in [false, true] {
        let scene = Scene::new(Sort::Standalone);
        let (unmarked, detached) =
            (scene.create_disk("unmarked", "Delete"), scene.create_disk("detached", "Delete"));
        scene.ask(|spec| spec.force = true);
        scene.facts.borrow_mut().remaining = None;
        assert_eq!(scene.run_for(TICK * 5).await.machine.unwrap().leftovers.len(), 4);
        scene.cluster.detach_disk(&scene.vm, &detached).unwrap();
        scene.edit_disks(|disks| disks[0]["deleteOption"] = "Detach".into());
        if also_deletes_the_vm {
            scene.sim.remove(&scene.vm.vm_id);
        }
        scene.facts.borrow_mut().remaining = Some(Remaining::default());
        scene.finish().await;
        assert!(scene.has(&unmarked) && scene.has(&detached) && !scene.has(&scene.os_disk()));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_kubelet_that_is_long_silent_is_not_waited_for_to_unmount() {
    for (ready, step) in [("False", Step::WaitingForVolumes), ("Unknown", Step::DetachingDisks)] {
        let scene = Scene::new(Sort::Uniform);
        attach_volume(&scene);
        scene.register(&scene.vm, |node| set_ready(node, ready, clock(&scene.sim) - HOUR));
        assert_eq!(scene.run_for(TICK * 5).await.step, step);
    }
}

#[tokio::test(start_paused = true)]
async fn a_locked_nic_stops_nothing_else_and_is_named() {
    let scene = Scene::new(Sort::Standalone);
    scene.sim.lock(&scene.vm.nic_id, Lock::CanNotDelete);
    let status = scene.run_for(HOUR).await;
    assert_eq!((status.step, &*status.reason), (Step::CleaningUp, "ScopeLocked"));
    assert!(status.message.contains("solo-nic") && !scene.has(&scene.os_disk()) && !scene.has_node());
    scene.sim.unlock(&scene.vm.nic_id);
    scene.finish().await;
    assert!(!scene.has(&scene.vm.nic_id));
}

#[tokio::test(start_paused = true)]
async fn a_nic_that_stays_reserved_for_its_vm_is_waited_for() {
    let scene = Scene::new(Sort::Standalone);
    scene.sim.configure(|settings| settings.unverified.nics_stay_reserved = true);
    scene.finish().await;
    assert!(scene.saw("NicReservedForAnotherVm") && !scene.has(&scene.vm.nic_id));
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_still_shows_its_deleted_instance_is_not_forgotten() {
    let scene = Scene::new(Sort::Uniform);
    let scratch = scene.create_disk("scratch", "Delete").parse().unwrap();
    // A disk calls its instance `<set>_<number>`.
    let held = connect(&scene.sim).await.part(&scratch).await.unwrap().unwrap();
    scene.run_until(|status| status.step == Step::DetachingDisks).await;

    let id = lazuli_machines::MachineId::from_provider_id(&scene.vm.provider_id).unwrap();
    let sight = Ok(Sight { id, machine: None, parts: vec![held.clone()] });
    let azure = Azure { sight: Some(&sight), failure: None };
    let (_, action) = plan(&scene.facts().unwrap(), azure, &scene.settings);
    assert!(matches!(&action, Action::CleanUp { parts, .. } if *parts == [held]), "{action:?}");
}
