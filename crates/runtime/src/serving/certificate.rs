//! The server's certificate: from its files, which are followed, or self-signed.

use std::{
    fmt::Display,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::{Arc, RwLock},
    time::Duration,
};

use lazuli_error::{Error, Result};
use rustls::{
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::ServingFlags;
use crate::{
    flags,
    sync::{Held, Task},
};

const CERTIFICATE_FLAG: &str = "--tls-cert-file";
const KEY_FLAG: &str = "--tls-private-key-file";
/// Four times a bundle of every public authority.
const LARGEST_PEM: u64 = 1 << 20;

/// The certificate, and the task that keeps it in step with its files.
pub(super) fn start(
    flags: &ServingFlags,
    program: &str,
) -> Result<(Arc<dyn ResolvesServerCert>, Option<Task>)> {
    let files = match (flags::path(&flags.tls_cert_file), flags::path(&flags.tls_private_key_file)) {
        (Some(certificate), Some(key)) => Some(Files { certificate: certificate.into(), key: key.into() }),
        (Some(_), None) => {
            return Err(Error::invalid(KEY_FLAG, format_args!("must go with {CERTIFICATE_FLAG}")));
        }
        (None, Some(_)) => {
            return Err(Error::invalid(CERTIFICATE_FLAG, format_args!("must go with {KEY_FLAG}")));
        }
        (None, None) => {
            flags::path(&flags.cert_dir).map(|dir| Files::in_dir(dir, program, flags)).transpose()?
        }
    };
    let pem = files.as_ref().map_or_else(|| Pem::self_signed(flags), Files::read)?;
    let current = Arc::new(Current(RwLock::new(pem.parse()?)));
    let reloader = files.map(|files| Task::spawn(files.follow(pem, current.clone())));
    Ok((current, reloader))
}

pub(crate) fn read_pem(flag: &str, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST_PEM + 1).read_to_end(&mut bytes));
    if read.map_err(|error| in_file(flag, path, error))? as u64 > LARGEST_PEM {
        return Err(in_file(flag, path, "it is over the limit of 1 MiB"));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

pub(crate) fn certificates(setting: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.ok_or_else(|| Error::invalid(setting, "expected one or more whole certificates in PEM"))
}

fn in_file(flag: &str, path: &Path, problem: impl Display) -> Error {
    Error::invalid(flag, format_args!("{}: {problem}", path.display()))
}

#[derive(Clone, PartialEq)]
struct Pem {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

impl Pem {
    fn self_signed(flags: &ServingFlags) -> Result<Self> {
        let mut names = vec!["localhost".to_owned(), "127.0.0.1".into(), "::1".into()];
        names.extend(Some(flags.bind_address).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string()));
        let made = rcgen::generate_simple_self_signed(names)
            .map_err(|error| Error::invalid(CERTIFICATE_FLAG, error))?;
        Ok(Self { certificate: made.cert.pem().into(), key: made.signing_key.serialize_pem().into() })
    }

    fn parse(&self) -> Result<Arc<CertifiedKey>> {
        let chain = certificates(CERTIFICATE_FLAG, &self.certificate)?;
        // The parser's error can quote the key.
        let key = PrivateKeyDer::from_pem_slice(&self.key)
            .map_err(|_| Error::invalid(KEY_FLAG, "expected a private key in PEM, without a password"))?;
        let pair = CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider());
        pair.map(Arc::new).map_err(|error| {
            Error::invalid(KEY_FLAG, format_args!("cannot be used with {CERTIFICATE_FLAG}: {error}"))
        })
    }
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

impl Files {
    /// The pair in `--cert-dir`, which is made if neither file is there.
    fn in_dir(dir: &Path, program: &str, flags: &ServingFlags) -> Result<Self> {
        let [certificate, key] = ["crt", "key"].map(|ending| dir.join(format!("{program}.{ending}")));
        if !certificate.exists() && !key.exists() {
            let pem = Pem::self_signed(flags)?;
            let mut private = File::options();
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut private, 0o600);
            std::fs::create_dir_all(dir)
                .and_then(|()| private.write(true).create_new(true).open(&key)?.write_all(&pem.key))
                .and_then(|()| std::fs::write(&certificate, &pem.certificate))
                .map_err(|error| in_file("--cert-dir", dir, error))?;
        }
        Ok(Self { certificate, key })
    }

    fn read(&self) -> Result<Pem> {
        Ok(Pem {
            certificate: read_pem(CERTIFICATE_FLAG, &self.certificate)?,
            key: read_pem(KEY_FLAG, &self.key)?,
        })
    }

    async fn follow(self, first: Pem, current: Arc<Current>) {
        let mut last = Ok(first);
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            let found = self.read();
            if found == last {
                continue;
            }
            match found.as_ref().map_err(Error::clone).and_then(Pem::parse) {
                Ok(pair) => {
                    *current.0.write().held() = pair;
                    tracing::info!(file = %self.certificate.display(), "reloaded the serving certificate");
                }
                Err(error) => tracing::warn!(%error, "keeping the last good serving certificate"),
            }
            last = found;
        }
    }
}

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().held().clone())
    }
}
