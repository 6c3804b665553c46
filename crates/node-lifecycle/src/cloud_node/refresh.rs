//! Keeps the addresses and the beta labels of initialised Nodes current.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use lazuli_error::{Error, Kind, Result};
use tokio::time::{Instant, sleep};

use super::{
    AT_ONCE, CONTROLLER, Controller, SHORTEST_WAIT, Source, from_arm, from_imds,
    plan::{self, Address, Member},
};
use crate::nodes::Write;

impl Controller {
    pub(super) async fn refresh_all(&self) {
        let period = self.settings.refresh.max(SHORTEST_WAIT);
        self.members.synced().await;
        // A machine's own agent starts after each reboot, which is when addresses change.
        if matches!(self.source, Source::Arm { .. }) {
            sleep(period).await;
        }
        loop {
            let since = Instant::now();
            let mut by_list = BTreeMap::<_, Vec<_>>::new();
            for member in self.members.list().into_iter().filter(|member| member.is_initialised) {
                let parent = member.machine.as_ref().and_then(|id| id.resource().parent());
                by_list.entry(parent).or_default().push(member);
            }
            let refreshed =
                stream::iter(by_list.into_values()).map(|members| self.refresh_each(members, since));
            let outcomes: Vec<bool> = refreshed.buffer_unordered(AT_ONCE).collect().await;
            let is_alone_and_failed = !matches!(self.source, Source::Arm { .. }) && outcomes.contains(&false);
            sleep(if is_alone_and_failed { period.min(Duration::from_secs(15)) } else { period }).await;
        }
    }

    /// Refreshes the Nodes of one scale set or group, and returns whether all went well.
    async fn refresh_each(&self, members: Vec<Arc<Member>>, since: Instant) -> bool {
        let mut last_failure: Option<Error> = None;
        let mut lists = matches!(self.source, Source::Arm { .. }).then_some(since);
        for member in members {
            match self.refresh(&member, &mut lists).await {
                Ok(None) => {}
                Ok(Some(())) => {
                    self.context.announce(
                        CONTROLLER,
                        &member.node,
                        "AddressesChanged",
                        "Updated the addresses",
                    );
                }
                // A list that cannot be read would be asked for again by each of its machines.
                Err(error) if last_failure.as_ref().is_some_and(|last| last.has_same_cause(&error)) => break,
                Err(error) => {
                    self.context.complain(CONTROLLER, &member.node, "RefreshingAddressesFailed", &error);
                    last_failure = Some(error);
                }
            }
        }
        last_failure.is_none()
    }

    async fn refresh(&self, member: &Member, lists: &mut Option<Instant>) -> Result<Option<()>> {
        if self.settings.beta_labels && member.lacks_beta_labels {
            self.write(member, |node| Ok(plan::beta_labels(node).map(Write::Patch))).await?;
        }
        match self.addresses(member, lists).await? {
            Some(addresses) if !plan::are_same(&member.addresses, &addresses) => {
                self.write(member, |node| Ok(plan::addresses(node, &addresses)?.map(Write::Status))).await
            }
            _ => Ok(None),
        }
    }

    /// `None` if there is no machine to ask about, which is the other controller's business.
    ///
    /// With `lists`, the answer comes from lists that are newer than that. A refusal of them clears it.
    async fn addresses(&self, member: &Member, lists: &mut Option<Instant>) -> Result<Option<Vec<Address>>> {
        let (machines, id) = match (&self.source, &member.machine) {
            (Source::Imds { imds, .. }, _) => {
                return Ok(Some(from_imds::facts(imds, member).await?.addresses));
            }
            (_, None) => return Ok(None),
            (Source::Arm { machines, .. } | Source::ArmFor { machines, .. }, Some(id)) => (machines, id),
        };
        let entries = |addresses| from_arm::addresses(&member.node.name, &addresses);
        if let Some(since) = *lists {
            match machines.listed_addresses(id, since).await {
                // The Go provider's documented role may read an instance's addresses, but not list a scale set's.
                Err(error) if error.kind() == Kind::Denied => *lists = None,
                listed => return Ok(listed?.map(entries)),
            }
        }
        let Some(machine) = machines.machine(id).await? else { return Ok(None) };
        Ok(Some(entries(machines.addresses(&machine).await?)))
    }
}
