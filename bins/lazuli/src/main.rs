//! `lazuli`: see docs/cli.md.

mod completion;
mod doctor;
mod failure;
mod gc;
mod inspection;
mod install;
mod node;
mod plan;
#[cfg(test)]
mod reference;
mod session;
mod status;
mod terminal;
mod uninstall;

use std::process::ExitCode;

use clap::Parser;

use self::{
    failure::Outcome,
    session::{Globals, Session},
};

const PROGRAM: &str = "lazuli";

/// Installs, inspects and removes Lazuli, the Azure cloud provider for Kubernetes.
#[derive(Parser)]
#[command(name = PROGRAM, version, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

/// Each subcommand is a module with `Flags`, whose doc comment is its help, and `Flags::run`.
#[derive(clap::Subcommand)]
enum Command {
    Install(install::Flags),
    Uninstall(uninstall::Flags),
    Plan(plan::Flags),
    Status(status::Flags),
    Doctor(doctor::Flags),
    Gc(gc::Flags),
    Node(node::Flags),
    Completion(completion::Flags),
}

impl Command {
    async fn run(self, session: &Session) -> Outcome {
        match self {
            Self::Plan(flags) => flags.run(session).await,
            Self::Status(flags) => flags.run(session).await,
            Self::Doctor(flags) => flags.run(session).await,
            Self::Gc(flags) => flags.run(session).await,
            Self::Node(flags) => flags.run(session).await,
            Self::Install(flags) => flags.run(session).await,
            Self::Uninstall(flags) => flags.run(session).await,
            Self::Completion(flags) => flags.run(session),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // A mistake exits with 1, not clap's 2, which is `plan`'s word for changes.
        Err(error) => return ExitCode::from(u8::from(error.print().is_err() || error.use_stderr())),
    };
    let session = Session::new(cli.globals);
    let outcome = tokio::select! {
        outcome = Box::pin(cli.command.run(&session)) => outcome,
        () = session.cancellation() => {
            session.terminal.end_line();
            Err(lazuli_install::interrupted().into())
        }
    };
    session.terminal.finish();
    outcome.unwrap_or_else(|failure| {
        failure.show(&session.terminal);
        ExitCode::FAILURE
    })
}
