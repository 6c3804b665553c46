//! Azure as the planner sees it. Every answer is present, absent or a reason why it is unknown.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use lazuli_azure::{Document, ProvisioningState, ResourceId};
use lazuli_error::{Error, Kind};
use lazuli_machines::{Machine, Nic, ScaleSet};
use lazuli_reconcile::Observed;
use tokio::time::Instant;

use super::{Stop, World, Write, refusal};
use crate::{
    Settings,
    azure::{Action, Change, Reading, Source},
    name::Name,
    resources::{Balancer, FRONTENDS, Frontend, PrivateLink, PublicIp, PublicIps, SecurityGroup, Subnet},
    settings::BalancerName,
};

/// How often we look while someone else's operation runs on something that we need.
const FOLLOW_NETWORK: Duration = Duration::from_secs(2);
const FOLLOW_COMPUTE: Duration = Duration::from_secs(10);

pub(super) type Seen<'a, T> = Result<Option<&'a T>, Stop>;

#[derive(Clone, Copy)]
pub(super) struct Sight<'a> {
    pub(super) settings: &'a Settings,
    pub(super) world: &'a World,
}

macro_rules! readers {
    ($($name:ident: $source:ident => $reading:ident($type:ty);)*) => {$(
        pub(super) fn $name(self, id: &ResourceId) -> Seen<'a, $type> {
            Ok(match self.read(&Source::$source(id.clone()))? {
                Reading::$reading(value) => Some(value),
                _ => None,
            })
        }
    )*};
}

impl<'a> Sight<'a> {
    fn read(self, source: &Source) -> Result<&'a Reading, Stop> {
        match self.world.observe(source) {
            Observed::Pending => Err(Stop::Unsure),
            Observed::Failed(error) => Err(Stop::Unread(error.clone())),
            Observed::Read(reading) => Ok(reading),
        }
    }

    readers! {
        balancer: Balancer => Balancer(Balancer);
        public_ips: PublicIps => PublicIps(PublicIps);
        security_group: SecurityGroup => SecurityGroup(SecurityGroup);
        subnet: Subnet => Subnet(Subnet);
        private_links: PrivateLinks => PrivateLinks([PrivateLink]);
        scale_sets: ScaleSets => ScaleSets([ScaleSet]);
        instances: Instances => Machines([Machine]);
        vms: Vms => Machines([Machine]);
        nics: Nics => Nics([Nic]);
        other: Other => Other(Document);
    }

    pub(super) fn public_ip(self, id: &ResourceId) -> Seen<'a, PublicIp> {
        let ips = self.public_ips(&id.resource_group())?;
        Ok(ips.and_then(|ips| ips.by_name.get(&Name::of(id))).map(Arc::as_ref))
    }

    /// The zones that a new address spans.
    pub(super) fn zones(self) -> Result<Vec<String>, Stop> {
        if self.settings.placement.edge_zone.is_some() {
            return Ok(Vec::new());
        }
        Ok(if let Reading::Zones(zones) = self.read(&Source::Zones)? { zones.clone() } else { Vec::new() })
    }

    /// Waits out an operation that is running, since a write would cancel it.
    pub(super) fn at_rest(
        self,
        state: ProvisioningState,
        source: impl FnOnce() -> Source,
    ) -> Result<(), Stop> {
        if state.is_terminal() {
            return Ok(());
        }
        self.follow(&source());
        Err(Stop::Unsure)
    }

    pub(super) fn follow(self, source: &Source) {
        let is_compute = matches!(source, Source::ScaleSets(_) | Source::Instances(_) | Source::Nics(_));
        self.world.follow(source, if is_compute { FOLLOW_COMPUTE } else { FOLLOW_NETWORK });
    }

    pub(super) fn missing_group(self, source: &Source, group: &ResourceId, wished: Instant) -> Stop {
        let (message, advice) =
            (format!("resource group {} does not exist", group.name()), "Create it, or correct its name.");
        self.confirmed(
            source,
            wished,
            refusal(Kind::Absent, group.subject(), "ResourceGroupNotFound", message, advice),
        )
    }

    /// A refusal that rests on `source` stands only on a read that is newer than the wish.
    pub(super) fn confirmed(self, source: &Source, wished: Instant, refusal: Error) -> Stop {
        if self.world.is_newer(source, wished) { Stop::Refused(refusal) } else { Stop::Unsure }
    }
}

pub(super) fn write(id: &ResourceId, source: Source, read: Option<&Document>, action: Action) -> Write {
    Write::new(id.clone(), source, Change { id: id.clone(), read: read.cloned(), action })
}

/// One of the load balancers that the cluster may use.
pub(super) struct Slot<'a> {
    pub(super) name: &'a BalancerName,
    pub(super) seen: Seen<'a, Balancer>,
    pub(super) fronts: BTreeMap<Name, Front<'a>>,
}

/// A frontend with its address.
pub(super) struct Front<'a> {
    pub(super) frontend: &'a Frontend,
    pub(super) address: Option<IpAddr>,
    pub(super) ip: Seen<'a, PublicIp>,
}

impl<'a> Slot<'a> {
    fn new(sight: Sight<'a>, name: &'a BalancerName) -> Self {
        let seen = sight.balancer(&name.id).and_then(|balancer| {
            balancer.map_or(Ok(()), |balancer| {
                sight.at_rest(balancer.document.state, || Source::Balancer(name.id.clone()))
            })?;
            Ok(balancer)
        });
        let balancer = seen.as_ref().ok().copied().flatten();
        let fronts = balancer.into_iter().flat_map(|balancer| {
            balancer.frontends.values().map(move |frontend| {
                // Other people's public IPs may be in groups that we have no right to list.
                let is_of_interest = std::iter::once(&frontend.name)
                    .chain(balancer.users(&frontend.name))
                    .any(|name| name.prefix().is_some());
                let ip = frontend
                    .public_ip()
                    .filter(|_| is_of_interest)
                    .map_or(Ok(None), |id| sight.public_ip(id));
                let address = frontend.private_address().or_else(|| ip.as_ref().ok().copied()??.address);
                (frontend.name.clone(), Front { frontend, address, ip })
            })
        });
        Self { name, fronts: fronts.collect(), seen }
    }

    pub(super) fn id(&self) -> &'a ResourceId {
        &self.name.id
    }

    pub(super) fn source(&self) -> Source {
        Source::Balancer(self.id().clone())
    }

    /// `None` if it is absent or unknown.
    pub(super) fn balancer(&self) -> Option<&'a Balancer> {
        self.seen.as_ref().ok().copied().flatten()
    }

    pub(super) fn frontend_id(&self, name: &Name) -> ResourceId {
        self.id().child(FRONTENDS, name.as_str())
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.name, other.name)
    }
}

pub(super) struct View<'a> {
    pub(super) sight: Sight<'a>,
    pub(super) slots: Vec<Slot<'a>>,
    /// For each address, the index of its slot and its frontend.
    by_address: HashMap<IpAddr, (usize, Name)>,
}

impl<'a> View<'a> {
    pub(super) fn new(sight: Sight<'a>) -> Self {
        let slots: Vec<_> = sight.settings.balancers.iter().map(|name| Slot::new(sight, name)).collect();
        let by_address = slots.iter().enumerate().flat_map(|(index, slot)| {
            slot.fronts.iter().filter_map(move |(name, front)| Some((front.address?, (index, name.clone()))))
        });
        Self { sight, by_address: by_address.collect(), slots }
    }

    /// Why some load balancer is unknown, if one is.
    pub(super) fn blindness(&self) -> Option<&Stop> {
        self.slots
            .iter()
            .filter_map(|slot| slot.seen.as_ref().err())
            .max_by_key(|stop| matches!(stop, Stop::Unsure))
    }

    pub(super) fn front_at(&self, address: IpAddr) -> Option<(&Slot<'a>, &Front<'a>)> {
        let (index, name) = self.by_address.get(&address)?;
        let slot = self.slots.get(*index)?;
        Some((slot, slot.fronts.get(name)?))
    }

    /// The frontend of ours that holds a public IP. The load balancer is the judge, not the IP's back reference.
    pub(super) fn front_of(&self, ip: &PublicIp) -> Option<(&Slot<'a>, &Front<'a>)> {
        let holds = |(_, front): &(&Slot, &Front)| front.frontend.public_ip() == Some(ip.id());
        ip.address.and_then(|address| self.front_at(address)).filter(holds).or_else(|| {
            let slot = self.slot_holding(ip)?;
            slot.fronts.values().map(|front| (slot, front)).find(holds)
        })
    }

    /// Whether a public IP is being deleted, or may be by a write of ours.
    pub(super) fn may_be_going(&self, ip: &PublicIp) -> bool {
        ip.document.state == ProvisioningState::Deleting
            || (self.sight.world.is_being_written(ip.id()) && self.front_of(ip).is_none())
    }

    pub(super) fn slot_holding(&self, ip: &PublicIp) -> Option<&Slot<'a>> {
        let holder = ip.holder.as_ref()?;
        self.slots.iter().find(|slot| slot.id().contains(holder))
    }

    /// What holds a public IP, if that is none of our load balancers.
    pub(super) fn stranger_holding(&self, ip: &'a PublicIp) -> Option<&'a ResourceId> {
        ip.holder.as_ref().filter(|_| self.slot_holding(ip).is_none())
    }
}
