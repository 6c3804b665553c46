//! The flags that say which cluster to call, and as whom.

use std::{path::Path, time::Duration};

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use lazuli_error::{Error, Result};

use super::{Cluster, account::Account, plain_client};
use crate::{flags, pace::Bucket};

const LARGEST_KUBECONFIG: u64 = 16 << 20;

/// How to reach Kubernetes.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubernetes", about = None, long_about = None)]
pub struct KubeFlags {
    /// A kubeconfig file. Without it, the pod's service account is used.
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<String>,

    /// The API server's address, in place of the one in the kubeconfig.
    #[arg(long, value_name = "URL")]
    master: Option<String>,

    /// Requests a second for each client. Without it there is no limit.
    #[arg(long, value_name = "RATE")]
    kube_api_qps: Option<f64>,

    /// Requests that may be sent at once under --kube-api-qps.
    #[arg(long, default_value_t = 30, value_name = "COUNT")]
    kube_api_burst: u32,

    /// Requests are always JSON, so it has no effect.
    #[arg(long, hide = true)]
    kube_api_content_type: Option<String>,

    /// Watches need no resync, so it has no effect.
    #[arg(long, hide = true, value_parser = flags::duration)]
    min_resync_period: Option<Duration>,
}

impl KubeFlags {
    /// Reads the kubeconfig or the pod's service account. It sends no request, so the server may be away.
    pub async fn connect(&self, program: &str) -> Result<Cluster> {
        let master =
            self.master.as_deref().filter(|master| !master.is_empty()).map(server_url).transpose()?;
        let mut config = match (flags::path(&self.kubeconfig), &master) {
            (Some(path), _) => read_kubeconfig(path).await?,
            (None, Some(master)) => Config::incluster().unwrap_or_else(|_| Config::new(master.clone())),
            (None, None) => Config::incluster().map_err(|error| {
                Error::invalid("--kubeconfig", format_args!("not given, and this is not a pod: {error}"))
                    .with_advice("Pass --kubeconfig, or run in a pod that has a service account token.")
            })?,
        };
        config.cluster_url = master.unwrap_or(config.cluster_url);
        let limit = match self.kube_api_qps {
            // As in Go, a rate that is not positive lifts the limit.
            None | Some(..=0.0) => None,
            Some(rate @ 0.001..) => {
                Some(Bucket::new(self.kube_api_burst, Duration::from_secs_f64(1.0 / rate)))
            }
            Some(_) => return Err(Error::invalid("--kube-api-qps", "must be at least 0.001")),
        };
        Ok(Cluster { limit, ..Cluster::new(config, program) })
    }
}

fn server_url(master: &str) -> Result<http::Uri> {
    let url = if master.contains("://") { master.to_owned() } else { format!("https://{master}") };
    url.parse().map_err(|error| Error::invalid("--master", error))
}

async fn read_kubeconfig(path: &Path) -> Result<Config> {
    let invalid =
        |problem: &str| Error::invalid("--kubeconfig", format_args!("{}: {problem}", path.display()));
    if path.metadata().is_ok_and(|file| file.len() > LARGEST_KUBECONFIG) {
        return Err(invalid("it is over the limit of 16 MiB"));
    }
    let read = async {
        Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await
    };
    read.await.map_err(|error| {
        let problem = match error {
            // The parser's own text quotes the file, credentials included.
            KubeconfigError::Parse(error) => {
                let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
                format!("it is not a valid kubeconfig{line}")
            }
            error => error.to_string(),
        };
        invalid(&problem)
    })
}

/// `--use-service-account-credentials`.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Kubernetes", about = None, long_about = None)]
pub struct ServiceAccountFlags {
    /// Run each controller as its own service account in kube-system.
    #[arg(long)]
    pub use_service_account_credentials: bool,
}

impl ServiceAccountFlags {
    /// A client for one controller. With the flag it acts as `kube-system/<account>`, which is created if it
    /// is missing; that takes `create` on `serviceaccounts` and `serviceaccounts/token`.
    ///
    /// Watches and paged lists keep the process's own credential, as Go's shared informers do. Kubernetes's
    /// built-in roles for these accounts rely on that.
    pub fn client(&self, cluster: &Cluster, account: &str) -> Result<Client> {
        if !self.use_service_account_credentials {
            return cluster.client();
        }
        let mut anonymous = cluster.config.clone();
        anonymous.auth_info = Default::default();
        cluster.build(Some(Account::new(cluster.client()?, plain_client(anonymous)?, account)))
    }
}
