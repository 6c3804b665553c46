//! Resource IDs.

use std::{
    borrow::Cow,
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
    sync::Arc,
};

use lazuli_error::{Error, Kind, Result, Subject};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Segments in `/subscriptions/S/resourceGroups/G`.
const GROUP_DEPTH: usize = 4;
/// Segments in a group's ID followed by `/providers/NAMESPACE/TYPE/NAME`.
const TOP_LEVEL_DEPTH: usize = 8;
const LONGEST_ID: usize = 4096;

/// The ID of a resource group, a resource or a child resource. It is cheap to clone.
///
/// Azure returns IDs in whatever case it likes, so comparison and hashing ignore ASCII case.
///
/// The builders take any text as a name. What would act in a path, and is in no name that Azure allows, is
/// percent-escaped, so a name stays one segment and cannot address another resource.
///
/// ```
/// use lazuli_azure::ResourceId;
///
/// let balancer = ResourceId::group("s", "g").provided("Microsoft.Network/loadBalancers", "kubernetes");
/// let probe = balancer.child("probes", "http");
///
/// assert_eq!(probe, ResourceId::parse(&probe.as_str().to_uppercase())?);
/// assert!(probe.is("Microsoft.Network/loadBalancers/probes") && balancer.contains(&probe));
/// assert_eq!(balancer.child("probes", "../..").parent(), Some(balancer));
/// # Ok::<(), lazuli_error::Error>(())
/// ```
#[derive(Clone)]
pub struct ResourceId(Arc<str>);

impl ResourceId {
    /// Reads an ID, in any case.
    pub fn parse(text: &str) -> Result<Self> {
        let id = text.strip_suffix('/').unwrap_or(text);
        if is_well_formed(id) {
            return Ok(Self(id.into()));
        }
        let shape = "/subscriptions/ID/resourceGroups/GROUP/providers/NAMESPACE/TYPE/NAME";
        let shown = text.get(..text.floor_char_boundary(512)).unwrap_or_default();
        Err(Error::new(Kind::Invalid, Subject::Unknown, format!("{shown:?} is not a resource ID ({shape})")))
    }

    /// A resource group.
    pub fn group(subscription: &str, name: &str) -> Self {
        Self(format!("/subscriptions/{}/resourceGroups/{}", segment(subscription), segment(name)).into())
    }

    /// A top-level resource in this ID's group, of a type such as `Microsoft.Network/loadBalancers`.
    #[must_use]
    pub fn provided(&self, resource_type: &str, name: &str) -> Self {
        Self(format!("{}/providers/{resource_type}/{}", self.prefix(GROUP_DEPTH), segment(name)).into())
    }

    /// A child of this resource, in a collection such as `probes`.
    #[must_use]
    pub fn child(&self, collection: &str, name: &str) -> Self {
        Self(format!("{self}/{collection}/{}", segment(name)).into())
    }

    /// The ID, in the case in which it was given.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The last segment.
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The subscription's GUID.
    pub fn subscription(&self) -> &str {
        self.segments().nth(1).unwrap_or_default()
    }

    /// The resource group that holds this resource, or the group itself.
    #[must_use]
    pub fn resource_group(&self) -> Self {
        self.ancestor(GROUP_DEPTH)
    }

    /// The resource that this one is a part of, or itself if it is not a child.
    #[must_use]
    pub fn top_level(&self) -> Self {
        self.ancestor(TOP_LEVEL_DEPTH)
    }

    /// A child's parent, or a top-level resource's group. A group has none.
    pub fn parent(&self) -> Option<Self> {
        match self.segments().count() {
            ..=GROUP_DEPTH => None,
            depth if depth <= TOP_LEVEL_DEPTH => Some(self.resource_group()),
            depth => Some(self.ancestor(depth - 2)),
        }
    }

    /// Whether this is exactly of a type such as `Microsoft.Network/loadBalancers/probes`.
    pub fn is(&self, resource_type: &str) -> bool {
        let mut wanted = resource_type.split('/');
        self.type_segments().all(|part| wanted.next().is_some_and(|w| w.eq_ignore_ascii_case(part)))
            && wanted.next().is_none()
    }

    /// Whether `other` is this resource, or lies within it.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.split_at_checked(self.0.len()).is_some_and(|(head, rest)| {
            (rest.is_empty() || rest.starts_with('/')) && head.eq_ignore_ascii_case(&self.0)
        })
    }

    /// This resource as the subject of an error.
    pub fn subject(&self) -> Subject {
        Subject::resource(self.as_str())
    }

    /// A form for messages, such as `loadBalancers/kubernetes`.
    pub fn short(&self) -> &str {
        let hidden = if self.is_group() { 2 } else { GROUP_DEPTH + 2 };
        self.0.splitn(hidden + 2, '/').last().unwrap_or_default()
    }

    pub(crate) fn is_group(&self) -> bool {
        self.segments().nth(GROUP_DEPTH).is_none()
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &str> {
        self.0.split('/').skip(1)
    }

    /// The namespace, then each collection. Nothing for a group.
    pub(crate) fn type_segments(&self) -> impl Iterator<Item = &str> {
        let namespace = self.segments().nth(GROUP_DEPTH + 1);
        namespace.into_iter().chain(self.segments().skip(GROUP_DEPTH + 2).step_by(2))
    }

    fn prefix(&self, depth: usize) -> &str {
        self.0.match_indices('/').nth(depth).and_then(|(end, _)| self.0.get(..end)).unwrap_or(&self.0)
    }

    fn ancestor(&self, depth: usize) -> Self {
        let prefix = self.prefix(depth);
        if prefix.len() == self.0.len() { self.clone() } else { Self(prefix.into()) }
    }
}

fn is_well_formed(id: &str) -> bool {
    let Some(path) = id.strip_prefix('/').filter(|_| id.len() <= LONGEST_ID) else { return false };
    let mut depth = 0;
    let segments_are_sound = path.split('/').all(|segment| {
        depth += 1;
        match depth {
            1 => segment.eq_ignore_ascii_case("subscriptions"),
            3 => segment.eq_ignore_ascii_case("resourceGroups"),
            5 => segment.eq_ignore_ascii_case("providers"),
            _ => !matches!(segment, "" | "." | ".."),
        }
    });
    segments_are_sound
        && (depth == GROUP_DEPTH || (depth >= TOP_LEVEL_DEPTH && depth % 2 == 0))
        && !id.bytes().any(|byte| byte.is_ascii_control())
}

/// Any text as exactly one path segment.
pub(crate) fn segment(name: &str) -> Cow<'_, str> {
    let only_dots = name.bytes().all(|byte| byte == b'.');
    let acts = |c: char| only_dots || c.is_ascii_control() || matches!(c, '/' | '\\' | '?' | '#' | '%' | ' ');
    if name.is_empty() {
        return "%".into();
    }
    if !name.contains(acts) {
        return name.into();
    }
    name.chars().map(|c| if acts(c) { format!("%{:02X}", u32::from(c)) } else { c.into() }).collect()
}

impl PartialEq for ResourceId {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0 || (self.0.len() == other.0.len() && self.cmp(other).is_eq())
    }
}

impl Eq for ResourceId {}

impl Ord for ResourceId {
    fn cmp(&self, other: &Self) -> Ordering {
        // IDs share long prefixes, nearly always in the same case: fold only from where they differ.
        let (a, b) = (self.0.as_bytes(), other.0.as_bytes());
        let chunks = a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0);
        let same = 16 * chunks.take_while(|(a, b)| a == b).count();
        a.iter().skip(same).map(u8::to_ascii_lowercase).cmp(b.iter().skip(same).map(u8::to_ascii_lowercase))
    }
}

impl PartialOrd for ResourceId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for ResourceId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Setting this bit folds case eight bytes at a time. What else it merges only shares a hash.
        let (words, rest) = self.0.as_bytes().as_chunks::<8>();
        words.iter().for_each(|word| state.write_u64(u64::from_ne_bytes(*word) | 0x2020_2020_2020_2020));
        rest.iter().for_each(|byte| state.write_u8(byte | 0x20));
        state.write_u8(0);
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl FromStr for ResourceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text)
    }
}

impl Serialize for ResourceId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for ResourceId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
