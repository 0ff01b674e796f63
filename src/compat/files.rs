//! Files that may hold that service's `descriptors`, beside our own `rules` or in their place.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use super::tree::{NodeSpec, TreeOptions, TreeSpec};
use crate::engine::callers::CallerSpec;
use crate::engine::rules::{Origin, RuleSpec};
use crate::source::yaml::{self, FileError, FileFormat, NO_DOMAIN, RuleFiles};
use crate::source::{LoadedRules, TestStep};

/// Where the fields of envoyproxy/ratelimit's format go. That service ignores one that is misplaced.
const PLACES: [(&[&str], &str); 4] = [
    (
        &["rules", "callers", "tests", "domain"],
        "at the top of the file",
    ),
    (
        &["unit", "requests_per_unit", "unlimited", "name", "replaces"],
        "directly under `rate_limit`",
    ),
    (
        &["key", "value", "rate_limit", "descriptors", "metadata"],
        "in an item of `descriptors`",
    ),
    (
        &[
            "shadow_mode",
            "quota_mode",
            "share_threshold",
            "detailed_metric",
            "value_to_metric",
        ],
        "beside `key`, in an item of `descriptors`",
    ),
];

#[derive(Clone, Copy, Default)]
pub struct EitherFormat {
    pub options: TreeOptions,
    /// As that service reads a folder: every file counts whatever its name, and a `domain` alone is
    /// a domain without limits.
    pub as_ratelimit: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default, deserialize_with = "yaml::stated_domain")]
    domain: Option<String>,
    rules: Option<Vec<Spanned<RuleSpec>>>,
    callers: Option<Vec<Spanned<CallerSpec>>>,
    tests: Option<Vec<Spanned<TestStep>>>,
    #[serde(default, deserialize_with = "stated_descriptors")]
    descriptors: Option<Vec<NodeSpec>>,
}

fn stated_descriptors<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<Vec<NodeSpec>>, D::Error> {
    NodeSpec::read_list(from).map(Some)
}

impl FileFormat for EitherFormat {
    fn is_rule_file(&self, path: &Path) -> bool {
        self.as_ratelimit || RuleFiles.is_rule_file(path)
    }

    fn parse(&self, path: &Arc<Path>, bytes: &[u8]) -> Result<LoadedRules, FileError> {
        // Our own format gives up at the field `descriptors`, so little is read twice.
        RuleFiles
            .parse(path, bytes)
            .or_else(|_| self.parse_with_descriptors(path, bytes))
    }
}

impl EitherFormat {
    fn parse_with_descriptors(
        &self,
        path: &Arc<Path>,
        bytes: &[u8],
    ) -> Result<LoadedRules, FileError> {
        let mut all = LoadedRules::default();
        for Document {
            domain,
            rules,
            callers,
            tests,
            descriptors,
        } in yaml::documents(path, bytes, misplaced)?
        {
            let has_ours = rules.is_some() || callers.is_some() || tests.is_some();
            yaml::add_callers(&mut all, path, domain.as_deref(), callers)?;
            yaml::add_tests(&mut all, path, domain.as_deref(), tests);
            let domain_alone = self.as_ratelimit && !has_ours;
            match descriptors.or(domain_alone.then(Vec::new)) {
                Some(descriptors) => all.matchers.push(Arc::new(TreeSpec {
                    // A missing domain makes the whole file unreadable, so that its last good
                    // limits go on serving under the domain that it had.
                    domain: domain
                        .clone()
                        .ok_or_else(|| FileError::new(path, None, NO_DOMAIN))?,
                    descriptors,
                    origin: Origin::File {
                        path: path.clone(),
                        line: 1,
                    },
                    options: self.options,
                })),
                None if !has_ours => return Err(FileError::no_rules(path)),
                None => {}
            }
            if let Some(rules) = rules {
                yaml::add_rules(&mut all, path, domain, rules);
            }
        }
        Ok(all)
    }
}

fn misplaced(field: &str, expected: &[&str]) -> Option<String> {
    let in_a_tree =
        expected.contains(&"rate_limit") || expected.contains(&"replaces") || expected == ["name"];
    let (_, place) = PLACES
        .iter()
        .find(|(fields, _)| in_a_tree && fields.contains(&field))?;
    Some(format!("misplaced field {field:?}: it belongs {place}"))
}
