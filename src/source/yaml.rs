//! Rule files: YAML to definitions, with errors that give the line and the likely intent.

use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_saphyr::{Error, MessageFormatter, Spanned, UserMessageFormatter};

use crate::rules::{Definition, Origin, RuleSpec};

/// About half a million rules.
pub const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;
const MAX_NODES: usize = 10_000_000;

/// What people who know other rate limiters write, and our word for it.
const SYNONYMS: [(&str, &str); 12] = [
    ("replenishrate", "rate"),
    ("requestsperunit", "rate"),
    ("limit", "rate"),
    ("burstcapacity", "burst"),
    ("capacity", "burst"),
    ("requestedtokens", "cost"),
    ("unit", "period"),
    ("window", "period"),
    ("interval", "period"),
    ("shadowmode", "mode"),
    ("replaces", "overrides"),
    ("limits", "rules"),
];

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", path.display(), line.map(|n| format!(":{n}")).unwrap_or_default())]
pub struct FileError {
    pub path: Arc<Path>,
    pub line: Option<u64>,
    pub message: String,
}

impl FileError {
    pub fn new(path: &Arc<Path>, line: Option<u64>, message: impl ToString) -> Self {
        Self {
            path: path.clone(),
            line,
            message: message.to_string(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    domain: Option<String>,
    rules: Option<Vec<Spanned<RuleSpec>>>,
}

/// Reads every document of a file. Whether each rule is valid is for `RuleSet` to say.
pub fn parse(path: &Arc<Path>, bytes: &[u8]) -> Result<Vec<Arc<Definition>>, FileError> {
    // A file caught while it is being written must not read as "no limits".
    let empty = || {
        FileError::new(
            path,
            None,
            "it has no rules; write `rules: []` to mean that",
        )
    };
    let documents: Vec<Document> = documents(path, bytes)?;
    if documents.is_empty() {
        return Err(empty());
    }
    let mut definitions = Vec::new();
    for Document { domain, rules } in documents {
        for rule in rules.ok_or_else(empty)? {
            let (line, mut spec) = (rule.referenced.line(), rule.value);
            spec.domain = spec.domain.or_else(|| domain.clone());
            let path = path.clone();
            let origin = Origin::File { path, line };
            definitions.push(Arc::new(Definition { spec, origin }));
        }
    }
    Ok(definitions)
}

fn documents<T: DeserializeOwned>(path: &Arc<Path>, mut bytes: &[u8]) -> Result<Vec<T>, FileError> {
    let options = serde_saphyr::options! {
        coerce_quoted_scalars: true,
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_events: 2 * MAX_NODES,
            max_nodes: MAX_NODES,
            // Many rules may share one anchor. The cap on replayed events still stops a bomb.
            enforce_alias_anchor_ratio: false,
            max_merge_keys: 50_000,
        },
    };
    let documents = serde_saphyr::read_with_options(&mut bytes, options);
    documents.collect::<Result<_, _>>().map_err(|error| {
        let line = error.location().map(|location| location.line());
        FileError::new(path, line, describe(&error))
    })
}

fn describe(error: &Error) -> String {
    match error {
        Error::SerdeUnknownField {
            field, expected, ..
        } => unknown_field(field, expected),
        Error::InvalidScalar { ty: "u64", .. } => {
            "expected a whole number, 0 or more, such as 1000 (for half a call a second, \
             write rate 1 and period 2s)"
                .to_owned()
        }
        error => UserMessageFormatter.format_message(error).into_owned(),
    }
}

fn unknown_field(field: &str, expected: &[&str]) -> String {
    let plain = field.to_lowercase().replace(['_', '-'], "");
    let synonym = SYNONYMS
        .iter()
        .find(|(theirs, ours)| *theirs == plain && expected.contains(ours));
    let likeness = |known: &&&str| (strsim::jaro_winkler(&plain, known) * 100.0) as u32;
    let nearest = expected
        .iter()
        .max_by_key(likeness)
        .filter(|known| likeness(known) >= 85);
    let hint = match synonym.map(|(_, ours)| ours).or(nearest) {
        _ if field.contains(['=', '~']) => "put the terms of `match` in brackets".to_owned(),
        _ if field == "rules" => "it belongs at the top of the file, not in a rule".to_owned(),
        Some(meant) => format!("did you mean `{meant}`?"),
        None if expected.contains(&"rules") => {
            "a rule's fields go in an item of the list `rules`; check the indentation".to_owned()
        }
        None => format!("the fields here are {}", expected.join(", ")),
    };
    format!("unknown field {field:?}: {hint}")
}

#[cfg(test)]
mod tests;
