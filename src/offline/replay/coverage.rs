//! What the rules need of a log, and which of them a log cannot try.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use crate::engine::rules::DEFAULT_DOMAIN;
use crate::offline::sandbox::{CLOCK_SECONDS, Sandbox};

/// A warning names this many rules.
const NAMED: usize = 5;

type Names = BTreeSet<String>;

#[derive(Default)]
pub struct Coverage {
    pub domain: String,
    /// For each key, the rules that read it.
    needs: BTreeMap<String, Names>,
    /// For each key that is looked up among the callers, the keys that they add.
    lookups: BTreeMap<String, Names>,
    concurrency_rules: Names,
    unit_rules: Names,
    has_tree: bool,
}

impl Coverage {
    /// Also turns off the rules that would deny only because no request in a log is settled.
    pub fn prepare(mut sandboxes: Vec<&mut Sandbox>, domain: Option<&str>) -> Result<Self> {
        // A rule that has expired by now may have been in force when the log was written.
        let earliest = Timestamp::from_second(CLOCK_SECONDS.start)?;
        sandboxes
            .iter_mut()
            .for_each(|sandbox| sandbox.set_time(earliest));
        let mut coverage = Self {
            domain: choose_domain(&sandboxes, domain)?,
            ..Self::default()
        };
        sandboxes
            .into_iter()
            .for_each(|sandbox| coverage.add(sandbox));
        Ok(coverage)
    }

    fn add(&mut self, sandbox: &mut Sandbox) {
        let turned_off = sandbox.turn_off_concurrency().into_iter();
        let turned_off = turned_off.filter(|(domain, _)| *domain == self.domain);
        self.concurrency_rules
            .extend(turned_off.map(|(_, name)| name));
        self.has_tree |= sandbox.drop_matchers(&self.domain);
        for rule in sandbox
            .rules()
            .active()
            .iter()
            .filter(|rule| rule.id.domain == self.domain)
        {
            for key in rule.keys() {
                self.needs
                    .entry(key.into())
                    .or_default()
                    .insert(rule.id.name.clone());
            }
            self.unit_rules
                .extend(rule.unit.as_ref().map(|_| rule.id.name.clone()));
        }
        let callers = sandbox
            .callers()
            .filter_map(|caller| caller.validate().ok());
        for caller in callers.filter(|caller| caller.domain == self.domain) {
            let added = caller.adds.iter().map(|&(key, _)| key.to_owned());
            self.lookups
                .entry(caller.entry.into())
                .or_default()
                .extend(added);
        }
    }

    /// Those of the entries that can change an answer.
    pub fn keys(&self) -> Vec<String> {
        let keys: Names = self
            .needs
            .keys()
            .chain(self.lookups.keys())
            .cloned()
            .collect();
        keys.into_iter().collect()
    }

    /// `seen` has the keys that the log had.
    pub fn warnings(&self, seen: &[&str]) -> Vec<String> {
        let added = seen
            .iter()
            .filter_map(|key| self.lookups.get(*key))
            .flatten();
        let had: BTreeSet<_> = added
            .map(String::as_str)
            .chain(seen.iter().copied())
            .collect();
        let missing = self
            .needs
            .iter()
            .filter(|(key, _)| !had.contains(key.as_str()));
        let mut warnings: Vec<_> = missing
            .map(|(key, rules)| {
                format!(
                    "no request in the log has the entry {key:?}, which these rules need: {}",
                    listed(rules)
                )
            })
            .collect();
        for (rules, why) in [
            (
                &self.concurrency_rules,
                "a log does not say when a slot is freed",
            ),
            (&self.unit_rules, "a log has no costs in their unit"),
        ] {
            if !rules.is_empty() {
                warnings.push(format!(
                    "these rules are not replayed, since {why}: {}",
                    listed(rules)
                ));
            }
        }
        if self.has_tree {
            let advice = "`rategate rules convert` turns them into rules";
            warnings.push(format!("the `descriptors` are not replayed, since they match entries in an order that a log lacks; {advice}"));
        }
        warnings
    }
}

fn choose_domain(sandboxes: &[&mut Sandbox], stated: Option<&str>) -> Result<String> {
    let rules = sandboxes.iter().flat_map(|sandbox| sandbox.rules().all());
    let domains: BTreeSet<_> = rules.map(|rule| rule.id.domain.as_str()).collect();
    let domains: Names = domains.into_iter().map(str::to_owned).collect();
    match (stated, domains.first()) {
        (Some(domain), _) => {
            ensure!(
                domains.contains(domain),
                "no rule has the domain {domain:?}; the domains are: {}",
                listed(&domains)
            );
            Ok(domain.to_owned())
        }
        _ if domains.len() > 1 => bail!(
            "choose one of the rules' domains with --domain: {}",
            listed(&domains)
        ),
        (None, only) => Ok(only.cloned().unwrap_or(DEFAULT_DOMAIN.to_owned())),
    }
}

fn listed(names: &Names) -> String {
    let shown = Vec::from_iter(names.iter().take(NAMED).map(String::as_str)).join(", ");
    match names.len().saturating_sub(NAMED) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
