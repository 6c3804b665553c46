//! Finds someone else's security rule that lets more in than a restricted Service asks for.

use lazuli_azure::IpFamily;

use super::{address::is_private, owner::Owner};
use crate::{
    Warning,
    name::Name,
    resources::{ForeignRule, Grant, SecurityGroup, network},
};

pub(super) fn warning(group: &SecurityGroup, owner: &Owner) -> Option<Warning> {
    let (rule, source) = wider_rule(group, owner)?;
    let message =
        format!("the security rule {} admits {source} too, which this Service does not ask for", rule.name);
    Some(Warning::new("AccessWiderThanAsked", message))
}

fn wider_rule<'a>(group: &'a SecurityGroup, owner: &Owner) -> Option<(&'a ForeignRule, &'a Name)> {
    let access = &owner.wishes.access;
    let target = owner.target().filter(|_| access.is_restricted())?;
    let is_extra = |source: &&Name| {
        let is_local = **source.folded() == *"virtualnetwork"
            || network(source.as_str())
                .is_some_and(|net| !net.addr().is_unspecified() && is_private(net.addr()));
        !(access.admits(source)
            || **source.folded() == *"azureloadbalancer"
            || (is_local && !access.denies_rest))
    };
    let on_nodes = || {
        group
            .managed
            .values()
            .filter(|rule| !rule.grant.ports.is_disjoint(&target.spec.secured_ports))
            .find_map(|rule| rule.destinations.first().copied())
    };
    target.halves.iter().find_map(|half| {
        let address = if target.spec.targets_nodes { on_nodes() } else { half.address }?;
        let deny = group
            .managed
            .get(&Grant::denying_all(IpFamily::of(address)).name)
            .filter(|rule| rule.destinations.contains(&address));
        target.spec.secured_ports.iter().find_map(|port| {
            let rules = group
                .foreign
                .values()
                .filter(|rule| !owner.owns(&rule.name) && rule.applies_to(address, *port));
            let closing = rules
                .clone()
                .filter(|rule| !rule.allows && rule.sources.iter().any(|source| source.as_str() == "*"));
            let last = closing
                .map(|rule| rule.priority)
                .chain(deny.map(|rule| rule.priority))
                .min()
                .unwrap_or(u16::MAX);
            rules
                .filter(|rule| rule.allows && rule.priority < last)
                .find_map(|rule| Some((rule, rule.sources.iter().find(is_extra)?)))
        })
    })
}
