//! The Azure resources of Services, as the controller's own planner sees and releases them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use kube::Client;
use lazuli_azure::{CloudConfig, ResourceId};
use lazuli_error::{Error, Errors, Kind, Result, Subject};
use lazuli_install::{
    Provider, Writer,
    identity::{bears_uid, nodes, prove_same_cluster},
    read_cloud_config, some_of,
};
use lazuli_load_balancer::{Phase, Reconciler, Report, Settings, read_cluster};
use lazuli_machines::Machines;

use crate::{Item, Options, services::Served};

/// On the stopped controller manager: the place in Azure where the Services' resources were seen.
pub(crate) const PLACE_ANNOTATION: &str = "lazuli.io/releasing-from";

const LONGEST_READ: Duration = Duration::from_secs(120);

pub(crate) struct Azure {
    settings: Arc<Settings>,
    machines: Machines,
    config: CloudConfig,
    pub(crate) writer: Writer,
    node_selector: Option<String>,
    /// The cluster's name and resource group.
    pub(crate) place: String,
    /// What each Service holds, by UID.
    holdings: BTreeMap<String, Vec<ResourceId>>,
    /// What looks like the cluster's and belongs to no Service.
    pub(crate) orphans: Vec<Item>,
    /// What could not be read.
    pub(crate) errors: Errors,
    evidence: Evidence,
}

/// What shows that the Services' resources are in this place, or were. In another cluster's, they all look gone,
/// and a public IP whose tag names a Service of the same name looks ours.
enum Evidence {
    /// Something is named after a Service's UID. For the Services with these UIDs, an address was not found.
    For {
        unfound: BTreeSet<String>,
    },
    /// No Service has an address or a resource to go by, and the Nodes do not speak against it.
    Lacking,
    Against,
}

impl Azure {
    /// Signs in and reads. It writes nothing.
    pub(crate) async fn read(
        client: &Client,
        options: &Options,
        controller: Option<&Provider>,
    ) -> Result<Self> {
        let name =
            match (controller.map(Provider::cluster_name).transpose()?, options.cluster_name.as_deref()) {
                (Some(installed), Some(given)) if installed != given => {
                    return Err(Error::invalid(
                        "--cluster-name",
                        format!("the install has {installed:?}, not {given:?}"),
                    ));
                }
                (Some(name), _) | (None, Some(name)) => name,
                (None, None) => {
                    return Err(Error::invalid(
                        "--cluster-name",
                        "is not given, and the Deployment that had it is gone",
                    ));
                }
            };
        let file = options.cloud_config.as_deref();
        let config = read_cloud_config(client, file, controller).await?;
        let writer = Writer::connect(client, &config, || Ok(())).await?;
        let selector = controller.map(|controller| controller.arguments.get("node-filter-requirements"));
        let mut azure = Self {
            settings: Arc::new(Settings::new(&config, name)?),
            machines: Machines::new(writer.arm()),
            writer,
            node_selector: selector.transpose()?.flatten().map(Into::into),
            place: format!("{name} in {}", config.load_balancer_group().as_str()),
            holdings: BTreeMap::new(),
            orphans: Vec::new(),
            errors: Errors::default(),
            evidence: Evidence::Lacking,
            config,
        };
        let report = azure.survey(client).await?;
        azure.errors = unread(&report).collect();
        azure.holdings = report.holdings;
        azure.orphans =
            report.orphans.iter().flatten().flat_map(|orphan| &orphan.resources).map(item).collect();
        Ok(azure)
    }

    async fn survey(&self, client: &Client) -> Result<Report> {
        let cluster = read_cluster(client, &self.settings, self.node_selector.clone()).await?;
        let late = |_| Error::new(Kind::Transient, Subject::server("Azure"), "Azure did not answer in time");
        tokio::time::timeout(LONGEST_READ, self.reconciler().survey(&cluster)).await.map_err(late)
    }

    /// Of what the Services held, that which a new look shows to be gone. It is for after a release that failed.
    pub(crate) async fn gone(&self, client: &Client) -> Result<Vec<Item>> {
        let report = self.survey(client).await?;
        if matches!(self.evidence, Evidence::Against)
            || report.orphans.is_none()
            || unread(&report).next().is_some()
        {
            return Ok(Vec::new());
        }
        let orphaned = report.orphans.iter().flatten().flat_map(|orphan| &orphan.resources);
        let there: BTreeSet<_> = report.holdings.values().flatten().chain(orphaned).collect();
        Ok(self.holdings.values().flatten().filter(|id| !there.contains(id)).map(item).collect())
    }

    /// A new one each time, so that nothing read while the controller ran is believed.
    fn reconciler(&self) -> Reconciler {
        Reconciler::new(self.settings.clone(), self.writer.arm(), self.machines.clone())
    }

    /// What is found in another cluster's place is left out.
    pub(crate) fn held_by(&self, service: &Served) -> impl Iterator<Item = Item> {
        self.resources(service).filter(|_| !matches!(self.evidence, Evidence::Against)).map(item)
    }

    fn resources(&self, service: &Served) -> impl Iterator<Item = &ResourceId> {
        self.holdings.get(&service.uid).into_iter().flatten()
    }

    /// Decides whether this is the Services' place. `was_seen` says that an earlier run found all of them here:
    /// it may have released resources whose addresses it had no time to take off the Services.
    pub(crate) async fn weigh(&mut self, client: &Client, services: &[Served], was_seen: bool) -> Result<()> {
        // The controller may be just done with a Service that is leaving.
        let is_unfound = |service: &&Served| {
            !service.ips.is_empty() && !service.is_leaving && self.resources(service).all(is_security_rule)
        };
        self.evidence = if was_seen {
            Evidence::For { unfound: BTreeSet::new() }
        } else if self.holdings.iter().any(|(uid, held)| bears_uid(held, uid)) {
            Evidence::For { unfound: services.iter().filter(is_unfound).map(|it| it.uid.clone()).collect() }
        } else if has_addresses(services) || prove_same_cluster(&nodes(client).await?, &self.config).is_err()
        {
            Evidence::Against
        } else {
            Evidence::Lacking
        };
        Ok(())
    }

    /// Whether every address was found, so that a later run may take what is missing for released.
    pub(crate) fn has_found_all(&self) -> bool {
        matches!(&self.evidence, Evidence::For { unfound } if unfound.is_empty())
    }

    /// Whether what it finds for these Services may be another cluster's.
    fn is_foreign(&self, services: &[Served]) -> bool {
        match self.evidence {
            Evidence::For { .. } => false,
            Evidence::Lacking => has_addresses(services),
            Evidence::Against => true,
        }
    }

    /// The Services that no release here can prove released, and the error that says so.
    pub(crate) fn unproven<'a>(&self, services: &'a [Served]) -> Option<(Vec<&'a Served>, Error)> {
        let is_foreign = self.is_foreign(services);
        let is_unproven = |service: &&Served| match &self.evidence {
            Evidence::For { unfound } => unfound.contains(&service.uid),
            _ => is_foreign && service.may_hold_resources(),
        };
        let unproven: Vec<_> = services.iter().filter(is_unproven).collect();
        let names = some_of(unproven.iter().map(|service| &service.address));
        let problem =
            format!("the cluster {} has nothing for {names}, so no release can be verified", self.place);
        let error = Error::new(Kind::Blocked, Subject::setting("--cloud-config"), problem)
            .with_code("NotFoundInAzure")
            .with_advice(
                "Check that --cloud-config is this cluster's. If the resources really are gone, --force releases \
                 those that were found, and then --load-balancers=keep ends the uninstall.",
            );
        // What could not be read says better why nothing was found.
        let error = self.errors.causes().first().map_or(error, |cause| cause.error.clone());
        (!unproven.is_empty()).then_some((unproven, error))
    }

    /// Each Service's outcome by UID, where `Ok` means that its resources were seen to be gone.
    pub(crate) async fn release(
        &self,
        client: &Client,
        services: &[Served],
        patience: Duration,
    ) -> Result<BTreeMap<String, Result<()>>> {
        let mut outcomes: BTreeMap<_, _> = if self.is_foreign(services) {
            services.iter().map(|service| (service.uid.clone(), Ok(()))).collect()
        } else {
            let cluster = read_cluster(client, &self.settings, self.node_selector.clone()).await?;
            self.reconciler().release_services(&cluster, patience).await
        };
        if let Some((unproven, error)) = self.unproven(services) {
            outcomes.extend(unproven.iter().map(|service| (service.uid.clone(), Err(error.clone()))));
        }
        Ok(outcomes)
    }
}

fn has_addresses(services: &[Served]) -> bool {
    services.iter().any(|service| !service.ips.is_empty())
}

/// The errors of reads. A survey writes nothing, so a refusal in it is one too.
fn unread(report: &Report) -> impl Iterator<Item = Error> {
    report.services.values().filter_map(|state| match &state.phase {
        Phase::Unsure(error) => error.clone(),
        Phase::Failing { error, .. } if error.kind() == Kind::Denied => Some(error.clone()),
        _ => None,
    })
}

fn item(id: &ResourceId) -> Item {
    let item = Item::new("Azure", None, id.as_str());
    if is_security_rule(id) { item.part("this cluster's addresses") } else { item }
}

/// Clusters share these, so one goes only with its last address, and says nothing of whose it is.
fn is_security_rule(id: &ResourceId) -> bool {
    id.parent().is_some_and(|parent| parent.is("Microsoft.Network/networkSecurityGroups"))
}
