//! One Service's share of a load balancer write: its frontends, rules, probes and pools.

use std::collections::HashSet;

use lazuli_azure::{IpFamily, ProvisioningState, ResourceId};
use lazuli_error::Kind;

use super::{
    Stop, Write,
    owner::{Half, IpChoice, Owner, Target},
    placement::local_pool_names,
    private_links, refusal,
    view::{Front, Slot, View},
};
use crate::{
    name::Name,
    resources::{Balancer, BalancerEdit},
};

/// What Services other than the one at hand need of the load balancers.
pub(super) struct Needs<'a> {
    frontends: HashSet<(&'a ResourceId, &'a Name)>,
    pools: HashSet<(&'a ResourceId, &'a Name)>,
    kept_prefixes: HashSet<&'a str>,
    /// Probes that a rule of someone else's uses.
    borrowed_probes: HashSet<(&'a ResourceId, &'a Name)>,
}

impl<'a> Needs<'a> {
    pub(super) fn of(view: &'a View<'a>, owners: &'a [Owner<'a>]) -> Self {
        let targets = owners.iter().filter_map(Owner::target);
        let halves = targets.flat_map(|target| target.halves.iter().map(|half| (target.slot.id(), half)));
        let borrowed = view.slots.iter().flat_map(|slot| {
            let rules = slot.balancer().into_iter().flat_map(|balancer| balancer.rules.values());
            rules.filter_map(|rule| {
                Some((slot.id(), rule.probe.as_ref().filter(|probe| probe.prefix() != rule.name.prefix())?))
            })
        });
        Self {
            frontends: halves.clone().map(|(id, half)| (id, &half.frontend.name)).collect(),
            pools: halves.map(|(id, half)| (id, &half.pool)).collect(),
            kept_prefixes: owners.iter().filter(|owner| owner.is_kept()).map(|owner| &**owner.id()).collect(),
            borrowed_probes: borrowed.collect(),
        }
    }
}

pub(super) struct Share<'a, 'b> {
    pub(super) view: &'a View<'a>,
    pub(super) needs: &'b Needs<'a>,
    pub(super) owner: &'a Owner<'a>,
    pub(super) slot: &'a Slot<'a>,
}

impl Share<'_, '_> {
    /// The edits that are possible now. Private link services in the way are added to `writes`.
    pub(super) fn edit(&self, writes: &mut Vec<Write>) -> BalancerEdit {
        let (owner, mut edit) = (self.owner, BalancerEdit::default());
        let may_remove = match owner.target() {
            Some(target) if target.slot.is(self.slot) => self.add(target, &mut edit),
            // The old place serves until the new one does, unless the new one needs its address.
            Some(target) => self.holds_address_of(target) || (is_in_place(target) && has_members(target)),
            None => owner.is_released(),
        };
        let Some(balancer) = self.slot.balancer() else { return edit };
        let mut removal = BalancerEdit::default();
        self.remove_rules(balancer, &mut removal);
        let spare: Vec<_> = self.spare_frontends(balancer).collect();
        if !may_remove {
            if !owner.is_kept() && (!removal.is_empty() || !spare.is_empty()) {
                owner.unfinished(Stop::Unsure);
            }
            return edit;
        }
        for front in spare {
            match self.clear(balancer, front, writes) {
                // The answer is a moment away, and saves a second write.
                Err(Stop::Unsure) => {
                    owner.unfinished(Stop::Unsure);
                    return BalancerEdit::default();
                }
                Ok(()) => drop(removal.frontends.insert(front.frontend.name.clone(), None)),
                Err(stop) => owner.unfinished(stop),
            }
        }
        edit.merge(removal);
        edit
    }

    /// Says whether the old children may go in the same write.
    fn add(&self, target: &Target, edit: &mut BalancerEdit) -> bool {
        let (owner, security, balancer) = (self.owner, self.owner.security.get(), self.slot.balancer());
        if target.waits_for_port {
            owner.unserved(Stop::Waiting("another Service to give up its port"));
            return true;
        }
        let mut wanted = BalancerEdit::default();
        let missing = target.halves.iter().filter(|half| !target.has_frontend(half));
        wanted
            .frontends
            .extend(missing.clone().map(|half| (half.frontend.name.clone(), Some(half.frontend.clone()))));
        let rules = target
            .rules()
            .filter(|rule| balancer.and_then(|balancer| balancer.rules.get(&rule.name)) != Some(rule));
        wanted.rules.extend(rules.map(|rule| (rule.name.clone(), Some(rule.clone()))));
        let probes = target
            .probes()
            .filter(|probe| balancer.and_then(|balancer| balancer.probes.get(&probe.name)) != Some(probe));
        wanted.probes.extend(probes.map(|probe| (probe.name.clone(), Some(probe.clone()))));
        let pools = target.halves.iter().map(|half| &half.pool);
        let pools = pools.filter(|pool| balancer.is_none_or(|balancer| !balancer.pools.contains_key(*pool)));
        wanted.pools.extend(pools.map(|pool| (pool.clone(), Some(()))));
        if wanted.is_empty() {
            return true;
        }

        // Rules follow their frontend to its new address, so only its own Service knows when that is safe.
        let is_anothers = |name: &Name| !owner.owns(name) && self.slot.fronts.contains_key(name);
        if wanted.frontends.keys().any(is_anothers) {
            owner.unserved(Stop::Waiting("another Service to move to the address that they share"));
            return false;
        }
        owner.unserved(Stop::Unsure);
        if security.is_refused || !missing.clone().all(|half| self.is_attachable(half)) {
            return false;
        }
        if owner.wishes.access.is_restricted() && !security.is_exact {
            // Its entries come before its rules, and need the address that only a frontend can get.
            wanted.frontends.retain(|name, _| {
                missing.clone().any(|half| half.frontend.name == *name && half.address.is_none())
            });
            edit.frontends = wanted.frontends;
            return false;
        }
        *edit = wanted;
        true
    }

    fn is_attachable(&self, half: &Half) -> bool {
        match &half.ip {
            Some(IpChoice::New(_)) => false,
            Some(IpChoice::Existing(ip)) => {
                let holder = self.view.front_of(ip).map(|(slot, _)| slot).or(self.view.slot_holding(ip));
                ip.document.state == ProvisioningState::Succeeded
                    && ip.address.is_some()
                    && holder.is_none_or(|slot| slot.is(self.slot))
            }
            None => half.address.is_none_or(|address| self.view.front_at(address).is_none()),
        }
    }

    fn holds_address_of(&self, target: &Target) -> bool {
        let holders = target.halves.iter().filter_map(|half| self.view.front_at(half.address?));
        holders.into_iter().any(|(slot, _)| slot.is(self.slot))
    }

    fn remove_rules(&self, balancer: &Balancer, edit: &mut BalancerEdit) {
        let (owner, slot) = (self.owner, self.slot);
        let target = owner.target().filter(|target| target.slot.is(slot));
        let is_wanted =
            |name: &Name| target.is_some_and(|target| target.rules().any(|rule| rule.name == *name));
        let (staying, going): (Vec<_>, Vec<_>) = owner
            .holdings
            .rules
            .iter()
            .filter(|(holder, _)| holder.is(slot))
            .map(|(_, rule)| *rule)
            .partition(|rule| is_wanted(&rule.name));
        edit.rules.extend(going.iter().map(|rule| (rule.name.clone(), None)));

        // Rules that stay as they are for now still need their probes and pools.
        let staying = if target.is_some_and(|target| target.waits_for_port) { staying } else { Vec::new() };
        let probes = owner.holdings.probes.iter().filter(|(holder, probe)| {
            holder.is(slot)
                && !target.is_some_and(|target| target.probes().any(|wanted| wanted.name == probe.name))
                && !staying.iter().any(|rule| rule.probe.as_ref() == Some(&probe.name))
                && !self.needs.borrowed_probes.contains(&(slot.id(), &probe.name))
        });
        edit.probes.extend(probes.map(|(_, probe)| (probe.name.clone(), None)));

        let settings = self.view.sight.settings;
        if !settings.has_ip_pools()
            || balancer.pools.keys().all(|pool| settings.family_of_pool(pool).is_some())
        {
            return;
        }
        let named =
            [IpFamily::V4, IpFamily::V6].into_iter().flat_map(|family| local_pool_names(owner, family));
        let nameless = going
            .iter()
            .filter(|_| owner.intent.name().is_empty() && settings.has_many_balancers())
            .filter_map(|rule| rule.pool.clone());
        let is_spare = |pool: &Name| {
            let others = balancer
                .rules
                .values()
                .filter(|rule| !owner.owns(&rule.name))
                .chain(staying.iter().copied())
                .map(|rule| &rule.pool);
            balancer.pools.contains_key(pool)
                && settings.family_of_pool(pool).is_none()
                && !self.needs.pools.contains(&(slot.id(), pool))
                && !others
                    .chain(balancer.fixtures.iter().map(|fixture| &fixture.pool))
                    .any(|used| used.as_ref() == Some(pool))
        };
        edit.pools.extend(named.chain(nameless).filter(is_spare).map(|pool| (pool, None)));
    }

    /// Frontends of this cluster's making, of which the Service is the last user.
    fn spare_frontends<'s>(&'s self, balancer: &'s Balancer) -> impl Iterator<Item = &'s Front<'s>> {
        let fronts =
            self.owner.holdings.fronts.iter().filter(|(slot, _)| slot.is(self.slot)).map(|(_, front)| *front);
        fronts.filter(move |front| {
            let name = &front.frontend.name;
            name.prefix().is_some_and(|prefix| !self.needs.kept_prefixes.contains(prefix))
                && !self.needs.frontends.contains(&(self.slot.id(), name))
                && balancer.users(name).iter().all(|user| self.owner.owns(user) || user.prefix().is_none())
        })
    }

    /// `Ok` once nothing keeps the frontend.
    fn clear(&self, balancer: &Balancer, front: &Front, writes: &mut Vec<Write>) -> Result<(), Stop> {
        let name = &front.frontend.name;
        if let Some(user) = balancer.users(name).iter().find(|user| !self.owner.owns(user)) {
            let (subject, message) = (
                self.slot.frontend_id(name).subject(),
                format!("the rule {user}, which is not ours, uses the frontend {name}"),
            );
            return Err(Stop::Refused(refusal(
                Kind::Blocked,
                subject,
                "FrontendInUse",
                message,
                "Delete that rule, or give it another frontend.",
            )));
        }
        private_links::clear(self.view, self.owner, self.slot, front, writes)?;
        let is_tagged = self
            .owner
            .holdings
            .ips
            .iter()
            .any(|ip| front.frontend.public_ip() == Some(ip.id()) && !ip.services.is_empty());
        let is_moving = self
            .owner
            .target()
            .is_some_and(|target| target.halves.iter().any(|half| half.address == front.address));
        if is_tagged || is_moving || self.owner.may_forget(front.address) {
            Ok(())
        } else {
            Err(Stop::Waiting("its security rules to go"))
        }
    }
}

fn is_in_place(target: &Target) -> bool {
    let balancer = target.slot.balancer().filter(|balancer| !balancer.has_failed());
    balancer.is_some_and(|balancer| {
        target.halves.iter().all(|half| target.has_frontend(half))
            && target.rules().all(|rule| balancer.rules.get(&rule.name) == Some(rule))
    })
}

fn has_members(target: &Target) -> bool {
    let pool = |half: &Half| target.slot.balancer()?.pools.get(&half.pool);
    target.halves.iter().all(|half| target.spec.is_local || pool(half).is_some_and(|pool| pool.has_members()))
}
