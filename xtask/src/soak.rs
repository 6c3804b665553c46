//! `cargo xtask soak`.

use anyhow::Result;
use clap::Args;

use crate::workspace::{self, cargo};

#[derive(Args)]
pub(crate) struct Options {
    /// The seeds, without the last
    #[arg(default_value = "0..2000", value_name = "FIRST..LAST", value_parser = seeds)]
    seeds: String,
}

fn seeds(text: &str) -> Result<String, &'static str> {
    let range =
        text.split_once("..").and_then(|(first, last)| first.parse::<u64>().ok().zip(last.parse().ok()));
    range.filter(|(first, last)| first < last).map(|_| text.into()).ok_or("expected a range such as 0..100")
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let mut test = cargo("test");
    // Naming the workspace keeps the features, and so the builds, of `cargo xtask test`.
    test.args(["--workspace", "--no-fail-fast", "--lib", "--test", "simulation"]);
    test.args(["--", "chaos::seeded_chaos", "--nocapture"]);
    workspace::run(test.env("LAZULI_SEEDS", &options.seeds))
}
