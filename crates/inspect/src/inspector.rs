//! A cluster and its Azure, for reading.

use std::{collections::HashSet, sync::Arc};

use k8s_openapi::api::core::v1::{Node, Service};
use kube::{Api, Client, ResourceExt};
use lazuli_azure::{Arm, CloudConfig, Options, ResourceId, WriteGate};
use lazuli_error::{Error, Kind, Result, Subject};
use lazuli_install::{Progress, list_all, read_cloud_config};
use lazuli_load_balancer::{Cluster, Orphan, Reconciler, Report, Settings, read_cluster};
use lazuli_machines::Machines;
use lazuli_pod_network::{Member, routes};

use crate::{Overrides, setup::Setup};

pub(crate) const LOAD_BALANCERS: &str = "Microsoft.Network/loadBalancers";

/// A cluster and its Azure. Its client for Azure refuses every write.
pub struct Inspector {
    pub(crate) client: Client,
    pub(crate) setup: Setup,
    pub(crate) config: CloudConfig,
    pub(crate) settings: Arc<Settings>,
    pub(crate) arm: Arm,
    machines: Machines,
}

impl Inspector {
    /// Finds the provider's flags and the configuration, and returns once Azure has answered.
    pub async fn connect(client: Client, overrides: &Overrides, progress: Progress<'_>) -> Result<Self> {
        let setup = Setup::find(&client, overrides, progress).await?;
        let provider = setup.providers.controller_manager();
        let config = read_cloud_config(&client, overrides.cloud_config.as_deref(), provider).await?;
        let inspector = Self::new(client, setup, config).await?;
        inspector.count(&inspector.config.load_balancer_group(), LOAD_BALANCERS).await?;
        Ok(inspector)
    }

    pub(crate) async fn new(client: Client, setup: Setup, config: CloudConfig) -> Result<Self> {
        let arm = read_only(&config).await?;
        let settings = Arc::new(setup.settings(&config)?);
        Ok(Self { machines: Machines::new(arm.clone()), client, setup, config, settings, arm })
    }

    /// To a planner, a mistyped resource group is just an empty one.
    pub(crate) async fn count(&self, group: &ResourceId, resource_type: &str) -> Result<usize> {
        let found = self.arm.list(group, resource_type, &[], |_| Ok(())).await?;
        found.map(|found| found.len()).ok_or_else(|| {
            Error::new(
                Kind::Absent,
                group.subject(),
                format_args!("the resource group {group} does not exist"),
            )
            .with_advice("Check the subscription and the resource groups in the cloud configuration.")
        })
    }

    pub(crate) async fn cluster(&self) -> Result<Cluster> {
        read_cluster(&self.client, &self.settings, self.setup.node_selector.clone()).await
    }

    pub(crate) fn reconciler(&self) -> Reconciler {
        Reconciler::new(self.settings.clone(), self.arm.clone(), self.machines.clone())
    }

    pub(crate) async fn survey(&self) -> Result<(Cluster, Report)> {
        let cluster = self.cluster().await?;
        let report = self.reconciler().survey(&cluster).await;
        Ok((cluster, report))
    }

    /// `None` if routes are off.
    pub(crate) async fn routes(&self) -> Result<Option<routes::Preview>> {
        let Some(settings) = self.setup.routes.clone() else { return Ok(None) };
        let mut router =
            routes::Router::new(settings, &self.config, self.arm.clone(), self.machines.clone())?;
        let nodes = Api::<Node>::all(self.client.clone());
        let members = list_all(&nodes, "Node", "", |node| Member::of(&node).map(Arc::new)).await?;
        let served: Option<HashSet<_>> = match &self.setup.node_selector {
            Some(selector) => {
                Some(list_all(&nodes, "Node", selector, |node| node.uid()).await?.into_iter().collect())
            }
            None => None,
        };
        let serves = |member: &Member| served.as_ref().is_none_or(|served| served.contains(&*member.uid));
        router.preview(members, serves).await.map(Some)
    }
}

/// A report's orphans, or why it could not tell.
pub(crate) fn orphans_in(report: &Report) -> Result<&[Orphan]> {
    report.orphans.as_deref().ok_or_else(|| {
        let message = "orphans cannot be told while a load balancer is changing";
        let busy = || Error::new(Kind::Busy, Subject::Unknown, message).with_advice("Try again.");
        report.unread.first().cloned().unwrap_or_else(busy)
    })
}

/// A client that refuses every write before it is sent.
pub(crate) async fn read_only(config: &CloudConfig) -> Result<Arm> {
    let refusal = || Error::new(Kind::Blocked, Subject::Caller, "this command only reads");
    let gate: WriteGate = Arc::new(move || Box::pin(async move { Err(refusal()) }));
    Arm::connect_from_workstation(config, Options { write_gate: Some(gate), ..Options::default() }).await
}

/// The Services that ask for a load balancer of the cloud provider's, or still hold one.
pub(crate) async fn services(client: &Client) -> Result<Vec<Service>> {
    let keep = |mut service: Service| {
        service.metadata.managed_fields = None;
        let spec = service.spec.as_ref().filter(|spec| spec.load_balancer_class.is_none())?;
        let is_held = service.finalizers().iter().any(|name| name == lazuli_load_balancer::FINALIZER);
        (spec.type_.as_deref() == Some("LoadBalancer") || is_held).then_some(service)
    };
    list_all(&Api::all(client.clone()), "Service", "", keep).await
}

/// `namespace/name`.
pub(crate) fn name_of(service: &Service) -> String {
    format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any())
}

/// The addresses in a Service's status.
pub(crate) fn addresses_of(service: &Service) -> Vec<std::net::IpAddr> {
    let ingress = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    ingress.into_iter().flatten().filter_map(|entry| entry.ip.as_deref()?.parse().ok()).collect()
}
