//! A change to one rule as the API shows it, with a summary of the fields that differ.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::engine::rules::{FIELDS, RuleSpec};
use crate::source;
use crate::source::postgres::UnreadableRow;

#[derive(Serialize, Deserialize, ToSchema)]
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
    /// Shows neither side of the change, since part of a rule would mislead.
    pub(super) fn unreadable(row: UnreadableRow) -> Self {
        Self {
            domain: row.domain,
            name: row.name,
            before: None,
            after: None,
            summary: format!("this version cannot read the change: {}", row.error),
        }
    }
}

impl From<source::Change> for Change {
    fn from(change: source::Change) -> Self {
        Self {
            summary: summary(change.before.as_ref(), change.after.as_ref()),
            domain: change.domain,
            name: change.name,
            before: change.before,
            after: change.after,
        }
    }
}

fn summary(before: Option<&RuleSpec>, after: Option<&RuleSpec>) -> String {
    let [old, new] = [before, after].map(|spec| serde_json::to_value(spec).unwrap_or_default());
    let names = FIELDS.iter().filter(|f| !f.is_key()).map(|f| f.name);
    let parts = names.filter(|name| old[name] != new[name]).map(|name| {
        let (old, new) = (shown(&old[name]), shown(&new[name]));
        match (before, after) {
            (None, _) => format!("{name}: {new}"),
            (_, None) => format!("{name}: {old}"),
            _ => format!("{name}: {old} → {new}"),
        }
    });
    parts.collect::<Vec<_>>().join(", ")
}

/// A value as people write it. An item of a list is quoted only if YAML would misread it.
fn shown(value: &Value) -> String {
    let item = |item: &Value| match shown(item) {
        text if needs_quotes(&text) => Value::String(text).to_string(),
        text => text,
    };
    match value {
        Value::Null => "(default)".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(item)).join(", ")),
        other => other.to_string(),
    }
}

fn needs_quotes(item: &str) -> bool {
    !item.starts_with(char::is_alphanumeric)
        || item.contains([',', '[', ']', '{', '}', '#'])
        || item.contains(": ")
        || item.ends_with(':')
        || item.eq_ignore_ascii_case("null")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_can_be_pasted_into_a_rule_file() {
        let terms = [
            "!staff",
            "key",
            "plan != free",
            "k in [a, b]",
            "k in [a]",
            "path like /users/{id}",
            ":path=/a",
            r"k~\d{2}",
            r"k~\d+",
            "k=a #b",
            "k=a: b",
            "k=a:",
            "k=*",
            "k=\"a\"",
            "null",
        ];
        let text = shown(&serde_json::json!(terms));
        assert!(
            text.starts_with(r#"["!staff", key, plan != free, "#),
            "{text}"
        );
        assert_eq!(serde_saphyr::from_str::<Vec<String>>(&text).unwrap(), terms);
    }
}
