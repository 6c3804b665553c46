//! The state of the simulated Azure: resources, the references between them, and operations.

mod id;
mod links;
mod operation;
mod render;
mod write;

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use azure_core::time::{OffsetDateTime, to_rfc3339};
use serde_json::Value;
use tokio::time::Instant;

pub(crate) use self::{
    id::{Id, Kind, Place},
    links::{Link, Role, claim, links_of, references_in},
    operation::{Effect, Operation, Outcome},
    render::View,
    write::{Draft, Edit, Source, Write, strip_read_only},
};
use crate::{
    ArmError, Call, Detach, Settings, arm::Throttle, entra::Directory, error::Result, imds::Events,
    json::Json,
};

/// A management lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock {
    /// Refuses deletions.
    CanNotDelete,
    /// Refuses every write.
    ReadOnly,
}

pub(crate) struct Resource {
    pub(crate) id: Id,
    pub(crate) kind: Kind,
    /// The body without etags, states and back references.
    pub(crate) body: Value,
    pub(crate) state: String,
    /// The operation that is running on it.
    pub(crate) operation: Option<u64>,
    /// Whether no operation on it has succeeded yet.
    pub(crate) is_new: bool,
    /// Whether a VM that is now gone has run on this NIC, which therefore keeps its MAC address.
    pub(crate) has_served: bool,
    pub(crate) created: Instant,
    pub(crate) power: Option<String>,
    pub(crate) fault_domain: u64,
    /// The ID of a scale set's next instance.
    pub(crate) next_instance: u64,
    pub(crate) links: BTreeSet<Link>,
    version: u64,
    /// The text of each [`View`], kept until the resource changes.
    rendered: [OnceCell<String>; 2],
}

/// Resources are keyed by their ID in lower case. Ordered maps keep every answer deterministic.
pub(crate) struct World {
    pub(crate) settings: Settings,
    pub(crate) started: Instant,
    pub(crate) now: Instant,
    pub(crate) resources: BTreeMap<String, Resource>,
    /// The keys in each list.
    pub(crate) lists: BTreeMap<String, BTreeSet<String>>,
    /// Deleted machines that lists still show: until when, and how.
    pub(crate) ghosts: BTreeMap<String, (Instant, [String; 2])>,
    pub(crate) failed: BTreeSet<String>,
    pub(crate) locks: BTreeMap<String, Lock>,
    pub(crate) reserved_nics: BTreeMap<String, (Instant, Id)>,
    pub(crate) stuck_disks: BTreeMap<String, Detach>,
    /// For each range of addresses, an offset below which none is free.
    pub(crate) first_free: RefCell<BTreeMap<String, u128>>,
    pub(crate) public_addresses_issued: Cell<u32>,
    pub(crate) operations: BTreeMap<u64, Operation>,
    pub(crate) directory: Directory,
    pub(crate) throttle: Throttle,
    pub(crate) events: Events,
    pub(crate) calls: Vec<Call>,
    due: BTreeSet<(Instant, u64)>,
    /// For each target of a link, the IDs that refer to it.
    referrers: BTreeMap<String, BTreeMap<Role, BTreeSet<String>>>,
    serial: Cell<u64>,
}

impl World {
    pub(crate) fn new(settings: Settings) -> Self {
        let now = Instant::now();
        Self {
            settings,
            started: now,
            now,
            resources: BTreeMap::new(),
            lists: BTreeMap::new(),
            ghosts: BTreeMap::new(),
            failed: BTreeSet::new(),
            locks: BTreeMap::new(),
            reserved_nics: BTreeMap::new(),
            stuck_disks: BTreeMap::new(),
            first_free: RefCell::default(),
            public_addresses_issued: Cell::new(0),
            operations: BTreeMap::new(),
            directory: Directory::default(),
            throttle: Throttle::default(),
            events: Events::default(),
            calls: Vec::new(),
            due: BTreeSet::new(),
            referrers: BTreeMap::new(),
            serial: Cell::new(0),
        }
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.serial.update(|serial| serial + 1);
        self.serial.get()
    }

    /// A GUID that looks random and ends in `serial`, which polls read back.
    pub(crate) fn guid_of(&self, serial: u64) -> String {
        let noise = fastrand::Rng::with_seed(self.settings.seed.rotate_left(32) ^ serial).u64(..);
        uuid::Uuid::from_u64_pair(noise, serial | 1 << 63).to_string()
    }

    pub(crate) fn guid(&self) -> String {
        self.guid_of(self.next_serial())
    }

    /// Dates count from the start of 2025, so that a run can be repeated.
    pub(crate) fn date(&self, at: Instant) -> String {
        let since_1970 = Duration::from_secs(1_735_689_600) + (at - self.started);
        to_rfc3339(&(OffsetDateTime::UNIX_EPOCH + since_1970)).replace('Z', "+00:00")
    }

    /// The stored resource that `id` is or is a child of, and the body that `id` names.
    pub(crate) fn find(&self, id: &str) -> Option<(&Resource, &Value)> {
        let key = id.to_ascii_lowercase();
        if let Some(resource) = self.resources.get(&key) {
            return Some((resource, &resource.body));
        }
        let (list, name) = key.rsplit_once('/')?;
        let (owner, collection) = list.rsplit_once('/')?;
        let resource = self.resources.get(owner)?;
        Some((resource, resource.body.child(resource.kind.collection(collection)?, name)?))
    }

    /// The body that `id` names, or null.
    pub(crate) fn body(&self, id: &str) -> &Value {
        self.find(id).map_or(&Value::Null, |(_, body)| body)
    }

    pub(crate) fn resource(&self, id: &Id) -> Result<&Resource> {
        self.resources.get(&id.key).ok_or_else(|| match id.place() {
            Some(place) if place.kind == Kind::Group => {
                let message = format!("Resource group '{}' could not be found.", id.name());
                ArmError::new(404, "ResourceGroupNotFound", message)
            }
            Some(place) if place.kind == Kind::Instance || place.kind.is_derived() => {
                ArmError::not_found(&id.text)
            }
            _ => ArmError::resource_not_found(id),
        })
    }

    pub(crate) fn listed(&self, list_key: &str) -> impl Iterator<Item = &Resource> + use<'_> {
        self.lists.get(list_key).into_iter().flatten().filter_map(|key| self.resources.get(key))
    }

    /// Every stored resource below `id`.
    pub(crate) fn below(&self, id: &Id) -> impl Iterator<Item = &Resource> + use<'_> {
        self.resources.range(format!("{}/", id.key)..format!("{}0", id.key)).map(|(_, resource)| resource)
    }

    /// Changes a stored resource, and with that its etag.
    pub(crate) fn change(&mut self, key: &str, change: impl FnOnce(&mut Resource)) {
        let serial = self.next_serial();
        let Some(resource) = self.resources.get_mut(key) else { return };
        change(resource);
        resource.version = if resource.kind.is_network() { serial } else { resource.version + 1 };
        resource.rendered = Default::default();
        if resource.state == "Failed" {
            self.failed.insert(key.to_owned());
        } else {
            self.failed.remove(key);
        }
    }

    /// Stores a body, unchecked, and follows its references.
    pub(crate) fn store(&mut self, id: &Id, kind: Kind, body: Value) {
        let links = links_of(id, kind, &body);
        let now = self.now;
        self.lists.entry(id.list_key().to_owned()).or_default().insert(id.key.clone());
        self.resources.entry(id.key.clone()).or_insert_with(|| Resource {
            id: id.clone(),
            kind,
            body: Value::Null,
            state: "Succeeded".into(),
            operation: None,
            is_new: false,
            has_served: false,
            created: now,
            power: Some("running".into()),
            fault_domain: 0,
            next_instance: 0,
            links: BTreeSet::new(),
            version: 0,
            rendered: Default::default(),
        });
        self.change(&id.key, |resource| resource.body = body);
        self.relink(&id.key, links);
    }

    /// Edits a stored body, unchecked.
    pub(crate) fn amend(&mut self, id: &Id, edit: impl FnOnce(&mut Value)) {
        let Some(resource) = self.resources.get_mut(&id.key) else { return };
        let (id, kind, mut body) = (resource.id.clone(), resource.kind, resource.body.take());
        edit(&mut body);
        self.store(&id, kind, body);
    }

    /// Removes a stored resource, with everything that goes with it.
    pub(crate) fn remove(&mut self, id: &Id) {
        let Some(resource) = self.resources.get(&id.key) else { return };
        let mut along = self.goes_with(resource);
        along.extend(self.below(id).map(|below| below.id.clone()));
        let (kind, running) = (resource.kind, resource.operation);
        let linger = self.settings.unverified.lists_keep_deleted_for;
        if kind.is_machine() && !linger.is_zero() {
            let views = [View::Plain, View::Expanded].map(|view| self.text(resource, view).to_owned());
            self.ghosts.insert(id.key.clone(), (self.now + linger, views));
        } else if let Some(list) = self.lists.get_mut(id.list_key()) {
            list.remove(&id.key);
        }
        if let Some(operation) = running {
            self.interrupt(operation);
        }
        self.relink(&id.key, BTreeSet::new());
        self.failed.remove(&id.key);
        if let Some(resource) = self.resources.remove(&id.key) {
            match kind {
                Kind::LoadBalancer => self.release_members(id),
                Kind::Vm | Kind::Instance => self.machine_removed(&resource),
                _ => {}
            }
        }
        along.iter().for_each(|id| self.remove(id));
    }
}
