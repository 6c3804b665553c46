//! Everything that is shown or asked: results on standard output, the rest on standard error.
//!
//! All text passes through [`printable`], so nothing from the cluster or Azure can steer the terminal.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use clap::builder::styling::AnsiColor;
use indicatif::{ProgressBar, ProgressStyle};
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_install::Note;

pub(crate) struct Terminal {
    /// What is being worked on. Its spinner is hidden off a terminal.
    working: Mutex<Option<ProgressBar>>,
}

impl Terminal {
    pub(crate) fn new() -> Self {
        Self { working: Mutex::new(None) }
    }

    /// A line of progress. On a terminal, `Working` is live; off one, it is printed when it changes.
    pub(crate) fn note(&self, note: Note, text: &str) {
        let text = printable(text);
        let (colour, sign) = match note {
            Note::Working => return self.work_on(text),
            Note::Done => (AnsiColor::Green.on_default(), "✔"),
            Note::Warning => (AnsiColor::Yellow.on_default(), "warning:"),
        };
        self.finish();
        anstream::eprintln!("{colour}{sign}{colour:#} {text}");
    }

    fn work_on(&self, text: String) {
        let mut working = self.working.lock().unwrap_or_else(PoisonError::into_inner);
        let spinner = working.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{spinner} {wide_msg} {elapsed}");
            let spinner = ProgressBar::new_spinner();
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(100));
            spinner
        });
        if spinner.is_hidden() && spinner.message() != text {
            anstream::eprintln!("► {text}");
        }
        spinner.set_message(text);
    }

    /// Takes the live line away.
    pub(crate) fn finish(&self) {
        if let Some(spinner) = self.working.lock().unwrap_or_else(PoisonError::into_inner).take() {
            spinner.finish_and_clear();
        }
    }

    /// Plain lines on standard error, such as what a prompt is about.
    pub(crate) fn tell(&self, lines: impl IntoIterator<Item = String>) {
        self.finish();
        lines.into_iter().for_each(|line| anstream::eprintln!("{}", printable(line)));
    }

    pub(crate) fn diagnose(&self, diagnostic: &dyn miette::Diagnostic) {
        use miette::ReportHandler;
        self.finish();
        // A log is searched by line, and a command in the advice is copied as one.
        let handler = miette::MietteHandlerOpts::new().wrap_lines(false).build();
        anstream::eprint!("{}", std::fmt::from_fn(|f| handler.debug(diagnostic, f)));
    }

    /// Asks a question. Anything but yes is an error, and so is having nobody to ask: `flag` is the way round.
    pub(crate) async fn confirm(&self, question: &str, flag: &str) -> Result<()> {
        let refusal =
            |why: &str| Error::new(Kind::Blocked, Subject::Caller, format!("{why}, so nothing was changed"));
        let advice = format!("Answer y at a terminal, or pass {flag} to go ahead without being asked.");
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return Err(refusal("there is no terminal to ask for confirmation").with_advice(advice));
        }
        self.finish();
        anstream::eprint!("{} [y/N] ", printable(question));
        // A thread of its own, since the runtime would wait for a blocked read before it let Ctrl-C end us.
        let (sender, answer) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || sender.send(io::stdin().lines().next()));
        match answer.await {
            Ok(Some(Ok(line))) if matches!(line.trim().to_lowercase().as_str(), "y" | "yes") => return Ok(()),
            Ok(None) => self.end_line(),
            _ => {}
        }
        Err(refusal("it was not confirmed").with_advice(advice))
    }

    /// Ctrl-C and Ctrl-D leave a terminal's cursor in the middle of a line.
    pub(crate) fn end_line(&self) {
        self.finish();
        if io::stderr().is_terminal() {
            anstream::eprintln!();
        }
    }

    /// Lines of a result.
    pub(crate) fn print(&self, lines: impl IntoIterator<Item = String>) -> Result<()> {
        self.print_verbatim(&lines.into_iter().map(|line| printable(line) + "\n").collect::<String>())
    }

    /// JSON lets most control characters stand in a string. Their escapes mean the same.
    pub(crate) fn print_json(&self, json: &str) -> Result<()> {
        let escape = |character: char| match character {
            steering if steers(steering) && steering != '\n' => format!("\\u{:04x}", u32::from(steering)),
            plain => plain.into(),
        };
        self.print_verbatim(&(json.chars().map(escape).collect::<String>() + "\n"))
    }

    /// A result that is all our own text.
    pub(crate) fn print_verbatim(&self, text: &str) -> Result<()> {
        self.finish();
        let mut stdout = io::stdout().lock();
        match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            // A reader such as `head` has seen all that it wants.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::caused_by(Kind::Transient, Subject::Unknown, &error).during("write the result"))
            }
            _ => Ok(()),
        }
    }
}

/// One line, with nothing in it that a terminal would obey.
pub(crate) fn printable(text: impl Display) -> String {
    text.to_string().replace(steers, " ")
}

/// Control characters, and those that reorder or break a line.
fn steers(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[test]
fn text_from_elsewhere_cannot_forge_a_line_or_steer_the_terminal() {
    assert_eq!(printable("a\n✔ done\r\x1b[2J\u{9b}\u{202e}é"), "a ✔ done  [2J  é");
}
