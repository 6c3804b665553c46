//! The build that is packaged and measured: optimised, stripped and static.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::workspace::{self, Workspace, cargo, output};

pub(crate) const BINARIES: [&str; 5] =
    ["cloud-controller-manager", "cloud-node-manager", "node-retirer", "service-proxy", "lazuli"];

/// Builds some of [`BINARIES`], and returns their folder.
pub(crate) fn build(workspace: &Workspace, names: &[&str]) -> Result<PathBuf> {
    let mut build = cargo_build()?;
    // With every package named, the features are the same whichever binaries are built.
    build.args(BINARIES.map(|name| format!("--package={name}")));
    workspace::run(build.args(names.iter().map(|name| format!("--bin={name}"))))?;
    Ok(workspace.target_directory.join(target()).join("release"))
}

pub(crate) fn cargo_build() -> Result<Command> {
    let glibc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    ensure!(
        glibc.as_str() >= "glibc 2.34",
        "a static binary of {} cannot look up names in an empty image. Build with glibc 2.34 or later",
        glibc.trim_end()
    );
    let mut flags = env::var("RUSTFLAGS").unwrap_or_default() + " -C target-feature=+crt-static";
    // Only here is Rust's linker lld, which can fold equal functions and pack relocations.
    if env::consts::ARCH == "x86_64" {
        flags += " -C link-arg=-Wl,--icf=all";
        // An older glibc cannot unpack them, and the program would crash as it starts.
        if glibc.as_str() >= "glibc 2.36" {
            flags += ",-z,pack-relative-relocs";
        }
    }
    let mut build = cargo("build");
    // Naming the target keeps the flags from procedural macros, which cannot be static.
    build.args(["--release", "--target", &target()]).env("RUSTFLAGS", flags);
    Ok(build)
}

fn target() -> String {
    format!("{}-unknown-linux-gnu", env::consts::ARCH)
}
