//! The `tests:` of a rule file, as written.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::engine::bucket::Period;
use crate::engine::rules::{DEFAULT_DOMAIN, Origin};

/// Steps that share their buckets and their clock.
#[derive(Debug)]
pub struct RuleTest {
    /// That of its file.
    pub domain: String,
    pub steps: Vec<(Origin, TestStep)>,
}

/// A call, and what it should get.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TestStep {
    pub name: Option<String>,
    pub domain: Option<String>,
    /// Each is `key=value`. By default, those of the step before.
    pub call: Option<Vec<String>>,
    pub cost: Option<u64>,
    #[serde(default)]
    pub costs: BTreeMap<String, u64>,
    pub at: Option<Timestamp>,
    pub after: Option<Period>,
    /// All the rules that apply.
    pub rules: Option<Vec<String>>,
    /// How many times in a row the call passes.
    pub allowed: Option<u64>,
    /// A rule that denies the call after those.
    pub denied_by: Option<String>,
    pub shadow_denied_by: Option<String>,
    #[serde(default)]
    then: Vec<Spanned<TestStep>>,
}

impl RuleTest {
    pub(super) fn new(path: &Arc<Path>, domain: Option<&str>, first: Spanned<TestStep>) -> Self {
        let (mut steps, mut pending) = (Vec::new(), vec![first]);
        while let Some(step) = pending.pop() {
            let (path, line, mut step) = (path.clone(), step.referenced.line(), step.value);
            pending.extend(step.then.drain(..).rev());
            steps.push((Origin::File { path, line }, step));
        }
        let domain = domain.unwrap_or(DEFAULT_DOMAIN).to_owned();
        Self { domain, steps }
    }
}
