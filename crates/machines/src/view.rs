//! What the views of Azure's JSON share.
//!
//! Whole generated models are not used: they are large, and one strange word in a field that we do not
//! need fails the entire machine.

use std::collections::HashSet;

pub(crate) use lazuli_azure::models::compute::SubResource as Reference;
use lazuli_azure::{Document, ResourceId};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};

/// A machine has the name, and a scale set's model the prefix.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OsProfile {
    pub(crate) computer_name: Option<Box<str>>,
    pub(crate) computer_name_prefix: Option<Box<str>>,
}

/// The view of a resource. An odd one is still there, with nothing known of it but its ID and state.
pub(crate) fn or_blank<T: DeserializeOwned + Default>(document: &Document) -> T {
    document.read().unwrap_or_else(|error| {
        tracing::warn!(%error, "a resource has an unexpected shape, and counts as present but unknown");
        T::default()
    })
}

/// Azure writes an empty value as `null`, or leaves it out.
pub(crate) fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

pub(crate) fn id_of(reference: &Reference) -> Option<ResourceId> {
    ResourceId::parse(reference.id.as_deref()?).ok()
}

/// The position of the only item, or else of the one that is marked primary.
pub(crate) fn primary<T>(items: &[T], is_primary: impl Fn(&T) -> bool) -> Option<usize> {
    if items.len() == 1 { Some(0) } else { items.iter().position(is_primary) }
}

/// Lets the thousands of items of one list share the few IDs that they all mention.
#[derive(Default)]
pub(crate) struct SharedIds(HashSet<ResourceId>);

impl SharedIds {
    pub(crate) fn share(&mut self, id: ResourceId) -> ResourceId {
        self.0.get(&id).cloned().unwrap_or_else(|| {
            self.0.insert(id.clone());
            id
        })
    }
}
