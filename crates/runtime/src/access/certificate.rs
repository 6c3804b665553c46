//! Client certificates. They are checked for each request, so that expiry and a change of authority reach
//! connections that are already open.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::{authentication::v1::UserInfo, core::v1::ConfigMap};
use kube::{Api, Client};
use lazuli_error::{Error, Result, ResultExt};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio::time::Instant;

use super::{
    AccessFlags, FAILURE_LIFE, Identity, REVIEW_DEADLINE, Refusal, Verdict,
    memo::{Answer, Key, Memo, key_of_parts},
};
use crate::{
    classify::within,
    flags,
    serving::certificate::{certificates, read_pem},
    subject_of,
};

const CONFIG_MAP: &str = "extension-apiserver-authentication";

/// The chain of a client that has proved in a handshake that it has the key. Nobody has vouched for it yet.
#[derive(Debug)]
pub struct ClientCertificate {
    chain: Vec<CertificateDer<'static>>,
    pub(super) key: Key,
}

impl ClientCertificate {
    pub(crate) fn new(chain: &[CertificateDer<'static>]) -> Self {
        // The first part's length has zero bytes, which no token in a header has, so their keys differ.
        Self { key: key_of_parts(chain.iter().map(AsRef::as_ref)), chain: chain.to_vec() }
    }
}

type Verifier = Option<Arc<dyn ClientCertVerifier>>;

enum Source {
    File(PathBuf),
    Cluster(Box<Api<ConfigMap>>),
    Nobody,
}

/// Who may sign client certificates. It is read only when a client shows one.
pub(super) struct Authority {
    source: Source,
    verifier: Memo<Result<Verifier>>,
}

impl Authority {
    pub(super) fn new(flags: &AccessFlags, client: Client) -> Result<Self> {
        let source = match flags::path(&flags.client_ca_file) {
            Some(path) => from_file(path).map(|_| Source::File(path.into()))?,
            None if flags.authentication_skip_lookup => Source::Nobody,
            None => Source::Cluster(Box::new(Api::namespaced(client, "kube-system"))),
        };
        Ok(Self { source, verifier: Memo::new(2) })
    }

    pub(super) async fn verify(&self, certificate: &ClientCertificate) -> Verdict<Arc<Identity>> {
        let load = async |_| {
            let verifier = self.load().await;
            let life = if verifier.is_ok() { Duration::from_secs(5) } else { FAILURE_LIFE };
            Answer::new(verifier, Instant::now(), life, true)
        };
        let verifier = self.verifier.get(Key::default(), load).await.map_err(Refusal::Undecided)?;
        let user =
            verifier.zip(certificate.chain.split_first()).and_then(|(verifier, (leaf, intermediates))| {
                let verified = verifier.verify_client_cert(leaf, intermediates, UnixTime::now());
                verified.inspect_err(|error| tracing::debug!(%error, "refused a client certificate")).ok()?;
                user_of(leaf)
            });
        user.map(Identity::new).ok_or(Refusal::Unauthenticated)
    }

    async fn load(&self) -> Result<Verifier> {
        match &self.source {
            Source::Nobody => Ok(None),
            Source::File(path) => from_file(path),
            Source::Cluster(maps) => {
                let subject = subject_of::<ConfigMap>(maps.namespace(), CONFIG_MAP);
                let map = within(REVIEW_DEADLINE, "get", &subject, maps.get(CONFIG_MAP))
                    .await
                    .or_absent(&subject)?;
                let pem = map.and_then(|map| map.data?.remove("client-ca-file"));
                pem.map_or(Ok(None), |pem| from_pem(CONFIG_MAP, pem.as_bytes()))
            }
        }
    }
}

fn from_file(path: &Path) -> Result<Verifier> {
    from_pem("--client-ca-file", &read_pem("--client-ca-file", path)?)
}

fn from_pem(setting: &str, pem: &[u8]) -> Result<Verifier> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(setting, pem)? {
        roots.add(certificate).map_err(|error| Error::invalid(setting, error))?;
    }
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.into()).build();
    verifier.map(Some).map_err(|error| Error::invalid(setting, error))
}

/// The common name is the user, and the organisations are the groups.
fn user_of(leaf: &CertificateDer<'_>) -> Option<UserInfo> {
    let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
    let name = leaf.subject().iter_common_name().last()?.as_str().ok().filter(|name| !name.is_empty())?;
    let groups = leaf.subject().iter_organization().map(|group| group.as_str().ok());
    let groups = groups.chain([Some("system:authenticated")]).map(|group| group.map(String::from));
    Some(UserInfo {
        username: Some(name.into()),
        groups: Some(groups.collect::<Option<_>>()?),
        ..Default::default()
    })
}
