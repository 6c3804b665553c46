//! Sound answers in which one value has been replaced. None may panic, or pass for proof of absence.

use lazuli_azure::{CloudConfig, Environment, Imds, Options, Precondition};
use lazuli_error::{Kind, Result};
use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};

use crate::script::{ARM, Answer, Script, balancer, vm};

pub(crate) fn paused<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

/// The JSON pointer of each value in a tree.
fn places(tree: &Value, at: String) -> Vec<String> {
    let children: Vec<_> = match tree {
        Value::Object(fields) => fields.iter().map(|(name, child)| (name.clone(), child)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect()
        }
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(step, child)| places(child, format!("{at}/{step}")));
    below.chain([at.clone()]).collect()
}

fn damaged(sound: Value) -> impl Strategy<Value = Value> {
    let odd = prop_oneof![
        prop::sample::select(vec![
            json!(null),
            json!([]),
            json!({}),
            json!([[]]),
            json!(true),
            json!(-1),
            json!(1e300),
            json!(u64::MAX)
        ]),
        r#"([0-9]{1,20}|[\[\]:/*"\\ \n]|\PC){0,6}"#.prop_map(Value::from),
    ];
    (any::<Index>(), odd).prop_map(move |(place, odd)| {
        let mut tree = sound.clone();
        *tree.pointer_mut(place.get::<String>(&places(&sound, String::new()))).unwrap() = odd;
        tree
    })
}

fn metadata() -> Value {
    let address =
        json!({"privateIpAddress": "10.0.0.4", "publicIpAddress": "", "frontendIpAddress": "[fd00::1]"});
    json!({
        "compute": {"resourceId": vm("a"), "name": "a", "location": "l", "vmSize": "s", "tagsList": [{"name": "a", "value": "b"}]},
        "network": {"interface": [{"ipv4": {"ipAddress": [address]}}]},
        "loadbalancer": {"publicIpAddresses": [address]},
        "DocumentIncarnation": 1,
        "Events": [{"EventId": "e", "EventType": "Reboot", "Resources": ["a"], "EventStatus": "Scheduled", "NotBefore": ""}],
    })
}

/// How many of the metadata service's three answers can be read from this body.
async fn read_metadata(body: Value) -> usize {
    let imds = Imds::new("http://imds.test", Some(Script::of([Answer::new(200, body)]))).unwrap();
    readable([
        imds.instance().await.map(drop),
        imds.load_balancer().await.map(drop),
        imds.scheduled_events().await.map(drop),
    ])
}

fn resources() -> Value {
    json!({
        "id": balancer(), "etag": "W/\"1\"", "properties": {"provisioningState": "Succeeded"}, "status": "Succeeded",
        "value": [{"id": balancer(), "actions": ["*/*"], "notActions": ["a*b*"]}], "nextLink": null,
        "resourceTypes": [{"resourceType": "virtualMachines", "zoneMappings": [{"location": "l", "zones": ["1"]}]}],
    })
}

/// The same for a resource, a list, zones, permissions and an operation.
async fn read_resources(body: Value) -> usize {
    let script = Script::new(move |seen| match seen.method() {
        "PUT" => Answer::new(201, &body)
            .with("azure-asyncoperation", format!("{ARM}/operation"))
            .with("retry-after", 600),
        _ => Answer::new(200, &body).with("retry-after", 600),
    });
    let (arm, id) = (script.arm().await, balancer());
    readable([
        arm.get(&id).await.map(|found| assert!(found.unwrap().to_value().is_ok())),
        arm.list(&id, "probes", &[], Ok).await.map(|found| assert!(found.is_some())),
        arm.zones("s", "l").await.map(drop),
        arm.permissions(&id).await.map(|roles| assert_eq!(roles.allow("a/b"), roles.allow("A/B"))),
        arm.put(&vm("a"), &json!({}), Precondition::None).await,
    ])
}

fn readable<const N: usize>(outcomes: [Result<()>; N]) -> usize {
    let is_read = |outcome: &&Result<()>| {
        outcome.as_ref().inspect_err(|error| assert_eq!(error.kind(), Kind::Transient, "{error}")).is_ok()
    };
    outcomes.iter().filter(is_read).count()
}

#[test]
fn the_undamaged_answers_are_read() {
    assert_eq!((paused(read_metadata(metadata())), paused(read_resources(resources()))), (3, 5));
}

proptest! {
    #[test]
    fn an_answer_of_the_metadata_service_is_read_or_unknown(body in damaged(metadata())) {
        paused(read_metadata(body));
    }

    #[test]
    fn an_answer_of_resource_manager_is_read_or_unknown(body in damaged(resources())) {
        paused(read_resources(body));
    }

    #[test]
    fn an_error_of_any_shape_stays_an_error(
        status in 300..600_u16,
        body in damaged(json!({"error": {"code": "RetryableError", "message": "m", "details": [{"code": "TooManyRequests", "target": "t"}]}})),
    ) {
        let read = async { Script::of([Answer::new(status, body)]).arm().await.get(&balancer()).await };
        prop_assert!(paused(read).is_err());
    }

    #[test]
    fn a_token_is_used_or_refused_and_never_shown(
        status in prop::sample::select(vec![200, 200, 400, 404, 429, 500]),
        is_managed in any::<bool>(),
        body in damaged(json!({"access_token": "hunter3", "expires_in": 3599, "expires_on": "4000000000", "error": "e", "error_description": "d"})),
    ) {
        let outcome = paused(async {
            let script = Script::with_sign_in(move |seen| if seen.url().contains("/oauth2/") { Answer::new(status, &body) } else { Answer::resource("Succeeded") });
            let arm = script.arm_with(json!({"useManagedIdentityExtension": is_managed}), Options::default()).await;
            arm.get(&balancer()).await.map(|found| found.is_some())
        });
        let shown = format!("{outcome:?}");
        prop_assert!(outcome != Ok(false) && (status == 200 || outcome.is_err()) && !shown.contains("hunter3"), "{shown}");
    }

    #[test]
    fn a_list_of_load_balancers_is_read_or_its_key_is_named(
        list in damaged(json!([{"name": "a", "primaryVMSet": "a", "allowServicePlacement": true, "nodeSelector": {
            "matchLabels": {"a": "b"}, "matchExpressions": [{"key": "k", "operator": "In", "values": ["v"]}],
        }}])),
    ) {
        let key = "multipleStandardLoadBalancerConfigurations";
        let file = json!({"loadBalancerBackendPoolConfigurationType": "nodeIP", key: list});
        if let Err(error) = CloudConfig::parse(file.to_string().as_bytes(), &Environment::default()) {
            prop_assert!(error.message().starts_with(key), "{error}");
        }
    }
}
