//! `lazuli gc`. An empty etcd or another cluster's kubeconfig makes everything look orphaned, so the cluster
//! must first show that these resources are its own.

mod sentry;

use std::{collections::HashSet, fmt, net::IpAddr, time::Duration};

use lazuli_azure::ResourceId;
use lazuli_error::{Error, Errors, Kind, Result, Subject};
use lazuli_install::{
    Writer,
    identity::{bears_uid, nodes, prove_same_cluster},
    interrupted, some_of,
};
use lazuli_load_balancer::{self as load_balancer, Cluster, Reconciler};
use lazuli_machines::Machines;
use serde::Serialize;
use tokio::time::Instant;

use self::sentry::Sentry;
use crate::{
    Inspector,
    inspector::{addresses_of, name_of, orphans_in, services},
    text::{counted, listed},
};

/// Resources that look like this cluster's and belong to no Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Orphan {
    /// The Services that its tags name, as `namespace/name`.
    pub services: Vec<String>,
    /// The addresses that it holds.
    pub addresses: Vec<IpAddr>,
    /// Its frontends, rules, probes and public IPs.
    pub resources: Vec<ResourceId>,
}

impl From<&load_balancer::Orphan> for Orphan {
    fn from(orphan: &load_balancer::Orphan) -> Self {
        let load_balancer::Orphan { services, addresses, resources, .. } = orphan.clone();
        Self { services, addresses, resources }
    }
}

impl Orphan {
    fn goes_by(&self, word: &str) -> bool {
        let mut names =
            self.services.iter().map(String::as_str).chain(self.resources.iter().map(ResourceId::name));
        names.any(|name| name.eq_ignore_ascii_case(word))
            || word.parse().is_ok_and(|it| self.addresses.contains(&it))
    }

    fn title(&self) -> String {
        let address = if self.addresses.is_empty() { "no address".into() } else { listed(&self.addresses) };
        let owner =
            if self.services.is_empty() { "an unknown Service".into() } else { listed(&self.services) };
        format!("{address}, left by {owner}")
    }
}

impl fmt::Display for Orphan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.title(), counted(self.resources.len(), "resource"))
    }
}

/// Which orphans are meant.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Addresses, Services as `namespace/name`, or names of resources. None stands for all.
    pub only: Vec<String>,
    /// The user vouches that the cluster is whole, although orphans outnumber its Services.
    pub even_if_most_are_orphans: bool,
}

/// A list of orphans, as it is shown to the person who confirms their release.
#[derive(Clone, Debug, Serialize)]
pub struct Orphans {
    /// What was found.
    pub orphans: Vec<Orphan>,
    /// Those that were seen to be gone, after [`release`](Self::release).
    pub released: Vec<Orphan>,
    #[serde(skip)]
    selection: Selection,
    #[serde(skip)]
    doubt: Option<Error>,
}

/// One reading of the cluster and of Azure.
struct Look {
    cluster: Cluster,
    orphans: Vec<load_balancer::Orphan>,
    doubt: Option<Error>,
}

impl Inspector {
    /// Lists orphans. It changes nothing.
    pub async fn find_orphans(&self, selection: Selection) -> Result<Orphans> {
        let Look { orphans, doubt, .. } = self.look(&selection).await?;
        let mut orphans: Vec<_> = orphans.iter().map(Orphan::from).collect();
        if let Some(word) = selection.only.iter().find(|word| !orphans.iter().any(|it| it.goes_by(word))) {
            return Err(Error::invalid(word, "no orphan has that address or name")
                .with_advice("`lazuli gc --dry-run` lists them."));
        }
        orphans.retain(|it| selection.only.is_empty() || selection.only.iter().any(|word| it.goes_by(word)));
        Ok(Orphans { doubt: doubt.filter(|_| !orphans.is_empty()), orphans, released: Vec::new(), selection })
    }

    async fn look(&self, selection: &Selection) -> Result<Look> {
        let (cluster, report) = self.survey().await?;
        let orphans = orphans_in(&report)?.to_vec();
        let recognised = report.holdings.iter().filter(|(uid, held)| bears_uid(held, uid)).count();
        let (nodes, services) = tokio::try_join!(nodes(&self.client), services(&self.client))?;
        let mut served = services.iter().filter(|it| !addresses_of(it).is_empty()).map(name_of).peekable();
        let name = &self.setup.cluster_name;
        let refusal = |message: String| Error::new(Kind::Blocked, Subject::Caller, message);
        let doubt = if let Some(own) = self.setup.other_name() {
            let message = format!("this cluster is called {own}, so what bears the name {name} is another's");
            Some(refusal(message).with_code("OtherCluster").with_advice("Use that cluster's kubeconfig."))
        } else if let Err(error) = prove_same_cluster(&nodes, &self.config) {
            Some(error)
        } else if recognised == 0 && served.peek().is_some() {
            let message =
                format!("the addresses of {} are not on the load balancers of {name}", some_of(served));
            let advice =
                "Check that the kubeconfig, --cluster-name and the cloud configuration belong together.";
            Some(refusal(message).with_code("OtherCluster").with_advice(advice))
        } else if orphans.len() > recognised && !selection.even_if_most_are_orphans {
            let (orphans, owners) = (counted(orphans.len(), "orphan"), counted(recognised, "live Service"));
            let message = format!(
                "Azure has {orphans} and only {owners}, which is also how an emptied or half-restored etcd looks"
            );
            let advice =
                "If this is the right cluster and none of these Services will come back, pass --force.";
            Some(refusal(message).with_code("MostlyOrphans").with_advice(advice))
        } else {
            None
        };
        Ok(Look { cluster, orphans, doubt })
    }
}

impl Orphans {
    /// An error if the cluster has not shown that these resources are its own.
    pub fn check(&self) -> Result<()> {
        self.doubt.clone().map_or(Ok(()), Err)
    }

    /// Reads everything again, and releases those of the list that are still orphans and have not grown.
    /// `Ok` means that each of those was seen to be gone. It ends early once `stop` has.
    ///
    /// A Service that is created or edited meanwhile may claim an orphan, so it makes the release start over.
    pub async fn release(
        &mut self,
        inspector: &Inspector,
        patience: Duration,
        stop: impl Future<Output = ()>,
    ) -> Result<(), Errors> {
        self.check().map_err(single)?;
        let sentry = Sentry::start(&inspector.client).await.map_err(single)?;
        let writer =
            Writer::connect(&inspector.client, &inspector.config, sentry.check()).await.map_err(single)?;
        let started = Instant::now();
        let attempts = async {
            loop {
                sentry.accept_services();
                let outcome =
                    self.attempt(inspector, &writer, patience.saturating_sub(started.elapsed())).await;
                if outcome.is_ok() || !sentry.has_refused() || started.elapsed() >= patience {
                    return outcome;
                }
            }
        };
        let outcome = tokio::select! {
            outcome = attempts => outcome,
            () = stop => Err(single(interrupted())),
        };
        let mut errors = outcome.err().unwrap_or_default();
        errors.keep(writer.finish().await);
        errors.into_result()
    }

    async fn attempt(
        &mut self,
        inspector: &Inspector,
        writer: &Writer,
        patience: Duration,
    ) -> Result<(), Errors> {
        let Look { cluster, mut orphans, doubt } = inspector.look(&self.selection).await.map_err(single)?;
        let listed: HashSet<_> = self.orphans.iter().flat_map(|it| &it.resources).collect();
        orphans.retain(|orphan| orphan.resources.iter().all(|id| listed.contains(id)));
        if let Some(doubt) = doubt.filter(|_| !orphans.is_empty()) {
            return Err(single(doubt));
        }
        let mut reconciler =
            Reconciler::new(inspector.settings.clone(), writer.arm(), Machines::new(writer.arm()));
        let outcome = reconciler.release(&cluster, &orphans, patience).await;
        // Some may have gone although others failed. What a new survey cannot show to be gone does not count.
        let left = reconciler.survey(&cluster).await.orphans;
        let left: Option<HashSet<_>> =
            left.map(|left| left.into_iter().flat_map(|it| it.resources).collect());
        let is_gone = |orphan: &Orphan| {
            left.as_ref().is_some_and(|left| !orphan.resources.iter().any(|id| left.contains(id)))
        };
        let (gone, stayed): (Vec<_>, Vec<_>) = orphans.iter().map(Orphan::from).partition(is_gone);
        self.released.extend(gone);
        outcome?;
        let unseen = |orphan| {
            Error::new(Kind::Transient, Subject::Unknown, format_args!("{orphan}: not seen to be gone"))
        };
        stayed
            .into_iter()
            .map(|orphan| unseen(orphan).with_advice("Run this again."))
            .collect::<Errors>()
            .into_result()
    }

    /// Each orphan with its resources.
    pub fn lines(&self) -> Vec<String> {
        if self.orphans.is_empty() {
            return vec!["No orphans.".into()];
        }
        let lines = |orphan: &Orphan| {
            let resources = orphan
                .resources
                .iter()
                .map(|id| format!("  {} (in {})", id.short(), id.resource_group().name()));
            [orphan.title()].into_iter().chain(resources).collect::<Vec<_>>()
        };
        self.orphans.iter().flat_map(lines).collect()
    }

    /// What became of each orphan in [`release`](Self::release).
    pub fn outcome_lines(&self) -> Vec<String> {
        let line = |orphan: &Orphan| {
            let is_released =
                self.released.iter().any(|it| it.resources.iter().any(|id| orphan.resources.contains(id)));
            format!("{} {orphan}", if is_released { "released" } else { "not released" })
        };
        self.orphans.iter().map(line).collect()
    }
}

fn single(error: Error) -> Errors {
    Errors::from_iter([error])
}
