//! Clients for the Kubernetes API server.

mod account;
mod flags;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{HeaderValue, Request, Response, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use kube::{
    Client, Config,
    client::{AuthError, Body},
};
use lazuli_error::{Error, Kind, Result};
use tokio::time::{sleep, timeout};
use tower::BoxError;

use self::account::Account;
pub use self::flags::{KubeFlags, ServiceAccountFlags};
use crate::{
    api_server,
    classify::{no_answer, sign_in_failure},
    pace::Bucket,
    sync::Held,
};

/// It holds a page of 250 objects of a mebibyte each.
const LARGEST_ANSWER: usize = 256 << 20;

/// Makes clients for one cluster.
///
/// A client never repeats a request by itself. A watch has 30 s to begin, and any other request 30 s to end,
/// with an answer of at most 256 MiB.
#[derive(Clone, Debug)]
pub struct Cluster {
    config: Config,
    pub(crate) program: String,
    limit: Option<Bucket>,
    deadline: Duration,
}

impl Cluster {
    /// `program` becomes the user agent, from which the server takes the name of the field manager.
    pub fn new(mut config: Config, program: &str) -> Self {
        let agent = HeaderValue::try_from(format!("{program}/lazuli-{}", env!("CARGO_PKG_VERSION")));
        config.headers.extend(agent.map(|agent| (header::USER_AGENT, agent)));
        config.default_retry = false;
        Self { config, program: program.into(), limit: None, deadline: Duration::from_secs(30) }
    }

    /// The same cluster, with another deadline for each request.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// A client with its own connections and, under `--kube-api-qps`, its own budget.
    pub fn client(&self) -> Result<Client> {
        self.build(None)
    }

    fn build(&self, account: Option<Account>) -> Result<Client> {
        let (client, namespace) = (plain_client(self.config.clone())?, self.config.default_namespace.clone());
        let limit = self.limit.clone().map(Mutex::new);
        let channel = Arc::new(Channel { client, limit, account, deadline: self.deadline });
        Ok(Client::new(tower::service_fn(move |request| channel.clone().send(request)), namespace))
    }
}

fn plain_client(config: Config) -> Result<Client> {
    Client::try_from(config).map_err(|error| match error {
        kube::Error::Auth(cause @ (AuthError::AuthExecParse(_) | AuthError::AuthExecRun { .. })) => {
            sign_in_failure(&cause)
        }
        error => Error::invalid("--kubeconfig", error),
    })
}

struct Channel {
    client: Client,
    limit: Option<Mutex<Bucket>>,
    account: Option<Account>,
    deadline: Duration,
}

impl Channel {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_watch = query.clone().any(|pair| pair == "watch=true");
        let feeds_a_cache = is_watch || query.any(|pair| pair.starts_with("limit="));
        if let Some(limit) = self.limit.as_ref().filter(|_| !is_watch) {
            let wait = limit.lock().held().reserve();
            sleep(wait).await;
        }
        let exchange = async {
            let response = match self.account.as_ref().filter(|_| !feeds_a_cache) {
                Some(account) => account.send(request).await?,
                None => self.client.send(request).await?,
            };
            if is_watch {
                return Ok(response);
            }
            let (head, body) = response.into_parts();
            match Limited::new(body, LARGEST_ANSWER).collect().await {
                Err(error) if error.is::<LengthLimitError>() => {
                    let message = format!("the answer is over the limit of {} MiB", LARGEST_ANSWER >> 20);
                    Err(Error::new(Kind::Blocked, api_server(), message).with_code("AnswerTooLarge").into())
                }
                body => Ok(Response::from_parts(head, body?.to_bytes().into())),
            }
        };
        timeout(self.deadline, exchange).await.map_err(|_| no_answer(self.deadline))?
    }
}
