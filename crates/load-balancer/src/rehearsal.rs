//! Plays plans forward on a copy of what was read, to show every write without making one.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, Mutex},
};

use lazuli_azure::{Document, IpFamily, ResourceId};
use lazuli_error::Result;
use lazuli_machines::PoolLinks;
use lazuli_reconcile::Cloud;
use serde_json::{Value, json};

use crate::{
    azure::{Action, Azure, Change, Reading, Source, held},
    name::Name,
    resources::{
        Balancer, BalancerEdit, LOAD_BALANCERS, PUBLIC_IPS, PoolEdit, PrivateLink, PublicIp, SCALE_SETS,
        SecurityGroup, Subnet, as_if_stored, with_pool, without_noise,
    },
};

/// Reads each source from Azure once, and from then on shows it as the rehearsed writes leave it.
#[derive(Clone)]
pub(crate) struct Rehearsal {
    azure: Azure,
    stage: Arc<Mutex<Stage>>,
}

#[derive(Default)]
struct Stage {
    readings: BTreeMap<Source, Result<Reading>>,
    placeholders: u32,
}

/// Whether an address stands for one that Azure has yet to pick. No real one lies in these ranges.
pub(crate) fn is_placeholder(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => v4.octets()[0] == 240,
        IpAddr::V6(v6) => v6.segments()[0] == 0x100,
    }
}

impl Cloud for Rehearsal {
    type Source = Source;
    type Reading = Reading;
    type Change = Change;

    async fn read(&self, source: &Source) -> Result<Reading> {
        if let Some(reading) = held(&self.stage).readings.get(source) {
            return reading.clone();
        }
        let reading = self.azure.read(source).await;
        held(&self.stage).readings.entry(source.clone()).or_insert(reading).clone()
    }

    async fn apply(&self, change: &Change) -> Result<()> {
        self.rehearse(change).map(drop)
    }
}

impl Rehearsal {
    pub(crate) fn new(azure: Azure) -> Self {
        Self { azure, stage: Arc::default() }
    }

    /// Returns the resource before and after, where the change has a body.
    pub(crate) fn rehearse(&self, change: &Change) -> Result<[Option<Value>; 2]> {
        let (id, mut stage) = (&change.id, held(&self.stage));
        let balancer = stage.balancer(&id.top_level());
        let before = match (&change.action, &change.read) {
            (Action::Pool(_), Some(read)) => Some(PoolEdit::default().body(
                &Name::of(id),
                read,
                self.azure.settings.config.virtual_network().as_ref(),
            )?),
            (_, Some(read)) if id.is(LOAD_BALANCERS) => {
                Some(BalancerEdit::default().body(id, Some(read), &self.azure.settings.placement)?)
            }
            (_, read) => read.as_ref().map(Document::to_value).transpose()?,
        };
        let after = match &change.action {
            Action::Relink { .. } | Action::MigratePools(_) | Action::Delete(_) => None,
            _ => Some(self.azure.body(change)?),
        };
        let stored = after
            .clone()
            .map(|body| as_if_stored(id, body, |family| stage.placeholder(family)))
            .transpose()?;
        match (&change.action, stored, balancer) {
            (Action::Relink { join, leave }, ..) => stage.relink(id, join, leave),
            (Action::MigratePools(names), _, Some(mut balancer)) => {
                balancer
                    .pools
                    .values_mut()
                    .filter(|pool| names.contains(&pool.name))
                    .for_each(|pool| pool.holders.clear());
                stage.set(Source::Balancer(id.clone()), Reading::Balancer(balancer.into()));
            }
            (Action::Pool(edit), Some(pool), Some(mut balancer)) => {
                let pools = balancer.pools.get_mut(&Name::of(id)).into_iter();
                pools.for_each(|pool| pool.is_down.extend(edit.is_down.clone()));
                let document = with_pool(&balancer.document, &pool)?;
                stage.store_balancer(&id.top_level(), Some(document), Some(&balancer))?;
            }
            (_, stored, balancer) if id.is(LOAD_BALANCERS) => {
                stage.store_balancer(id, stored, balancer.as_ref())?
            }
            (Action::SecurityGroup(_), Some(stored), _) => {
                stage.set(
                    Source::SecurityGroup(id.clone()),
                    Reading::SecurityGroup(SecurityGroup::read(stored)?.into()),
                );
            }
            (Action::AdmitPrivateLinks, Some(stored), _) => {
                stage.set(Source::Subnet(id.clone()), Reading::Subnet(Subnet::read(stored)?.into()))
            }
            (_, stored, _) => stage.store_listed(id, stored)?,
        }
        Ok([before, after].map(|body| body.map(without_noise)))
    }
}

impl Stage {
    fn placeholder(&mut self, family: IpFamily) -> Value {
        self.placeholders += 1;
        json!(match family {
            IpFamily::V4 => IpAddr::from(Ipv4Addr::from_bits(240 << 24 | self.placeholders)),
            IpFamily::V6 => IpAddr::from(Ipv6Addr::from_bits(0x100 << 112 | u128::from(self.placeholders))),
        })
    }

    fn set(&mut self, source: Source, reading: Reading) {
        self.readings.insert(source, Ok(reading));
    }

    fn balancer(&self, id: &ResourceId) -> Option<Balancer> {
        match self.readings.get(&Source::Balancer(id.clone()))? {
            Ok(Reading::Balancer(balancer)) => Some(Balancer::clone(balancer)),
            _ => None,
        }
    }

    /// A body has no back references, so those are carried over or worked out here.
    fn store_balancer(
        &mut self,
        id: &ResourceId,
        stored: Option<Document>,
        earlier: Option<&Balancer>,
    ) -> Result<()> {
        let mut balancer = stored.map(Balancer::read).transpose()?;
        for pool in balancer.iter_mut().flat_map(|balancer| balancer.pools.values_mut()) {
            if let Some(earlier) = earlier
                .and_then(|earlier| earlier.pools.get(&pool.name))
                .filter(|pool| !pool.holders.is_empty())
            {
                pool.clone_from(earlier);
            }
        }
        let frontends = balancer.iter().flat_map(|balancer| balancer.frontends.values());
        let attached: HashSet<_> = frontends.filter_map(|frontend| frontend.public_ip()).collect();
        for reading in self.readings.values_mut().flatten() {
            let Reading::PublicIps(ips) = reading else { continue };
            let updated = ips.by_name.values().map(|ip| {
                let elsewhere = ip.holder.clone().filter(|holder| !id.contains(holder));
                PublicIp {
                    holder: attached.contains(ip.id()).then(|| id.clone()).or(elsewhere),
                    ..PublicIp::clone(ip)
                }
            });
            *ips = Arc::new(updated.collect());
        }
        self.set(
            Source::Balancer(id.clone()),
            balancer.map_or(Reading::Absent, |balancer| Reading::Balancer(balancer.into())),
        );
        Ok(())
    }

    /// A public IP, a private link service or one of its connections.
    fn store_listed(&mut self, id: &ResourceId, stored: Option<Document>) -> Result<()> {
        let is_ip = id.is(PUBLIC_IPS);
        let source = if is_ip {
            Source::PublicIps(id.resource_group())
        } else {
            Source::PrivateLinks(id.resource_group())
        };
        match self.readings.get_mut(&source) {
            Some(Ok(Reading::PublicIps(ips))) => {
                let ips = Arc::make_mut(ips);
                let holder = ips.remove(&Name::of(id)).and_then(|ip| ip.holder.clone());
                if let Some(stored) = stored {
                    ips.insert(PublicIp { holder, ..PublicIp::read(stored)? });
                }
            }
            Some(Ok(Reading::PrivateLinks(listed))) => {
                let mut links: Vec<_> =
                    listed.iter().filter(|link| link.document.id != *id).cloned().collect();
                links.iter_mut().for_each(|link| link.connections.retain(|connection| connection != id));
                links.extend(stored.map(PrivateLink::read).transpose()?);
                *listed = links.into();
            }
            _ => {}
        }
        Ok(())
    }

    fn relink(&mut self, holder: &ResourceId, join: &[(IpFamily, ResourceId)], leave: &[ResourceId]) {
        let edit = |links: &mut PoolLinks| {
            links.pools.retain(|pool| !leave.contains(pool));
            links.pools.extend(join.iter().map(|(_, pool)| pool.clone()));
        };
        for reading in self.readings.values_mut().flatten() {
            match reading {
                Reading::ScaleSets(sets) => Arc::make_mut(sets)
                    .iter_mut()
                    .filter(|set| set.id == *holder)
                    .flat_map(|set| &mut set.links)
                    .for_each(edit),
                Reading::Machines(vms) => Arc::make_mut(vms)
                    .iter_mut()
                    .filter(|vm| vm.id.resource() == holder)
                    .flat_map(|vm| &mut vm.links)
                    .for_each(edit),
                Reading::Nics(nics) => Arc::make_mut(nics)
                    .iter_mut()
                    .filter(|nic| nic.id == *holder)
                    .for_each(|nic| edit(&mut nic.links)),
                Reading::Balancer(balancer) if !holder.is(SCALE_SETS) => {
                    let id = balancer.document.id.clone();
                    for pool in Arc::make_mut(balancer).pools.values_mut() {
                        let is_this = |other: &ResourceId| id.contains(other) && Name::of(other) == pool.name;
                        if join.iter().any(|(_, other)| is_this(other)) {
                            pool.holders.insert(holder.clone());
                            pool.is_being_filled = true;
                        } else if leave.iter().any(is_this) {
                            pool.holders.remove(holder);
                        }
                    }
                }
                _ => {}
            }
        }
    }
}
