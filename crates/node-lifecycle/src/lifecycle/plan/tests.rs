use serde_json::{Value, json};

use super::*;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
const OUT: &str = "node.kubernetes.io/out-of-service";
const BORN: Timestamp = Timestamp::UNIX_EPOCH;

/// A Node on `machine`, which is an ID from `Microsoft.Compute/` on. A taint is `key` or `key=value`.
pub(in crate::lifecycle) fn node(machine: &str, ready: &str, taints: &[&str]) -> Node {
    let taint = |text: &&str| {
        let (key, value) = text.split_once('=').map_or((*text, None), |(key, value)| (key, Some(value)));
        json!({ "key": key, "value": value, "effect": if key == OUT { "NoExecute" } else { "NoSchedule" } })
    };
    serde_json::from_value(json!({
        "metadata": { "name": machine, "uid": machine, "creationTimestamp": BORN.to_string() },
        "spec": {
            "providerID": format!("azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/{machine}"),
            "taints": taints.iter().map(taint).collect::<Value>(),
        },
        "status": { "conditions": [{ "type": "Ready", "status": ready }] },
    }))
    .unwrap()
}

/// Does what the API server does with the patch.
pub(in crate::lifecycle) fn taint(node: &mut Node, wanted: Taints) {
    let patch = wanted.patch(node);
    node.spec.as_mut().unwrap().taints = serde_json::from_value(patch["spec"]["taints"].clone()).unwrap();
    node.metadata.annotations = serde_json::from_value(patch["metadata"]["annotations"].clone()).ok();
}

/// The Node's taints after each change of its readiness and of its machine.
fn history(taints: &[&str], changes: &[(&str, Finding)]) -> Vec<Vec<String>> {
    let mut current = node("virtualMachines/vm", "Unknown", taints);
    let plan = |node: &Node, finding| Suspect::of(node)?.plan(finding, BORN, Duration::ZERO);
    let apply = |(ready, finding): &(&str, Finding)| {
        current.status = node("", ready, &[]).status;
        if let Some(Step::Taint(wanted)) = plan(&current, *finding) {
            taint(&mut current, wanted);
        }
        assert_eq!(plan(&current, *finding), None, "a second plan is empty");
        let text = |taint: &k8s_openapi::api::core::v1::Taint| match &taint.value {
            Some(value) => format!("{}={value}", taint.key),
            None => taint.key.clone(),
        };
        nodes::taints(&current).iter().map(text).collect()
    };
    changes.iter().map(apply).collect()
}

#[test]
fn taints_follow_the_power_state() {
    let findings = [Finding::GoingDown, Finding::Unclear, Finding::Off, Finding::GoingDown, Finding::On];
    let both = vec!["gpu", SHUTDOWN, OUT];
    assert_eq!(
        history(&["gpu"], &findings.map(|finding| ("Unknown", finding))),
        [vec!["gpu", SHUTDOWN], vec!["gpu", SHUTDOWN], both.clone(), both, vec!["gpu"]]
    );
}

#[test]
fn taints_of_others_outlive_a_shutdown() {
    let off_and_on = [("Unknown", Finding::Off), ("True", Finding::Unclear)];
    let (valued_out, valued_shutdown) = (format!("{OUT}=nodeshutdown"), format!("{SHUTDOWN}=planned"));
    for theirs in [OUT, &valued_out, &valued_shutdown] {
        assert_eq!(history(&[theirs], &off_and_on)[1], [theirs]);
    }
}

#[test]
fn taints_of_the_go_provider_are_taken_over() {
    let back = [("True", Finding::Unclear)];
    assert!(history(&[SHUTDOWN, OUT], &back)[0].is_empty());
    assert!(history(&[SHUTDOWN], &back)[0].is_empty());
    let administrators = format!("{OUT}=nodeshutdown");
    assert_eq!(history(&[SHUTDOWN, &administrators], &back)[0], [administrators]);
}

#[test]
fn only_a_machine_at_rest_counts_as_off() {
    let id = Suspect::of(&node("virtualMachines/vm", "False", &[])).unwrap().machine;
    let finding = |state, power| Finding::of(&Status { id: id.clone(), state, power });
    assert_eq!(finding(ProvisioningState::Succeeded, Power::Stopped), Finding::Off);
    assert_eq!(finding(ProvisioningState::Failed, Power::Deallocated), Finding::Off);
    assert_eq!(finding(ProvisioningState::InProgress, Power::Stopped), Finding::Unclear);
    assert_eq!(finding(ProvisioningState::InProgress, Power::Deallocating), Finding::GoingDown);
    assert_eq!(finding(ProvisioningState::Deleting, Power::Running), Finding::On);
    assert_eq!(finding(ProvisioningState::Deleting, Power::Unknown), Finding::Unclear);
}

#[test]
fn a_node_goes_with_its_machine_once_it_has_had_its_grace() {
    let goes = |ready, age, grace| {
        let suspect = Suspect::of(&node("virtualMachines/vm", ready, &[SHUTDOWN])).unwrap();
        let now = BORN + Duration::from_secs(age);
        suspect.plan(Finding::Gone, now, Duration::from_secs(grace)) == Some(Step::Delete)
    };
    assert!(goes("Unknown", 0, 0));
    assert!(!goes("False", 299, 0) && goes("False", 300, 0));
    assert!(!goes("Unknown", 599, 600) && goes("Unknown", 600, 600));
    assert!(!goes("True", 86_400, 0));
}

#[test]
fn ready_and_unmanaged_nodes_are_no_suspects() {
    assert_eq!(Suspect::of(&node("virtualMachines/vm", "True", &[OUT])), None);
    assert_eq!(Suspect::of(&node("disks/not-a-machine", "Unknown", &[])), None);
    let mut labelled = node("virtualMachines/vm", "Unknown", &[]);
    labelled.metadata.labels = Some([(lazuli_machines::labels::MANAGED.into(), "false".into())].into());
    assert_eq!(Suspect::of(&labelled), None);
}
