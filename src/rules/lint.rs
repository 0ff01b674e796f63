//! Warnings for valid rules that cannot do what their author must have meant.

use super::term::{Test, addresses};
use super::{Effect, Entry, Rule, RuleSet, Term};
use crate::bucket::Role;

/// Stands for any value at all: only a term that takes them all takes this one.
const ANY_VALUE: &[u8] = b"\xff\0";

impl RuleSet {
    /// What is odd about `rule`, beside the rules of this set.
    pub fn warning_for(&self, rule: &Rule) -> Option<String> {
        rule.terms()
            .find_map(looks_mistyped)
            .or_else(|| mistyped_per(rule))
            .or_else(|| never_matches(rule))
            .or_else(|| never_passes(rule))
            .or_else(|| self.never_binds(rule))
    }

    fn never_binds(&self, rule: &Rule) -> Option<String> {
        let (Effect::Limit(limit), written) = (rule.effect, rule.written()?) else {
            return None;
        };
        let typical: Vec<_> = rule
            .terms()
            .map(|term| Entry::new(term.key(), typical_value(term)))
            .collect();
        let pinned = |key: &String| {
            rule.terms()
                .any(|term| term.is_exact() && term.key() == key)
        };
        let is_tighter = |other: &&Rule| {
            let (Effect::Limit(its_limit), Some(its)) = (other.effect, other.written()) else {
                return false;
            };
            its.root_terms.is_none()
                && other.role == Role::Enforce
                && other.id != rule.id
                && its.definition.spec.expires_at.is_none()
                && other.cost >= rule.cost
                && its
                    .per
                    .iter()
                    .all(|key| written.per.contains(key) || pinned(key))
                && its_limit.is_within(&limit)
                && !limit.is_within(&its_limit)
        };
        // An override is compared with nothing: it is how a limit is meant to be raised.
        let others = written
            .root_terms
            .is_none()
            .then(|| self.matching(&rule.id.domain, &typical))?;
        let tighter = &others.into_iter().find(is_tighter)?.id.name;
        Some(format!(
            "it never binds where {tighter:?} applies, which matches the same calls with a lower limit; \
             to raise that limit, add `overrides: {tighter}`"
        ))
    }
}

fn typical_value(term: &Term) -> Vec<u8> {
    match &term.test {
        Test::Exact(value) => value.as_bytes().to_vec(),
        Test::Within(range) => range.to_string().into_bytes(),
        Test::Present | Test::Like(_) => ANY_VALUE.to_vec(),
    }
}

/// Each of these is a valid term, and could be meant.
fn looks_mistyped(term: &Term) -> Option<String> {
    let (key, text) = (term.key(), term.to_string());
    let is_term = |word: &str| matches!(word.trim(), "key" | "route") || word.contains('=');
    let advice = match &term.test {
        _ if key.starts_with(['[', '{']) => "the bracket is part of its key",
        Test::Present if key.trim_start_matches(':').contains(':') => {
            "to test a value, write key=value"
        }
        Test::Exact(value) if value.starts_with('=') => "write one `=`",
        Test::Exact(value) if value.starts_with(['"', '\'']) => "the quotes are part of its value",
        Test::Exact(value) if value.split([',', ' ']).skip(1).any(is_term) => {
            "it is one term, not a list of them"
        }
        Test::Exact(value)
            if value.contains('/')
                && addresses(value.as_bytes()).is_some()
                && !key.contains("masked") =>
        {
            "for a range of addresses, write `in` where it has `=`"
        }
        _ => return None,
    };
    Some(format!("the term {text:?} may never match: {advice}"))
}

fn mistyped_per(rule: &Rule) -> Option<String> {
    let keys = || rule.terms().map(Term::key);
    let mut absent = rule
        .per()?
        .iter()
        .filter(|key| !keys().any(|known| known == *key));
    let is_near = |key: &str, known: &str| {
        key.len() > 2 && strsim::osa_distance(&key.to_lowercase(), &known.to_lowercase()) <= 1
    };
    let (key, meant) =
        absent.find_map(|key| Some((key, keys().find(|known| is_near(key, known))?)))?;
    Some(format!(
        "calls without the entry {key:?} of `per` all share one bucket; did you mean {meant:?}?"
    ))
}

fn never_matches(rule: &Rule) -> Option<String> {
    let excludes = |a: &Term, b: &Term| match (&a.test, &b.test) {
        _ if a.key() != b.key() => false,
        (Test::Exact(value), _) => !b.accepts(value.as_bytes()),
        (Test::Within(a), Test::Within(b)) => !a.contains(b) && !b.contains(a),
        _ => false,
    };
    let mut pairs = rule.terms().flat_map(|a| rule.terms().map(move |b| (a, b)));
    let (a, b) = pairs.find(|(a, b)| excludes(a, b))?;
    Some(format!(
        "it never matches, unless a descriptor repeats the key: no value fits both {:?} and {:?}",
        a.to_string(),
        b.to_string()
    ))
}

fn never_passes(rule: &Rule) -> Option<String> {
    match rule.effect {
        Effect::Limit(limit) if rule.cost > limit.capacity() => Some(format!(
            "its `cost` is above the {} that it holds, so a call that states no cost never passes",
            limit.capacity()
        )),
        _ => None,
    }
}
