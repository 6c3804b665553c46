//! Writes, and the three forms of operation.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::future::join_all;
use lazuli_azure::{ArmMetrics, Etag, Options, Permit, Precondition, ResourceId, WriteGate};
use lazuli_error::{Error, Kind, Result, Subject};
use prometheus_client::{encoding::text::encode, registry::Registry};
use serde_json::json;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};

use crate::script::{ARM, Answer, Script, Seen, address, balancer, vm};

async fn put(script: &Arc<Script>, id: &ResourceId) -> Result<()> {
    script.arm().await.put(id, &json!({}), Precondition::None).await
}

fn located() -> Answer {
    Answer::new(202, "").with("location", format!("{ARM}/results/1"))
}

#[tokio::test(start_paused = true)]
async fn a_finished_network_write_is_one_conditional_request() {
    let script = Script::of([Answer::resource("Succeeded").with("azure-asyncoperation", ARM)]);
    let arm = script.arm().await;
    arm.put(&balancer(), &json!({}), Precondition::Matches(Etag::new("W/\"1\""))).await.unwrap();
    arm.put(&balancer(), &json!({}), Precondition::Absent).await.unwrap();
    let [update, create] = &script.seen()[..] else { panic!() };
    assert_eq!((update.header("if-match"), create.header("if-none-match")), (Some("W/\"1\""), Some("*")));
}

#[tokio::test(start_paused = true)]
async fn polls_obey_retry_after_and_outlast_their_own_failures() {
    let script = Script::of([
        Answer::started().with("retry-after", 3),
        Answer::status("InProgress").with("retry-after", 10),
        Answer::error(500, "InternalServerError", "").with("retry-after", 2),
        Answer::error(404, "NotFound", ""),
        Answer::new(200, "<html>"),
        Answer::status("Succeeded"),
    ]);
    put(&script, &balancer()).await.unwrap();
    assert_eq!(script.times(), [0.0, 3.0, 13.0, 15.0, 20.0, 25.0]);
    assert!(script.seen()[1..].iter().all(|poll| poll.url() == "https://arm.test/operations/1?c=a%2Bb"));
}

#[tokio::test(start_paused = true)]
async fn an_endless_operation_backs_off_and_meets_its_deadline() {
    let script = Script::of([Answer::started(), Answer::status("InProgress")]);
    let error = put(&script, &vm("a")).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.code(), script.now()),
        (Kind::Transient, Some("OperationTimedOut"), 3600.0)
    );
    assert_eq!(script.times()[..5], [0.0, 1.0, 1.5, 2.25, 3.38]);
    assert!(script.seen().len() < 3600 / 4);
}

#[tokio::test(start_paused = true)]
async fn a_location_gives_the_writes_own_answer() {
    let moved = Answer::new(202, "").with("location", format!("{ARM}/results/2"));
    let script = Script::of([located(), moved, Answer::new(503, ""), Answer::new(204, "")]);
    script.arm().await.post(&vm("a"), "deallocate", None).await.unwrap();
    let paths: Vec<_> = script.seen().iter().map(|seen| seen.request.url().path().to_owned()).collect();
    assert_eq!(paths, [&format!("{}/deallocate", vm("a")), "/results/1", "/results/2", "/results/2"]);

    let script = Script::of([located(), Answer::error(400, "NicInUse", "")]);
    let error = script.arm().await.delete(&balancer(), Precondition::None).await.unwrap_err();
    assert_eq!(error.code(), Some("NicInUse"));
}

#[tokio::test(start_paused = true)]
async fn without_a_link_the_resource_itself_is_polled() {
    for (end, kind) in
        [("Succeeded", None), ("Failed", Some(Kind::Transient)), ("Canceled", Some(Kind::Conflict))]
    {
        let script = Script::of(["Updating", "Migrating", end].map(Answer::resource));
        assert_eq!(put(&script, &vm("a")).await.err().map(|error| error.kind()), kind);
        assert_eq!(script.seen().iter().map(Seen::method).collect::<Vec<_>>(), ["PUT", "GET", "GET"]);
    }
    let gone = Answer::error(404, "ResourceGroupNotFound", "Resource group 'g' could not be found.");
    let script = Script::of([Answer::new(202, ""), Answer::resource("Succeeded"), gone]);
    script.arm().await.delete(&vm("a"), Precondition::None).await.unwrap();
    assert_eq!(script.seen().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_deletion_is_not_settled_by_a_404_about_something_else() {
    let script = Script::of([Answer::error(404, "NotFound", &format!("Resource {} not found.", vm("a")))]);
    let error = script.arm().await.delete(&balancer(), Precondition::None).await.unwrap_err();
    assert_eq!(error.subject(), &vm("a").subject());
}

#[tokio::test(start_paused = true)]
async fn a_write_is_repeated_only_after_a_401_and_with_a_fresh_token() {
    let silence = Answer::resource("Succeeded").after(Duration::from_secs(9999));
    for answer in [Answer::new(500, ""), Answer::new(408, ""), Answer::new(200, "{\"cut"), silence] {
        let script = Script::of([answer]);
        assert_eq!(put(&script, &balancer()).await.unwrap_err().kind(), Kind::Transient);
        assert!(script.seen().len() == 1 && script.now() <= 70.0);
    }
    let script = Script::of([Answer::error(401, "ExpiredAuthenticationToken", "")]);
    assert_eq!(put(&script, &balancer()).await.unwrap_err().kind(), Kind::Denied);
    let [first, second] = &script.seen()[..] else { panic!() };
    assert_eq!(
        [first, second].map(|s| s.header("authorization").unwrap()),
        ["Bearer token-1", "Bearer token-2"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_foreign_link_is_never_followed() {
    for link in [
        "https://other.test/1",
        "http://arm.test/1",
        "https://arm.test:8443/1",
        "https://arm.test@other.test/",
        "//other.test",
    ] {
        let page = Answer::new(200, json!({"value": [], "nextLink": link}));
        let moved = Answer::new(202, "").with("location", link);
        let script =
            Script::of([Answer::new(202, "").with("azure-asyncoperation", link), located(), moved, page]);
        let arm = script.arm().await;
        let errors = [
            arm.delete(&balancer(), Precondition::None).await.unwrap_err(),
            arm.delete(&balancer(), Precondition::None).await.unwrap_err(),
            arm.list(&balancer(), "probes", &[], Ok).await.unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.code() == Some("ForeignLink")), "{errors:?}");
        assert!(script.seen().iter().all(|seen| seen.url().starts_with("https://arm.test/")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_lost_while_writes_queue_stops_them_and_not_reads() {
    let leading = Arc::new(AtomicBool::new(true));
    let lease = leading.clone();
    let gate: WriteGate = Arc::new(move || {
        let lost = Error::new(Kind::Transient, Subject::Caller, "the lease is lost");
        Box::pin(std::future::ready(lease.load(SeqCst).then(|| Box::new(()) as _).ok_or(lost)))
    });
    let script = Script::of([Answer::resource("Succeeded")]);
    let arm = script.arm_with(json!({}), Options { write_gate: Some(gate), ..Options::default() }).await;
    let writes = join_all((0..300).map(async |n| arm.put(&address(n), &json!({}), Precondition::None).await));
    let (outcomes, ()) = tokio::join!(writes, async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        leading.store(false, SeqCst);
    });
    assert!(script.times().iter().all(|at| *at <= 2.0));
    assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), script.seen().len());
    assert!(outcomes.iter().any(Result::is_err) && arm.get(&balancer()).await.is_ok());
}

/// A lock, whose content says whether a write under it was abandoned.
struct Locked(OwnedMutexGuard<AtomicBool>);

impl Permit for Locked {
    fn abandon(&self) {
        self.0.store(true, SeqCst);
    }
}

#[tokio::test(start_paused = true)]
async fn a_permit_is_held_until_the_operation_ends_and_told_if_nobody_waits_for_that() {
    let (minute, slow) = (Duration::from_secs(60), Answer::started().after(Duration::from_secs(65)));
    for (mut answers, is_abandoned) in [
        (vec![Answer::new(401, ""), Answer::started(), Answer::status("Succeeded")], false),
        (vec![Answer::started(), Answer::status("Failed")], false),
        (vec![Answer::new(403, "")], false),
        (vec![Answer::started(), Answer::status("InProgress")], true),
        (vec![slow], true),
    ] {
        let lock = Arc::new(Mutex::new(AtomicBool::new(false)));
        let (wanted, watched) = (lock.clone(), lock.clone());
        let gate: WriteGate = Arc::new(move || {
            let lock = wanted.clone();
            Box::pin(async { Ok(Box::new(Locked(lock.lock_owned().await)) as _) })
        });
        let script = Script::new(move |_| {
            assert!(watched.try_lock().is_err());
            if answers.len() > 1 { answers.remove(0) } else { answers[0].clone() }
        });
        let arm = script.arm_with(json!({}), Options { write_gate: Some(gate), ..Options::default() }).await;
        let outcome = timeout(minute, arm.put(&balancer(), &json!({}), Precondition::None)).await;
        assert_eq!([outcome.is_err(), lock.try_lock().unwrap().load(SeqCst)], [is_abandoned; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_tell_throttling_from_a_busy_resource_and_stay_bounded() {
    let mut registry = Registry::default();
    let options = Options { observer: Some(ArmMetrics::register(&mut registry)), ..Options::default() };
    let known =
        [Answer::error(429, "RetryableError", ""), Answer::error(429, "SubscriptionRequestsThrottled", "")];
    let script =
        Script::of(known.into_iter().chain((0..300).map(|n| Answer::error(400, &format!("Code{n}"), ""))));
    let arm = script.arm_with(json!({}), options).await;
    for _ in 0..302 {
        arm.put(&balancer(), &json!({}), Precondition::None).await.unwrap_err();
    }
    let mut text = String::new();
    encode(&mut text, &registry).unwrap();
    let labels = r#"{resource="loadBalancers",method="PUT"}"#;
    assert!(text.contains(&format!("arm_request_throttle_counter_total{labels} 1\n")), "{text}");
    assert!(text.contains(&format!("arm_request_duration_seconds_count{labels} 302\n")));
    assert!(
        text.matches("arm_request_errors_counter_total").count() <= 101
            && text.contains(r#"error_code="other""#)
    );
}
