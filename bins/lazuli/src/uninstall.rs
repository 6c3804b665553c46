//! `lazuli uninstall`.

use std::{path::PathBuf, process::ExitCode};

use lazuli_error::Errors;
use lazuli_install::{Note, interrupted};
use lazuli_uninstall::{Fate, Item, LoadBalancers, Options, Report, Uninstall};
use serde_json::json;

use crate::{
    failure::{Failure, Outcome},
    session::Session,
};

/// Remove Lazuli from a cluster.
///
/// Exit code 0 means that everything of the install was seen to be gone. It can be run again after any failure.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  # See what would go
  lazuli uninstall --load-balancers=keep --dry-run

  # Leave every address serving, for another provider
  lazuli uninstall --load-balancers=keep

  # Release everything in Azure too, from a script
  lazuli uninstall --load-balancers=delete --cloud-config azure.json --silent")]
pub(crate) struct Flags {
    /// What becomes of the Azure resources of Services. While there are any, it must be given.
    #[arg(long, value_enum, value_name = "POLICY")]
    load_balancers: Option<Policy>,

    /// A copy of the cluster's azure.json, if the install has it in no Secret.
    #[arg(long, value_name = "FILE")]
    cloud_config: Option<PathBuf>,

    /// The cluster's name, if the controller manager's Deployment is gone.
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,

    /// List what would go, and change nothing.
    #[arg(long)]
    dry_run: bool,

    /// Do not ask first.
    #[arg(long, short)]
    silent: bool,

    /// Leave the namespace.
    #[arg(long)]
    keep_namespace: bool,

    /// Go on past the checks. Load balancers are kept, unless their deletion is asked for.
    #[arg(long)]
    force: bool,

    /// Exit with 0 after failures. They are still shown.
    #[arg(long)]
    ignore_errors: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Policy {
    /// Release them in Azure. The Service objects stay, and their addresses are lost.
    Delete,
    /// Leave them serving, ready for another provider.
    Keep,
}

impl Flags {
    pub(crate) async fn run(self, session: &Session) -> Outcome {
        let (terminal, namespace) = (&session.terminal, session.namespace());
        let progress = |note, text: &str| terminal.note(note, text);
        let prepare = async {
            let client = session.connect().await.map_err(|error| Errors::from_iter([error]))?;
            Uninstall::prepare(client, self.options(session), &progress).await
        };
        let report = match prepare.await {
            Err(errors) => Report { errors, ..Report::default() },
            Ok(uninstall) if self.dry_run => uninstall.report().clone(),
            Ok(uninstall) => {
                if !self.silent {
                    terminal.tell(lines(uninstall.report()));
                    terminal.confirm(&self.question(namespace), "--silent").await?;
                }
                uninstall.run_until(session.interruption()).await
            }
        };

        let outcome = report.clone().into_result();
        session.result(&self.to_json(&report, &outcome), || lines(&report))?;
        let count = |is: fn(&Fate) -> bool| report.items.values().filter(|fate| is(fate)).count();
        let was_interrupted = report.errors.causes().iter().any(|cause| cause.error == interrupted());
        match outcome.map_err(Failure::from) {
            Err(failure) if self.ignore_errors && !was_interrupted => failure.show(terminal),
            Err(failure) => return Err(failure),
            Ok(()) if self.dry_run => terminal.tell(["This was a dry run: nothing was changed.".into()]),
            Ok(()) if count(|fate| *fate == Fate::Removed) == 0 => {
                terminal.note(Note::Done, &format!("nothing is left to remove of an install in {namespace}"));
            }
            Ok(()) => {
                terminal.note(Note::Done, "Lazuli is uninstalled: all that was removed was seen to be gone")
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn options(&self, session: &Session) -> Options {
        Options {
            namespace: session.namespace().into(),
            load_balancers: self.load_balancers.map(|policy| match policy {
                Policy::Delete => LoadBalancers::Delete,
                Policy::Keep => LoadBalancers::Keep,
            }),
            cloud_config: self.cloud_config.clone(),
            cluster_name: self.cluster_name.clone(),
            keep_namespace: self.keep_namespace,
            force: self.force,
            timeout: session.globals.timeout,
        }
    }

    fn question(&self, namespace: &str) -> String {
        let deletes = matches!(self.load_balancers, Some(Policy::Delete));
        let loss = if deletes { ", and give up the Services' addresses for good" } else { "" };
        format!("Remove Lazuli from the namespace {namespace}{loss}?")
    }

    fn to_json(&self, report: &Report, outcome: &Result<(), Errors>) -> serde_json::Value {
        #[derive(serde::Serialize)]
        struct Entry<'a> {
            #[serde(flatten)]
            item: &'a Item,
            #[serde(flatten)]
            fate: &'a Fate,
        }
        let items: Vec<_> = report.items.iter().map(|(item, fate)| Entry { item, fate }).collect();
        let causes = outcome.as_ref().err().into_iter().flat_map(Errors::causes).map(|cause| {
            let error = &cause.error;
            json!({
                "kind": error.kind().reason(), "code": error.code(), "message": error.message(),
                "advice": error.advice(), "affected": cause.operations,
            })
        });
        json!({ "dryRun": self.dry_run, "succeeded": outcome.is_ok(), "items": items, "errors": causes.collect::<Vec<_>>() })
    }
}

/// What remains comes last, next to the errors that say why.
fn lines(report: &Report) -> impl Iterator<Item = String> {
    let mut items: Vec<_> = report.items.iter().collect();
    items.sort_by_key(|(_, fate)| (matches!(fate, Fate::Remains(_)), matches!(fate, Fate::Kept(_))));
    items.into_iter().map(|(item, fate)| match fate {
        Fate::Planned => format!("to remove  {item}"),
        Fate::Removed => format!("removed    {item}"),
        Fate::Kept(reason) => format!("kept       {item} ({reason})"),
        Fate::Remains(reason) => format!("remains    {item} ({reason})"),
    })
}
