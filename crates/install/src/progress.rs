//! What a long operation tells its user along the way.

use std::fmt;

use lazuli_error::{Error, Kind, Subject};

/// One line of progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    /// Work has begun, or is waiting for something. The next note replaces it.
    Working,
    /// Something was seen to be done.
    Done,
    /// Something that the user should know, and that stops nothing.
    Warning,
}

/// Receives progress. The text may quote the cluster or Azure, so it is not safe for a terminal as it is.
pub type Progress<'a> = &'a (dyn Fn(Note, &str) + Sync);

/// The error of an operation that its user has cut short.
pub fn interrupted() -> Error {
    Error::new(Kind::Transient, Subject::Caller, "interrupted before the end")
        .with_advice("What was done stays done. Run the command again to go on.")
}

/// The first few of many, for a message.
pub fn some_of(all: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut all = all.into_iter();
    let first: Vec<_> = all.by_ref().take(5).map(|one| one.to_string()).collect();
    match all.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}
