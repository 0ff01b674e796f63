//! Rule files: YAML to definitions, with errors that give the line and the likely intent.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_saphyr::{Error, FlowMap, MessageFormatter, Spanned, UserMessageFormatter};

use super::{LoadedRules, RuleTest, TestStep};
use crate::engine::callers::CallerSpec;
use crate::engine::rules::{DEFAULT_DOMAIN, Definition, Origin, QUOTE_A_NEGATION, RuleSpec};

/// About half a million rules.
pub const MAX_FILE_BYTES: u64 = 64 * 1024 * 1024;
const MAX_NODES: usize = 10_000_000;
pub const NO_DOMAIN: &str = "`domain` must not be empty";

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

/// Which files of a folder hold rules, and how to read one.
pub trait FileFormat: Send + Sync {
    /// Whether a search of a folder considers this file, or enters this folder. By default hidden
    /// ones are left out, such as a ConfigMap's `..data`, which holds every file a second time.
    fn looks_at(&self, path: &Path) -> bool {
        !is_hidden(path)
    }

    fn is_rule_file(&self, path: &Path) -> bool;

    /// Whether each rule is valid is for `RuleSet` to say.
    fn parse(&self, path: &Arc<Path>, bytes: &[u8]) -> Result<LoadedRules, FileError>;
}

pub(super) fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b".")
}

/// Files that hold lists of `rules`, `callers` and `tests`.
pub struct RuleFiles;

impl FileFormat for RuleFiles {
    fn is_rule_file(&self, path: &Path) -> bool {
        let extension = path.extension().unwrap_or_default();
        extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
    }

    fn parse(&self, path: &Arc<Path>, bytes: &[u8]) -> Result<LoadedRules, FileError> {
        let mut all = LoadedRules::default();
        for Document {
            domain,
            rules,
            callers,
            tests,
        } in documents(path, bytes, |_, _| None)?
        {
            if rules.is_none() && callers.is_none() && tests.is_none() {
                return Err(FileError::no_rules(path));
            }
            add_callers(&mut all, path, domain.as_deref(), callers)?;
            add_tests(&mut all, path, domain.as_deref(), tests);
            if let Some(rules) = rules {
                add_rules(&mut all, path, domain, rules);
            }
        }
        Ok(all)
    }
}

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

    /// A file caught while it is being written must not read as "no limits".
    pub fn no_rules(path: &Arc<Path>) -> Self {
        Self::new(
            path,
            None,
            "it has no rules; write `rules: []` to mean that",
        )
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default, deserialize_with = "stated_domain")]
    domain: Option<String>,
    rules: Option<Vec<Spanned<RuleSpec>>>,
    callers: Option<Vec<Spanned<CallerSpec>>>,
    tests: Option<Vec<Spanned<TestStep>>>,
}

/// Refuses a blank `domain`, as a template may leave. It would otherwise move the file's rules to
/// the domain `default`.
pub fn stated_domain<'de, D: serde::Deserializer<'de>>(
    from: D,
) -> Result<Option<String>, D::Error> {
    let domain = Option::<String>::deserialize(from)?.filter(|domain| !domain.is_empty());
    domain
        .map(Some)
        .ok_or_else(|| serde::de::Error::custom(NO_DOMAIN))
}

/// Adds one document's `rules`, under the `domain` at its top.
pub fn add_rules(
    all: &mut LoadedRules,
    path: &Arc<Path>,
    domain: Option<String>,
    rules: Vec<Spanned<RuleSpec>>,
) {
    if domain.is_some() || rules.is_empty() {
        all.domains
            .push(domain.clone().unwrap_or(DEFAULT_DOMAIN.to_owned()));
    }
    for rule in rules {
        let (path, line, mut spec) = (path.clone(), rule.referenced.line(), rule.value);
        spec.domain = spec.domain.or_else(|| domain.clone());
        let origin = Origin::File { path, line };
        all.definitions.push(Arc::new(Definition { spec, origin }));
    }
}

/// Adds one document's `callers`, under the `domain` at its top. One that is invalid fails the file.
pub fn add_callers(
    all: &mut LoadedRules,
    path: &Arc<Path>,
    domain: Option<&str>,
    callers: Option<Vec<Spanned<CallerSpec>>>,
) -> Result<(), FileError> {
    let Some(callers) = callers else {
        return Ok(());
    };
    let mut lines = HashMap::default();
    let read = |caller: Spanned<CallerSpec>| {
        let (line, mut spec) = (caller.referenced.line(), caller.value);
        spec.domain = spec.domain.or(domain.map(str::to_owned));
        let fail = |problem: String| FileError::new(path, Some(line), format!("caller: {problem}"));
        let valid = spec.validate().map_err(|error| fail(error.to_string()))?;
        valid
            .check_address()
            .map_err(|error| fail(error.to_string()))?;
        let name = (valid.domain.to_owned(), valid.entry.to_owned(), valid.value);
        match lines.insert(name, line) {
            Some(first) => Err(fail(format!(
                "line {first} has the same `entry` and `value`"
            ))),
            None => Ok(spec),
        }
    };
    all.callers
        .push(callers.into_iter().map(read).collect::<Result<_, _>>()?);
    Ok(())
}

/// Adds one document's `tests`, under the `domain` at its top.
pub fn add_tests(
    all: &mut LoadedRules,
    path: &Arc<Path>,
    domain: Option<&str>,
    tests: Option<Vec<Spanned<TestStep>>>,
) {
    let read = |first| Arc::new(RuleTest::new(path, domain, first));
    all.tests.extend(tests.into_iter().flatten().map(read));
}

/// A file that holds these rules, one to a line.
pub fn write(specs: &[RuleSpec]) -> String {
    let lines: String = specs
        .iter()
        .map(|spec| format!("  - {}\n", write_rule(spec)))
        .collect();
    format!(
        "rules:{}\n{lines}",
        if specs.is_empty() { " []" } else { "" }
    )
}

pub fn write_rule(spec: &RuleSpec) -> String {
    let domain = spec
        .domain
        .clone()
        .filter(|domain| domain != DEFAULT_DOMAIN);
    let yaml = serde_saphyr::to_string(&FlowMap(RuleSpec {
        domain,
        ..spec.clone()
    }));
    yaml.expect("a rule is plain data").trim_end().to_owned()
}

/// Given an unknown field and those that were expected, a message in place of the usual one.
pub type FieldAdvice = fn(&str, &[&str]) -> Option<String>;

/// Reads every document of a file, of which there must be one at least.
pub fn documents<T: DeserializeOwned>(
    path: &Arc<Path>,
    bytes: &[u8],
    advice: FieldAdvice,
) -> Result<Vec<T>, FileError> {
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
    let mut unread = bytes;
    let documents = serde_saphyr::read_with_options(&mut unread, options);
    let documents = documents.collect::<Result<Vec<_>, _>>().map_err(|error| {
        let line = error.location().map(|location| location.line());
        let mut lines = bytes.split(|&byte| byte == b'\n');
        let text = line.and_then(|line| lines.nth((line as usize).checked_sub(1)?));
        let text = String::from_utf8_lossy(text.unwrap_or_default());
        let message = describe(&error, &text, advice) + hint_for_line(&text, &error);
        FileError::new(path, line, message)
    })?;
    match documents.is_empty() {
        true => Err(FileError::no_rules(path)),
        false => Ok(documents),
    }
}

/// What in the line may have caused the error, where YAML reads it otherwise than a person does.
fn hint_for_line(line: &str, error: &Error) -> &'static str {
    let is_in_shape = matches!(
        error,
        Error::ExternalMessage { .. } | Error::Unexpected { .. }
    );
    let has_brackets = [" in [", "/{", "({", "per: [{"]
        .iter()
        .any(|text| line.contains(text));
    if line.contains('\u{a0}') {
        "; the line has a no-break space, which is no space to YAML"
    } else if is_in_shape && has_brackets {
        "; put quotes around an item that holds a bracket or a brace, as in [\"plan in [pro, team]\"]"
    } else {
        ""
    }
}

fn describe(error: &Error, line: &str, advice: FieldAdvice) -> String {
    match error {
        // `!staff` is a tag on nothing.
        Error::NullIntoString { .. } if line.contains('!') => QUOTE_A_NEGATION.to_owned(),
        Error::SerdeUnknownField {
            field, expected, ..
        } => advice(field, expected).unwrap_or_else(|| unknown_field(field, expected)),
        Error::InvalidScalar { ty: "u64", .. } => {
            "expected a whole number, 0 or more, such as 1000 (for half a call a second, \
             write rate 1 and period 2s)"
                .to_owned()
        }
        Error::InvalidScalar { ty: "u32", .. } => {
            "expected a whole number from 0 to 4294967295".to_owned()
        }
        error => UserMessageFormatter
            .format_message(error)
            .replace("sequence start", "a list, such as [route=orders, key]")
            .replace("mapping start", "fields, each written as `name: value`")
            .replace("string scalar", "plain text; a term is written key=value"),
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
    // In a caller, what looks like a field may be an API key.
    if expected.contains(&"adds") {
        return format!(
            "a caller has an unknown field; the fields are {}",
            expected.join(", ")
        );
    }
    let hint = match synonym.map(|(_, ours)| ours).or(nearest) {
        _ if field.contains(['=', '~']) => "put the terms of `match` in brackets".to_owned(),
        _ if matches!(field, "rules" | "callers" | "tests") => {
            "it belongs at the top of the file, not in a rule".to_owned()
        }
        Some(meant) => format!("did you mean `{meant}`?"),
        None if expected.contains(&"callers") => {
            let lists = expected.iter().filter(|field| **field != "domain");
            let lists: Vec<_> = lists.map(|list| format!("`{list}`")).collect();
            format!(
                "fields go in an item of the list {}; check the indentation",
                lists.join(" or ")
            )
        }
        None => format!("the fields here are {}", expected.join(", ")),
    };
    format!("unknown field {field:?}: {hint}")
}

#[cfg(test)]
mod tests;
