//! One rule, before and after an edit.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::RuleSpec;

/// The order in which people write the fields.
const FIELDS: [&str; 13] = [
    "overrides",
    "match",
    "rate",
    "period",
    "burst",
    "cost",
    "algorithm",
    "per",
    "mode",
    "unlimited",
    "overdraft",
    "on_failure",
    "expires_at",
];

#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Change {
    pub domain: String,
    pub name: String,
    /// Null if the rule is new.
    pub before: Option<RuleSpec>,
    /// Null if it is deleted.
    pub after: Option<RuleSpec>,
    /// The fields that differ, such as `rate: 100 → 500`.
    pub summary: String,
}

impl Change {
    /// `None` if nothing differs.
    pub fn between(before: Option<RuleSpec>, after: Option<RuleSpec>) -> Option<Self> {
        let (domain, name) = after
            .as_ref()
            .or(before.as_ref())
            .filter(|_| before != after)?
            .key();
        let [old, new] =
            [&before, &after].map(|spec| serde_json::to_value(spec).unwrap_or_default());
        let differing = FIELDS.into_iter().filter(|field| old[field] != new[field]);
        let parts = differing.map(|field| match (&before, &after) {
            (None, _) => format!("{field}: {}", plain(&new[field])),
            (_, None) => format!("{field}: {}", plain(&old[field])),
            _ => format!("{field}: {} → {}", plain(&old[field]), plain(&new[field])),
        });
        Some(Self {
            domain: domain.to_owned(),
            name: name.to_owned(),
            summary: parts.collect::<Vec<_>>().join(", "),
            before,
            after,
        })
    }

    pub fn key(&self) -> (&str, &str) {
        (&self.domain, &self.name)
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "(default)".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!(
            "[{}]",
            items.iter().map(plain).collect::<Vec<_>>().join(", ")
        ),
        other => other.to_string(),
    }
}
