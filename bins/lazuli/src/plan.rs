//! `lazuli plan`.

use std::{fs::File, io, path::PathBuf, process::ExitCode};

use anstream::{AutoStream, ColorChoice};
use clap::builder::styling::{AnsiColor, Style};
use lazuli_error::{Error, Result};
use lazuli_inspect::Manifests;

use crate::{
    failure::Outcome,
    inspection::{ProviderFlags, in_time},
    session::{Format, Session},
    terminal::printable,
};

const HAS_CHANGES: u8 = 2;

/// Show every change that Lazuli would make in Azure, and make none.
///
/// It exits with 0 if nothing would change, 2 if something would, and 1 on an error or if a Service or a
/// route could not be planned.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lazuli plan --cloud-config azure.json
  lazuli plan --cloud-config azure.json -f service.yaml
  helm template shop ./chart | lazuli plan --cloud-config azure.json -n shop -f -")]
pub(crate) struct Flags {
    #[command(flatten)]
    provider: ProviderFlags,

    /// Plan as if the Services in this YAML or JSON file were applied; - is standard input. One that names
    /// no namespace is in --namespace if that is given, else in the context's.
    #[arg(long, short, value_name = "FILE")]
    filename: Vec<PathBuf>,
}

impl Flags {
    pub(crate) async fn run(self, session: &Session) -> Outcome {
        let client = session.connect().await?;
        let namespace = session.globals.namespace.as_deref().unwrap_or(client.default_namespace());
        let manifests = self.manifests(namespace).await?;
        let inspector = self.provider.connect(session, client).await?;
        let plan = in_time(session, inspector.plan(manifests.as_ref())).await??;
        if session.globals.output == Format::Text && AutoStream::choice(&io::stdout()) != ColorChoice::Never {
            session.terminal.print_verbatim(&plan.lines().into_iter().map(coloured).collect::<String>())?;
        } else {
            session.result(&plan, || plan.lines())?;
        }
        Ok(if plan.has_changes()? { HAS_CHANGES.into() } else { ExitCode::SUCCESS })
    }

    async fn manifests(&self, namespace: &str) -> Result<Option<Manifests>> {
        let (paths, mut manifests) = (self.filename.clone(), Manifests::new(namespace));
        let read = move || {
            for path in &paths {
                match path.to_string_lossy() {
                    name if name == "-" => manifests.read("standard input", io::stdin())?,
                    name => manifests
                        .read(&name, File::open(path).map_err(|error| Error::invalid(&*name, error))?)?,
                }
            }
            Ok((!paths.is_empty()).then_some(manifests))
        };
        // A thread of its own, so that Ctrl-C ends a wait for standard input.
        let (sender, outcome) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || sender.send(read()));
        outcome.await.map_err(|error| Error::invalid("--filename", error))?
    }
}

fn coloured(line: String) -> String {
    let style = match line.trim_start().split_once(' ') {
        Some(("+", _)) => AnsiColor::Green.on_default(),
        Some(("~", _)) => AnsiColor::Yellow.on_default(),
        Some(("-", _)) => AnsiColor::Red.on_default(),
        Some(("!", _)) => AnsiColor::Red.on_default().bold(),
        _ => Style::new(),
    };
    format!("{style}{}{style:#}\n", printable(line))
}
