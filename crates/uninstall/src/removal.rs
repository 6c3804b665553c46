//! Deleting objects until they are seen to be gone.

use std::collections::BTreeSet;

use futures::{StreamExt, future::join_all, stream};
use lazuli_error::{Error, Kind};
use lazuli_install::{Note, some_of};
use tokio::time::sleep;

use crate::{
    Fate, Uninstall,
    objects::{Found, Query},
    run::{AT_ONCE, POLL},
};

impl Uninstall<'_> {
    /// Deletes what the queries find and `goes` picks, until a later look finds none of it or time is up.
    pub(crate) async fn remove(&mut self, mut queries: Vec<Query>, goes: impl Fn(&Found) -> bool) {
        let (client, deadline) = (self.client.clone(), self.step_deadline());
        let (mut refused, mut is_first) = (BTreeSet::new(), true);
        let mut awaited: Vec<_> = self.objects.iter().filter(|found| goes(found)).cloned().collect();
        loop {
            let answers = join_all(queries.iter().map(|query| query.find(&client))).await;
            let (mut present, mut still_asked) = (Vec::new(), Vec::new());
            for (query, answer) in queries.into_iter().zip(answers) {
                let before =
                    awaited.iter().filter(|found| query.covers(found) && !refused.contains(&found.item()));
                let before: Vec<_> = before.map(Found::item).collect();
                if self.report.settle(before, answer.as_ref().map(drop).map_err(Clone::clone)) {
                    present.extend(answer.into_iter().flatten().filter(|found| goes(found)));
                    still_asked.push(query);
                }
            }
            present.retain(|found| !refused.contains(&found.item()));
            self.report.set(present.iter().map(Found::item), &Fate::Planned);
            if present.is_empty() {
                return;
            }
            if !is_first && tokio::time::Instant::now() >= deadline {
                for found in &present {
                    self.report.settle([found.item()], Err(found.lingering()));
                }
                return;
            }

            let untouched: Vec<_> = present.iter().filter(|found| !found.is_going()).collect();
            if untouched.is_empty() {
                (self.progress)(
                    Note::Working,
                    &format!("waiting for {}", some_of(present.iter().map(Found::item))),
                );
            }
            for kind in untouched.chunk_by(|a, b| a.address.kind == b.address.kind) {
                let deletions = kind.iter().map(async |found| (found.item(), found.delete(&client).await));
                for (item, outcome) in
                    stream::iter(deletions).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await
                {
                    if outcome.is_err() {
                        self.report.settle([item.clone()], outcome);
                        refused.insert(item);
                    }
                }
            }
            if !is_first {
                sleep(POLL).await;
            }
            (queries, awaited, is_first) = (still_asked, present, false);
        }
    }
}

impl Found {
    /// Why it is still there, though its deletion was accepted.
    fn lingering(&self) -> Error {
        let finalizers = self.metadata.finalizers.clone().unwrap_or_default();
        let (code, problem, advice) = match self.address.kind.as_str() {
            _ if !finalizers.is_empty() => (
                "HeldByFinalizer",
                format!("held by the finalizer {}, which is not Lazuli's", finalizers.join(", ")),
                "Have its controller finish, or remove the finalizer if that is gone. Then run this again.",
            ),
            "Pod" => (
                "PodNotStopped",
                "its kubelet did not confirm in time that it has stopped".into(),
                "If its node is gone for good, delete the pod with --force. Then run this again.",
            ),
            "Namespace" => (
                "NamespaceTerminating",
                "kube-controller-manager did not finish with it in time".into(),
                "Its conditions say why. Run this again to see it gone.",
            ),
            _ => ("StillThere", "it is still there, or something makes it anew".into(), "Run this again."),
        };
        let error = Error::new(Kind::Blocked, lazuli_error::Subject::Unknown, problem);
        error.during(format_args!("remove {}", self.address)).with_code(code).with_advice(advice)
    }
}
