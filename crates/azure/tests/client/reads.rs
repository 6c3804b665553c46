//! Reads and lists, and the addresses that they go to.

use lazuli_azure::ResourceId;
use lazuli_error::Kind;
use serde_json::json;

use crate::script::{ARM, Answer, GROUP, Script, balancer, id, vm};

const BALANCERS: &str = "Microsoft.Network/loadBalancers";

fn page(items: usize, next: Option<usize>) -> Answer {
    let value = vec![json!({"id": balancer()}); items];
    Answer::new(
        200,
        json!({"value": value, "nextLink": next.map(|n| format!("{ARM}:443/next?$skiptoken={n}"))}),
    )
}

async fn count(answers: impl IntoIterator<Item = Answer>) -> lazuli_error::Result<Option<usize>> {
    let arm = Script::of(answers).arm().await;
    // Spawned, since callers need these futures to be `Send`.
    let list = tokio::spawn(async move { arm.list(&ResourceId::group("s", "g"), BALANCERS, &[], Ok).await });
    Ok(list.await.unwrap()?.map(|items| items.len()))
}

#[tokio::test(start_paused = true)]
async fn a_list_is_whole_absent_or_an_error() {
    let gone = Answer::error(404, "ResourceGroupNotFound", "Resource group 'g' could not be found.");
    assert_eq!(count([page(2, Some(1)), page(0, Some(2)), page(1, None)]).await, Ok(Some(3)));
    assert_eq!(count([gone.clone()]).await, Ok(None));
    for answers in [
        vec![page(2, Some(1)), gone],
        vec![page(2, Some(1)), Answer::new(500, "")],
        vec![page(2, Some(1))],
        vec![Answer::new(200, "{}")],
        vec![Answer::new(200, r#"{"value": [{}]}"#)],
    ] {
        assert_eq!(count(answers).await.unwrap_err().kind(), Kind::Transient);
    }
    for code in ["ResourceNotFound", "ParentResourceNotFound", "SubscriptionNotFound"] {
        count([Answer::error(404, code, "")]).await.unwrap_err();
    }
}

#[tokio::test(start_paused = true)]
async fn endless_lists_and_huge_answers_meet_a_limit() {
    assert_eq!(count((0..3000).map(|n| page(0, Some(n)))).await.unwrap_err().code(), Some("ListTooLong"));
    let crowded = Answer::new(200, json!({"value": vec![0; 100_001]}));
    assert_eq!(count([crowded]).await.unwrap_err().code(), Some("ListTooLong"));
    assert_eq!(
        count([Answer::new(200, " ".repeat(33 << 20))]).await.unwrap_err().code(),
        Some("AnswerTooLarge")
    );
}

#[tokio::test(start_paused = true)]
async fn each_type_has_its_path_and_api_version() {
    let script = Script::of([Answer::new(200, json!({"id": balancer(), "value": []}))]);
    let arm = script.arm().await;
    let (group, set) = (ResourceId::group("s", "g"), id("Compute/virtualMachineScaleSets/set"));
    arm.get(&group).await.unwrap();
    arm.get(&id("Compute/disks/d")).await.unwrap();
    arm.get_with(&vm("a"), &[("$filter", "a eq 'b&c+'")]).await.unwrap();
    arm.get(&group.provided(BALANCERS, "../x?y#é")).await.unwrap();
    arm.list(&set, "networkInterfaces", &[], Ok).await.unwrap();
    arm.list(&group, BALANCERS, &[], Ok).await.unwrap();
    arm.list_in_subscription("s", "Microsoft.Compute/virtualMachines", &[], Ok).await.unwrap();
    let urls: Vec<_> =
        script.seen().iter().map(|seen| seen.url().replace(ARM, "").replace(GROUP, "G")).collect();
    let wanted = [
        "G?api-version=2021-04-01",
        "G/providers/Microsoft.Compute/disks/d?api-version=2025-01-02",
        "G/providers/Microsoft.Compute/virtualMachines/a?api-version=2025-04-01&%24filter=a%20eq%20%27b%26c%2B%27",
        "G/providers/Microsoft.Network/loadBalancers/..%252Fx%253Fy%2523%C3%A9?api-version=2025-05-01",
        "G/providers/Microsoft.Compute/virtualMachineScaleSets/set/networkInterfaces?api-version=2018-10-01",
        "G/providers/Microsoft.Network/loadBalancers?api-version=2025-05-01",
        "/subscriptions/s/providers/Microsoft.Compute/virtualMachines?api-version=2025-04-01",
    ];
    assert_eq!(urls, wanted);
}

#[tokio::test(start_paused = true)]
async fn zones_are_found_by_the_regions_display_name() {
    let mappings =
        json!([{"location": "West Europe", "zones": ["3", "1"]}, {"location": "West US", "zones": []}]);
    let types =
        json!([{"resourceType": "disks"}, {"resourceType": "virtualMachines", "zoneMappings": mappings}]);
    let arm = Script::of([Answer::new(200, json!({"resourceTypes": types}))]).arm().await;
    assert_eq!(arm.zones("s", "westeurope").await.unwrap(), ["1", "3"]);
    assert!(arm.zones("s", "westus").await.unwrap().is_empty());
}
