//! What a real API server cannot be made to do, or would take minutes, on a paused clock.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use clap::Parser;
use futures::future::join_all;
use http::{HeaderMap, Request, Response, header, request::Parts};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, client::Body};
use lazuli_error::Kind;
use lazuli_runtime::{
    Locker, Mirror, Watch,
    access::{Action, Gate, Refusal},
    flags::AccessFlags,
};
use lazuli_testbed::{Result, bail};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_secs(60);

/// A client whose requests `answer` gives a body of status 200, or leaves hanging with `None`.
fn scripted(answer: impl Fn(&Parts, Value) -> Option<String> + Send + Sync + 'static) -> Client {
    let answer = Arc::new(answer);
    let service = tower::service_fn(move |request: Request<Body>| {
        let answer = answer.clone();
        async move {
            let (head, body) = request.into_parts();
            let sent = serde_json::from_slice(&body.collect_bytes().await?).unwrap_or_default();
            match answer(&head, sent) {
                Some(text) => Ok::<_, kube::Error>(Response::new(Body::from(text.into_bytes()))),
                None => std::future::pending().await,
            }
        }
    });
    Client::new(service, "default")
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_fails_as_it_opens_is_reported_and_does_not_flood_the_server_with_lists() {
    let error = json!({ "type": "ERROR", "object": { "code": 500, "message": "storage is away" } });
    for (events, cause) in [(String::new(), "ended at once"), (format!("{error}\n"), "storage is away")] {
        let lists = Arc::new(Mutex::new(0));
        let counted = lists.clone();
        let client = scripted(move |head, _| {
            if head.uri.query()?.contains("watch=true") {
                return Some(events.clone());
            }
            *counted.lock().unwrap() += 1;
            Some(json!({ "metadata": { "resourceVersion": "1" }, "items": [] }).to_string())
        });
        let mirror = Mirror::start(Api::<ConfigMap>::all(client), Watch::all(), |map| map.data);
        sleep(MINUTE).await;
        let lists = *lists.lock().unwrap();
        assert!((10..35).contains(&lists), "{lists} lists");
        assert!(mirror.status().unwrap_err().message().contains(cause));
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_list_meets_a_limit_and_shows_nothing() {
    for items in [1, 1000] {
        let page =
            json!({ "metadata": { "continue": "more" }, "items": vec![json!({ "metadata": {} }); items] })
                .to_string();
        let api = Api::<ConfigMap>::all(scripted(move |_, _| Some(page.clone())));
        let seen = Arc::new(Mutex::new(0));
        let counted = seen.clone();
        let mirror = Mirror::start(api, Watch::all(), move |_| {
            *counted.lock().unwrap() += 1;
            Some(())
        });
        assert_eq!(mirror.answered().await.unwrap_err().code(), Some("ListTooLong"));
        assert_eq!((*seen.lock().unwrap(), mirror.list().len()), ((20_000 * items).min(1_000_000), 0));
    }
}

#[tokio::test(start_paused = true)]
async fn the_locker_is_renewed_for_as_long_as_a_write_lasts() -> Result {
    let stored = Arc::new(Mutex::new((json!({ "metadata": { "resourceVersion": "1" } }), Instant::now())));
    let server = stored.clone();
    let locker = Locker::start(
        scripted(move |head, sent| {
            let mut stored = server.lock().unwrap();
            if head.method == "PUT" {
                *stored = (sent, Instant::now());
            }
            Some(stored.0.to_string())
        }),
        "test",
    );
    let hold = locker.hold().await?;
    for _ in 0..30 {
        sleep(MINUTE).await;
        let (lease, written) = &*stored.lock().unwrap();
        assert!(
            lease["spec"]["holderIdentity"] == "cloud-controller-manager" && written.elapsed() < 2 * MINUTE
        );
    }
    drop(hold);
    let is_free = || stored.lock().unwrap().0["spec"]["holderIdentity"] == "";
    sleep(MINUTE).await;
    assert!(is_free());

    locker.hold().await?.abandon();
    drop(locker.hold().await?);
    locker.release().await?;
    sleep(14 * MINUTE).await;
    assert!(!is_free(), "an abandoned write may still be running");
    sleep(2 * MINUTE).await;
    assert!(is_free());
    Ok(())
}

/// A gate whose server knows the token `known`, allows nothing, and never answers about another token.
fn gate() -> Result<Gate> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        access: AccessFlags,
    }
    let client = scripted(|_, mut review| {
        review["status"] = match review["spec"]["token"].as_str() {
            Some("known") => json!({ "authenticated": true, "user": { "username": "someone" } }),
            Some(_) => return None,
            None => json!({ "allowed": false, "reason": "no rule" }),
        };
        Some(review.to_string())
    });
    Ok(Gate::new(&Flags::try_parse_from(["test"])?.access, client)?)
}

fn bearing(token: &str) -> HeaderMap {
    HeaderMap::from_iter([(header::AUTHORIZATION, format!("Bearer {token}").try_into().unwrap())])
}

#[tokio::test(start_paused = true)]
async fn waiting_reviews_are_capped_and_a_known_caller_passes_them() -> Result {
    let gate = gate()?;
    let failure = async |token: String| match gate.authenticate(None, &bearing(&token)).await {
        Err(Refusal::Undecided(error)) => Some(error.kind()),
        Err(refusal) => panic!("{refusal:?}"),
        Ok(_) => None,
    };
    assert_eq!(failure("known".into()).await, None);
    sleep(MINUTE).await;

    let flood = join_all((0..2048).map(|number| failure(number.to_string())));
    let (flood, latecomers) = tokio::join!(flood, async {
        sleep(Duration::from_secs(1)).await;
        [failure("one more".into()).await, failure("known".into()).await]
    });
    assert_eq!(latecomers, [Some(Kind::Throttled), None]);
    assert!(flood.iter().all(|kind| *kind == Some(Kind::Transient)));
    Ok(())
}

#[tokio::test]
async fn what_a_refused_caller_asked_for_is_not_kept() -> Result {
    let (gate, path) = (gate()?, "/long".repeat(10_000));
    let caller = gate.authenticate(None, &bearing("known")).await.unwrap();
    let Err(Refusal::Forbidden(status)) =
        gate.authorize(&caller, Action::Path { verb: "get", path: &path }).await
    else {
        bail!("it was not forbidden");
    };
    assert!(status.message.ends_with(&format!("{path:?}: no rule")) && Arc::strong_count(&status) == 1);
    Ok(())
}

proptest::proptest! {
    #[test]
    fn no_header_panics_or_impersonates_without_the_right(
        headers in proptest::collection::vec(
            ("impersonate-(user|group|uid|extra-[%a0-9]{0,4})", r"(system:serviceaccount:|[:% ]|[!-~é]){1,5}"),
            1..4,
        ),
        token in "(Bearer |bearer|known|[ é]){0,3}",
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        for token in [token.as_str(), "Bearer known"] {
            let all = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).chain([("authorization", token)]);
            let all = all.map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap())).collect();
            let verdict = runtime.block_on(async { gate().unwrap().authenticate(None, &all).await });
            assert!(verdict.is_err_and(|refusal| refusal.status().code >= 400));
        }
    }
}
