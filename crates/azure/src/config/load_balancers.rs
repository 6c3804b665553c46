//! `multipleStandardLoadBalancerConfigurations`, and the label selectors in it.

use std::collections::BTreeMap;

use lazuli_error::{Error, Result};
use serde_json::Value;

use super::{Hint, keys, values::parse_flag};

/// One of several load balancers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadBalancerConfiguration {
    /// The public load balancer's name. No two entries share one.
    pub name: String,
    /// The scale set or availability set whose nodes always belong to it. No two entries share one.
    pub primary_vm_set: String,
    /// Whether it takes Services that are not on it yet.
    pub allow_service_placement: bool,
    /// The Services that it takes, by their labels.
    pub service_label_selector: Option<LabelSelector>,
    /// The Services that it takes, by their namespace's labels.
    pub service_namespace_selector: Option<LabelSelector>,
    /// The nodes that it takes.
    pub node_selector: Option<LabelSelector>,
}

/// A Kubernetes label selector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelSelector(Vec<Requirement>);

/// That a label is there, with one of `values` if there are any; or, if `is_negated`, the opposite.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    key: String,
    values: Vec<String>,
    is_negated: bool,
}

impl LabelSelector {
    /// Whether it has no condition, and so matches everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an object with these labels is selected.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|Requirement { key, values, is_negated }| {
            labels.get(key).is_some_and(|value| values.is_empty() || values.contains(value)) != *is_negated
        })
    }
}

/// Azure's default limit of load balancers in a subscription and region.
const MOST_LOAD_BALANCERS: usize = 1000;

pub(super) fn parse(tree: &Value, hints: &mut Vec<Hint>) -> Result<Vec<LoadBalancerConfiguration>> {
    let root = Node { value: tree, path: keys::LOAD_BALANCERS.name.into() };
    let entries = root.items()?;
    if entries.len() > MOST_LOAD_BALANCERS {
        return Err(root.invalid(&format!("has more than {MOST_LOAD_BALANCERS} entries")));
    }
    let mut balancers: Vec<LoadBalancerConfiguration> = Vec::new();
    for entry in entries {
        let [name, vm_set, placement, services, namespaces, nodes] = entry.fields(
            [
                "name",
                "primaryVMSet",
                "allowServicePlacement",
                "serviceLabelSelector",
                "serviceNamespaceSelector",
                "nodeSelector",
            ],
            hints,
        )?;
        let unique = |node: &Node<'_>, field: fn(&LoadBalancerConfiguration) -> &String| {
            let text = node.required()?;
            if balancers.iter().any(|earlier| field(earlier).eq_ignore_ascii_case(&text)) {
                return Err(node.invalid("is the same as in an earlier entry"));
            }
            Ok(text)
        };
        balancers.push(LoadBalancerConfiguration {
            name: unique(&name, |balancer| &balancer.name)?,
            primary_vm_set: unique(&vm_set, |balancer| &balancer.primary_vm_set)?,
            allow_service_placement: placement.value.is_null()
                || parse_flag(&placement.text()?)
                    .ok_or_else(|| placement.invalid("expected true or false"))?,
            service_label_selector: selector(&services, hints)?,
            service_namespace_selector: selector(&namespaces, hints)?,
            node_selector: selector(&nodes, hints)?,
        });
    }
    Ok(balancers)
}

fn selector(node: &Node<'_>, hints: &mut Vec<Hint>) -> Result<Option<LabelSelector>> {
    let [labels, expressions] = node.fields(["matchLabels", "matchExpressions"], hints)?;
    // Labels written straight under the selector would make it match everything.
    if labels.value.is_null()
        && expressions.value.is_null()
        && node.entries()?.iter().any(|e| !e.1.value.is_null())
    {
        return Err(node.invalid("expected matchLabels or matchExpressions"));
    }
    let mut selector = LabelSelector::default();
    for (key, value) in labels.entries()? {
        selector.0.push(Requirement { key: key.into(), values: vec![value.text()?], is_negated: false });
    }
    for item in expressions.items()? {
        selector.0.push(requirement(&item, hints)?);
    }
    Ok(Some(selector).filter(|_| !node.value.is_null()))
}

fn requirement(node: &Node<'_>, hints: &mut Vec<Hint>) -> Result<Requirement> {
    let [key, operator, values] = node.fields(["key", "operator", "values"], hints)?;
    let texts: Vec<_> = values.items()?.iter().map(Node::text).collect::<Result<_>>()?;
    let is_negated = match (operator.text()?.to_ascii_lowercase().as_str(), texts.is_empty()) {
        ("in", false) | ("exists", true) => false,
        ("notin", false) | ("doesnotexist", true) => true,
        _ => {
            return Err(
                operator.invalid("expected In or NotIn with values, or Exists or DoesNotExist without")
            );
        }
    };
    Ok(Requirement { key: key.required()?, values: texts, is_negated })
}

/// A nested value that knows its place in the file. What is missing is null, and null is empty.
struct Node<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Node<'a> {
    fn invalid(&self, problem: &str) -> Error {
        Error::invalid(&self.path, problem)
    }

    fn text(&self) -> Result<String> {
        match self.value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.trim().into()),
            // `1.10` has already become 1.1.
            Value::Number(number) if number.is_f64() => Err(self.invalid("put this value in quotes")),
            Value::Bool(_) | Value::Number(_) => Ok(self.value.to_string()),
            Value::Array(_) | Value::Object(_) => Err(self.invalid("expected one value")),
        }
    }

    fn required(&self) -> Result<String> {
        Some(self.text()?).filter(|text| !text.is_empty()).ok_or_else(|| self.invalid("is not set"))
    }

    fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            _ => Err(self.invalid("expected a list")),
        }
    }

    fn entries(&self) -> Result<Vec<(&'a str, Self)>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(map) => {
                Ok(map.iter().map(|(name, value)| (name.as_str(), self.at(name, value))).collect())
            }
            _ => Err(self.invalid("expected names with values")),
        }
    }

    /// The fields of these names, in any case.
    fn fields<const N: usize>(&self, names: [&'static str; N], hints: &mut Vec<Hint>) -> Result<[Self; N]> {
        let mut fields = names.map(|name| self.at(name, &Value::Null));
        for (given, node) in self.entries()? {
            match names.iter().zip(&mut fields).find(|(name, _)| name.eq_ignore_ascii_case(given)) {
                Some((_, field)) if field.value.is_null() => field.value = node.value,
                Some((_, field)) => return Err(field.invalid("is given twice")),
                None => hints.extend(Hint::for_unknown_key(given, names.into_iter())),
            }
        }
        Ok(fields)
    }

    fn at(&self, name: &str, value: &'a Value) -> Self {
        Self { value, path: format!("{}.{name}", self.path) }
    }
}
