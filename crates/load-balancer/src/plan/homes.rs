//! With multiple load balancers, which pair of them each node is behind.

use std::collections::BTreeMap;

use super::{Stop, relink::find_vm, view::View};
use crate::{Cluster, Node, cluster::Stance};

/// The nodes behind each pair. Under `None` are those that no load balancer will have.
pub(super) type Homes<'a> = BTreeMap<Option<usize>, Vec<&'a Node>>;

/// Nodes are placed on load balancers that exist. Nothing is stored: the pools say where each is now.
pub(super) fn place<'a>(view: &View, cluster: &'a Cluster) -> Result<Homes<'a>, Stop> {
    view.blindness().cloned().map_or(Ok(()), Err)?;
    let entries = view.sight.settings.configurations.iter().enumerate();
    let balancers = |pair| {
        view.slots.iter().filter(move |slot| slot.name.pair == pair).filter_map(|slot| slot.balancer())
    };
    let existing: Vec<_> =
        entries.filter(|(pair, _)| balancers(*pair).any(|balancer| !balancer.frontends.is_empty())).collect();
    let is_in = |node: &Node, pair| {
        let mut pools = balancers(pair).flat_map(|balancer| {
            balancer.pools.values().filter(|pool| view.sight.settings.family_of_pool(&pool.name).is_some())
        });
        pools.any(|pool| node.facts.addresses.iter().any(|address| pool.addresses.contains(address)))
    };
    let open = existing
        .iter()
        .filter(|(_, entry)| entry.rules.node_selector.as_ref().is_none_or(|selector| selector.is_empty()));
    let open: Vec<_> = open.map(|(pair, _)| *pair).collect();

    let (mut homes, mut undecided) = (Homes::new(), Vec::<(&Node, _)>::new());
    for node in
        cluster.nodes.values().filter(|node| node.facts.stance != Stance::Outsider && !existing.is_empty())
    {
        let vm_set = match &node.facts.scale_set {
            Some(scale_set) => Some(scale_set),
            None => find_vm(view, node)?.and_then(|vm| vm.vm_set.as_ref()),
        };
        let primary = existing.iter().find(|(_, entry)| {
            vm_set.is_some_and(|set| set.name().eq_ignore_ascii_case(&entry.rules.primary_vm_set))
        });
        if let Some((pair, _)) = primary {
            homes.entry(Some(*pair)).or_default().push(node);
            continue;
        }
        let selecting: Vec<_> = existing
            .iter()
            .map(|(pair, _)| *pair)
            .filter(|pair| node.facts.selected_by.contains(pair))
            .collect();
        let candidates = if selecting.is_empty() { open.clone() } else { selecting };
        match candidates.iter().copied().find(|pair| is_in(node, *pair)) {
            Some(pair) => homes.entry(Some(pair)).or_default().push(node),
            None => undecided.push((node, candidates)),
        }
    }
    for (node, candidates) in undecided {
        let smallest = candidates.into_iter().min_by_key(|pair| homes.get(&Some(*pair)).map_or(0, Vec::len));
        homes.entry(smallest).or_default().push(node);
    }
    Ok(homes)
}
