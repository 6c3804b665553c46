//! Command lines in Go's syntax, and the groups of flags that the processes share.
//!
//! ```
//! use std::time::Duration;
//! use lazuli_runtime::flags::{self, LeaderFlags, LogFlags};
//!
//! #[derive(clap::Parser)]
//! struct Flags {
//!     #[command(flatten)]
//!     log: LogFlags,
//!     #[command(flatten)]
//!     leader: LeaderFlags,
//!     #[arg(long, default_value_t = true)]
//!     configure_routes: bool,
//!     #[arg(long, default_value = "10s", value_parser = flags::duration)]
//!     period: Duration,
//! }
//!
//! let flags: Flags = flags::try_parse(["x", "-v=2", "--configure_routes=false", "--period", "1m30s"])?;
//! assert_eq!((flags.log.verbosity, flags.configure_routes, flags.period.as_secs()), (2, false, 90));
//! # Ok::<(), clap::Error>(())
//! ```

use std::{ffi::OsString, time::Duration};

use clap::{Arg, ArgAction, Command, Parser};

pub use crate::{
    access::AccessFlags,
    cluster::{KubeFlags, ServiceAccountFlags},
    lease::LeaderFlags,
    logs::{LogFlags, LogFormat},
    serving::ServingFlags,
};

/// Parses the process's arguments, or prints why not and exits with status 2.
pub fn parse<P: Parser>() -> P {
    try_parse(std::env::args_os()).unwrap_or_else(|error| error.exit())
}

/// Parses arguments as Go's `pflag` does. A `bool` may stand bare or take `=false`, a value may start with
/// a dash, the last of a repeated flag wins (lists add up), and `_` in a flag's name stands for `-`.
/// A command's `--version` also takes Go's `=true`, `=raw` and `=false`.
pub fn try_parse<P: Parser>(args: impl IntoIterator<Item = impl Into<OsString>>) -> Result<P, clap::Error> {
    let mut command = in_go_syntax(P::command());
    let args = args.into_iter().map(|arg| respell(&command, arg.into()));
    let args: Vec<_> = args
        .filter_map(|arg| match arg.to_str() {
            Some("--version=false") => None,
            Some("--version=true" | "--version=raw" | "-version") => Some("--version".into()),
            _ => Some(arg),
        })
        .collect();
    let mut matches = command.try_get_matches_from_mut(args)?;
    P::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut command))
}

fn in_go_syntax(command: Command) -> Command {
    let adapt = |arg: Arg| match arg.get_action() {
        ArgAction::SetTrue => {
            let arg = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
            let arg = arg.action(ArgAction::Set).value_parser(boolean).value_name("BOOL");
            arg.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        ArgAction::Set | ArgAction::Append if !arg.is_positional() => arg.allow_hyphen_values(true),
        _ => arg,
    };
    command.args_override_self(true).mut_args(adapt).mut_subcommands(in_go_syntax)
}

/// Rewrites `--a_b` and `-a-b` as `--a-b`, if that is a flag.
fn respell(command: &Command, arg: OsString) -> OsString {
    fn knows(command: &Command, name: &str) -> bool {
        command.get_arguments().any(|arg| arg.get_long() == Some(name))
            || command.get_subcommands().any(|command| knows(command, name))
    }
    let Some(flag) = arg.to_str().and_then(|arg| arg.strip_prefix("--").or(arg.strip_prefix('-'))) else {
        return arg;
    };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    let name = name.replace('_', "-");
    if knows(command, &name) { format!("--{name}{value}").into() } else { arg }
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err("expected true or false"),
    }
}

/// Parses a Go duration, such as `10s`, `1h30m` or `0.5s`. Use it as a clap `value_parser`.
pub fn duration(text: &str) -> Result<Duration, String> {
    const EXAMPLE: &str = "write a duration like 10s, 2m or 1h30m";
    match text.parse::<kube::core::Duration>() {
        // A template that lost its value must not set a deadline to zero.
        Ok(_) if !text.contains(|c: char| c.is_ascii_digit()) => Err(format!("it has no number; {EXAMPLE}")),
        Ok(duration) if duration.is_negative() => Err("a duration cannot be negative".into()),
        // Go's own limit. It also keeps a deadline from overflowing the clock.
        Ok(duration) if Duration::from(duration) > Duration::from_nanos(i64::MAX.unsigned_abs()) => {
            Err("a duration cannot be longer than 292 years".into())
        }
        Ok(duration) => Ok(duration.into()),
        Err(error) => Err(format!("{error}; {EXAMPLE}")),
    }
}

/// Deployments pass `--flag=` for a file that they do not have.
pub(crate) fn path(flag: &Option<String>) -> Option<&std::path::Path> {
    flag.as_deref().filter(|path| !path.is_empty()).map(AsRef::as_ref)
}
