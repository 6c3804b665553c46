//! The runtime on a real API server.

#![cfg(test)]

mod clients;
mod flags;
mod leases;
mod offline;
mod scripted;
mod serving;
#[cfg(target_os = "linux")]
mod stalls;
mod watching;

use clap::Parser;
use lazuli_runtime::flags::{KubeFlags, LeaderFlags, LogFlags, ServiceAccountFlags, ServingFlags};

#[derive(Debug, Parser)]
struct Flags {
    #[command(flatten)]
    log: LogFlags,
    #[command(flatten)]
    kube: KubeFlags,
    #[command(flatten)]
    accounts: ServiceAccountFlags,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    leader: LeaderFlags,
    #[arg(long, value_delimiter = ',')]
    controllers: Vec<String>,
}

fn parse(line: &str) -> Result<Flags, clap::Error> {
    lazuli_runtime::flags::try_parse(["test"].into_iter().chain(line.split_whitespace()))
}
