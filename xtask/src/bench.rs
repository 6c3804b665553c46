//! `cargo xtask bench`.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::{
    shipped, tools,
    workspace::{self, Workspace},
};

#[derive(Args)]
pub(crate) struct Options {
    /// What to measure [default: all]
    subjects: Vec<Subject>,
    /// Another cloud-controller-manager, to run through the same work as ours
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// Arguments for the subject, such as `--case burst,restart`; `--help` lists them
    #[arg(last = true, requires = "subjects")]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Subject {
    /// cloud-controller-manager and the other programs that talk to Azure
    Manager,
    /// service-proxy, the kube-apiserver's proxy and nginx
    Proxy,
    /// The memory of cloud-node-manager
    NodeManager,
    /// How soon node-retirer evicts
    Retirement,
}

impl Subject {
    /// Our binaries that it measures, and the programs that it needs installed.
    fn needs(self) -> (&'static [&'static str], &'static [&'static str]) {
        match self {
            Self::Manager => {
                (&["cloud-controller-manager", "cloud-node-manager", "node-retirer", "lazuli"], &["time"])
            }
            Self::Proxy => (&["service-proxy"], &["nginx", "wrk"]),
            Self::NodeManager => (&["cloud-node-manager"], &[]),
            Self::Retirement => (&["node-retirer", "cloud-node-manager"], &[]),
        }
    }
}

pub(crate) fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let subjects = if options.subjects.is_empty() { Subject::value_variants() } else { &options.subjects };
    // Debian puts nginx where only root's PATH looks.
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.push(Path::new("/usr/sbin").into());
    for program in subjects.iter().flat_map(|subject| subject.needs().1) {
        ensure!(
            folders.iter().any(|folder| folder.join(program).is_file()),
            "{program} is not installed. On Debian and Ubuntu: apt-get install {program}"
        );
    }

    if let Some(peer) = &options.peer {
        ensure!(peer.is_file(), "the peer {} is no file", peer.display());
    }

    tools::provide(workspace, tools::CONTROL_PLANE)?;
    let measured: Vec<_> = subjects.iter().flat_map(|subject| subject.needs().0).copied().collect();
    let built = shipped::build(workspace, &measured)?;
    // The simulator is in the driver, and shares the cores with what is measured.
    workspace::run(shipped::cargo_build()?.args(["--package=lazuli-e2e", "--bin=bench"]))?;
    subjects.iter().try_for_each(|subject| {
        let mut bench = Command::new(built.join("bench"));
        bench
            .env("LAZULI_BINARIES", &built)
            .env("LAZULI_RESULTS", workspace.target_directory.join("bench"))
            .env("PATH", env::join_paths(&folders)?);
        bench.arg(subject.to_possible_value().context("a subject has no name")?.get_name());
        if let Some(peer) = options.peer.as_ref().filter(|_| *subject == Subject::Manager) {
            bench.arg("--peer").arg(peer);
        }
        workspace::run(bench.args(&options.arguments))
    })
}
