use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ConfigMap, Event, Node, ServiceAccount};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use lazuli_error::{Kind, Subject};
use lazuli_runtime::{Cluster, Events, KubeResultExt, Mirror, Watch, api_server, node_reference, subject_of};
use lazuli_testbed::{ControlPlane, PATIENCE, Result, Signal, ensure, eventually, node};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::{parse, watching::config_map};

#[tokio::test]
async fn answers_are_classified_by_what_they_are_about() -> Result {
    let mut cluster = ControlPlane::start().await?;
    let maps = |namespace| Api::<ConfigMap>::namespaced(cluster.client(), namespace);
    let map = subject_of::<ConfigMap>(Some("default"), "a");
    assert_eq!(maps("default").get("a").await.if_present("get", &map)?, None);

    let homeless = maps("nowhere").create(&Default::default(), &config_map("nowhere", "nowhere", "")).await;
    let error =
        homeless.if_present("create", &subject_of::<ConfigMap>(Some("nowhere"), "nowhere")).unwrap_err();
    assert_eq!(
        (error.kind(), error.subject()),
        (Kind::Absent, &Subject::object("Namespace", None, "nowhere"))
    );

    for (group, version) in [("example.com", "v1"), ("", "v1")] {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, "Widget"));
        let widget = Api::<DynamicObject>::all_with(cluster.client(), &resource).get("a").await;
        let error = widget.if_present("get", &Subject::object("Widget", None, "a")).unwrap_err();
        assert_eq!(error.code(), Some("ApiNotServed"), "{error}");
    }

    let create =
        async |name| maps("default").create(&Default::default(), &config_map("default", name, "")).await;
    create("a").await?;
    assert_eq!(create("a").await.about("create", &map).unwrap_err().kind(), Kind::Conflict);
    assert_eq!(create("A!").await.about("create", &map).unwrap_err().kind(), Kind::Invalid);

    let nobody = cluster.service_account("default", "nobody", &[]).await?;
    let refused = Api::<ConfigMap>::namespaced(nobody.client(), "default").get("a").await;
    let error = refused.if_present("get", &map).unwrap_err();
    assert!(error.kind() == Kind::Denied && error.message().contains(r#"cannot get resource "configmaps""#));

    let flags = parse(&format!("--kubeconfig={}", cluster.kubeconfig().display()))?;
    let hasty = flags.kube.connect("test").await?.with_deadline(Duration::from_millis(300)).client()?;
    let hasty = Api::<ConfigMap>::namespaced(hasty, "default");
    cluster.api_server().unwrap().signal(Signal::STOP)?;
    let hung = hasty.get("a").await.if_present("get", &map).unwrap_err();
    assert!(hung.message().contains("did not answer within 300ms"), "{hung}");
    cluster.stop_api_server();
    for error in [hung, hasty.get("a").await.if_present("get", &map).unwrap_err()] {
        assert_eq!((error.kind(), error.subject()), (Kind::Transient, &api_server()));
    }
    Ok(())
}

#[tokio::test]
async fn clients_obey_their_flags_and_events_fold_under_the_charts_rights() -> Result {
    let cluster = ControlPlane::start().await?;
    let chart = cluster.cloud_controller_manager_account().await?;
    let client = async |kubeconfig: &std::path::Path, line| -> Result<kube::Client> {
        let flags = parse(&format!("--kubeconfig={} {line}", kubeconfig.display()))?;
        Ok(flags.accounts.client(&flags.kube.connect("test").await?, "azure-cloud-provider")?)
    };
    let list = async |client: &kube::Client| {
        Api::<Node>::all(client.clone())
            .list(&Default::default())
            .await
            .about("list", &subject_of::<Node>(None, ""))
    };

    let (slow, started) =
        (client(chart.kubeconfig(), "--kube-api-qps=10 --kube-api-burst=2").await?, Instant::now());
    futures::future::try_join_all((0..7).map(|_| list(&slow))).await?;
    assert!(started.elapsed() >= Duration::from_millis(450));

    let own_account = client(cluster.kubeconfig(), "--use-service-account-credentials").await?;
    let error = list(&own_account).await.unwrap_err();
    assert!(error.message().contains("system:serviceaccount:kube-system:azure-cloud-provider"), "{error}");
    Api::<ServiceAccount>::namespaced(cluster.client(), "kube-system").get("azure-cloud-provider").await?;
    Mirror::start(Api::<Node>::all(own_account), Watch::all(), |_| Some(())).answered().await?;
    let no_issuer = client(chart.kubeconfig(), "--use-service-account-credentials").await?;
    let error = list(&no_issuer).await.unwrap_err();
    assert!(error.kind() == Kind::Denied && error.message().contains("serviceaccounts/token"), "{error}");

    let events = Events::start(chart.client(), "tester");
    let uid = cluster.create(&node("a", None, &[])).await?.metadata.uid;
    let node = node_reference("a", &uid.unwrap());
    let counts = async |reason: &str| -> Result<Vec<i32>> {
        let all = Api::<Event>::namespaced(cluster.client(), "default").list(&Default::default()).await?;
        Ok(all
            .into_iter()
            .filter(|event| event.reason.as_deref() == Some(reason))
            .flat_map(|e| e.count)
            .collect())
    };
    for round in 0..100 {
        events.warning(&node, "Flood", round);
        events.normal(&node, "Same", "again");
    }
    eventually("the first events", async || {
        ensure!(counts("Same").await? == [100] && counts("Flood").await? == [1; 25]);
        Ok(())
    })
    .await?;
    events.normal(&node, "Same", "again");
    eventually("the repeat", async || {
        ensure!(counts("Same").await? == [101]);
        Ok(())
    })
    .await?;
    assert!(cluster.kubectl(&["describe", "node", "a"]).await?.contains("again"));
    Ok(())
}

#[tokio::test]
async fn an_endless_answer_meets_a_limit() -> Result {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let config = kube::Config::new(format!("http://{}", listener.local_addr()?).parse()?);
    let cluster = Cluster::new(config, "test").with_deadline(PATIENCE);
    let server = tokio::spawn(async move {
        let (mut stream, blanks) = (listener.accept().await?.0, vec![b' '; 1 << 20]);
        stream.read_u8().await?;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        while stream.write_all(&blanks).await.is_ok() {}
        std::io::Result::Ok(())
    });
    let answer =
        Api::<Node>::all(cluster.client()?).get("a").await.about("get", &subject_of::<Node>(None, "a"));
    assert_eq!(answer.unwrap_err().code(), Some("AnswerTooLarge"));
    Ok(server.await??)
}
