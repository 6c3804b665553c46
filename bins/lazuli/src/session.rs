//! The flags that every command takes, and the connection that they describe.

use std::{
    env,
    future::pending,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_runtime::{Cluster, KubeResultExt, flags::duration};
use serde::Serialize;

use crate::{PROGRAM, terminal::Terminal};

/// How long a server that neither answers nor refuses is given before a command starts.
const FIRST_ANSWER: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(next_help_heading = "Global options", about = None, long_about = None)]
pub(crate) struct Globals {
    /// The kubeconfig file. Without it, KUBECONFIG or else ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context to use.
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,

    /// The namespace of the install, by default lazuli-system. For `plan`, that of the Services in its files.
    #[arg(long, short, global = true, value_parser = dns_label, value_name = "NAME")]
    pub(crate) namespace: Option<String>,

    /// How long to wait for the cluster and Azure to finish. Time at a prompt does not count.
    #[arg(long, global = true, default_value = "5m", value_parser = duration, value_name = "DURATION")]
    pub(crate) timeout: Duration,

    /// The form of the result.
    #[arg(long, short, global = true, value_enum, default_value_t = Format::Text, value_name = "FORMAT")]
    pub(crate) output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

fn dns_label(name: &str) -> Result<String, &'static str> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let fits = is_plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name;
    fits.then(|| name.into()).ok_or("a namespace is up to 63 lower-case letters, digits and inner dashes")
}

/// Ctrl-C, or the SIGTERM with which a pipeline or a Job is cancelled.
async fn stop_signal() {
    #[cfg(unix)]
    let terminate = async {
        use tokio::signal::unix::{SignalKind, signal};
        signal(SignalKind::terminate()).ok()?.recv().await
    };
    #[cfg(not(unix))]
    let terminate = pending();
    tokio::select! {
        Ok(()) = tokio::signal::ctrl_c() => {}
        Some(()) = terminate => {}
        // Without a handler, the signal itself ends the process.
        else => pending().await,
    }
}

/// What a command is given.
pub(crate) struct Session {
    pub(crate) globals: Globals,
    pub(crate) terminal: Terminal,
    /// Whether the command hears Ctrl-C itself.
    is_listening: AtomicBool,
}

impl Session {
    pub(crate) fn new(globals: Globals) -> Self {
        Self { globals, terminal: Terminal::new(), is_listening: AtomicBool::new(false) }
    }

    /// The namespace of the install.
    pub(crate) fn namespace(&self) -> &str {
        self.globals.namespace.as_deref().unwrap_or(lazuli_install::DEFAULT_NAMESPACE)
    }

    /// Ctrl-C, for a command that has something to put away and to tell before it ends.
    pub(crate) async fn interruption(&self) {
        self.is_listening.store(true, Ordering::Relaxed);
        stop_signal().await;
    }

    /// The Ctrl-C that ends a command where it stands: the second, if the command hears the first.
    pub(crate) async fn cancellation(&self) {
        stop_signal().await;
        if self.is_listening.load(Ordering::Relaxed) {
            stop_signal().await;
        }
    }

    /// A client for a server that has just answered. One that is away is a single error, here.
    pub(crate) async fn connect(&self) -> Result<Client> {
        let config = self.kubeconfig().await.map_err(|error| {
            let problem = match error {
                // The parser's own text quotes the file, credentials included.
                KubeconfigError::Parse(error) => match error.location() {
                    Some(at) => format!("it is not valid at line {}", at.line()),
                    None => "it is not valid".into(),
                },
                error => error.to_string(),
            };
            Error::invalid("kubeconfig", problem)
                .with_advice("Name the cluster with --kubeconfig or KUBECONFIG, and --context.")
        })?;
        let server = Subject::server(format!("the Kubernetes API server at {}", config.cluster_url));
        let cluster = Cluster::new(config, PROGRAM);
        let probe = cluster.clone().with_deadline(FIRST_ANSWER).client()?;
        probe.apiserver_version().await.about("reach", &server)?;
        cluster.client()
    }

    async fn kubeconfig(&self) -> Result<Config, KubeconfigError> {
        let options = KubeConfigOptions { context: self.globals.context.clone(), ..Default::default() };
        let listed = env::var_os("KUBECONFIG").unwrap_or_default();
        let listed: Vec<_> = env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
        let file = match (&self.globals.kubeconfig, listed.first()) {
            (Some(path), _) => Kubeconfig::read_from(path)?,
            (None, Some(first)) => {
                // As kubectl does, pass over the files that are missing, unless all are.
                let mut files = listed.iter().filter(|path| path.exists());
                let base = Kubeconfig::read_from(files.next().unwrap_or(first))?;
                files.try_fold(base, |merged, path| merged.merge(Kubeconfig::read_from(path)?))?
            }
            (None, None) => match Kubeconfig::read() {
                // A pod that has no kubeconfig uses its service account.
                Err(error @ (KubeconfigError::ReadConfig(..) | KubeconfigError::FindPath))
                    if options.context.is_none() =>
                {
                    return Config::incluster().map_err(|_| error);
                }
                read => read?,
            },
        };
        Config::from_custom_kubeconfig(file, &options).await
    }

    /// Prints a command's result on standard output: `value` under `-o json`, otherwise the lines.
    pub(crate) fn result<L: IntoIterator<Item = String>>(
        &self,
        value: &impl Serialize,
        lines: impl FnOnce() -> L,
    ) -> Result<()> {
        match self.globals.output {
            Format::Text => self.terminal.print(lines()),
            Format::Json => match serde_json::to_string_pretty(value) {
                Ok(json) => self.terminal.print_json(&json),
                Err(error) => Err(Error::caused_by(Kind::Invalid, Subject::setting("--output"), &error)),
            },
        }
    }
}

#[cfg(unix)]
#[tokio::test]
async fn what_a_credential_plugin_prints_is_never_quoted() {
    for (script, cause) in [
        ("echo Signing in; echo 'token: hunter2'", "other than an ExecCredential"),
        ("echo hunter2; echo expired >&2; exit 3", "expired"),
    ] {
        let exec = serde_json::json!({ "command": "sh", "args": ["-c", script], "interactiveMode": "Never" });
        // The plugin fails before anything is dialled.
        let mut config = Config::new("https://cluster.invalid".parse().unwrap());
        config.auth_info.exec = Some(serde_json::from_value(exec).unwrap());
        let error = Cluster::new(config, PROGRAM).client().err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
