//! Turns a spec into a target: a load balancer, frontends, pools and rules.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use lazuli_azure::{IpFamily, ResourceId};
use lazuli_error::Kind;

use super::{
    Stop, address,
    census::Census,
    owner::{Half, IpChoice, Owner, Target},
    placement::{Placer, local_pool_names},
    refusal,
    view::{Front, Slot, View},
};
use crate::{
    Cluster, Warning,
    azure::Source,
    name::{self, Name},
    resources::{Binding, Frontend, Rule},
    service::{Side, Spec},
};

/// What makes two Services share a frontend.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Public(ResourceId),
    Private(IpAddr),
}

pub(super) struct Resolver<'a, 'b> {
    view: &'a View<'a>,
    census: &'b Census<'b>,
    cluster: &'b Cluster,
    placer: Placer<'a>,
    /// The frontends that older Services want in this plan.
    claimed: HashMap<Shared, (&'a Slot<'a>, Frontend)>,
    claimed_pools: HashSet<(&'a ResourceId, Name)>,
}

impl<'a, 'b> Resolver<'a, 'b> {
    pub(super) fn new(view: &'a View<'a>, census: &'b Census<'b>, cluster: &'b Cluster) -> Self {
        Self {
            view,
            census,
            cluster,
            placer: Placer::new(view),
            claimed: HashMap::new(),
            claimed_pools: HashSet::new(),
        }
    }

    pub(super) fn target(&mut self, owner: &Owner<'a>, spec: &'a Spec) -> Result<Target<'a>, Stop> {
        let spec = self.variant(owner, spec)?;
        let is_internal = spec.is_internal;
        let ip_of = |side| {
            if is_internal {
                Ok(None)
            } else {
                address::choose(self.view, self.census, owner, spec, side).map(Some)
            }
        };
        let ips = spec.sides.iter().map(ip_of).collect::<Result<Vec<_>, _>>()?;
        let anchor = spec
            .sides
            .iter()
            .zip(&ips)
            .find_map(|(side, ip)| self.anchor(owner, side, ip.as_ref(), is_internal));
        let slot = self.placer.place(self.cluster, owner, spec, is_internal, anchor)?;
        if slot.balancer().is_some_and(|balancer| balancer.is_basic) {
            let message = format!("{} is of the Basic SKU, which Azure has retired", slot.id().short());
            let advice = "Upgrade it and its public IPs to Standard.";
            return Err(Stop::Refused(refusal(
                Kind::Blocked,
                slot.id().subject(),
                "BasicLoadBalancer",
                message,
                advice,
            )));
        }

        let mut halves = Vec::<Half>::new();
        for (side, ip) in spec.sides.iter().zip(ips) {
            let shared = shared(side, ip.as_ref());
            let claimed = shared
                .as_ref()
                .and_then(|shared| self.claimed.get(shared))
                .filter(|(claimed, _)| claimed.is(slot));
            let frontend = match (claimed, &ip) {
                (Some((_, frontend)), _) => frontend.clone(),
                (None, Some(ip)) => self.public_frontend(owner, slot, side, ip),
                (None, None) => self.private_frontend(owner, slot, spec, side)?,
            };
            let address = match ip {
                // Security entries for an address that is on its way out would outlive all proof of whose they are.
                Some(IpChoice::Existing(ip)) => ip.address.filter(|_| !self.view.may_be_going(ip)),
                _ => frontend.private_address(),
            };
            let pool = self.pool(owner, slot, spec, side);
            let rules = side.rules.iter().map(|rule| Rule {
                name: rule.name.clone(),
                frontend: frontend.name.clone(),
                pool: Some(pool.clone()),
                probe: rule.probe.as_ref().map(|probe| probe.name.clone()),
                forwarding: rule.forwarding.clone(),
            });
            halves.push(Half { side, ip, rules: rules.collect(), frontend, address, pool });
        }
        for half in &halves {
            self.claimed.extend(
                shared(half.side, half.ip.as_ref()).map(|shared| (shared, (slot, half.frontend.clone()))),
            );
        }
        Ok(Target { spec, slot, halves, waits_for_port: false })
    }

    fn variant(&self, owner: &Owner, spec: &'a Spec) -> Result<&'a Spec, Stop> {
        let Some(if_public) = spec.if_public_already.as_deref() else { return Ok(spec) };
        self.view.blindness().or(owner.holdings.gap.as_ref()).cloned().map_or(Ok(()), Err)?;
        let on_fronts = owner
            .holdings
            .fronts
            .iter()
            .filter(|(slot, _)| !slot.name.is_internal)
            .map(|(_, front)| front.address);
        let mut public = on_fronts.chain(owner.holdings.ips.iter().map(|ip| ip.address)).flatten();
        if public.any(|address| {
            owner.intent.published.contains(&address) && !owner.wishes.additional.contains(&address)
        }) {
            let message = "azure-load-balancer-internal is not exactly \"true\", and the Service keeps the public address \
                           that it got that way. Write \"true\" to make it internal, or remove the annotation.";
            owner.warnings.borrow_mut().push(Warning::new("PublicDespiteAnnotation", message));
            return if_public.as_ref().map_err(|error| Stop::Refused(error.clone()));
        }
        spec.sides
            .iter()
            .try_for_each(|side| address::require_no_lost_address(self.view, owner, side.family))?;
        Ok(spec)
    }

    /// The load balancer that a Service cannot leave, because others use its address there.
    fn anchor(
        &self,
        owner: &Owner,
        side: &Side,
        ip: Option<&IpChoice>,
        is_internal: bool,
    ) -> Option<&'a Slot<'a>> {
        let holding = match ip {
            Some(IpChoice::Existing(ip)) => self.view.front_of(ip),
            Some(IpChoice::New(_)) => None,
            None => side
                .address
                .or(owner.published(side.family).next())
                .and_then(|address| self.view.front_at(address)),
        };
        let is_named = side.address.is_some() || side.ip_name.is_some();
        let is_fixed = |(slot, front): &(&Slot, &Front)| {
            slot.name.is_internal == is_internal
                && (is_named || (owner.owns(&front.frontend.name) && !is_alone_on(owner, slot, front)))
        };
        let claimed = || Some(self.claimed.get(&shared(side, ip)?)?.0);
        holding.filter(is_fixed).map(|(slot, _)| slot).or_else(claimed)
    }

    fn public_frontend(&self, owner: &Owner, slot: &Slot, side: &Side, ip: &IpChoice) -> Frontend {
        let holding = if let IpChoice::Existing(ip) = ip { self.view.front_of(ip) } else { None };
        match holding.filter(|(holder, _)| holder.is(slot)) {
            Some((_, front)) => front.frontend.clone(),
            None => Frontend {
                name: self.name(owner, slot, side, true),
                binding: Binding::Public(ip.id().clone()),
                zones: Vec::new(),
            },
        }
    }

    fn private_frontend(
        &self,
        owner: &Owner<'a>,
        slot: &Slot,
        spec: &Spec,
        side: &Side,
    ) -> Result<Frontend, Stop> {
        let (sight, family) = (self.view.sight, side.family);
        if let Some((_, front)) =
            side.address.and_then(|address| self.view.front_at(address)).filter(|(holder, _)| holder.is(slot))
        {
            return Ok(front.frontend.clone());
        }
        let subnet_id = sight.settings.subnet(spec.subnet.as_deref()).map_err(Stop::Refused)?;
        let is_published =
            |front: &Front| owner.published(family).any(|address| front.address == Some(address));
        let is_own = |slot: &Slot, front: &Front| {
            let is_inherited =
                front.frontend.name.prefix().is_some_and(|prefix| !self.census.is_serving(prefix));
            let is_live = |user: &Name| {
                !owner.owns(user) && user.prefix().is_some_and(|prefix| self.census.is_serving(prefix))
            };
            let is_shared = slot
                .balancer()
                .is_some_and(|balancer| balancer.users(&front.frontend.name).iter().any(is_live));
            owner.owns(&front.frontend.name) || (is_inherited && is_published(front) && !is_shared)
        };
        // Changing `subnetName` moves nothing, so a frontend under its usual name is in the right subnet.
        let fits = |frontend: &Frontend| {
            matches!(&frontend.binding, Binding::Private { subnet, family: own, .. }
                if *own == family && (*subnet == subnet_id || (spec.subnet.is_none() && frontend.name == side.frontend)))
        };
        let own =
            owner.holdings.fronts.iter().filter(|(slot, front)| {
                side.address.is_none() && is_own(slot, front) && fits(front.frontend)
            });
        let own = own.max_by_key(|(holder, front)| (holder.is(slot), is_published(front)));
        // The address in the status comes back if its frontend was removed or edited by hand.
        let vacated = owner
            .published(family)
            .find(|address| side.address.is_none() && self.view.front_at(*address).is_none());
        let here = own.filter(|(holder, _)| holder.is(slot)).map(|(_, front)| front.frontend);
        if let (Some(frontend), None) = (here, vacated) {
            return Ok(frontend.clone());
        }

        let source = Source::Subnet(subnet_id.clone());
        let refuse = |code, problem: String, advice| {
            let error = refusal(
                Kind::Invalid,
                subnet_id.subject(),
                code,
                format!("{} {problem}", subnet_id.short()),
                advice,
            );
            sight.confirmed(&source, owner.wishes.seen, error)
        };
        let subnet = sight.subnet(&subnet_id)?;
        let subnet = subnet.ok_or_else(|| {
            refuse("SubnetNotFound", "does not exist".into(), "Name a subnet of the cluster's network.")
        })?;
        if let Some(address) = side.address.filter(|address| !subnet.contains(*address)) {
            let advice = "Choose an address in the subnet, or name the address's subnet in azure-load-balancer-internal-subnet.";
            return Err(refuse("AddressNotInSubnet", format!("does not contain {address}"), advice));
        }
        if !subnet.prefixes.iter().any(|prefix| IpFamily::of(prefix.addr()) == family) {
            return Err(refuse(
                "AddressNotInSubnet",
                format!("has no {family} range"),
                "Add one, or take that family off the Service.",
            ));
        }
        let vacated = vacated.filter(|address| subnet.contains(*address));
        if let (Some(frontend), None) = (here, vacated) {
            return Ok(frontend.clone());
        }
        let address = side
            .address
            .or(vacated)
            .or(own.and_then(|(_, front)| front.address).filter(|address| subnet.contains(*address)));
        let earlier = owner
            .holdings
            .fronts
            .iter()
            .find(|(slot, front)| slot.name.is_internal && owner.owns(&front.frontend.name));
        let zones = earlier.map_or_else(|| sight.zones(), |(_, front)| Ok(front.frontend.zones.clone()))?;
        // A restricted Service's rules may follow only once its new address is known and secured.
        let may_replace = address.is_some() || !owner.wishes.access.is_restricted();
        let name = self.name(owner, slot, side, may_replace);
        Ok(Frontend { name, binding: Binding::Private { subnet: subnet_id, family, address }, zones })
    }

    /// The usual name, unless a frontend that must stay has it.
    fn name(&self, owner: &Owner, slot: &Slot, side: &Side, may_replace: bool) -> Name {
        let is_replaceable = |front: &Front| {
            let ip = front.ip.as_ref().ok().copied().flatten();
            let is_of_this_family = front.address.is_none_or(|address| IpFamily::of(address) == side.family);
            may_replace
                && is_of_this_family
                && is_alone_on(owner, slot, front)
                && self.census.askers(front.address, ip).next().is_none()
        };
        let spare = (1..).map(|number| Name::new(format!("{}-{number}{}", owner.wishes.prefix, side.suffix)));
        let mut names = std::iter::once(side.frontend.clone()).chain(spare);
        names
            .find(|name| slot.fronts.get(name).is_none_or(is_replaceable))
            .unwrap_or_else(|| side.frontend.clone())
    }

    fn pool(&mut self, owner: &Owner, slot: &'a Slot<'a>, spec: &Spec, side: &Side) -> Name {
        let settings = self.view.sight.settings;
        if !(spec.is_local && settings.has_many_balancers()) {
            return settings.pool(side.family).clone();
        }
        // `a-b/c` and `a/b-c` would get the same name.
        let [usual, spare] = local_pool_names(owner, side.family);
        let is_on = |rule: &Rule, pool: &Name| rule.pool.as_ref() == Some(pool);
        let is_used =
            |pool| owner.holdings.rules.iter().any(|(holder, rule)| holder.is(slot) && is_on(rule, pool));
        let is_taken = || {
            slot.balancer().is_some_and(|balancer| balancer.rules.values().any(|rule| is_on(rule, &usual)))
        };
        let is_free = name::is_legal(usual.as_str())
            && settings.family_of_pool(&usual).is_none()
            && (is_used(&usual) || !is_taken());
        if is_free && !is_used(&spare) && self.claimed_pools.insert((slot.id(), usual.clone())) {
            usual
        } else {
            spare
        }
    }
}

fn shared(side: &Side, ip: Option<&IpChoice>) -> Option<Shared> {
    ip.map(|ip| Shared::Public(ip.id().clone())).or(side.address.map(Shared::Private))
}

pub(super) fn is_alone_on(owner: &Owner, slot: &Slot, front: &Front) -> bool {
    slot.balancer()
        .is_none_or(|balancer| balancer.users(&front.frontend.name).iter().all(|user| owner.owns(user)))
}
