//! The images, from bins/Dockerfile.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};

use super::VERSION;
use crate::{
    shipped::BINARIES,
    workspace::{self, in_root},
};

pub(super) const BUILDERS: [&str; 3] = ["docker", "podman", "buildah"];

/// A program that builds images.
pub(super) struct Builder(&'static str);

impl Builder {
    /// The first that works. Docker is of no use without its daemon.
    pub(super) fn find(only: Option<&str>) -> Result<Self> {
        let works = |program: &&str| {
            let info = Command::new(program).arg("info").stdout(Stdio::null()).stderr(Stdio::null()).status();
            info.is_ok_and(|status| status.success())
        };
        let mut candidates = BUILDERS.into_iter().filter(|program| only.is_none_or(|only| only == *program));
        candidates.find(works).map(Self).context(
            "no image builder works here. Install docker, podman or buildah (`apt-get install buildah` needs no \
             daemon), or pass --no-images",
        )
    }

    /// Builds an image of each binary in `dist`, and saves it there for `docker load` or `ctr images import`.
    pub(super) fn build(&self, dist: &Path, repository: &str) -> Result<()> {
        let context = tempfile::tempdir()?;
        let context = context.path();
        fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE"), context.join("LICENSE"))?;
        fs::write(context.join("ca-certificates.crt"), mozilla_roots())?;
        for name in BINARIES {
            fs::create_dir(context.join(name))?;
            fs::copy(dist.join(name), context.join(name).join(name))?;
        }
        symlink("cloud-node-manager", context.join("cloud-node-manager/health-probe-proxy"))?;

        for name in BINARIES {
            let (image, archive) =
                (format!("{repository}/{name}:{VERSION}"), dist.join(format!("{name}.image.tar")));
            let mut build = in_root(self.0);
            workspace::run(
                build
                    .args(["build", "--file=bins/Dockerfile", "--target", name, "--tag", &image])
                    .arg(context),
            )?;
            let mut save = in_root(self.0);
            match self.0 {
                "buildah" => {
                    save.args(["push", &image, &format!("docker-archive:{}:{image}", archive.display())])
                }
                _ => save.args(["save", &image, "--output"]).arg(archive),
            };
            workspace::run(&mut save)?;
        }
        Ok(())
    }
}

/// The build machine's own bundle may hold its company's CAs, which no release should trust.
fn mozilla_roots() -> String {
    let pem = |certificate: &[u8]| {
        let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    let credit =
        "# Mozilla's CA roots, from the Common CA Database, under https://cdla.dev/permissive-2-0/\n";
    webpki_root_certs::TLS_SERVER_ROOT_CERTS
        .iter()
        .fold(credit.into(), |all, certificate| all + &pem(certificate))
}
