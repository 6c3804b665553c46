//! What is ours, who goes on after us, and whether to refuse. Nothing here does I/O.

use std::collections::BTreeMap;

use kube::ResourceExt;
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_install::{Component, Implementation, Installer, Provider, some_of};
use lazuli_node_lifecycle::retirement::NodeRetirement;

use crate::{
    LoadBalancers, Options,
    nodes::Scope,
    objects::Query,
    services::{Action, Served},
    stop::lease,
    survey::{self, Survey},
};

#[derive(Default)]
pub(crate) struct Plan {
    /// This install's controller manager.
    pub(crate) controller: Option<Provider>,
    /// Another controller manager, which goes on with the cluster.
    pub(crate) heir: Option<Provider>,
    /// `None` if the Services are not ours to settle.
    pub(crate) action: Option<Action>,
    pub(crate) services: Vec<Served>,
    pub(crate) has_retirer: bool,
    /// Whether the retirements are ours to settle.
    pub(crate) owns_retirements: bool,
    pub(crate) nodes: Scope,
    /// Where our objects are found, in the order of deletion.
    pub(crate) queries: Vec<Query>,
    /// Components that stay, since what they are needed for could not be read.
    pub(crate) held: BTreeMap<Component, &'static str>,
    /// A Lazuli that is not this command's to remove.
    pub(crate) foreign: Vec<Error>,
    /// What `--force` goes past.
    pub(crate) objections: Vec<Error>,
    pub(crate) warnings: Vec<String>,
}

impl Plan {
    pub(crate) fn new(survey: &Survey, options: &Options) -> Result<Self> {
        let namespace = options.namespace.as_str();
        let all = survey.providers.iter().flat_map(|providers| &providers.0);
        let (ours, others): (Vec<_>, Vec<_>) = all.partition(|provider| provider.is_installed_in(namespace));
        let own = |component| ours.iter().copied().find(|provider| provider.component == component);
        let other = |component| {
            let running =
                others.iter().copied().filter(|it| it.has_authority && it.is_active && !it.is_for_windows());
            running.filter(|it| it.component == component).min_by_key(|it| it.implementation)
        };
        let is_known = survey.providers.is_some();
        let mut plan = Self {
            controller: own(Component::ControllerManager).cloned(),
            heir: other(Component::ControllerManager).cloned(),
            has_retirer: own(Component::NodeRetirer).is_some(),
            ..Self::default()
        };
        plan.name_others(survey, &others, namespace);

        let is_last = |component| {
            is_known && other(component).is_none_or(|it| it.implementation != Implementation::Lazuli)
        };
        let is_alone = others.iter().all(|it| !matches!(it.installer, Installer::Lazuli(_)));
        // Another Lazuli that is scaled to zero takes nothing over, but what it has left is still its own.
        let has_twin = |component| {
            let mut lazulis = others.iter().filter(|it| it.implementation == Implementation::Lazuli);
            lazulis.any(|it| it.component == component && it.has_authority)
        };
        let definition = survey.definition.as_ref().filter(|_| !has_twin(Component::NodeRetirer));
        let owns_definition = definition.is_some_and(|definition| {
            matches!(definition.installer(), Installer::Lazuli(instance) if instance == namespace || plan.has_retirer || is_alone)
        });
        plan.owns_retirements = is_last(Component::NodeRetirer) && (plan.has_retirer || owns_definition);
        // With a Lazuli of someone else's about, only a component that we have can have left marks of ours.
        let is_ours = |component| {
            is_last(component)
                && (own(component).is_some() || (plan.foreign.is_empty() && !has_twin(component)))
        };
        plan.nodes = Scope {
            controller: is_ours(Component::ControllerManager),
            shutdown_taints: is_ours(Component::ControllerManager) && plan.heir.is_none(),
            retirer: is_ours(Component::NodeRetirer),
            node_manager: is_ours(Component::NodeManager),
        };

        // Pods inherit our labels, and not the marks of whoever applied our manifests for us.
        let is_shared = survey
            .labelled
            .iter()
            .flat_map(|(_, found)| found)
            .any(|it| matches!(it.installer(), Installer::Other(_)))
            || others
                .iter()
                .any(|it| it.namespace == namespace && it.implementation == Implementation::Lazuli);
        let queries = survey.labelled.iter().map(|(query, _)| query.clone());
        plan.queries = queries.filter(|query| !(is_shared && query.is_for_derived())).collect();
        if plan.owns_retirements && owns_definition {
            plan.queries.extend(survey.retirements.as_ref().map(|_| Query::new(survey::retirement(""))));
            plan.queries.push(survey::definition());
        }
        if is_known && other(Component::NodeRetirer).is_none_or(|it| it.namespace != namespace) {
            plan.queries.push(Query::new(lease(namespace, Component::NodeRetirer.name())));
        }

        plan.decide_services(survey, options, has_twin(Component::ControllerManager))?;
        plan.objections.extend(
            check_retirements(survey.retirements.iter().flatten()).err().filter(|_| plan.owns_retirements),
        );
        if !options.force {
            plan.hold_what_is_in_doubt(survey);
        }
        if plan.controller.is_some() && plan.heir.is_none() {
            plan.warnings.push(
                "the cluster will have no cloud provider: Services get no load balancers, new Nodes get no routes, \
                 and the Nodes of deleted machines stay. Routes that exist stay in Azure".into(),
            );
        }
        if own(Component::NodeManager).is_some() && other(Component::NodeManager).is_none() {
            plan.warnings
                .push("the cluster will have no node manager, so new Nodes may stay uninitialised".into());
        }
        Ok(plan)
    }

    fn name_others(&mut self, survey: &Survey, others: &[&Provider], namespace: &str) {
        // A mirrored image can have any name, but only Lazuli writes its condition.
        let is_at_work =
            self.controller.is_none() && survey.services.iter().flatten().any(|it| it.has_condition);
        let mut by_installer = BTreeMap::<_, Vec<_>>::new();
        for other in others {
            let is_lazuli = other.implementation == Implementation::Lazuli
                || (other.implementation == Implementation::Unknown && other.has_authority && is_at_work);
            match &other.installer {
                Installer::Lazuli(instance) if instance != namespace => {
                    self.warnings
                        .push(format!("the install in the namespace {instance} is another, and stays"));
                }
                installer if is_lazuli => {
                    by_installer.entry(installer.to_string()).or_default().push(other.to_string())
                }
                installer if other.implementation == Implementation::Unknown && other.has_authority => {
                    self.warnings.push(format!(
                        "{other}, from {installer}, stays; its image does not tell if it is Lazuli"
                    ));
                }
                _ => {}
            }
        }
        self.warnings.sort();
        self.warnings.dedup();
        for found in survey.labelled.iter().flat_map(|(_, found)| found).filter(|found| !found.is_derived()) {
            let (installer, name) = (found.installer(), found.address.to_string());
            if !matches!(installer, Installer::Lazuli(_)) {
                let names = by_installer.entry(installer.to_string()).or_default();
                names.extend(Some(name).filter(|name| !names.contains(name)));
            }
        }
        self.foreign.extend(by_installer.into_iter().map(|(installer, names)| {
            not_ours(format!("Lazuli was installed by {installer}: {}", some_of(names)))
        }));
    }

    fn decide_services(&mut self, survey: &Survey, options: &Options, has_twin: bool) -> Result<()> {
        let (Some(services), Some(_)) = (&survey.services, &survey.providers) else { return Ok(()) };
        // Without its Deployment, the install is known by the conditions that it has left.
        let has_traces =
            self.foreign.is_empty() && !has_twin && services.iter().any(|service| service.has_condition);
        if self.controller.is_none() && !has_traces {
            if options.load_balancers == Some(LoadBalancers::Delete) && !services.is_empty() {
                self.warnings.push("no load balancer is deleted, as this install serves no Service".into());
            }
            return Ok(());
        }
        let action = match (&self.heir, options.load_balancers) {
            (Some(heir), Some(LoadBalancers::Delete)) if !services.is_empty() => {
                let problem =
                    format!("{heir} runs too, and would make the load balancers anew, with other addresses");
                return Err(Error::invalid("--load-balancers=delete", problem).with_advice(
                    "Pass --load-balancers=keep to hand them over, or remove that provider first.",
                ));
            }
            (Some(heir), _) if heir.implementation == Implementation::Lazuli => Action::Leave,
            (Some(_), _) => Action::HandOver,
            (None, Some(LoadBalancers::Delete)) => Action::Release,
            (None, _) => Action::Abandon,
        };
        if self.controller.is_some() || self.heir.is_none() {
            self.objections.extend(check_services(services, action, options).err());
        }
        (self.action, self.services) = (Some(action), services.clone());
        Ok(())
    }

    fn hold_what_is_in_doubt(&mut self, survey: &Survey) {
        let may_have_services = survey.services.as_ref().is_none_or(|services| !services.is_empty());
        if survey.services.is_none() || (survey.providers.is_none() && may_have_services) {
            self.held
                .insert(Component::ControllerManager, "it is not known what would become of the Services");
        }
        let may_be_retiring = survey.retirements.as_ref().is_none_or(|all| !all.is_empty());
        if survey.retirements.is_none() || (survey.providers.is_none() && may_be_retiring) {
            self.held.insert(Component::NodeRetirer, "it is not known whether a Node is being retired");
        }
    }
}

pub(crate) fn not_ours(problem: String) -> Error {
    Error::new(Kind::Blocked, Subject::Unknown, problem).with_code("InstalledByAnother").with_advice(
        "Remove it with the tool that installed it. This command removes only what `lazuli install` applied.",
    )
}

pub(crate) fn check_services(services: &[Served], action: Action, options: &Options) -> Result<()> {
    let refuse = |code, problem: &str, services: Vec<&Served>, advice| match services.as_slice() {
        [] => Ok(()),
        _ => {
            let names = some_of(services.iter().map(|service| match service.ips.as_slice() {
                [] => service.address.to_string(),
                ips => format!("{} ({})", service.address, ips.join(", ")),
            }));
            Err(Error::new(Kind::Blocked, Subject::Unknown, format!("{problem}: {names}"))
                .with_code(code)
                .with_advice(advice))
        }
    };
    refuse(
        "LoadBalancersInUse",
        "Services hold Azure resources",
        services.iter().filter(|it| options.load_balancers.is_none() && it.may_hold_resources()).collect(),
        "Pass --load-balancers=keep to leave them serving for another provider, or --load-balancers=delete to \
         release them and lose their addresses.",
    )?;
    refuse(
        "ReleaseUnderWay",
        "Azure resources that are being released would be left with no Service",
        services.iter().filter(|it| action == Action::Abandon && it.is_leaving).collect(),
        "Let the controller manager finish; `lazuli install` starts it again if it is stopped. Or pass --force, \
         and collect them with `lazuli gc`.",
    )
}

pub(crate) fn check_retirements<'a>(all: impl Iterator<Item = &'a NodeRetirement>) -> Result<()> {
    let unfinished: Vec<_> =
        all.filter(|it| !it.status.step.has_ended()).map(ResourceExt::name_any).collect();
    if unfinished.is_empty() {
        return Ok(());
    }
    Err(Error::new(Kind::Blocked, Subject::Unknown, format!("Nodes are being retired: {}", some_of(unfinished)))
        .with_code("RetirementUnderWay")
        .with_advice(
            "Wait, or cancel with `lazuli node retire NAME --cancel`; `lazuli install` starts node-retirer again if \
             it is stopped. With --force, a machine stays as far as its retirement has come.",
        ))
}

#[cfg(test)]
mod tests {
    use lazuli_install::{Address, INSTANCE, MANAGED_BY, PART_OF, Providers};
    use lazuli_load_balancer::{FINALIZER, READY_CONDITION};
    use serde_json::{from_value, json};

    use super::*;
    use crate::objects::Found;

    /// A served Service, a definition labelled for the default install, and every component in `namespace`.
    fn survey(namespace: &str, instance: &str, is_active: bool) -> Survey {
        let metadata = |instance: &str| {
            let labels = json!({ PART_OF: "lazuli", MANAGED_BY: "lazuli", INSTANCE: instance });
            from_value(json!({ "namespace": namespace, "name": "it", "labels": labels })).unwrap()
        };
        let provider = |component: Component| {
            let pod =
                from_value(json!({ "containers": [{ "name": "main", "command": [component] }] })).unwrap();
            Provider {
                has_authority: true,
                ..Provider::of("Deployment", &metadata(instance), pod, is_active).unwrap()
            }
        };
        let condition = json!({
            "type": READY_CONDITION, "status": "True", "reason": "Ready", "message": "",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let service = from_value(json!({
            "metadata": { "namespace": "shop", "name": "web", "uid": "1", "finalizers": [FINALIZER] },
            "spec": { "type": "LoadBalancer" },
            "status": { "conditions": [condition] },
        }));
        let address = Address::new("apiextensions.k8s.io/v1", "CustomResourceDefinition", None, "it");
        Survey {
            providers: Some(Providers(Component::ALL.map(provider).into())),
            services: Some(vec![Served::of(&service.unwrap()).unwrap()]),
            retirements: Some(Vec::new()),
            definition: Some(Found { address, metadata: metadata(lazuli_install::DEFAULT_NAMESPACE) }),
            ..Survey::default()
        }
    }

    #[test]
    fn what_a_stopped_install_has_left_is_only_its_own_to_remove() {
        let takes = |namespace: &str| {
            let options = Options { namespace: namespace.into(), force: true, ..Options::default() };
            let Plan { action, queries, nodes, .. } =
                Plan::new(&survey("infra", "infra", false), &options).unwrap();
            [action.is_some(), queries.contains(&survey::definition()), nodes.controller, nodes.retirer]
        };
        assert_eq!(takes(lazuli_install::DEFAULT_NAMESPACE), [false; 4]);
        assert_eq!(takes("infra"), [true; 4]);
    }

    #[test]
    fn manifests_whose_instance_label_a_tool_has_replaced_are_that_tools() {
        let survey = survey(lazuli_install::DEFAULT_NAMESPACE, "azure-app", true);
        let plan = Plan::new(&survey, &Options::default()).unwrap();
        assert!(matches!(plan.foreign.as_slice(), [error] if error.message().contains("azure-app")));
    }
}
