//! `cargo xtask`: everything that is done to this workspace. See docs/development.md.

mod bench;
mod dist;
mod layering;
mod lint;
mod shipped;
mod soak;
mod test;
mod tools;
mod workspace;

use std::{
    os::unix::process::CommandExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use clap::{Args, Parser};

use crate::workspace::{Profile, Workspace};

/// Builds, tests, lints and shows Lazuli.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build every binary
    Build(Profile),
    /// Fetch the tools, build the binaries, and run the tests and doc tests
    Test(test::Options),
    /// Check formatting, layering, dependencies, clippy and documentation
    Lint(lint::Options),
    /// Run the real binaries on a real control plane and a simulated Azure
    Demo(Demo),
    /// Measure optimised builds, beside the programs that they replace
    Bench(bench::Options),
    /// Run thousands of seeds of the chaos simulation
    Soak(soak::Options),
    /// Make static binaries with checksums, the manifests, and an image for each binary
    Dist(dist::Options),
}

#[derive(Args)]
struct Demo {
    /// Stay up after the last story until Ctrl-C, and say how to use kubectl
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    profile: Profile,
    /// The stories to tell [default: all]
    stories: Vec<String>,
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    let workspace = Workspace::load()?;
    match task {
        Task::Build(profile) => workspace.build(profile),
        Task::Test(options) => test::run(&workspace, &options),
        Task::Lint(options) => lint::run(&workspace, &options),
        Task::Demo(options) => demo(&workspace, &options),
        Task::Dist(options) => dist::run(&workspace, &options),
        Task::Bench(options) => bench::run(&workspace, &options),
        Task::Soak(options) => soak::run(&options),
    }
}

fn demo(workspace: &Workspace, options: &Demo) -> Result<()> {
    tools::provide(workspace, tools::CONTROL_PLANE)?;
    workspace.build(options.profile)?;
    let mut demo = Command::new(workspace.output(options.profile).join("demo"));
    demo.args(options.keep.then_some("--keep")).args(&options.stories);
    // Becoming the demo leaves signals and the exit code to it.
    Err(demo.exec()).context("cannot start the demo")
}
