//! `lazuli gc`.

use std::process::ExitCode;

use lazuli_inspect::Selection;
use lazuli_install::Note;

use crate::{
    failure::Outcome,
    inspection::{ProviderFlags, in_time},
    session::Session,
};

/// List the Azure resources that belong to no Service and, once confirmed, release them.
///
/// A released public address does not come back. It refuses when the kubeconfig seems to be another cluster's.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lazuli gc --cloud-config azure.json --dry-run
  lazuli gc --cloud-config azure.json
  lazuli gc --cloud-config azure.json --silent shop/old-web 203.0.113.7")]
pub(crate) struct Flags {
    /// Only these orphans, each by its address, its Service as NAMESPACE/NAME, or the name of a resource.
    #[arg(value_name = "ORPHAN")]
    only: Vec<String>,

    #[command(flatten)]
    provider: ProviderFlags,

    /// Only list them.
    #[arg(long)]
    dry_run: bool,

    /// Do not ask for confirmation.
    #[arg(long, short)]
    silent: bool,

    /// Go on although orphans outnumber the live Services, which is also how an emptied etcd looks.
    #[arg(long)]
    force: bool,
}

impl Flags {
    pub(crate) async fn run(self, session: &Session) -> Outcome {
        let (terminal, client) = (&session.terminal, session.connect().await?);
        let inspector = self.provider.connect(session, client).await?;
        let selection = Selection { only: self.only, even_if_most_are_orphans: self.force };
        let mut found = in_time(session, inspector.find_orphans(selection)).await??;
        if self.dry_run || found.orphans.is_empty() || found.check().is_err() {
            session.result(&found, || found.lines())?;
            found.check()?;
            return Ok(ExitCode::SUCCESS);
        }
        terminal.tell(found.lines());
        if !self.silent {
            terminal.confirm("Release these for good?", "--silent").await?;
        }
        terminal.note(Note::Working, "Reading the cluster again, and releasing what is still orphaned");
        let outcome =
            Box::pin(found.release(&inspector, session.globals.timeout, session.interruption())).await;
        session.result(&found, || found.outcome_lines())?;
        outcome?;
        if found.released.len() < found.orphans.len() {
            terminal.note(
                Note::Warning,
                "what was not released has changed since it was listed, or is no orphan now",
            );
        }
        Ok(ExitCode::SUCCESS)
    }
}
