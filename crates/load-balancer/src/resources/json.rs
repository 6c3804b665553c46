//! Edits ARM's JSON in place.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use lazuli_azure::{
    Document, IpFamily, ResourceId,
    models::network::{IpVersion, SubResource},
};
use lazuli_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::name::Name;

/// Changes to a list of children, by name. `None` removes the child.
pub(crate) type Edits<T> = BTreeMap<Name, Option<T>>;

/// Where new resources go.
#[derive(Clone, Debug, Hash)]
pub(crate) struct Placement {
    pub(crate) location: String,
    pub(crate) edge_zone: Option<String>,
}

impl Placement {
    /// The resource as it was read, or the start of a new one.
    pub(super) fn body(&self, read: Option<&Document>, for_new: Value) -> Result<Value> {
        read.map(Document::to_value).unwrap_or_else(|| {
            let edge_zone = self.edge_zone.as_ref().map(|name| json!({ "name": name, "type": "EdgeZone" }));
            let mut body = json!({ "location": self.location });
            set_fields(&mut body, json!({ "extendedLocation": edge_zone }));
            set_fields(&mut body, for_new);
            Ok(body)
        })
    }
}

/// The envelope of a resource or child. The generated models of the larger ones pull in all of
/// Microsoft.Network and fail as a whole on one odd word, so only their leaves are used.
#[derive(Deserialize)]
pub(super) struct Envelope<P> {
    #[serde(default)]
    pub(super) name: String,
    pub(super) location: Option<String>,
    pub(super) sku: Option<Sku>,
    pub(super) tags: Option<BTreeMap<String, Option<String>>>,
    pub(super) zones: Option<Vec<String>>,
    pub(super) properties: Option<P>,
}

#[derive(Deserialize)]
pub(super) struct Sku {
    name: Option<String>,
}

impl<P> Envelope<P> {
    pub(super) fn is_basic(&self) -> bool {
        self.sku
            .as_ref()
            .and_then(|sku| sku.name.as_ref())
            .is_some_and(|name| name.eq_ignore_ascii_case("Basic"))
    }

    pub(super) fn named(self) -> Option<(Name, P)> {
        Some((Name::new(self.name), self.properties?))
    }
}

/// A list that ARM may leave out, or send as null.
pub(super) type List<T> = Option<Vec<T>>;

pub(super) fn each<T>(list: List<T>) -> std::vec::IntoIter<T> {
    list.unwrap_or_default().into_iter()
}

pub(super) fn id_of(reference: Option<SubResource>) -> Option<ResourceId> {
    ResourceId::parse(&reference?.id?).ok()
}

pub(super) fn name_of(reference: Option<SubResource>) -> Option<Name> {
    id_of(reference).as_ref().map(Name::of)
}

pub(super) fn address_of(text: Option<String>) -> Option<IpAddr> {
    text?.parse().ok()
}

/// A model's enum as its word. The models match case, and Azure does not.
pub(super) fn word(value: &impl Serialize) -> Name {
    Name::new(serde_json::to_value(value).unwrap_or_default().as_str().unwrap_or_default())
}

/// IPv4 where no version is given.
pub(super) fn family_of(version: Option<IpVersion>) -> IpFamily {
    if version.is_some_and(|version| **word(&version).folded() == *"ipv6") {
        IpFamily::V6
    } else {
        IpFamily::V4
    }
}

pub(super) fn reference(id: &ResourceId) -> Value {
    json!({ "id": id })
}

fn object(value: &mut Value) -> Option<&mut Map<String, Value>> {
    if !value.is_object() {
        *value = json!({});
    }
    value.as_object_mut()
}

/// Sets each of `fields` on `target`, and removes those that are null.
pub(super) fn set_fields(target: &mut Value, fields: Value) {
    let (Some(target), Value::Object(fields)) = (object(target), fields) else { return };
    for (key, value) in fields {
        if value.is_null() {
            target.remove(&key)
        } else {
            target.insert(key, value)
        };
    }
}

pub(super) fn set_properties(resource: &mut Value, fields: Value) {
    if let Some(resource) = object(resource) {
        set_fields(resource.entry("properties").or_insert(Value::Null), fields);
    }
}

pub(super) fn take_children(resource: &mut Value, list: &str) -> Vec<Value> {
    match resource.pointer_mut(&format!("/properties/{list}")).map(Value::take) {
        Some(Value::Array(children)) => children,
        _ => Vec::new(),
    }
}

pub(super) fn put_children(resource: &mut Value, list: &str, children: Vec<Value>) {
    set_properties(resource, Value::Object(Map::from_iter([(list.to_owned(), children.into())])));
}

pub(super) fn child_name(child: &Value) -> Name {
    Name::new(child.get("name").and_then(Value::as_str).unwrap_or_default())
}

/// Applies `edits` to one list of children. `write` sets the fields that we own.
pub(super) fn edit_children<T>(
    resource: &mut Value,
    list: &str,
    edits: &Edits<T>,
    write: impl Fn(&T, &mut Value),
) {
    let mut pending: BTreeMap<_, _> = edits.iter().collect();
    let mut children = take_children(resource, list);
    children.retain_mut(|child| match pending.remove(&child_name(child)) {
        None => true,
        Some(edit) => edit.as_ref().map(|wanted| write(wanted, child)).is_some(),
    });
    children.extend(pending.into_iter().filter_map(|(name, edit)| {
        let mut child = json!({ "name": name.as_str() });
        write(edit.as_ref()?, &mut child);
        Some(child)
    }));
    put_children(resource, list, children);
}

/// Lists edits as `rules: set a, remove b`.
pub(super) fn describe<T>(what: &str, edits: &Edits<T>) -> Option<String> {
    const MOST: usize = 4;
    let verb = |edit: &Option<T>| if edit.is_some() { "set" } else { "remove" };
    let shown: Vec<_> =
        edits.iter().take(MOST).map(|(name, edit)| format!("{} {name}", verb(edit))).collect();
    let more = edits.len().checked_sub(MOST + 1).map(|more| format!(" and {} more", more + 1));
    (!edits.is_empty()).then(|| format!("{what}: {}{}", shown.join(", "), more.unwrap_or_default()))
}

/// Writes the parts of a reason. With none, the write can only be the repair of a failed resource.
pub(super) fn write_reason(
    f: &mut fmt::Formatter<'_>,
    parts: impl IntoIterator<Item = Option<String>>,
) -> fmt::Result {
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    f.write_str(&if parts.is_empty() { "repeat a write that failed".into() } else { parts.join("; ") })
}
