//! Reading callers, from Postgres and from rule files.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::identity::{CallerName, canonical_adds};
use crate::admin::error::{Error, Result};
use crate::admin::operations::Operations;
use crate::engine::callers::CallerSpec;
use crate::source::postgres::{CallerEditor, Selection};

/// A page is built in the memory of a replica that also decides calls.
const MAX_PAGE: usize = 200_000;
const FILES: &str = "files";
const POSTGRES: &str = "Postgres";

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CallerFilter {
    pub domain: Option<String>,
    pub entry: Option<String>,
    /// Only callers that add all of these, each as `key=value`.
    #[serde(default)]
    pub adds: Vec<String>,
    #[serde(default)]
    pub offset: usize,
    /// 50 by default.
    pub limit: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CallerPage {
    /// How many callers pass the filter.
    pub total: usize,
    /// Those of rule files as they are written, then those in Postgres by domain, entry and value.
    pub callers: Vec<CallerView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CallerView {
    pub domain: String,
    pub entry: String,
    pub value: String,
    /// Each is `key=value`.
    pub adds: Vec<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// `Postgres` or `files`. Only callers in Postgres can be edited.
    pub source: String,
    /// `active`, `expired` or `invalid`.
    pub state: String,
    /// Why it is invalid.
    pub error: Option<String>,
}

impl CallerView {
    fn new(spec: CallerSpec, source: &str) -> Self {
        let error = spec.validate().err().map(|error| error.to_string());
        let state = match error {
            Some(_) => "invalid",
            None if has_expired(&spec) => "expired",
            None => "active",
        };
        Self {
            domain: spec.domain().to_owned(),
            entry: spec.entry,
            value: spec.value,
            adds: spec.adds,
            expires_at: spec.expires_at,
            source: source.to_owned(),
            state: state.to_owned(),
            error,
        }
    }
}

pub(super) fn has_expired(spec: &CallerSpec) -> bool {
    spec.expires_at.is_some_and(|end| end <= Timestamp::now())
}

impl Operations {
    pub(in crate::admin) async fn list_callers(&self, filter: CallerFilter) -> Result<CallerPage> {
        let selection = Selection {
            domains: Vec::from_iter(filter.domain),
            entries: Vec::from_iter(filter.entry),
            value: None,
            adds: canonical_adds(filter.adds)?,
        };
        let in_files = self.callers_in_files(|spec| {
            let adds = spec.validate().map(|caller| caller.to_spec().adds);
            let adds = adds.unwrap_or_default();
            selection
                .domains
                .iter()
                .all(|domain| domain == spec.domain())
                && selection.entries.iter().all(|entry| *entry == spec.entry)
                && selection.adds.iter().all(|item| adds.contains(item))
        });
        let mut editor = self.callers_for_reading().await?;
        let total = in_files.len()
            + match &mut editor {
                Some(editor) => editor.count(&selection).await?,
                None => 0,
            };
        let limit = filter
            .limit
            .unwrap_or(50)
            .min(total.saturating_sub(filter.offset));
        if limit > MAX_PAGE {
            return Err(Error::Invalid(format!(
                "a page holds {MAX_PAGE} callers at most, and there are {total}; \
                 narrow the search, or use `rategate callers export`"
            )));
        }
        let offset = filter.offset.saturating_sub(in_files.len());
        let page = in_files.into_iter().skip(filter.offset).take(limit);
        let mut callers = Vec::from_iter(page.map(|spec| CallerView::new(spec, FILES)));
        if let Some(editor) = &mut editor {
            let rows = editor
                .page(&selection, offset, limit - callers.len())
                .await?;
            callers.extend(rows.into_iter().map(|row| CallerView::new(row, POSTGRES)));
        }
        Ok(CallerPage { total, callers })
    }

    /// The caller itself or, for an address without a row, the narrowest live range around it.
    pub(in crate::admin) async fn get_caller(&self, name: CallerName) -> Result<CallerView> {
        let in_files = self.callers_in_files(|spec| name.distance(spec).is_some());
        // They come first, since a file wins over Postgres.
        let mut near = Vec::from_iter(in_files.into_iter().map(|spec| (spec, FILES)));
        if let Some(mut editor) = self.callers_for_reading().await? {
            let rows = name.rows_near(&mut editor).await?;
            near.extend(rows.into_iter().map(|row| (row, POSTGRES)));
        }
        let nearest = near
            .into_iter()
            .filter(|(spec, _)| name.distance(spec) == Some(0) || !has_expired(spec))
            .min_by_key(|(spec, _)| name.distance(spec));
        let (spec, source) = nearest.ok_or_else(|| name.not_found())?;
        Ok(CallerView::new(spec, source))
    }

    async fn callers_for_reading(&self) -> Result<Option<CallerEditor>> {
        Ok(match &self.database {
            Some(database) => Some(CallerEditor::for_reading(database).await?),
            None => None,
        })
    }

    pub(super) fn callers_in_files(&self, passes: impl Fn(&CallerSpec) -> bool) -> Vec<CallerSpec> {
        let loaded = self
            .replica
            .as_ref()
            .and_then(|replica| replica.shared.catalog.all());
        let documents = loaded.unwrap_or_default().callers;
        let all = documents.iter().flat_map(|callers| callers.iter());
        all.filter(|spec| passes(spec)).cloned().collect()
    }
}
