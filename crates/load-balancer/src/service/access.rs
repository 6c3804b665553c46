//! Who may reach a Service.

use std::{collections::BTreeSet, sync::Arc};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::ServiceSpec;
use lazuli_azure::IpFamily;

use super::{
    annotations as key,
    reader::{Reader, mismatch},
    value::{self, Items, Range, Value},
};
use crate::{
    Warning,
    name::Name,
    resources::{Grant, Port, Sources, network},
};

/// It is parsed apart from everything else, so that a Service that is invalid can still be narrowed.
#[derive(Debug, Default)]
pub(crate) struct Access {
    /// Aggregated.
    pub(crate) ranges: Vec<IpNet>,
    pub(crate) tags: Vec<Name>,
    /// Whether what Azure admits by default is denied too.
    pub(crate) denies_rest: bool,
    /// Whether someone else writes the Service's security rules.
    pub(crate) is_unmanaged: bool,
}

impl Access {
    pub(crate) fn parse(spec: &ServiceSpec, reader: &mut Reader) -> Self {
        let mut warnings = Vec::new();
        let field = spec.load_balancer_source_ranges.iter().flatten().map(String::as_str);
        let field = value::items(&Range, field);
        let mut ranges =
            valid(field, "InvalidSourceRanges", "spec.loadBalancerSourceRanges", &Range, &mut warnings);
        let from_field = ranges.len();
        for annotation in [&key::ALLOWED_RANGES, &key::SOURCE_RANGES] {
            let items = reader.strict(annotation).unwrap_or_default();
            ranges.extend(valid(
                items,
                "InvalidAllowedIPRanges",
                &reader.key(annotation),
                &Range,
                &mut warnings,
            ));
        }
        if from_field > 0 && ranges.len() > from_field {
            reader.refuse(
                &key::ALLOWED_RANGES,
                "give ranges here or in spec.loadBalancerSourceRanges, not in both",
            );
        }
        let (items, name) =
            (reader.strict(&key::ALLOWED_TAGS).unwrap_or_default(), reader.key(&key::ALLOWED_TAGS));
        let tags = valid(items, "InvalidServiceTags", &name, &key::ALLOWED_TAGS.value.0, &mut warnings);

        let denies_rest = (reader.is_on(&key::DENY_REST) && !ranges.is_empty()) || !warnings.is_empty();
        reader.warnings.extend(warnings);
        let mut seen = BTreeSet::new();
        Self {
            ranges: IpNet::aggregate(&ranges),
            tags: tags.into_iter().map(Name::new).filter(|tag| seen.insert(tag.clone())).collect(),
            denies_rest,
            is_unmanaged: reader.is_on(&key::NO_SECURITY_RULES),
        }
    }

    /// Whether we must keep anyone out.
    pub(crate) fn is_restricted(&self) -> bool {
        !self.is_unmanaged && (self.denies_rest || !self.ranges.is_empty() || !self.tags.is_empty())
    }

    /// Whether everyone in `source`, as a security rule writes it, is admitted.
    pub(crate) fn admits(&self, source: &Name) -> bool {
        match network(source.as_str()) {
            Some(net) => self.ranges.iter().any(|range| range.contains(&net)),
            None => self.tags.contains(source) || self.ranges.iter().any(|range| range.prefix_len() == 0),
        }
    }

    pub(crate) fn covers(&self, grant: &Grant) -> bool {
        grant.sources.iter().all(|source| self.admits(source))
    }

    /// The security rules that admit the listed sources to `ports`.
    pub(crate) fn grants(&self, family: IpFamily, ports: &BTreeSet<Port>) -> Vec<Arc<Grant>> {
        let of_family = self.ranges.iter().filter(|range| IpFamily::of(range.addr()) == family);
        let ranges: BTreeSet<_> = of_family.map(|range| Name::new(range.to_string())).collect();
        let tags = self.tags.iter().map(|tag| BTreeSet::from([tag.clone()]));
        let sources: Vec<Sources> =
            tags.chain((!ranges.is_empty()).then_some(ranges)).map(Arc::new).collect();
        let mut grants = Grant::allowing(family, &sources, ports);
        grants.extend(self.denies_rest.then(|| Grant::denying_all(family)));
        grants
    }
}

/// The valid items, with one warning for all the others.
fn valid<T>(
    items: Items<T>,
    reason: &'static str,
    name: &str,
    value: &impl Value,
    warnings: &mut Vec<Warning>,
) -> Vec<T> {
    let bad: Vec<&str> = items.iter().filter_map(|item| item.as_ref().err()).map(String::as_str).collect();
    if !bad.is_empty() {
        let problem = mismatch(&bad.join(", "), value);
        warnings.push(Warning::new(
            reason,
            format!("{name}: only the valid items are admitted. For each, {problem}"),
        ));
    }
    items.into_iter().flatten().collect()
}
