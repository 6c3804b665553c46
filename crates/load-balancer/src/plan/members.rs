//! Plans who is in each pool. Pools say which machines exist, and probes say which get traffic.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use lazuli_azure::{IpFamily, ResourceId};
use lazuli_error::Error;

use super::{
    Stop, Write,
    homes::{self, Homes},
    owner::Owner,
    placement::local_pool_names,
    relink::{Links, find_vm, holder_of, pool_id},
    view::{Slot, View, write},
};
use crate::{
    Cluster, Node, Warning,
    azure::Action,
    cluster::Stance,
    name::Name,
    resources::{Member, Pool, PoolEdit, SCALE_SETS},
};

/// A pool that some Service relies on.
struct Use<'a> {
    slot: &'a Slot<'a>,
    family: IpFamily,
    /// The Service whose own pool it is.
    local: Option<&'a Owner<'a>>,
    /// The Services that serve through it.
    owners: Vec<&'a Owner<'a>>,
}

pub(super) struct Members<'a> {
    view: &'a View<'a>,
    cluster: &'a Cluster,
    owners: &'a [Owner<'a>],
    homes: Result<Homes<'a>, Stop>,
    warnings: BTreeMap<Arc<str>, Warning>,
    pub(super) links: Links<'a>,
    /// Load balancers that are being deleted, whose pools get no new members.
    pub(super) dissolving: HashSet<&'a ResourceId>,
}

impl<'a> Members<'a> {
    pub(super) fn new(view: &'a View<'a>, cluster: &'a Cluster, owners: &'a [Owner<'a>]) -> Self {
        let is_placed = view.sight.settings.has_many_balancers() && !owners.is_empty();
        let homes = if is_placed { homes::place(view, cluster) } else { Ok(Homes::new()) };
        Self {
            view,
            cluster,
            owners,
            homes,
            warnings: BTreeMap::new(),
            links: Links::new(view, cluster),
            dissolving: HashSet::new(),
        }
    }

    /// Each node that matters to a pool, with its stance on that pool. Any other is an outsider.
    fn stances(&self, slot: &Slot, local: Option<&Owner>) -> Result<Vec<(&'a Node, Stance)>, Stop> {
        let nodes = &self.cluster.nodes;
        if let Some(owner) = local {
            let endpoints = self
                .cluster
                .endpoints
                .as_ref()
                .map_err(|error| Stop::Refused(error.clone().with_code("EndpointsUnreadable")))?;
            let named =
                endpoints.get(owner.intent.name()).into_iter().flatten().filter_map(|name| nodes.get(name));
            return Ok(named.map(|node| (&**node, Stance::Member)).collect());
        }
        let homes = self.homes.as_ref().map_err(Stop::clone)?;
        if homes.is_empty() {
            return Ok(nodes.values().map(|node| (&**node, node.facts.stance)).collect());
        }
        let at_home = homes.get(&Some(slot.name.pair)).into_iter().flatten();
        Ok(at_home.map(|node| (*node, node.facts.stance)).collect())
    }

    /// A preconfigured pool is its maker's business, unless a new Service finds it empty.
    fn is_left_alone(&self, slot: &Slot, pool: Option<&Pool>) -> bool {
        let is_new = |owner: &Owner| {
            owner.target().is_some_and(|target| target.slot.is(slot)) && owner.intent.published.is_empty()
        };
        let is_ours_to_fill =
            |pool: &Pool| pool.is_being_filled || (!pool.has_members() && self.owners.iter().any(is_new));
        slot.name.is_preconfigured
            && pool.is_some_and(|pool| {
                self.view.sight.settings.family_of_pool(&pool.name).is_some() && !is_ours_to_fill(pool)
            })
    }

    fn local(&self, owner: &'a Owner<'a>, pool: &Name) -> Option<&'a Owner<'a>> {
        self.view.sight.settings.family_of_pool(pool).is_none().then_some(owner)
    }

    /// The node addresses that a Service's traffic arrives on without floating IP.
    pub(super) fn reached(
        &self,
        owner: &Owner,
        slot: &Slot,
        pool: &Name,
        family: IpFamily,
    ) -> Result<Vec<IpAddr>, Stop> {
        let local = self.view.sight.settings.family_of_pool(pool).is_none().then_some(owner);
        let pool = slot.balancer().and_then(|balancer| balancer.pools.get(pool));
        let stances = if self.is_left_alone(slot, pool) {
            self.cluster.nodes.values().map(|node| (&**node, Stance::AsItIs)).collect()
        } else {
            self.stances(slot, local)?
        };
        let mut addresses = Vec::new();
        for (node, stance) in stances {
            let Some(address) = node.address(family) else { continue };
            let is_in = match (stance, pool) {
                (Stance::AsItIs, Some(pool)) if pool.holders.is_empty() => pool.addresses.contains(&address),
                (Stance::AsItIs, Some(pool)) => {
                    holder_of(self.view, node)?.is_some_and(|holder| pool.holders.contains(holder))
                }
                _ => stance == Stance::Member,
            };
            addresses.extend(is_in.then_some(address));
        }
        Ok(addresses)
    }

    fn uses(&self) -> BTreeMap<(&'a ResourceId, &'a Name), Use<'a>> {
        let settings = self.view.sight.settings;
        let mut uses = BTreeMap::new();
        for owner in self.owners.iter().filter(|owner| !owner.is_released()) {
            let mut add = |slot: &'a Slot<'a>, pool: &'a Name, family, serves: bool| {
                let new = || Use { slot, family, local: self.local(owner, pool), owners: Vec::new() };
                uses.entry((slot.id(), pool)).or_insert_with(new).owners.extend(serves.then_some(owner));
            };
            for (target, half) in owner
                .target()
                .into_iter()
                .flat_map(|target| target.halves.iter().map(move |half| (target, half)))
            {
                add(target.slot, &half.pool, half.side.family, true);
            }
            // A Service that is held, or cannot move, goes on serving as nodes come and go.
            for (slot, pool) in
                owner.holdings.rules.iter().filter_map(|(slot, rule)| Some((*slot, rule.pool.as_ref()?)))
            {
                let is_own = |family: &IpFamily| {
                    settings.has_many_balancers() && local_pool_names(owner, *family).contains(pool)
                };
                if let Some(family) = settings
                    .family_of_pool(pool)
                    .or_else(|| [IpFamily::V4, IpFamily::V6].into_iter().find(is_own))
                {
                    add(slot, pool, family, false);
                }
            }
        }
        uses
    }

    /// Adds the writes, and returns the nodes that are left out against their wish.
    pub(super) fn plan(mut self, writes: &mut Vec<Write>) -> BTreeMap<Arc<str>, Warning> {
        for ((id, name), usage) in self.uses() {
            let balancer =
                usage.slot.balancer().filter(|balancer| !balancer.is_basic && !self.dissolving.contains(id));
            let Some(pool) = balancer.and_then(|balancer| balancer.pools.get(name)) else { continue };
            let outcome = self
                .stances(usage.slot, usage.local)
                .and_then(|stances| self.tend(&usage, pool, &stances, writes));
            for owner in &usage.owners {
                match &outcome {
                    // Like any Local Service, one with a pool of its own has its address before it has pods.
                    Ok(()) if pool.has_members() || usage.local.is_some() => {}
                    Ok(()) | Err(Stop::Unsure) if !pool.has_members() => {
                        owner.unserved(Stop::Waiting("a node to join the backend pool"))
                    }
                    Err(stop) if !pool.has_members() => owner.unserved(stop.clone()),
                    Err(stop @ (Stop::Failed(_) | Stop::Refused(_))) if usage.local.is_some() => {
                        owner.unfinished(stop.clone())
                    }
                    Ok(()) | Err(_) => {}
                }
            }
        }
        let homeless = self.homes.iter().filter_map(|homes| homes.get(&None)).flatten();
        let warning = Warning::new(
            "FailedToFindLoadBalancerForNode",
            "no load balancer's primaryVMSet or nodeSelector takes this node",
        );
        self.warnings.extend(homeless.map(|node| (node.name().clone(), warning.clone())));
        writes.extend(self.links.into_writes());
        self.warnings
    }

    /// `Ok` if nothing is left to do for the pool.
    fn tend(
        &mut self,
        usage: &Use<'a>,
        pool: &'a Pool,
        stances: &[(&'a Node, Stance)],
        writes: &mut Vec<Write>,
    ) -> Result<(), Stop> {
        let (sight, slot) = (self.view.sight, usage.slot);
        let mut edit = PoolEdit::default();
        let mut outcome = Ok(());
        match (sight.settings.has_ip_pools(), pool.holders.is_empty()) {
            _ if self.is_left_alone(slot, Some(pool)) => return Ok(()),
            (true, true) => self.list_addresses(usage, pool, stances, &mut edit)?,
            (true, false) => return self.migrate_to_addresses(slot, pool, writes),
            // Emptying the pool is what turns it back into a NIC-based one.
            (false, _) if !pool.addresses.is_empty() => edit.removed = pool.addresses.clone(),
            (false, _) => outcome = self.link_nodes(usage, pool, stances),
        }
        for (node, is_down) in stances.iter().filter_map(|(node, _)| Some((*node, node.facts.is_down?))) {
            let holder = || holder_of(self.view, node).ok()?.cloned().map(Member::Holder);
            let member = if pool.holders.is_empty() {
                node.address(usage.family).map(Member::Address)
            } else {
                holder()
            };
            edit.is_down.extend(
                member
                    .filter(|member| pool.is_down.get(member) == Some(&!is_down))
                    .map(|member| (member, is_down)),
            );
        }
        if edit == PoolEdit::default() {
            return outcome;
        }
        let id = pool_id(slot, pool);
        let read = slot.balancer().map(|balancer| &balancer.document);
        writes.push(
            write(&id, slot.source(), read, Action::Pool(edit))
                .excluding(slot.id().clone(), slot.source())
                .in_lane("pools"),
        );
        Err(sight.world.failure(&id).cloned().map_or(Stop::Unsure, Stop::Failed))
    }

    fn list_addresses(
        &self,
        usage: &Use,
        pool: &Pool,
        stances: &[(&Node, Stance)],
        edit: &mut PoolEdit,
    ) -> Result<(), Stop> {
        let settings = self.view.sight.settings;
        if settings.config.virtual_network().is_none() {
            return Err(Stop::Refused(
                Error::invalid("vnetName", "the cloud configuration must set it").with_code("NotConfigured"),
            ));
        }
        let mut staying = HashSet::with_capacity(stances.len());
        for (node, stance) in stances.iter().filter(|(_, stance)| *stance != Stance::Outsider) {
            match node.address(usage.family) {
                Some(address) if pool.addresses.contains(&address) => drop(staying.insert(address)),
                Some(address) if *stance == Stance::Member => {
                    drop(edit.added.insert(address, node.name().clone()))
                }
                _ => {}
            }
        }
        // The pool may also carry outbound traffic, so its last members stay unless they have somewhere else to go.
        let may_be_empty = settings.has_many_balancers() && !self.cluster.nodes.is_empty();
        if may_be_empty || !staying.is_empty() || !edit.added.is_empty() {
            edit.removed =
                pool.addresses.iter().copied().filter(|address| !staying.contains(address)).collect();
        }
        Ok(())
    }

    fn migrate_to_addresses(
        &mut self,
        slot: &'a Slot<'a>,
        pool: &Pool,
        writes: &mut Vec<Write>,
    ) -> Result<(), Stop> {
        let sight = self.view.sight;
        // Models go first: once the pool has no NICs, nothing would lead us to look at them again.
        let (stops, _) = self.links.unlink_models(slot, &[pool], &[]);
        stops.into_iter().max_by_key(Stop::gravity).map_or(Ok(()), Err)?;
        if !sight.settings.config.enable_migrate_to_ip_based_backend_pool_api {
            return Err(self.links.unlink_all(slot, &[pool], &[]).failure.map_or(Stop::Unsure, Stop::Failed));
        }
        let change =
            write(slot.id(), slot.source(), None, Action::MigratePools(vec![pool.name.clone()])).change;
        writes.push(
            Write::new(pool_id(slot, pool), slot.source(), change)
                .excluding(slot.id().clone(), slot.source())
                .in_lane("pools"),
        );
        Err(Stop::Unsure)
    }

    /// A node that the pool already lists costs no read of Compute, so a settled cluster lists no instances.
    fn link_nodes(
        &mut self,
        usage: &Use<'a>,
        pool: &Pool,
        stances: &[(&'a Node, Stance)],
    ) -> Result<(), Stop> {
        let (view, slot, id) = (self.view, usage.slot, pool_id(usage.slot, pool));
        let live: HashSet<_> = stances
            .iter()
            .filter(|_| !self.cluster.departed.is_empty())
            .map(|(node, _)| &node.facts.machine)
            .collect();
        let departed = self
            .cluster
            .departed
            .iter()
            .filter(|node| !live.contains(&node.facts.machine))
            .map(|node| (&**node, Stance::Outsider));
        let (mut stops, mut models, mut leaving) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for (node, stance) in
            stances.iter().copied().chain(departed).filter(|(_, stance)| *stance != Stance::AsItIs)
        {
            let Some(holder) = holder_of(view, node).map_err(|stop| stops.push(stop)).unwrap_or_default()
            else {
                continue;
            };
            match (stance, pool.holders.contains(holder)) {
                (Stance::Outsider, true) => drop(leaving.insert(holder)),
                // A new instance has usually joined through its model already, which a fresh read of the pool shows.
                (Stance::Member, false) if !view.sight.world.is_newer(&slot.source(), node.seen) => {
                    stops.push(Stop::Unsure)
                }
                (Stance::Member, false) => stops.extend(self.join(holder, node, usage, &id).err()),
                _ => {}
            }
            let flexible = || find_vm(view, node).ok()??.vm_set.as_ref().filter(|set| set.is(SCALE_SETS));
            models.extend(
                (stance == Stance::Member)
                    .then(|| Some((node.facts.scale_set.as_ref().or_else(flexible)?, node)))
                    .flatten(),
            );
        }
        for (model, node) in models {
            stops.extend(self.join(model, node, usage, &id).err());
        }
        for holder in leaving.iter().filter(|_| leaving.len() < pool.holders.len()) {
            let left = self
                .links
                .holder(holder, None)
                .and_then(|holder| holder.map_or(Ok(()), |holder| self.links.leave(holder, slot, &id, &[])));
            stops.extend(left.err());
        }
        stops.into_iter().max_by_key(Stop::gravity).map_or(Ok(()), Err)
    }

    fn join(
        &mut self,
        holder: &ResourceId,
        node: &Node,
        usage: &Use<'a>,
        pool: &ResourceId,
    ) -> Result<(), Stop> {
        let Some(holder) = self.links.holder(holder, Some(node))? else { return Ok(()) };
        let is_ours = |pool: &ResourceId| self.view.slots.iter().any(|slot| slot.id().contains(pool));
        if let Some(other) = holder.links.pools.iter().find(|pool| !is_ours(pool)) {
            // Azure allows a machine one public and one internal load balancer. Which the other is, only its name tells.
            let message = format!(
                "{} is in a pool of {}, so it is not added to the cluster's load balancers",
                holder.id.short(),
                other.top_level().short()
            );
            self.warnings.insert(node.name().clone(), Warning::new("BehindAnotherLoadBalancer", message));
            return Ok(());
        }
        self.links.join(holder, usage.slot, usage.family, pool)
    }
}
