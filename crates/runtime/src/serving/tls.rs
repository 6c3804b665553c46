//! The server's TLS settings.

use std::sync::Arc;

use lazuli_error::{Error, Result};
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite,
    client::danger::HandshakeSignatureValid,
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs},
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
    version::{TLS12, TLS13},
};

use super::{ServingFlags, certificate};
use crate::sync::Task;

/// The settings, and the task that keeps the certificate in step with its files.
pub(super) fn configure(flags: &ServingFlags, program: &str) -> Result<(ServerConfig, Option<Task>)> {
    let (current, reloader) = certificate::start(flags, program)?;
    let provider = Arc::new(provider(&flags.tls_cipher_suites)?);
    let only_13 = flags.tls_min_version.as_deref() == Some("VersionTLS13");
    let versions = if only_13 { vec![&TLS13] } else { vec![&TLS13, &TLS12] };
    let mut config = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&versions)
        .map_err(|error| Error::invalid("--tls-min-version", error))?
        .with_client_cert_verifier(Arc::new(ProofOfKey(provider.signature_verification_algorithms)))
        .with_cert_resolver(current);
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok((config, reloader))
}

/// As in Go, the list chooses among the suites of TLS 1.2, and those of 1.3 are always on.
fn provider(wanted: &[String]) -> Result<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    let wanted: Vec<_> = wanted.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).collect();
    let is = |suite: &SupportedCipherSuite, name: &str| {
        let ours = suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_");
        // Go also knows the ChaCha20 suites without their hash.
        ours == name || (name.ends_with("POLY1305") && ours == format!("{name}_SHA256"))
    };
    for name in wanted.iter().filter(|name| !provider.cipher_suites.iter().any(|suite| is(suite, name))) {
        let is_weak =
            name.starts_with("TLS_RSA_WITH_") || name.contains("_CBC_SHA") || name.contains("_RC4_");
        if !is_weak {
            return Err(Error::invalid("--tls-cipher-suites", format_args!("{name} is not a cipher suite")));
        }
        tracing::warn!(suite = name, "a suite without forward secrecy or authenticated encryption stays off");
    }
    provider.cipher_suites.retain(|suite| {
        wanted.is_empty() || suite.tls13().is_some() || wanted.iter().any(|name| is(suite, name))
    });
    Ok(provider)
}

/// Checks only that a client has its certificate's key. The [`Gate`](crate::access::Gate) checks the chain,
/// so that a certificate that it does not trust gets a 401, or gives way to a token.
#[derive(Debug)]
struct ProofOfKey(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
