//! Reads: one resource, lists, and a region's zones.

use std::collections::HashSet;

use azure_core::http::{Method, Request};
use lazuli_error::{Error, Kind, Result, ResultExt};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Arm, Target, call::follow};
use crate::{
    Document, ResourceId,
    budget::Class,
    config::region_name,
    document::unreadable,
    transport::{Reply, server},
};

const MOST_PAGES: usize = 2000;
const MOST_ITEMS: usize = 100_000;
const MOST_BYTES: usize = 1 << 30;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<'a> {
    #[serde(borrow)]
    value: Vec<&'a RawValue>,
    next_link: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProviderInfo {
    resource_types: Vec<TypeInfo>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TypeInfo {
    resource_type: String,
    zone_mappings: Option<Vec<ZoneMapping>>,
}

#[derive(Deserialize)]
struct ZoneMapping {
    location: String,
    zones: Option<Vec<String>>,
}

impl Arm {
    /// Reads a resource. `None` means that Azure said that it, its parent or its group does not exist.
    pub async fn get(&self, id: &ResourceId) -> Result<Option<Document>> {
        self.get_with(id, &[]).await
    }

    /// [`get`](Self::get) with a query, such as `("$expand", "instanceView")`. An `api-version` in it replaces
    /// the client's choice, which knows Network, Compute, Authorization and resource groups.
    pub async fn get_with(&self, id: &ResourceId, query: &[(&str, &str)]) -> Result<Option<Document>> {
        let target = Target::resource(id);
        let document = self.fetch(&target, query).await.and_then(|reply| {
            Document::parse(str::from_utf8(&reply.body).map_err(|error| unreadable(id.subject(), error))?)
        });
        document.or_absent(&id.subject()).map_err(|error| error.during(format_args!("GET {target}")))
    }

    /// Lists a group's resources of a type such as `Microsoft.Network/loadBalancers`, or a resource's children
    /// in a collection such as `virtualMachines`. Only one page is held at a time, beside what `project` keeps.
    ///
    /// The list is whole, or an error. `None` means that `parent` is proved absent.
    pub async fn list<T>(
        &self,
        parent: &ResourceId,
        collection: &str,
        query: &[(&str, &str)],
        project: impl FnMut(Document) -> Result<T>,
    ) -> Result<Option<Vec<T>>> {
        let target = Target::collection(parent.subscription(), Some(parent), collection);
        let items = match self.fetch(&target, query).await.or_absent(&parent.subject()) {
            Ok(Some(first)) => self.read_pages(&target, first, documents(project)).await.map(Some),
            Ok(None) => Ok(None),
            Err(error) => Err(error),
        };
        items.map_err(|error| error.during(format_args!("GET {target}")))
    }

    /// [`list`](Self::list) over every group of a subscription.
    pub async fn list_in_subscription<T>(
        &self,
        subscription: &str,
        resource_type: &str,
        query: &[(&str, &str)],
        project: impl FnMut(Document) -> Result<T>,
    ) -> Result<Vec<T>> {
        let target = Target::collection(subscription, None, resource_type);
        let items =
            async { self.read_pages(&target, self.fetch(&target, query).await?, documents(project)).await };
        items.await.map_err(|error| error.during(format_args!("GET {target}")))
    }

    /// The availability zones of a region, in order: none if it has none. Each call asks Azure.
    pub async fn zones(&self, subscription: &str, location: &str) -> Result<Vec<String>> {
        let target = Target::collection(subscription, None, "Microsoft.Compute");
        let provider: ProviderInfo = (self.fetch(&target, &[]).await.and_then(|reply| reply.json()))
            .map_err(|error| error.during(format_args!("GET the zones of {location}")))?;
        let mut zones: Vec<_> = (provider.resource_types.into_iter())
            .filter(|info| info.resource_type.eq_ignore_ascii_case("virtualMachines"))
            .flat_map(|info| info.zone_mappings.unwrap_or_default())
            .filter(|mapping| region_name(&mapping.location) == region_name(location))
            .flat_map(|mapping| mapping.zones.unwrap_or_default())
            .collect();
        zones.sort();
        zones.dedup();
        Ok(zones)
    }

    pub(super) async fn fetch(&self, target: &Target<'_>, query: &[(&str, &str)]) -> Result<Reply> {
        let class = if target.is_collection { Class::List } else { Class::Read };
        let request = Request::new(self.url(target, query).await?, Method::Get);
        self.call(target, class, request, &mut None).await?.into_result()
    }

    pub(super) async fn read_pages<T>(
        &self,
        target: &Target<'_>,
        mut reply: Reply,
        mut project: impl FnMut(&str) -> Result<T>,
    ) -> Result<Vec<T>> {
        let origin = self.url(target, &[]).await?;
        let (mut items, mut links, mut bytes) = (Vec::new(), HashSet::new(), 0);
        loop {
            let Page { value, next_link } = reply.json()?;
            let next_link = next_link.filter(|link| !link.is_empty());
            bytes += reply.body.len();
            if links.len() >= MOST_PAGES || items.len() + value.len() > MOST_ITEMS || bytes > MOST_BYTES {
                let message =
                    format!("the list is over the limit of {MOST_PAGES} pages, {MOST_ITEMS} items or 1 GiB");
                return Err(Error::new(Kind::Blocked, server(&origin), message).with_code("ListTooLong"));
            }
            for item in value {
                items.push(project(item.get())?);
            }
            let Some(link) = next_link else { return Ok(items) };
            let request = follow(&origin, &link)?;
            if !links.insert(link) {
                return Err(unreadable(server(&origin), "the list's pages link in a circle"));
            }
            drop(reply);
            reply =
                self.call(target, Class::List, request, &mut None).await?.into_result().map_err(cut_short)?;
        }
    }
}

fn documents<T>(mut project: impl FnMut(Document) -> Result<T>) -> impl FnMut(&str) -> Result<T> {
    move |item| project(Document::parse(item)?)
}

/// A later page's 404 may be about its link. It must not let a caller conclude that the parent is gone.
fn cut_short(error: Error) -> Error {
    if error.kind() != Kind::Absent {
        return error;
    }
    Error::new(Kind::Transient, error.subject().clone(), format!("a later page failed: {error}"))
        .with_code("ListCutShort")
}
