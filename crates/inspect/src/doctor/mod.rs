//! `lazuli doctor`. A check that fails stops only those that depend on it, and they say so.

mod check;
mod permissions;
mod rbac;
mod resources;
mod swap_back;
mod workloads;

use k8s_openapi::api::core::v1::{Node, Service};
use kube::Client;
use lazuli_azure::{CloudConfig, Credential};
use lazuli_error::Result;
use lazuli_install::{
    Note, Progress,
    identity::{check_same_cluster, nodes},
    read_cloud_config,
};

pub use self::check::{Area, Check, Checkup, Verdict};
use crate::{
    Inspector, Overrides, Remark,
    inspector::services,
    setup::Setup,
    text::{counted, listed},
};

/// The start of every Azure annotation's key.
const DOMAIN: &str = "service.beta.kubernetes.io/";

/// What Kubernetes holds.
struct Objects {
    nodes: Vec<Node>,
    services: Vec<Service>,
}

impl Checkup {
    /// Runs every check. An error means that not even the cluster's objects could be read.
    pub async fn run(client: Client, overrides: &Overrides, progress: Progress<'_>) -> Result<Self> {
        progress(Note::Working, "Checking the cluster");
        let (nodes, services) = tokio::try_join!(nodes(&client), services(&client))?;
        let (objects, mut checkup) = (Objects { nodes, services }, Self::default());
        let Some(setup) = checkup.keep(Area::Provider, Setup::find(&client, overrides, progress).await)
        else {
            return Ok(checkup.ended("the provider's flags are not known"));
        };
        checkup.checks.extend(workloads::managers(&setup));
        checkup.checks.extend(workloads::windows(&setup, &objects.nodes));

        let provider = setup.providers.controller_manager();
        let config = read_cloud_config(&client, overrides.cloud_config.as_deref(), provider).await;
        let config = checkup.keep(Area::Configuration, config);
        checkup.checks.extend(rbac::check(&client, &setup, config.as_ref()).await);
        let Some(config) = config else { return Ok(checkup.ended("there is no usable configuration")) };
        checkup.checks.extend(configuration(&setup, &config));
        checkup.keep(Area::Configuration, check_same_cluster(&objects.nodes, &config));
        let Some(inspector) = checkup.keep(Area::Configuration, Inspector::new(client, setup, config).await)
        else {
            return Ok(checkup.ended("there is no usable configuration"));
        };

        progress(Note::Working, "Checking Azure");
        let Some(signed_in) = checkup.keep(Area::Credentials, sign_in(&inspector).await) else {
            return Ok(checkup.ended("Azure did not let us in"));
        };
        checkup.checks.push(signed_in);
        let (found, checks) = resources::check(&inspector).await;
        checkup.checks.extend(checks);
        checkup.checks.extend(permissions::check(&inspector, &objects, &found).await);
        let Some((cluster, report)) = checkup.keep(Area::Services, inspector.survey().await) else {
            return Ok(checkup.ended("the Services could not be read"));
        };
        let (obstacles, warnings) = Remark::all(&cluster, &report);
        let (obstacles, warnings) = (Remark::folded(&obstacles), Remark::folded(&warnings));
        if obstacles.is_empty() {
            let finding =
                format!("nothing stands in the way of {}", counted(cluster.intents.len(), "Service"));
            checkup.checks.push(Area::Services.passed(finding));
        }
        let finding = |it: &Remark| format!("{}: {}", it.about, it.message);
        let remedy =
            |it: &Remark| it.advice.clone().unwrap_or_else(|| "Correct it, unless it is meant.".into());
        checkup.checks.extend(obstacles.iter().map(|it| Area::Services.failed(finding(it), remedy(it))));
        checkup.checks.extend(warnings.iter().map(|it| Area::Services.warned(finding(it), remedy(it))));
        checkup.checks.extend(swap_back::check(&inspector, &objects, &report, &found).await);
        Ok(checkup.ended("nothing was found to check"))
    }
}

fn configuration(setup: &Setup, config: &CloudConfig) -> Vec<Check> {
    const AREA: Area = Area::Configuration;
    let mut checks = Vec::new();
    let mut require = |is_met: bool, finding: &str, remedy: &str| {
        checks.extend((!is_met).then(|| AREA.failed(finding, remedy)))
    };
    require(
        config.credential.is_some(),
        "it names no credential, which the controller manager needs",
        "Set useManagedIdentityExtension, useFederatedWorkloadIdentityExtension, aadClientSecret or aadClientCertPath.",
    );
    require(
        config.security_group_name.is_some() || !setup.serves_services,
        "securityGroupName is not set, and Services need their security rules",
        "Name the network security group of the nodes' subnet.",
    );
    require(
        config.route_table_name.is_some() || setup.routes.is_none(),
        "routeTableName is not set, and the provider has routes on",
        "Name the route table of the nodes' subnet, or pass --configure-cloud-routes=false to the provider.",
    );
    if checks.is_empty() {
        checks.push(AREA.passed(format_args!("it is for {} in {}", config.cluster_group(), config.location)));
    }
    if config.virtual_network().is_none() || config.subnet_name.is_none() {
        checks.push(
            AREA.warned("vnetName or subnetName is not set", "Set both before creating an internal Service."),
        );
    }
    if config.disable_cloud_provider {
        checks.push(AREA.warned(
            "disableCloudProvider stops the controllers at a reload",
            "Remove it, unless it is meant.",
        ));
    }
    checks.extend(config.hints.iter().map(|hint| AREA.warned(hint, "Correct the key, or remove it.")));
    if !config.ignored_keys.is_empty() {
        checks.push(AREA.passed(format_args!("only the Go provider reads {}", listed(&config.ignored_keys))));
    }
    checks
}

/// Any answer that Resource Manager gives to a known caller shows that the credential works.
async fn sign_in(inspector: &Inspector) -> Result<Check> {
    let config = &inspector.config;
    let answer = inspector
        .arm
        .list(&config.load_balancer_group(), crate::inspector::LOAD_BALANCERS, &[], |_| Ok(()))
        .await;
    if let Some(error) = answer.err().filter(|error| error.code() != Some("AuthorizationFailed")) {
        return Err(error);
    }
    Ok(Area::Credentials.passed(match Credential::on_workstation(config.credential.as_ref()) {
        Credential::AzureCli => {
            "signed in through the Azure CLI; the cluster's own credential cannot be tried from here".into()
        }
        Credential::IdentityFile(path) => format!("signed in with {}", path.display()),
        _ => format!("signed in as the application {}", config.aad_client_id),
    }))
}

/// An Azure annotation as it was written, by its key without the domain.
fn annotation<'a>(service: &'a Service, key: &str) -> Option<&'a str> {
    service.metadata.annotations.as_ref()?.get(&format!("{DOMAIN}{key}")).map(String::as_str)
}

fn is_on(service: &Service, key: &str) -> bool {
    annotation(service, key).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}
