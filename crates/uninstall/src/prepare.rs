//! Everything that comes before the first change: reading, checking, and saying what will go.

use futures::future::join_all;
use kube::Client;
use lazuli_error::{Errors, Result};
use lazuli_install::{Component, Installer, Note, Progress, some_of};
use tokio::time::Instant;

use crate::{
    Fate, Item, LoadBalancers, Options, Report,
    azure::{Azure, PLACE_ANNOTATION},
    locker,
    namespace::strangers,
    nodes::Marked,
    objects::{Found, Query},
    plan::Plan,
    services::{Action, Served},
    stop::lease,
    survey::Survey,
};

/// An uninstall that has passed its checks, and has changed nothing yet.
pub struct Uninstall<'a> {
    pub(crate) client: Client,
    pub(crate) options: Options,
    pub(crate) progress: Progress<'a>,
    pub(crate) report: Report,
    pub(crate) plan: Plan,
    /// Our objects, as the first look found them.
    pub(crate) objects: Vec<Found>,
    /// The controller manager's Leases, if nobody else is to use them.
    pub(crate) leases: Vec<Query>,
    /// The namespace, if it is to go.
    pub(crate) namespace: Option<Found>,
    pub(crate) azure: Option<Azure>,
    pub(crate) started: Instant,
}

impl<'a> Uninstall<'a> {
    /// Reads the cluster, and Azure where that matters. An error is a refusal.
    ///
    /// A read that fails is no refusal: it is in the [`report`](Self::report), and stops only what depends on it.
    pub async fn prepare(client: Client, options: Options, progress: Progress<'a>) -> Result<Self, Errors> {
        progress(Note::Working, "reading the cluster");
        let survey = Survey::take(&client, &options.namespace).await;
        let plan = Plan::new(&survey, &options).map_err(|error| Errors::from_iter([error]))?;
        let mut uninstall = Self {
            report: Report { errors: survey.errors.clone(), ..Report::default() },
            objects: Vec::new(),
            leases: Vec::new(),
            namespace: None,
            azure: None,
            started: Instant::now(),
            client,
            options,
            progress,
            plan,
        };
        uninstall.check()?;
        uninstall.find_objects(&survey).await;
        uninstall.read_azure().await.map_err(|error| Errors::from_iter([error]))?;
        uninstall.check()?;

        for error in std::mem::take(&mut uninstall.plan.foreign) {
            uninstall.report.errors.push(error);
        }
        for service in uninstall.plan.services.clone() {
            uninstall.foresee(&service);
        }
        // `--force` goes past this, but the dry run must not promise what the run cannot do.
        let azure = uninstall.azure.as_ref().filter(|_| uninstall.plan.action == Some(Action::Release));
        if let Some((unproven, error)) = azure.and_then(|azure| azure.unproven(&uninstall.plan.services)) {
            let marks = unproven.iter().flat_map(|service| service.marks_that_go(Action::Release));
            uninstall.report.settle(marks, Err(error));
        }
        let marks = survey.nodes.iter().flat_map(|node| node.marks(uninstall.plan.nodes));
        uninstall.report.set(marks, &Fate::Planned);
        let scope = uninstall.plan.nodes;
        if scope.retirer && scope.controller && survey.nodes.iter().any(Marked::is_closed) {
            let warning = "a Node that is being drained may keep the admin state Down in its backend pools";
            uninstall.plan.warnings.push(warning.into());
        }
        uninstall.judge_namespace(&survey).await;
        let forced =
            uninstall.plan.objections.iter().map(|objection| format!("forced: {}", objection.message()));
        for warning in forced.chain(uninstall.plan.warnings.clone()) {
            progress(Note::Warning, &warning);
        }
        Ok(uninstall)
    }

    /// What [`run`](Self::run) would remove and keep, and what could not be read. This is the dry run.
    pub fn report(&self) -> &Report {
        &self.report
    }

    fn check(&self) -> Result<(), Errors> {
        let reasons: Vec<_> = self.plan.foreign.iter().chain(&self.plan.objections).cloned().collect();
        if reasons.is_empty() || self.options.force {
            return Ok(());
        }
        let mut errors = self.report.errors.clone();
        reasons.into_iter().for_each(|reason| errors.push(reason));
        Err(errors)
    }

    async fn find_objects(&mut self, survey: &Survey) {
        let manager = Component::ControllerManager.name();
        let is_last =
            self.plan.controller.is_some() && self.plan.heir.is_none() && self.plan.action.is_some();
        if is_last {
            self.leases.push(Query::new(lease("kube-system", manager)));
        }
        if is_last || self.plan.action == Some(Action::Release) {
            let held = self.held(&locker::address()).await;
            if self
                .report
                .errors
                .keep(held)
                .is_some_and(|held| !held.as_ref().is_some_and(locker::is_anothers))
            {
                self.leases.push(Query::new(locker::address()));
            }
        }
        let queries = self.plan.queries.iter().chain(&self.leases);
        let answers =
            join_all(queries.map(
                async |query| match survey.labelled.iter().find(|(asked, _)| asked == query) {
                    Some((_, found)) => Ok(found.clone()),
                    None => query.find(&self.client).await,
                },
            ));
        for answer in answers.await {
            let found = self.report.errors.keep(answer).into_iter().flatten();
            self.objects.extend(found.filter(|found| found.belongs_to(&self.options.namespace)));
        }
        self.report.set(self.objects.iter().map(Found::item), &Fate::Planned);
        self.note_what_is_held();
    }

    pub(crate) fn note_what_is_held(&mut self) {
        for found in &self.objects {
            if let Some(reason) = found.reason_to_hold(&self.plan.held) {
                self.report.set([found.item()], &Fate::Remains(reason.into()));
            }
        }
    }

    /// A deletion is checked against Azure before the controller is stopped, so that a wrong file costs nothing.
    async fn read_azure(&mut self) -> Result<()> {
        let (plan, options) = (&self.plan, &self.options);
        let releases = plan.action == Some(Action::Release);
        let is_wanted = releases || options.load_balancers == Some(LoadBalancers::Keep);
        let has_config =
            options.cloud_config.is_some() || self.objects.iter().any(|it| it.address.kind == "Secret");
        if !is_wanted || !plan.services.iter().any(Served::may_hold_resources) || !(releases || has_config) {
            return Ok(());
        }
        (self.progress)(Note::Working, "reading Azure");
        let mut azure = match Azure::read(&self.client, options, plan.controller.as_ref()).await {
            Err(error) if !releases && options.cloud_config.is_none() => {
                self.plan.warnings.push(format!(
                    "only the addresses that stay are listed, and not their resources: {error}"
                ));
                return Ok(());
            }
            read => read?,
        };
        let unread: Vec<_> = azure.errors.causes().iter().map(|cause| cause.error.clone()).collect();
        if releases {
            let mut annotations = self.objects.iter().filter_map(|found| found.metadata.annotations.as_ref());
            let was_seen = annotations.any(|all| all.get(PLACE_ANNOTATION) == Some(&azure.place));
            azure.weigh(&self.client, &self.plan.services, was_seen).await?;
            let unproven = azure.unproven(&self.plan.services).filter(|_| unread.is_empty());
            self.plan.objections.extend(unread.into_iter().chain(unproven.map(|(_, error)| error)));
        } else {
            let gaps = unread.iter().map(|error| format!("the list of what stays may have gaps: {error}"));
            self.plan.warnings.extend(gaps);
        }
        self.report
            .set(azure.orphans.clone(), &Fate::Kept("it belongs to no Service: see `lazuli gc`".into()));
        self.azure = Some(azure);
        Ok(())
    }

    /// Enters a Service's marks and resources in the report.
    pub(crate) fn foresee(&mut self, service: &Served) {
        let Some(action) = self.plan.action else { return };
        let kept = Fate::Kept(match &self.plan.heir {
            Some(heir) => format!("for {heir}"),
            None => "for the next provider".into(),
        });
        let resources = self.azure.iter().flat_map(|azure| azure.held_by(service));
        let resources = resources.map(|resource| (resource, action == Action::Release));
        for (item, goes) in service.marks(action).chain(resources) {
            self.report.set([item], if goes { &Fate::Planned } else { &kept });
        }
    }

    async fn judge_namespace(&mut self, survey: &Survey) {
        let Some(namespace) = survey.namespace.clone() else { return };
        let is_ours = matches!(namespace.installer(), Installer::Lazuli(instance) if instance == self.options.namespace);
        let fate = match () {
            () if !is_ours && self.objects.is_empty() => return,
            () if !is_ours => Fate::Kept("`lazuli install` did not make it".into()),
            () if self.options.keep_namespace => Fate::Kept("as asked".into()),
            () if !survey.is_every_kind_read => Fate::Remains("not all that is in it could be read".into()),
            () => self.fate_of_namespace(&namespace).await,
        };
        self.report.set([namespace.item()], &fate);
        self.namespace = Some(namespace).filter(|_| fate == Fate::Planned);
    }

    /// `Planned` if the namespace holds nothing but what is to go.
    pub(crate) async fn fate_of_namespace(&mut self, namespace: &Found) -> Fate {
        let name = &namespace.address.name;
        let items = &self.report.items;
        if items
            .iter()
            .any(|(item, fate)| item.namespace.as_ref() == Some(name) && matches!(fate, Fate::Remains(_)))
        {
            return Fate::Remains("some of what is in it remains".into());
        }
        if namespace.is_going() {
            return Fate::Planned;
        }
        (self.progress)(
            Note::Working,
            &format!("looking for other people's objects in the namespace {name}"),
        );
        let strangers = strangers(&self.client, name, |item: &Item| items.contains_key(item)).await;
        match self.report.errors.keep(strangers) {
            None => Fate::Remains("not all that is in it could be read".into()),
            Some(strangers) if strangers.is_empty() => Fate::Planned,
            Some(strangers) => Fate::Kept(format!("it holds {}", some_of(strangers))),
        }
    }
}
