//! `cargo xtask test`.

use std::{env, fs, num::NonZero, thread};

use anyhow::Result;
use clap::Args;

use crate::{
    tools,
    workspace::{self, Profile, Workspace, cargo},
};

/// What one test may take: a control plane, the simulator and our binaries.
const KIB_PER_TEST: usize = 1 << 20;

#[derive(Args)]
pub(crate) struct Options {
    /// Test only this package
    #[arg(long, short)]
    package: Vec<String>,
    /// Run only this integration test binary, such as `e2e`
    #[arg(long, value_name = "NAME")]
    test: Vec<String>,
    #[command(flatten)]
    profile: Profile,
    /// Run only tests whose names contain one of these
    filters: Vec<String>,
    /// Arguments for the test harness, such as `--nocapture`
    #[arg(last = true)]
    harness: Vec<String>,
}

pub(crate) fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    tools::provide(workspace, tools::CONTROL_PLANE)?;
    workspace.build(options.profile)?;

    let mut test = cargo("test");
    test.arg("--no-fail-fast").args(options.profile.flag());
    test.args(options.package.is_empty().then_some("--workspace"));
    test.args(options.package.iter().map(|name| format!("--package={name}")));
    test.args(options.test.iter().map(|name| format!("--test={name}")));
    test.arg("--").args(&options.filters).args(&options.harness);
    test.envs(tools::assets()?.map(|folder| (tools::ASSETS, folder)));
    if env::var_os("RUST_TEST_THREADS").is_none() {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        test.env("RUST_TEST_THREADS", tests_at_once(cores, &memory).to_string());
    }
    workspace::run(&mut test)
}

/// Cargo runs one test binary at a time and a test holds one control plane, so this limits those too.
/// Such tests mostly wait, so two share a core.
fn tests_at_once(cores: usize, meminfo: &str) -> usize {
    let available = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    let kib = available.and_then(|kib| kib.trim().parse::<usize>().ok());
    kib.map_or(cores, |kib| (kib / KIB_PER_TEST).clamp(1, 2 * cores))
}

#[test]
fn cores_and_memory_both_limit_the_tests_at_once() {
    let with = |kib: u32| format!("MemTotal: 99999999 kB\nMemAvailable:   {kib} kB\n");
    assert_eq!(tests_at_once(2, &with(24_000_000)), 4);
    assert_eq!(tests_at_once(16, &with(3_500_000)), 3);
    assert_eq!(tests_at_once(16, &with(500_000)), 1);
    assert_eq!(tests_at_once(4, ""), 4);
}
