//! `cargo xtask dist --check`: the packages, used as others will use them. All builds share the target folder.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::{
    shipped::BINARIES,
    tools,
    workspace::{self, Workspace, cargo, in_root, metadata, output},
};

/// It installs, provisions a Service, initialises a Node, proxies a request and retires a machine.
const EVERY_BINARY: &str = "install::every_binary_does_its_job_as_it_is_installed";

const SCRATCH_PROGRAM: &str = r#"
fn main() -> lazuli_error::Result<()> {
    let options = lazuli_install::Options { cluster_name: Some("scratch".into()), ..Default::default() };
    print!("{}", lazuli_install::Install::plan(&options, &Default::default())?.to_yaml()?);
    Ok(())
}
"#;

#[derive(Deserialize)]
struct Packages {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    /// `None` unless publishing is restricted.
    publish: Option<Vec<String>>,
}

pub(super) fn run(workspace: &Workspace, dist: &Path) -> Result<()> {
    tools::provide(workspace, tools::CONTROL_PLANE)?;
    let packages = metadata::<Packages>("--no-deps")?.packages.into_iter();
    let libraries: Vec<_> = packages
        .filter(|it| it.publish.is_none() && it.name.starts_with("lazuli-"))
        .map(|it| it.name)
        .collect();
    let outside = tempfile::tempdir()?;
    let (outside, clone) = (outside.path(), outside.path().join("clone"));
    workspace::run(in_root("git").args(["clone", "--quiet", "."]).arg(&clone))?;

    let checks = [
        ("the packaged binaries", packaged(dist, &outside.join("packaged"))),
        ("cargo install --git", installed(workspace, &clone, &outside.join("installed"))),
        ("a project on the libraries", scratch(workspace, &clone, &outside.join("scratch"), &libraries)),
        ("cargo package", package(&libraries)),
    ];
    eprintln!();
    for (name, outcome) in &checks {
        eprintln!(
            "{}",
            outcome
                .as_ref()
                .map_or_else(|error| format!("FAILED   {name}: {error:#}"), |()| format!("ok       {name}"))
        );
    }
    ensure!(checks.iter().all(|(_, outcome)| outcome.is_ok()), "not every check passed");
    Ok(())
}

fn packaged(dist: &Path, folder: &Path) -> Result<()> {
    fs::create_dir(folder)?;
    for name in BINARIES {
        fs::copy(dist.join(name), folder.join(name))?;
    }
    exercise(folder)
}

/// Without optimisation, which has been tried by now and would take as long again.
fn installed(workspace: &Workspace, clone: &Path, root: &Path) -> Result<()> {
    let mut install = elsewhere(workspace, clone);
    install.args(["install", "--debug", "--locked", "--git", &url(clone), "--root"]).arg(root);
    workspace::run(install.args(BINARIES))?;
    exercise(&root.join("bin"))
}

fn exercise(binaries: &Path) -> Result<()> {
    let mut test = cargo("test");
    test.args(["--workspace", "--test=e2e", "--", "--exact", EVERY_BINARY]).env("LAZULI_BINARIES", binaries);
    let said = output(test.envs(tools::assets()?.map(|folder| (tools::ASSETS, folder))))?;
    ensure!(said.contains(" 1 passed;"), "there is no test {EVERY_BINARY}");
    Ok(())
}

fn scratch(workspace: &Workspace, clone: &Path, project: &Path, libraries: &[String]) -> Result<()> {
    let ours: String =
        libraries.iter().map(|name| format!("{name} = {{ git = {:?} }}\n", url(clone))).collect();
    let manifest = format!(
        "[package]\nname = \"scratch\"\nedition = \"2024\"\n\n[profile.dev.package.\"*\"]\ndebug = false\n\n\
         [dependencies]\nk8s-openapi = {{ version = \"*\", features = [\"v1_34\"] }}\n{ours}"
    );
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::write(project.join("src/main.rs"), SCRATCH_PROGRAM)?;
    // The same versions, so that what is built already serves.
    fs::copy(clone.join("Cargo.lock"), project.join("Cargo.lock"))?;
    let said = output(elsewhere(workspace, project).arg("run"))?;
    ensure!(said.contains("--cluster-name=scratch"), "the project printed:\n{said}");
    Ok(())
}

fn package(libraries: &[String]) -> Result<()> {
    let mut package = cargo("package");
    package.arg("--allow-dirty");
    workspace::run(package.args(libraries.iter().map(|name| format!("--package={name}"))))
}

fn elsewhere(workspace: &Workspace, folder: &Path) -> Command {
    let mut cargo = in_root("cargo");
    cargo.current_dir(folder).env("CARGO_TARGET_DIR", &workspace.target_directory);
    cargo
}

fn url(clone: &Path) -> String {
    format!("file://{}", clone.display())
}
