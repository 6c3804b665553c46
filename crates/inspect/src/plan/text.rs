//! A plan, for people.

use std::collections::BTreeMap;

use lazuli_install::some_of;

use super::{Action, AddressChange, Change, Difference, Field, Plan, diff::NEW_ADDRESS};
use crate::text::{counted, listed, section};

impl Plan {
    /// The diff, then what needs a person's eye, then a summary. A line of the diff starts with `+`, `~` or
    /// `-` after its indent, and a change of address with `!`.
    pub fn lines(&self) -> Vec<String> {
        let remarks =
            |remarks| crate::Remark::folded(remarks).iter().map(ToString::to_string).collect::<Vec<_>>();
        let mut lines: Vec<_> = self.changes.iter().flat_map(change_lines).collect();
        lines.extend(section("Warnings:", remarks(&self.warnings)));
        lines.extend(section(
            "Orphans, which stay until `lazuli gc`:",
            self.orphans.iter().map(ToString::to_string),
        ));
        lines.extend(section("Problems:", remarks(&self.problems)));
        lines.extend(section("ADDRESSES THAT CHANGE:", self.address_changes.iter().map(address_line)));
        lines.extend([String::new(), self.summary()]);
        lines.into_iter().skip(1).collect()
    }

    fn summary(&self) -> String {
        let (services, name) = (counted(self.services, "Service"), &self.cluster_name);
        if self.has_changes() == Ok(false) {
            return format!(
                "No changes. Azure is as Lazuli would have it for the {services} of the cluster {name}."
            );
        }
        // A resource can be written several times, and what is created and then updated counts as created.
        let mut fates = BTreeMap::new();
        for Change { resource, action, .. } in &self.changes {
            let fate = fates.entry(resource).or_insert(*action);
            *fate = if *action == Action::Update { *fate } else { *action };
        }
        let [created, updated, deleted] = [Action::Create, Action::Update, Action::Delete]
            .map(|action| fates.values().filter(|fate| **fate == action).count());
        let addresses = match (self.address_changes.len(), self.problems.len()) {
            (0, 0) => "No Service loses an address.".into(),
            (0, problems) => format!("Incomplete: {}.", counted(problems, "problem")),
            (moved, _) => format!("{} would lose an address.", counted(moved, "Service")),
        };
        let writes = counted(self.changes.len(), "write");
        format!(
            "Plan: {created} to create, {updated} to update, {deleted} to delete, in {writes}. {addresses}"
        )
    }
}

fn change_lines(change: &Change) -> Vec<String> {
    let Change { action, resource, reason, services, differences } = change;
    let head = format!("{} {} (in {})", action.sign(), resource.short(), resource.resource_group().name());
    let mut lines = vec![String::new(), head, format!("    why: {reason}")];
    lines.extend((!services.is_empty()).then(|| format!("    for: {}", some_of(services))));
    lines.extend(differences.iter().flat_map(difference_lines).map(|line| format!("    {line}")));
    lines
}

pub(super) fn difference_lines(difference: &Difference) -> Vec<String> {
    let fields = difference.fields.iter().flat_map(field_lines);
    if difference.part.is_empty() {
        return fields.collect();
    }
    let head = format!("{} {}", difference.action.sign(), difference.part);
    [head].into_iter().chain(fields.map(|line| format!("    {line}"))).collect()
}

fn field_lines(Field { name, before, after }: &Field) -> Vec<String> {
    if let ([before], [after]) = (before.as_slice(), after.as_slice()) {
        return vec![format!("~ {name}: {before} -> {after}")];
    }
    let only = |sign: char, these: &[String], those: &[String]| {
        let those: std::collections::HashSet<_> = those.iter().collect();
        let own: Vec<_> =
            these.iter().filter(|value| *value == NEW_ADDRESS || !those.contains(value)).collect();
        (!own.is_empty()).then(|| format!("{sign} {name}: {}", listed(own)))
    };
    only('-', before, after).into_iter().chain(only('+', after, before)).collect()
}

fn address_line(AddressChange { service, from, to }: &AddressChange) -> String {
    let to = to.iter().map(|address| address.map_or(NEW_ADDRESS.into(), |address| address.to_string()));
    format!("! Service {service}: {} -> {}", listed(from), listed(to))
}
