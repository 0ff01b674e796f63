//! Which rows are the same caller. SQL may have stored any spelling of an address, and a key or
//! its digest.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use crate::admin::error::{Error, Result};
use crate::engine::callers::{CallerError, CallerSpec, CallerValue};
use crate::engine::rules::DEFAULT_DOMAIN;
use crate::source::postgres::{CallerEditor, Selection};

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CallerName {
    /// `default` by default.
    pub domain: Option<String>,
    /// The key of the entry that is looked up, such as `key` or `remote_address`.
    pub entry: String,
    /// Exact text, an address or range, or `sha256:HEX`. A key also finds its digest.
    pub value: String,
}

/// The digest of exact text, and otherwise the canonical spelling. It is the same for all the
/// spellings of one caller. An invalid value stays as it is, so that its row can be deleted.
pub fn hashed(value: &str) -> String {
    match value.parse() {
        Ok(CallerValue::Exact(text)) => {
            CallerValue::Digest(Sha256::digest(text).into()).canonical()
        }
        Ok(value) => value.canonical(),
        Err(_) => value.to_owned(),
    }
}

pub fn is_plain_text(value: &str) -> bool {
    matches!(value.parse(), Ok(CallerValue::Exact(_)))
}

impl CallerName {
    pub(super) fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN)
    }

    /// How far `row` is from being this caller: 0 if it is, and more for a wider range around it.
    pub(super) fn distance(&self, row: &CallerSpec) -> Option<u8> {
        if (row.domain(), &row.entry) != (self.domain(), &self.entry) {
            return None;
        }
        match (self.value.parse(), row.value.parse()) {
            (Ok(CallerValue::Range(own)), Ok(CallerValue::Range(other))) => other
                .contains(&own)
                .then(|| own.prefix_len() - other.prefix_len()),
            _ => (hashed(&self.value) == hashed(&row.value)).then_some(0),
        }
    }

    /// The rows that are this caller, or a range around it.
    pub(super) async fn rows_near(&self, editor: &mut CallerEditor) -> Result<Vec<CallerSpec>> {
        let selection = Selection {
            domains: vec![self.domain().to_owned()],
            entries: vec![self.entry.clone()],
            value: match self.value.parse() {
                Ok(CallerValue::Range(_)) => None,
                Err(error @ CallerError::Digest) => return Err(error.into()),
                _ => Some(self.value.clone()),
            },
            adds: Vec::new(),
        };
        editor.scan(&selection).await?;
        let mut near = Vec::new();
        while let Some(rows) = editor.next_batch().await? {
            near.extend(rows.into_iter().filter(|row| self.distance(row).is_some()));
        }
        Ok(near)
    }

    pub(super) async fn rows(&self, editor: &mut CallerEditor) -> Result<Vec<CallerSpec>> {
        let mut rows = self.rows_near(editor).await?;
        rows.retain(|row| self.distance(row) == Some(0));
        Ok(rows)
    }

    pub(super) fn not_found(&self) -> Error {
        let domain = self.domain();
        Error::NotFound(format!(
            "the domain {domain:?} has no caller with that entry and value"
        ))
    }
}

/// Checks items that a request gives as `key=value`, and spells them as rows do.
pub fn canonical_adds(adds: Vec<String>) -> Result<Vec<String>> {
    let spec = CallerSpec {
        entry: "key".into(),
        value: "any".into(),
        adds,
        ..CallerSpec::default()
    };
    Ok(spec.validate()?.to_spec().adds)
}
