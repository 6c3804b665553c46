//! What cargo knows of the workspace, and running cargo on it.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, de::DeserializeOwned};

/// Which build of the binaries is meant.
#[derive(Args, Clone, Copy, Default)]
pub(crate) struct Profile {
    /// Use optimised builds
    #[arg(long)]
    release: bool,
}

impl Profile {
    pub(crate) fn flag(self) -> Option<&'static str> {
        self.release.then_some("--release")
    }
}

#[derive(Deserialize)]
pub(crate) struct Workspace {
    pub(crate) target_directory: PathBuf,
}

impl Workspace {
    pub(crate) fn load() -> Result<Self> {
        metadata("--no-deps")
    }

    /// The folder that holds the binaries of a profile.
    pub(crate) fn output(&self, profile: Profile) -> PathBuf {
        self.target_directory.join(if profile.release { "release" } else { "debug" })
    }

    /// Builds every binary.
    pub(crate) fn build(&self, profile: Profile) -> Result<()> {
        // Asking for examples turns on the features of dev-dependencies, as testing does, so that a
        // debug build and the tests share all their dependencies.
        run(cargo("build").args(["--workspace", "--bins", profile.flag().unwrap_or("--examples")]))
    }
}

/// The output of `cargo metadata`.
pub(crate) fn metadata<T: DeserializeOwned>(scope: &str) -> Result<T> {
    Ok(serde_json::from_str(&output(cargo("metadata").args(["--format-version=1", scope]))?)?)
}

/// A cargo command that resolves dependencies. In CI it may not change Cargo.lock.
pub(crate) fn cargo(subcommand: &str) -> Command {
    let mut command = in_root(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.arg(subcommand).args(locked());
    command
}

pub(crate) fn locked() -> Option<&'static str> {
    env::var_os("CI").is_some_and(|value| value == "true").then_some("--locked")
}

/// A command that runs in the workspace's root as it would from a shell.
pub(crate) fn in_root(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// Shows a command, runs it, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args()).map(|word| word.to_string_lossy());
    let line = words.collect::<Vec<_>>().join(" ");
    eprintln!("$ {line}");
    let status = command.status().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// Runs a command, and returns what it printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().with_context(|| format!("cannot run {command:?}"))?;
    let text = String::from_utf8(output.stdout)?;
    ensure!(
        output.status.success(),
        "{} failed ({}):\n{text}",
        command.get_program().display(),
        output.status
    );
    Ok(text)
}
