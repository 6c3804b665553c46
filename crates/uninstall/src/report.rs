//! The account of an uninstall: everything that it came across, and what became of it.

use std::{collections::BTreeMap, fmt};

use lazuli_error::{Error, Errors, Kind, Subject};
use lazuli_install::Address;
use serde::Serialize;

/// An object, a mark of ours on someone else's object, or an Azure resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Item {
    /// A Kubernetes kind, or `Azure`.
    pub kind: String,
    /// The object's namespace, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The object's name, or the resource's ID.
    pub name: String,
    /// The part of the object that is meant, such as a finalizer. `None` means all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<String>,
}

impl Item {
    pub(crate) fn new(kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self { kind: kind.into(), namespace: namespace.map(Into::into), name: name.into(), part: None }
    }

    pub(crate) fn part(&self, part: impl fmt::Display) -> Self {
        Self { part: Some(part.to_string()), ..self.clone() }
    }

    pub(crate) fn subject(&self) -> Subject {
        Subject::object(&self.kind, self.namespace.as_deref(), &self.name)
    }
}

impl From<&Address> for Item {
    fn from(address: &Address) -> Self {
        Self::new(&address.kind, address.namespace.as_deref(), &address.name)
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.part.iter().try_for_each(|part| write!(f, "{part} of "))?;
        self.subject().fmt(f)
    }
}

/// What became of an item.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "fate", content = "reason", rename_all = "camelCase")]
pub enum Fate {
    /// It is to go, and nothing was tried yet.
    Planned,
    /// It was seen to be gone.
    Removed,
    /// It stays on purpose, for this reason.
    Kept(String),
    /// It should be gone and was not seen to be, for this reason.
    Remains(String),
}

/// Every item with its fate, and every failure.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Each item.
    pub items: BTreeMap<Item, Fate>,
    /// What went wrong, once for each cause.
    pub errors: Errors,
}

impl Report {
    /// `Ok` only if nothing failed and nothing remains.
    pub fn into_result(self) -> Result<(), Errors> {
        self.errors.into_result()?;
        let unexplained = self.items.iter().find(|(_, fate)| matches!(fate, Fate::Remains(_)));
        let error =
            |(item, _): (&Item, _)| Error::new(Kind::Blocked, item.subject(), format!("{item} remains"));
        unexplained.map(error).into_iter().collect::<Errors>().into_result()
    }

    pub(crate) fn set(&mut self, items: impl IntoIterator<Item = Item>, fate: &Fate) {
        self.items.extend(items.into_iter().map(|item| (item, fate.clone())));
    }

    /// Records how an attempt to remove some items ended, and says whether they are gone.
    pub(crate) fn settle(
        &mut self,
        items: impl IntoIterator<Item = Item>,
        outcome: Result<(), Error>,
    ) -> bool {
        let fate = outcome.as_ref().map_or_else(|error| Fate::Remains(brief(error)), |()| Fate::Removed);
        self.set(items, &fate);
        self.errors.keep(outcome).is_some()
    }
}

/// The cause itself is told once, at the end.
fn brief(error: &Error) -> String {
    error.code().unwrap_or(error.kind().reason()).into()
}
