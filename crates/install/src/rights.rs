//! What each component may do in Kubernetes.

use k8s_openapi::api::rbac::v1::PolicyRule;

use lazuli_node_lifecycle::retirement;

use crate::Component;

/// One RBAC rule, and where it holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Right {
    /// `None` for the whole cluster.
    pub namespace: Option<String>,
    /// The rule.
    pub rule: PolicyRule,
    /// What it is needed for, in a few words.
    pub purpose: &'static str,
}

impl Component {
    /// Every right that the component uses when it is installed in `namespace`, and no other.
    pub fn rights(self, namespace: &str) -> Vec<Right> {
        let mut rights = match self {
            Self::ControllerManager => controller_manager(),
            // It serves probes on loopback and nothing else, so it has no callers to check.
            Self::NodeManager => {
                return vec![
                    right("its own Node", "", "nodes", "get list watch patch"),
                    right("its own Node's addresses and conditions", "", "nodes/status", "patch"),
                ];
            }
            Self::NodeRetirer => {
                let work = retirement::cluster_rules().into_iter().filter(|rule| !is_a_review(rule));
                let work = work.map(|rule| Right { namespace: None, rule, purpose: "retiring Nodes" });
                work.chain(lease(namespace, retirement::LEASE, "leader election")).collect()
            }
            Self::ServiceProxy => vec![
                right("finding backends", "", "services pods", "list watch"),
                right("finding backends", "discovery.k8s.io", "endpointslices", "list watch"),
            ],
        };
        let purpose = "checking its callers, such as those of /metrics";
        rights.extend([
            right(purpose, "authentication.k8s.io", "tokenreviews", "create"),
            right(purpose, "authorization.k8s.io", "subjectaccessreviews", "create"),
            right(purpose, "", "configmaps", "get").only("extension-apiserver-authentication").within(SYSTEM),
        ]);
        rights
    }
}

const SYSTEM: &str = "kube-system";

/// Those are added for every component alike.
fn is_a_review(rule: &PolicyRule) -> bool {
    rule.resources.iter().flatten().any(|resource| resource.ends_with("reviews"))
}

fn controller_manager() -> Vec<Right> {
    let mut rights = vec![
        right("load balancers", "", "services", "list watch"),
        right("load balancers", "", "services/status", "patch"),
        right("several load balancers", "discovery.k8s.io", "endpointslices", "list watch"),
        right("serviceNamespaceSelector", "", "namespaces", "list watch"),
        right("node lifecycle and pod CIDRs", "", "nodes", "get list watch patch delete"),
        right("routes", "", "nodes/status", "patch"),
        right("events", "", "events", "create patch"),
    ];
    // The Go provider's Leases, so that the two never write at once.
    rights.extend(lease(SYSTEM, Component::ControllerManager.name(), "leader election"));
    let [locker, _] = lease(SYSTEM, lazuli_runtime::Locker::LEASE, "the lock around writes to Azure");
    rights.push(locker);
    rights
}

/// RBAC cannot tie `create` to a name.
fn lease(namespace: &str, name: &str, purpose: &'static str) -> [Right; 2] {
    let allow = |verbs| right(purpose, "coordination.k8s.io", "leases", verbs).within(namespace);
    [allow("get update").only(name), allow("create")]
}

fn right(purpose: &'static str, group: &str, resources: &str, verbs: &str) -> Right {
    let list = |words: &str| words.split(' ').map(String::from).collect();
    let rule = PolicyRule {
        api_groups: Some(vec![group.into()]),
        resources: Some(list(resources)),
        verbs: list(verbs),
        ..PolicyRule::default()
    };
    Right { namespace: None, rule, purpose }
}

impl Right {
    fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    fn only(mut self, name: &str) -> Self {
        self.rule.resource_names = Some(vec![name.into()]);
        self
    }
}
