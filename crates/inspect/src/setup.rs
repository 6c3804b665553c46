//! The flags that Lazuli would run with: the running provider's, unless the user gives others.

use std::path::PathBuf;

use kube::Client;
use lazuli_azure::CloudConfig;
use lazuli_error::{Error, Kind, Result};
use lazuli_install::{Arguments, Component, Note, Progress, Provider, Providers, some_of};
use lazuli_load_balancer::{Limits, Settings};
use lazuli_pod_network::{Cidrs, routes};

/// What the user says, in place of what the cluster shows.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// `azure.json`. Without it, the Secret that the provider reads.
    pub cloud_config: Option<PathBuf>,
    /// The provider's `--cluster-name`.
    pub cluster_name: Option<String>,
    /// The pods' ranges, which turn routes on. An empty text turns them off.
    pub cluster_cidr: Option<String>,
}

pub(crate) struct Setup {
    pub(crate) providers: Providers,
    pub(crate) cluster_name: String,
    pub(crate) serves_services: bool,
    pub(crate) routes: Option<routes::Settings>,
    pub(crate) node_selector: Option<String>,
    limits: Limits,
}

impl Setup {
    pub(crate) async fn find(client: &Client, overrides: &Overrides, progress: Progress<'_>) -> Result<Self> {
        let providers = match Providers::find(client).await {
            Err(error) if error.kind() == Kind::Denied && overrides.cluster_name.is_some() => {
                progress(
                    Note::Warning,
                    &format!("cannot look for the running provider: {}", error.message()),
                );
                Providers::default()
            }
            Err(error) if error.kind() == Kind::Denied => {
                return Err(error
                    .with_advice("Get that right, to read the provider's flags, or pass --cluster-name."));
            }
            found => found?,
        };
        let setup = Self::of(providers, overrides)?;
        let (name, routes) = (&setup.cluster_name, if setup.routes.is_some() { "on" } else { "off" });
        match setup.providers.controller_manager() {
            Some(provider) => {
                progress(Note::Done, &format!("Flags from {provider}: cluster name {name}, routes {routes}"));
                if let Some(own) = setup.other_name() {
                    progress(Note::Warning, &format!("{provider} calls the cluster {own}, not {name}"));
                }
            }
            None if overrides.cluster_name.is_some() => {}
            None => progress(
                Note::Warning,
                &format!("no cloud provider is to be seen; assuming --cluster-name={name}, routes {routes}"),
            ),
        }
        Ok(setup)
    }

    fn of(providers: Providers, overrides: &Overrides) -> Result<Self> {
        let (provider, none) = (providers.controller_manager(), Arguments::default());
        let flags = provider.map_or(&none, |provider| &provider.arguments);
        let cluster_name = match &overrides.cluster_name {
            Some(name) => name.clone(),
            None => agreed_name(&providers)?.into(),
        };
        let has_routes =
            provider.is_some() && runs(flags, ROUTE) && flags.is_on("configure-cloud-routes", true)?;
        let ranges = match overrides.cluster_cidr.as_deref() {
            None if has_routes => flags.get("cluster-cidr")?.ok_or_else(|| {
                Error::invalid("--cluster-cidr", "the running provider has routes on, and no range for them")
                    .with_advice(
                        "Give it one or --configure-cloud-routes=false; Lazuli does not start otherwise.",
                    )
            })?,
            given => given.unwrap_or_default(),
        };
        let ranges: Cidrs = ranges.parse().map_err(|problem| Error::invalid("--cluster-cidr", problem))?;
        let limit = flags.get("route-table-limit")?.map_or(Ok(routes::AZURE_LIMIT), str::parse);
        let limit = limit.map_err(|problem| Error::invalid("--route-table-limit", problem))?;
        Ok(Self {
            cluster_name,
            serves_services: runs(flags, SERVICE),
            routes: (!ranges.is_empty()).then(|| routes::Settings { limit, ..routes::Settings::new(ranges) }),
            node_selector: flags.get("node-filter-requirements")?.map(Into::into),
            limits: flags.get("load-balancer-limits")?.unwrap_or_default().parse()?,
            providers,
        })
    }

    /// The running provider's name for the cluster, if the user gave another.
    pub(crate) fn other_name(&self) -> Option<&str> {
        self.providers.controller_manager()?.cluster_name().ok().filter(|own| *own != self.cluster_name)
    }

    pub(crate) fn settings(&self, config: &CloudConfig) -> Result<Settings> {
        let mut settings = Settings::new(config, &self.cluster_name)?;
        settings.limits = self.limits.clone();
        Ok(settings)
    }

    pub(crate) fn active(&self, component: Component) -> impl Iterator<Item = &Provider> {
        self.providers.of(component).filter(|provider| provider.is_active)
    }
}

/// A management cluster also runs the controller managers of other clusters.
fn agreed_name(providers: &Providers) -> Result<&str> {
    let name = providers.controller_manager().map_or(Ok("kubernetes"), Provider::cluster_name)?;
    let active = || providers.of(Component::ControllerManager).filter(|provider| provider.is_active);
    if active().all(|provider| provider.cluster_name() == Ok(name)) {
        return Ok(name);
    }
    let problem = format!("is not given, and {} do not agree on it", some_of(active()));
    Err(Error::invalid("--cluster-name", problem).with_advice("Pass this cluster's name."))
}

pub(crate) const CLOUD_NODE: [&str; 2] = ["cloud-node", "cloud-node-controller"];
const SERVICE: [&str; 2] = ["service", "service-lb-controller"];
const ROUTE: [&str; 2] = ["route", "node-route-controller"];

/// Whether `--controllers` turns on the controller with these names.
pub(crate) fn runs(flags: &Arguments, names: [&str; 2]) -> bool {
    let lists = flags.iter().filter(|(flag, _)| *flag == "controllers");
    let items: Vec<_> = lists.flat_map(|(_, list)| list.split(',')).map(str::trim).collect();
    match items.iter().find(|item| names.contains(&item.trim_start_matches('-'))) {
        Some(item) => !item.starts_with('-'),
        None => items.is_empty() || items.contains(&"*"),
    }
}

#[test]
fn the_first_mention_of_a_controller_decides() {
    for (line, is_on) in [
        ("--v=2", true),
        ("--controllers=*,-cloud-node", true),
        ("--controllers=*,-node-route-controller,route", false),
        ("--controllers=service", false),
        ("--controllers=service --controllers route", true),
    ] {
        assert_eq!(runs(&Arguments::parse(line.split(' ')), ROUTE), is_on, "{line}");
    }
}
