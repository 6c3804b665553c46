//! The frame of a long-running program: its runtime, signals and exit.

use std::{io, process::ExitCode};

use lazuli_error::{Error, Errors, Kind, Subject};
use tokio_util::sync::CancellationToken;

use crate::{
    Health, Metrics,
    flags::{LogFlags, LogFormat},
};

/// What all parts of one process share. Tests make one with `Process::default()`.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// Cancelled on SIGTERM or Ctrl-C. A second signal ends the process at once.
    pub shutdown: CancellationToken,
    /// What `/healthz` and `/readyz` show.
    pub health: Health,
    /// What `/metrics` shows.
    pub metrics: Metrics,
}

/// An error with which a program can end.
pub trait Failure: miette::Diagnostic + Send + Sync + 'static {
    /// The exit status, which is never 0.
    fn exit_code(&self) -> u8;
}

impl Failure for Error {
    fn exit_code(&self) -> u8 {
        Error::exit_code(self)
    }
}

impl Failure for Errors {
    fn exit_code(&self) -> u8 {
        self.causes().iter().map(|cause| cause.error.exit_code()).min().unwrap_or(1)
    }
}

impl Process {
    /// The body of `main`: sets up logs and signals, runs `work`, and prints its error as a diagnostic.
    /// `work` is to return soon after [`shutdown`](Self::shutdown) is cancelled.
    ///
    /// All tasks share the main thread: their work is waiting, and each further thread would cost a heap.
    ///
    /// ```no_run
    /// use lazuli_runtime::{Process, flags::LogFlags};
    ///
    /// fn main() -> std::process::ExitCode {
    ///     Process::run("example", &LogFlags::default(), async |process| {
    ///         process.shutdown.cancelled().await;
    ///         Ok::<(), lazuli_error::Error>(())
    ///     })
    /// }
    /// ```
    pub fn run<E: Failure>(
        program: &str,
        log: &LogFlags,
        work: impl AsyncFnOnce(Process) -> Result<(), E>,
    ) -> ExitCode {
        let process = Self::default();
        let prepared = log.install(program).and_then(|()| {
            runtime(process.shutdown.clone())
                .map_err(|error| Error::caused_by(Kind::Blocked, Subject::Unknown, &error).during("start"))
        });
        let runtime = match prepared {
            Ok(runtime) => runtime,
            Err(error) => return fail(error, LogFormat::Text),
        };
        let result = runtime.block_on(work(process));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result.map_or_else(|error| fail(error, log.logging_format), |()| ExitCode::SUCCESS)
    }
}

/// The machine's name, as the kernel has it.
pub fn host_name() -> lazuli_error::Result<String> {
    let unknown =
        |error| Error::caused_by(Kind::Blocked, Subject::Caller, &error).during("read the host name");
    Ok(hostname::get().map_err(unknown)?.to_string_lossy().into())
}

fn fail(error: impl Failure, format: LogFormat) -> ExitCode {
    let code = error.exit_code();
    match format {
        LogFormat::Json => tracing::error!(advice = error.help().map(|help| help.to_string()), "{error}"),
        LogFormat::Text => {
            // Lines stay whole, so that logs can be searched for a path or a name.
            let handler = miette::GraphicalReportHandler::new().with_wrap_lines(false);
            eprint!("{}", std::fmt::from_fn(|f| handler.render_report(f, &error)));
        }
    }
    ExitCode::from(code)
}

fn runtime(shutdown: CancellationToken) -> io::Result<tokio::runtime::Runtime> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let entered = runtime.enter();
    #[cfg(unix)]
    let (mut terminate, mut interrupt) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?)
    };
    #[cfg(windows)]
    let (mut terminate, mut interrupt) =
        (tokio::signal::windows::ctrl_shutdown()?, tokio::signal::windows::ctrl_c()?);
    runtime.spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if shutdown.is_cancelled() {
                tracing::warn!("stopping at once on a second signal");
                std::process::exit(1);
            }
            tracing::info!("shutting down");
            shutdown.cancel();
        }
    });
    drop(entered);
    Ok(runtime)
}
