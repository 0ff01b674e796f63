//! Runs the `tests:` of rule files.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::sandbox::{CLOCK_SECONDS, Sandbox};
use crate::admin::Question;
use crate::engine::{Call, Decision};
use crate::source::{RuleTest, TestStep};

/// About a second's work.
const MAX_CALLS: u64 = 1_000_000;
const SECONDS_A_DAY: i64 = 86_400;

/// For each test that fails: its file and line, what it expected and what it got.
pub fn run_tests(tests: &[Arc<RuleTest>], sandbox: &mut Sandbox) -> Vec<String> {
    // At midnight most windows begin, so a test's result does not depend on the hour of its run.
    let midnight = sandbox.now().as_second() / SECONDS_A_DAY * SECONDS_A_DAY;
    let start = Timestamp::from_second(midnight).unwrap_or_default();
    let failures = tests
        .iter()
        .filter_map(|test| run(test, sandbox, start).err());
    failures.map(|failure| format!("{failure:#}")).collect()
}

fn run(test: &RuleTest, sandbox: &mut Sandbox, start: Timestamp) -> Result<()> {
    sandbox.refill_all();
    let (mut name, mut domain, mut entries, mut now) = (None, &test.domain, None, None);
    for (origin, step) in &test.steps {
        name = step.name.as_ref().or(name);
        domain = step.domain.as_ref().unwrap_or(domain);
        entries = step.call.as_ref().or(entries);
        let mut take_step = || {
            sandbox.set_time(*now.insert(time_of(step, now, start)?));
            let entries = entries.filter(|entries| !entries.is_empty());
            let question = Question {
                domain: Some(domain.clone()),
                entries: entries
                    .context("give a `call`, such as [route=orders, key=ann]")?
                    .clone(),
                cost: step.cost,
                costs: step.costs.clone(),
                ..Question::default()
            };
            let mut call = question.as_sent()?;
            sandbox.look_up(&mut call);
            check(step, &call, sandbox)
        };
        take_step().with_context(|| match name {
            Some(name) => format!("{origin}: test {name:?}"),
            None => format!("{origin}: test"),
        })?;
    }
    Ok(())
}

fn time_of(step: &TestStep, before: Option<Timestamp>, start: Timestamp) -> Result<Timestamp> {
    let wait = Duration::from_micros(step.after.map_or(0, |wait| wait.micros()));
    let time = step.at.or(before).unwrap_or(start).checked_add(wait).ok();
    let time = time.filter(|time| CLOCK_SECONDS.contains(&time.as_second()));
    let time = time.context("its time must be between the years 2000 and 2200")?;
    ensure!(
        before <= Some(time),
        "`at` cannot turn the clock back; give the first step an `at` too"
    );
    Ok(time)
}

fn check(step: &TestStep, call: &Call, sandbox: &Sandbox) -> Result<()> {
    let allowed = step.allowed.unwrap_or(0);
    ensure!(
        allowed <= MAX_CALLS,
        "`allowed` may be {MAX_CALLS} at most; use a larger `cost` to spend more"
    );
    let denial = match (&step.denied_by, &step.shadow_denied_by) {
        (Some(_), Some(_)) => {
            bail!("give `denied_by` or `shadow_denied_by`, and put the other under `then`")
        }
        (Some(rule), None) => Some((rule.as_str(), false)),
        (None, Some(rule)) => Some((rule.as_str(), true)),
        (None, None) => None,
    };
    ensure!(
        step.rules.is_some() || allowed > 0 || denial.is_some(),
        "it expects nothing; give `rules`, `allowed`, `denied_by` or `shadow_denied_by`"
    );

    if let Some(expected) = &step.rules {
        let decision = sandbox.dry_run(call);
        let got: BTreeSet<_> = decision
            .verdicts
            .iter()
            .map(|v| v.rule.id.name.as_str())
            .collect();
        let expected: BTreeSet<_> = expected.iter().map(String::as_str).collect();
        ensure!(
            got == expected,
            "expected the rules [{}], got [{}]",
            listed(expected),
            listed(got)
        );
    }
    let is_denial = |decision: &Decision| {
        denial.is_some_and(|(rule, is_shadow)| {
            decision.allowed == is_shadow && denying(decision, is_shadow).any(|name| name == rule)
        })
    };
    for number in 1..=allowed {
        let decision = sandbox.decide(call);
        ensure!(
            decision.allowed && !is_denial(&decision),
            "expected call {number} to be allowed, but it was {}",
            answer(&decision)
        );
    }
    if let Some((rule, is_shadow)) = denial {
        let decision = sandbox.decide(call);
        ensure!(
            is_denial(&decision),
            "expected call {} to be {}denied by {rule}, but it was {}",
            allowed + 1,
            if is_shadow { "shadow-" } else { "" },
            answer(&decision)
        );
    }
    Ok(())
}

fn denying<'a>(decision: &'a Decision, is_shadow: bool) -> impl Iterator<Item = &'a str> {
    let verdicts = decision.verdicts.iter();
    let denials = verdicts.filter(move |v| !v.passes() && v.rule.is_shadow() == is_shadow);
    denials.map(|verdict| verdict.rule.id.name.as_str())
}

fn answer(decision: &Decision) -> String {
    match listed(denying(decision, decision.allowed)) {
        rules if !decision.allowed => format!("denied by {rules}"),
        rules if !rules.is_empty() => format!("shadow-denied by {rules}"),
        _ if decision.verdicts.is_empty() => "allowed, since no rule applies".to_owned(),
        _ => "allowed".to_owned(),
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names).join(", ")
}
