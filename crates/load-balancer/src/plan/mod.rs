//! The planner: a pure function from the cluster and what is known of Azure to writes and states.
//!
//! First each Service gets a course: serve it at a target, keep what it has, or release it. Then each
//! kind of resource is planned for all Services together, and tells each Service what it waits for.

mod address;
mod admission;
mod balancer;
mod census;
mod children;
mod holdings;
mod homes;
mod members;
mod orphans;
mod owner;
mod placement;
mod private_links;
mod public_ips;
mod relink;
mod security;
mod security_claims;
mod security_rules;
mod target;
mod view;
mod wider;

use std::{collections::HashMap, time::Duration};

use lazuli_error::{Error, Kind, Subject};
use lazuli_reconcile::Party;

use self::{
    census::Census,
    members::Members,
    owner::{Course, IpChoice, Owner},
    target::Resolver,
    view::{Sight, View},
};
use crate::{
    Cluster, Report, Settings,
    azure::{Change, Reading, Source},
    service::Goal,
};

pub(crate) type World = lazuli_reconcile::World<Source, Reading>;
pub(crate) type Write = lazuli_reconcile::Write<Source, Change>;
pub(crate) type Plan = lazuli_reconcile::Plan<Source, Change, Report>;

/// Edits this close together are one burst, and wait for each other to share a write.
const BURST_GAP: Duration = Duration::from_millis(75);

/// No public IP takes longer to make than this, as a rule.
const PUBLIC_IP_WAIT: Duration = Duration::from_secs(30);

/// Why something cannot be done now.
#[derive(Clone, Debug)]
enum Stop {
    /// An answer is on its way.
    Unsure,
    /// A write of ours is due or under way.
    Waiting(&'static str),
    /// A read failed, or someone else's write did, so its state is unknown.
    Unread(Error),
    /// A write failed.
    Failed(Error),
    /// We can tell that it cannot work. The error's code is the condition's reason.
    Refused(Error),
}

impl Stop {
    fn gravity(&self) -> u8 {
        match self {
            Self::Unsure => 0,
            Self::Waiting(_) => 1,
            Self::Unread(_) => 2,
            Self::Failed(error) if error.kind().passes_by_itself() => 3,
            Self::Failed(_) | Self::Refused(_) => 4,
        }
    }
}

fn refusal(kind: Kind, subject: Subject, code: &'static str, message: String, advice: &str) -> Error {
    Error::new(kind, subject, message).with_code(code).with_advice(advice)
}

/// The party of changes that no Service asks for, such as configured tags.
fn housekeeping() -> Party {
    Party { id: "housekeeping".into(), revision: 0, names: Vec::new() }
}

/// How much a plan's report says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    States,
    Holdings,
}

pub(crate) fn plan(settings: &Settings, cluster: &Cluster, world: &World, detail: Detail) -> Plan {
    let view = View::new(Sight { settings, world });
    let earlier_lives = orphans::earlier_lives(&view, cluster);
    let mut intents: Vec<_> = cluster.intents.iter().chain(&earlier_lives).collect();
    intents.sort_by_key(|intent| (intent.wishes.created, intent.wishes.seen, &intent.wishes.name));
    let census = Census::new(settings, intents.iter().copied());

    let mut owners: Vec<_> = intents.into_iter().map(|intent| Owner::new(&view, &census, intent)).collect();
    set_courses(&view, &census, cluster, &mut owners);
    let mut report = Report { headroom: admission::admit(&view, &census, &mut owners), ..Report::default() };
    private_links::hold_moves(&view, &mut owners);
    owners.iter_mut().for_each(|owner| admission::require_record(&view, &census, owner));

    let mut members = Members::new(&view, cluster, &owners);
    let mut shared =
        Vec::from_iter(security::plan(&view, cluster, &census, &members, &owners, &mut report.headroom));
    let mut writes = public_ips::plan(&view, &census, &owners);
    private_links::plan(&view, &owners, &mut writes);
    shared.extend(balancer::plan(&view, &owners, &mut members, &mut writes));
    report.node_warnings = members.plan(&mut writes);

    let company = |owner: &Owner| {
        if awaits_public_ip(owner) { world.now() + PUBLIC_IP_WAIT } else { owner.wishes.seen + BURST_GAP }
    };
    let is_service = |owner: &&Owner| !earlier_lives.iter().any(|intent| std::ptr::eq(intent, owner.intent));
    let until = owners.iter().filter(is_service).map(company).max().unwrap_or(world.now());
    // Only Services that serve nobody yet can afford to wait longer.
    let new = owners.iter().filter(|owner| owner.target().is_some() && owner.intent.published.is_empty());
    let waits: HashMap<_, _> = new.map(|owner| (owner.id(), world.now() - owner.wishes.seen)).collect();
    let linger = |write: Write| {
        let waited = write.parties.iter().map(|party| waits.get(&party.id).copied()).min().flatten();
        write.lingering_until(until).awaited_for(waited.unwrap_or_default())
    };
    let writes = shared.into_iter().map(linger).chain(writes).collect();
    report.orphans = orphans::find(&view, &census, &owners);
    for owner in owners.iter().filter(is_service) {
        report.services.insert(owner.wishes.uid.clone(), owner.state(&view));
        report.holdings.extend(
            (detail == Detail::Holdings).then(|| (owner.wishes.uid.clone(), owner.resources(&view, &census))),
        );
    }
    report.unread = world.failed_reads().into_iter().cloned().collect();
    Plan { writes, report }
}

fn set_courses<'a>(view: &'a View<'a>, census: &Census, cluster: &Cluster, owners: &mut [Owner<'a>]) {
    let mut resolver = Resolver::new(view, census, cluster);
    for owner in owners {
        match &owner.intent.goal {
            Goal::Held(error) => owner.hold(error.clone().map_or(Stop::Unsure, Stop::Refused)),
            Goal::Wanted(spec) => match resolver.target(owner, spec) {
                Ok(target) => owner.course = Course::Serve(target),
                Err(stop) => owner.hold(stop),
            },
            // What cannot be read keeps the finalizer, but stops no step that does not depend on it.
            Goal::Releasing => {
                let gaps: Vec<_> = view.blindness().into_iter().chain(&owner.holdings.gap).cloned().collect();
                if !gaps.iter().any(|gap| matches!(gap, Stop::Unsure)) {
                    owner.course = Course::Release;
                }
                gaps.into_iter().for_each(|gap| owner.unserved(gap));
            }
        }
    }
}

fn awaits_public_ip(owner: &Owner) -> bool {
    let is_coming = |half: &owner::Half| {
        matches!(half.ip, Some(IpChoice::New(_) | IpChoice::Existing(_))) && half.address.is_none()
    };
    !owner.is_stuck() && owner.target().is_some_and(|target| target.halves.iter().any(is_coming))
}
