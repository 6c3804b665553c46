use std::{sync::Arc, time::Duration};

use k8s_openapi::api::rbac::v1::PolicyRule;
use lazuli_error::{Error, Kind, Subject};
use lazuli_runtime::{Process, serving::Tuning};
use lazuli_testbed::{
    Authority, Certificate, ControlPlane, Folder, PATIENCE, Port, Result, ensure, eventually, rule,
};
use reqwest::{Client, ClientBuilder, Identity, RequestBuilder};
use rustls::{CipherSuite, SupportedProtocolVersion, version};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::parse;

struct Served {
    port: Port,
    process: Process,
}

impl Served {
    async fn start(port: Port, tuning: Tuning, line: &str) -> Result<Self> {
        let master =
            if line.contains("--kubeconfig") { String::new() } else { format!("http://{}", port.address()) };
        let flags = parse(&format!("--bind-address=127.0.0.1 --master={master} {line}"))?;
        let (cluster, process) = (flags.kube.connect("test").await?, Process::default());
        let server = flags.serving.server(port.address().port(), &cluster, &process)?.unwrap();
        let operations = server.operations().clone();
        tokio::spawn(server.serve(tuning, move || operations.clone()));
        Ok(Self { port, process })
    }

    async fn with(line: &str) -> Result<Self> {
        Self::start(Port::reserve()?, Tuning::default(), line).await
    }

    fn get(&self, client: ClientBuilder, path: &str) -> RequestBuilder {
        client.build().unwrap().get(format!("https://{}{path}", self.port.address()))
    }
}

pub(crate) fn anyone() -> ClientBuilder {
    Client::builder().no_proxy().tls_danger_accept_invalid_certs(true)
}

fn showing(certificate: &Certificate) -> ClientBuilder {
    anyone().identity(
        Identity::from_pem(format!("{}{}", certificate.pem, certificate.key_pem).as_bytes()).unwrap(),
    )
}

async fn ask(request: RequestBuilder) -> Result<(u16, String)> {
    let response = request.send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

#[tokio::test]
async fn metrics_are_authorised_and_fail_closed() -> Result {
    let mut cluster = ControlPlane::start().await?;
    let ours = cluster.cloud_controller_manager_account().await?;
    let metrics = PolicyRule {
        non_resource_urls: Some(vec!["/metrics".into(), "/metrics/v2".into()]),
        verbs: vec!["get".into()],
        ..Default::default()
    };
    let scraper = cluster.service_account("default", "scraper", &[]).await?;
    let nobody = cluster.service_account("default", "nobody", &[]).await?;
    cluster.grant(&scraper, "scraper", &[metrics]).await?;
    let line = format!(
        "--kubeconfig={} --authorization-webhook-cache-authorized-ttl=1s",
        ours.kubeconfig().display()
    );
    let served = Served::with(&line).await?;
    let admin = cluster.admin().token().to_owned();
    let scrape = |token| served.get(anyone(), "/metrics").bearer_auth(token);
    let becomes = async |token, code| {
        eventually("the answer to change", async || {
            let answer = ask(scrape(token)).await?;
            ensure!(answer.0 == code, "{answer:?}");
            Ok(answer.1)
        })
        .await
    };

    assert!(becomes(scraper.token(), 503).await?.contains("cannot create TokenReview: Denied"));
    let reviews = [
        rule("authentication.k8s.io", &["tokenreviews"], &["create"]),
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
    ];
    cluster.grant(&ours, "reviewer", &reviews).await?;
    assert!(becomes(scraper.token(), 200).await?.contains("process_resident_memory_bytes"));
    assert_eq!(ask(served.get(anyone(), "/metrics/v2").bearer_auth(scraper.token())).await?.0, 200);
    assert_eq!(ask(served.get(anyone(), "/metrics")).await?.0, 401);
    assert_eq!(ask(scrape("made-up")).await?.0, 401);
    assert_eq!(ask(scrape(nobody.token())).await?.0, 403);
    assert_eq!(ask(scrape(nobody.token()).header("Impersonate-User", scraper.user())).await?.0, 403);
    assert_eq!(ask(scrape(&admin).header("Impersonate-User", nobody.user())).await?.0, 403);

    let stranger = Authority::new()?;
    let forged = stranger.client_certificate("root", Some("system:masters"))?;
    let real = cluster.authority().client_certificate("root", Some("system:masters"))?;
    let plain = cluster.authority().client_certificate("someone", None)?;
    for (certificate, code) in [(&real, 200), (&plain, 403), (&forged, 401)] {
        assert_eq!(ask(served.get(showing(certificate), "/metrics")).await?.0, code);
    }
    assert_eq!(ask(served.get(showing(&forged), "/metrics").bearer_auth(scraper.token())).await?.0, 200);
    let other = Served::with(&format!("{line} --client-ca-file={}", stranger.path().display())).await?;
    for (certificate, code) in [(&real, 401), (&forged, 200)] {
        assert_eq!(ask(other.get(showing(certificate), "/metrics")).await?.0, code);
    }

    served.process.health.ready_when("cloud", || Err(Error::new(Kind::Denied, Subject::Caller, "tenant 42")));
    assert!(ask(served.get(anyone(), "/readyz?verbose")).await?.1.contains("[-]cloud failed: Denied\n"));
    let told = ask(served.get(anyone(), "/readyz?verbose").bearer_auth(nobody.token())).await?;
    assert!(told.0 == 500 && told.1.contains("tenant 42"));

    cluster.kubectl(&["delete", "clusterrolebinding", "scraper"]).await?;
    becomes(scraper.token(), 403).await?;
    cluster.stop_api_server();
    becomes(&admin, 503).await?;
    assert_eq!(ask(served.get(anyone(), "/healthz")).await?, (200, "ok".into()));
    Ok(())
}

#[tokio::test]
async fn a_held_port_is_waited_for_and_health_names_what_fails() -> Result {
    let port = Port::reserve()?;
    let old_pod = TcpListener::bind(port.address()).await?;
    let served =
        Served::start(port, Tuning::default(), "--authorization-always-allow-paths=/healthz,/metrics*")
            .await?;
    drop(old_pod);
    let get = |path| ask(served.get(anyone(), path));
    assert_eq!(eventually("the port", async || get("/healthz").await).await?.0, 200);

    let _stuck = served.process.health.heartbeat("stuck", Duration::ZERO);
    let _fine = served.process.health.heartbeat("fine", PATIENCE);
    assert!(get("/healthz").await?.1.contains("[+]fine ok\n[-]stuck failed: the loop has made no progress"));
    for (path, code) in [
        ("/healthz/stuck", 500),
        ("/healthz/fine", 200),
        ("/healthz/other", 404),
        ("/readyz", 401),
        ("/metrics/v2", 200),
    ] {
        assert_eq!(get(path).await?.0, code, "{path}");
    }
    Ok(())
}

#[tokio::test]
async fn silent_clients_are_displaced_or_timed_out() -> Result {
    let patient = Tuning { max_connections: 4, greeting: 2 * PATIENCE, threads: 1, ..Tuning::default() };
    let hasty = Tuning { greeting: Duration::from_secs(1), ..Tuning::default() };
    for tuning in [patient, hasty] {
        let served = Served::start(Port::reserve()?, tuning, "").await?;
        let mut silent = Vec::new();
        for _ in 0..10 {
            silent.push(TcpStream::connect(served.port.address()).await?);
        }
        eventually("an answer", async || ask(served.get(anyone(), "/healthz")).await).await?;
        assert_eq!(timeout(PATIENCE, silent[0].read(&mut [0])).await??, 0);
    }
    Ok(())
}

async fn handshake(
    served: &Served,
    trusted: &Authority,
    version: &'static SupportedProtocolVersion,
) -> Result<CipherSuite> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(trusted.der().to_vec().into())?;
    let config =
        rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config =
        config.with_protocol_versions(&[version])?.with_root_certificates(roots).with_no_client_auth();
    let stream = TcpStream::connect(served.port.address()).await?;
    let stream =
        tokio_rustls::TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, stream).await?;
    Ok(stream.get_ref().1.negotiated_cipher_suite().unwrap().suite())
}

#[tokio::test]
async fn certificates_reload_and_tls_follows_its_flags() -> Result {
    let (folder, old, new) = (Folder::new()?, Authority::new()?, Authority::new()?);
    let (first, second) = (old.server_certificate()?, new.server_certificate()?);
    let (certificate, key) = (folder.write("crt", &first.pem)?, folder.write("key", &first.key_pem)?);
    let files = format!("--tls-cert-file={} --tls-private-key-file={}", certificate.display(), key.display());

    let suites = "--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_RSA_WITH_AES_128_CBC_SHA";
    let served = Served::with(&format!("{files} {suites}")).await?;
    let suite = handshake(&served, &old, &version::TLS12).await?;
    assert_eq!(suite, CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256);
    let strict = Served::with(&format!("{files} --tls-min-version=VersionTLS13")).await?;
    assert!(handshake(&strict, &old, &version::TLS12).await.is_err());

    // As an editor on Windows saves them.
    for (name, pem) in [("crt", &second.pem), ("key", &second.key_pem)] {
        folder.write(name, format!("\u{feff}{}", pem.replace('\n', "\r\n")))?;
    }
    eventually("the new certificate", async || handshake(&strict, &new, &version::TLS13).await).await?;

    let line = format!("--cert-dir={}/made", folder.path().display());
    Served::with(&line).await?;
    let made = std::fs::read(folder.path().join("made/test.crt"))?;
    let trusting = Client::builder().no_proxy().tls_certs_only([reqwest::Certificate::from_pem(&made)?]);
    assert_eq!(ask(Served::with(&line).await?.get(trusting, "/livez")).await?.0, 200);
    Ok(())
}
