//! The Nodes, as far as the pod network concerns them.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use kube::{Api, Client, ResourceExt};
use lazuli_error::{Result, Subject};
use lazuli_machines::{MachineId, labels};
use lazuli_runtime::{Events, Health, Heartbeat, Mirror, Watch, subject_of};
use tokio::time::sleep;

use crate::cidrs::block;

/// No loop here waits for a server, so this much silence means that it is stuck.
const PATIENCE: Duration = Duration::from_secs(120);
/// Every round looks at every Node, so a burst of changes shares one.
const GATHER: Duration = Duration::from_millis(50);
/// Nothing announces that a view has become current again, or that a retry is due.
const TICK: Duration = Duration::from_secs(1);

/// What a controller gets from its process.
#[derive(Clone)]
pub struct Context {
    /// It lists, watches and patches Nodes.
    pub client: Client,
    /// Where failures that concern one Node are told.
    pub events: Events,
    /// Where the controller adds its checks.
    pub health: Health,
    /// A label selector. Other Nodes are not served, but keep the blocks and routes that they have.
    pub node_selector: Option<String>,
}

/// One Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name.
    pub name: Arc<str>,
    /// What tells it from an earlier Node of that name.
    pub uid: Arc<str>,
    /// What it runs on.
    pub backing: Backing,
    /// `spec.podCIDRs`.
    pub blocks: Vec<IpNet>,
    /// Its internal addresses. A change is a reason to ask Azure, from which alone a next hop comes.
    pub addresses: Vec<IpAddr>,
}

/// What a Node runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Backing {
    /// This Azure machine.
    Machine(MachineId),
    /// It has no provider ID yet.
    Unknown,
    /// Something that is not the cloud provider's business.
    Unmanaged,
}

impl Member {
    /// `None` for a Node without a name or a UID, which no API server gives.
    pub fn of(node: &Node) -> Option<Self> {
        let spec = node.spec.as_ref();
        let provider_id = spec.and_then(|spec| spec.provider_id.as_deref());
        let backing = match provider_id.and_then(MachineId::from_provider_id) {
            _ if labels::is_unmanaged(provider_id, node.labels()) => Backing::Unmanaged,
            machine => machine.map_or(Backing::Unknown, Backing::Machine),
        };
        let blocks = spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
        let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let internal = addresses.filter(|address| address.type_ == "InternalIP");
        Some(Self {
            name: node.metadata.name.as_deref()?.into(),
            uid: node.metadata.uid.as_deref()?.into(),
            backing,
            blocks: blocks.filter_map(|text| block(text)).collect(),
            addresses: internal.filter_map(|address| address.address.parse().ok()).collect(),
        })
    }

    pub(crate) fn subject(&self) -> Subject {
        subject_of::<Node>(None, &self.name)
    }

    pub(crate) fn reference(&self) -> ObjectReference {
        lazuli_runtime::node_reference(&self.name, &self.uid)
    }
}

/// A Node, with a detail that only one controller needs.
pub(crate) type Entry<T> = Arc<(Arc<Member>, T)>;

/// One controller's view of every Node.
pub(crate) struct Nodes<T> {
    pub(crate) api: Api<Node>,
    all: Mirror<(Arc<Member>, T)>,
    selected: Option<Mirror<Arc<str>>>,
    heartbeat: Heartbeat,
}

impl<T: PartialEq + Send + Sync + 'static> Nodes<T> {
    pub(crate) fn watch(context: &Context, controller: &str, detail: fn(&Node, &Member) -> T) -> Self {
        let (api, watch) = (Api::<Node>::all(context.client.clone()), Watch::all().page_size(100));
        let selected = context.node_selector.as_ref().map(|selector| {
            let selected =
                Mirror::start(api.clone(), watch.clone().labels(selector), |node| node.uid().map(Arc::from));
            context.health.ready_when(&format!("{controller}-selector"), selected.check());
            selected
        });
        let all = Mirror::start(api.clone(), watch, move |node| {
            let member = Member::of(&node)?;
            let detail = detail(&node, &member);
            Some((Arc::new(member), detail))
        });
        context.health.ready_when(&format!("{controller}-watch"), all.check());
        Self { api, all, selected, heartbeat: context.health.heartbeat(controller, PATIENCE) }
    }

    /// Every Node by name, served or not. An error if the view is not current.
    pub(crate) fn current(&self) -> Result<Vec<Entry<T>>> {
        self.selected.iter().try_for_each(Mirror::status)?;
        self.all.status().map(|()| self.all.list())
    }

    pub(crate) fn serves(&self, member: &Member) -> bool {
        let is_selected =
            |selected: &Mirror<_>| selected.get("", &member.name).as_deref() == Some(&member.uid);
        self.selected.as_ref().is_none_or(is_selected)
    }

    /// Waits until the next round is due, which `other` can bring about too.
    pub(crate) async fn pause(&mut self, other: impl Future) {
        self.heartbeat.beat();
        tokio::select! {
            () = self.all.changed() => {}
            _ = other => {}
            () = sleep(TICK) => return,
        }
        sleep(GATHER).await;
    }
}
