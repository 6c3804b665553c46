use lazuli_runtime::{Process, flags::LogFormat};
use lazuli_testbed::{Authority, Folder, Port, Result};

use crate::parse;

#[test]
fn every_shared_flag_of_the_go_provider_parses() -> Result {
    let flags = parse(
        "--kubeconfig=/k --master= --kube-api-qps=20.5 --kube-api-burst 30 --min-resync-period=12h \
         --kube-api-content-type=application/vnd.kubernetes.protobuf --use-service-account-credentials \
         --leader-elect=true --leader-elect-lease-duration=137s --leader-elect-renew-deadline=107s \
         --leader-elect-retry-period=26s --leader-elect-resource-lock=leases --leader-elect-resource-name=x \
         --leader-elect-resource-namespace=y --secure-port=10268 --bind-address=127.0.0.1 --cert-dir= \
         --tls-cert-file=/c --tls-private-key-file=/p --tls-cipher-suites=A,B --tls-min-version=VersionTLS12 \
         --http2-max-streams-per-connection=47 --authentication-kubeconfig=/k --authorization-kubeconfig=/k \
         --authorization-always-allow-paths=/healthz,/metrics --v=2 --vmodule=a=3 --profiling=false \
         --contention-profiling --logging-format=json",
    )?;
    assert!(flags.accounts.use_service_account_credentials && flags.leader.leader_elect);
    assert_eq!((flags.serving.secure_port, flags.log.logging_format), (Some(10268), LogFormat::Json));
    Ok(())
}

#[test]
fn the_syntax_is_gos() -> Result {
    for line in ["-v=4", "-v 4", "--v 4", "--v=1 -v4"] {
        assert_eq!(parse(line)?.log.verbosity, 4, "{line}");
    }
    for (line, elects) in [
        ("", true),
        ("--leader-elect=False", false),
        ("--leader_elect=0", false),
        ("--leader-elect=false --leader-elect", true),
    ] {
        assert_eq!(parse(line)?.leader.leader_elect, elects, "{line}");
    }
    assert_eq!(parse("--controllers -a_b,* --controllers=c")?.controllers, ["-a_b", "*", "c"]);
    for line in [
        "--no-such-flag",
        "--leader-elect=yes",
        "--leader-elect false",
        "--leader-elect-retry-period=2",
        "--leader-elect-retry-period=-2s",
        "--leader-elect-retry-period=",
        "--leader-elect-retry-period=+",
        "--leader-elect-retry-period=10000000000000000000s",
        "--leader-elect-resource-lock=endpoints",
    ] {
        assert_eq!(parse(line).unwrap_err().exit_code(), 2, "{line}");
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_setting_is_named_and_no_secret_is_shown() -> Result {
    let (folder, authority, port) = (Folder::new()?, Authority::new()?, Port::reserve()?);
    let broken = folder.write("kubeconfig", "users:\n- user:\n    token: hunter2\n   name: [")?;
    let huge = folder.write("huge", "#".repeat(17 << 20))?;
    let (one, other) = (authority.server_certificate()?, authority.server_certificate()?);
    let (certificate, other_key) = (one.path.display(), other.key_path.display());
    for (line, named) in [
        (format!("--kubeconfig={}", broken.display()), "--kubeconfig"),
        (
            format!("--kubeconfig={}", huge.display()),
            &*format!("--kubeconfig: {}: it is over the limit", huge.display()),
        ),
        (
            format!("--client-ca-file={}", huge.display()),
            &*format!("--client-ca-file: {}: it is over the limit", huge.display()),
        ),
        ("--kube-api-qps=NaN".into(), "--kube-api-qps"),
        (format!("--tls-cert-file={certificate}"), "--tls-private-key-file"),
        (
            format!("--tls-cert-file={certificate} --tls-private-key-file={other_key}"),
            "--tls-private-key-file",
        ),
        (format!("--tls-cert-file={other_key} --tls-private-key-file={other_key}"), "--tls-cert-file"),
        (format!("--client-ca-file={other_key}"), "--client-ca-file"),
        ("--tls-cipher-suites=TLS_TYPO".into(), "--tls-cipher-suites"),
        ("--leader-elect-lease-duration=10s".into(), "--leader-elect-lease-duration"),
        ("--leader-elect-retry-period=9s".into(), "--leader-elect-retry-period"),
    ] {
        let flags = parse(&format!("--bind-address=127.0.0.1 --master=http://{} {line}", port.address()))?;
        let start = async {
            let (cluster, process) = (flags.kube.connect("test").await?, Process::default());
            flags.serving.server(port.address().port(), &cluster, &process)?;
            flags.leader.lead("test", cluster.client()?, &process, async |_| Ok(())).await
        };
        let error = start.await.unwrap_err();
        assert!(
            error.message().starts_with(named) && !error.message().contains("hunter2"),
            "{line}: {error}"
        );
        assert_eq!(error.exit_code(), 2);
    }
    Ok(())
}

proptest::proptest! {
    #[test]
    fn any_command_line_parses_or_is_a_usage_error(
        line in r"(-{0,3}(v|leader[-_]elect(-retry-period)?|secure-port|kube-api-qps|\PC{0,3})[= ]?(true|-?[0-9.]{1,30}[hms]?|\PC{0,3}) ){0,4}",
    ) {
        if let Err(error) = parse(&line) {
            assert!(error.exit_code() == 2 || !error.use_stderr(), "{error}");
        }
    }

    #[test]
    fn any_duration_parses_or_is_explained(text in r"[-+]?([0-9]{0,30}(\.[0-9]{0,30})?(ns|us|µs|ms|s|m|h|\PC)){0,3}") {
        match lazuli_runtime::flags::duration(&text) {
            Ok(duration) => assert!(std::time::Instant::now().checked_add(duration).is_some()),
            Err(why) => assert!(why.contains("duration"), "{why}"),
        }
    }
}
