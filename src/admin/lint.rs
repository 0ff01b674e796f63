//! Warnings for valid rules that cannot do what their author must have meant.

mod lists;

use crate::engine::bucket::{Algorithm, Role};
use crate::engine::rules::{Effect, PerKey, Rule, RuleSet, Term, Test, addresses};

const NEGATIONS: &str = "to negate a term, write `key != value`, `key not in …` or `!key`";
const NO_COMPARISONS: &str = "there are no comparisons; match the values with `key~regex`";
const ONE_AN_ITEM: &str = "write each as an item of its own, as in [key, route]";

/// The first warning about `rule`, whether on its own or together with `rules`.
pub fn warning_for(rules: &RuleSet, rule: &Rule) -> Option<String> {
    rule.terms()
        .find_map(looks_mistyped)
        .or_else(|| lists::mistyped(rule))
        .or_else(|| expression_in_per(rule))
        .or_else(|| mistyped_per(rule))
        .or_else(|| never_matches(rule))
        .or_else(|| exempts_by_absence(rule))
        .or_else(|| never_passes(rule))
        .or_else(|| halves_its_rate(rule))
        .or_else(|| never_binds(rules, rule))
        .or_else(|| rules.never_wins(rule))
        .or_else(|| rules.tie(rule))
}

fn never_binds(rules: &RuleSet, rule: &Rule) -> Option<String> {
    let (Effect::Limit(limit), per) = (rule.effect, rule.per()?) else {
        return None;
    };
    let pinned = |item: &PerKey| {
        rule.terms()
            .any(|term| term.is_exact() && term.key() == item.key())
    };
    // A bucket of `key` lies within one of `lower(key)`.
    let is_counted = |its: &PerKey| per.iter().any(|own| own == its || own.name() == its.key());
    let is_tighter = |other: &&Rule| {
        let (Effect::Limit(its_limit), Some(its_per), Some(its)) =
            (other.effect, other.per(), other.definition())
        else {
            return false;
        };
        other.root().is_none()
            && other.role == Role::Enforce
            && other.id != rule.id
            && its.spec.expires_at.is_none()
            && other.cost >= rule.cost
            && other.unit == rule.unit
            && other.lockout >= rule.lockout
            && other
                .terms()
                .all(|needed| rule.terms().any(|term| term.implies(needed)))
            && its_per.iter().all(|item| is_counted(item) || pinned(item))
            && its_limit.is_within(&limit)
            && !limit.is_within(&its_limit)
    };
    // An override is compared with nothing: it is how a limit is meant to be raised.
    let others = rule
        .root()
        .is_none()
        .then(|| rules.tightest_overlapping(rule))?;
    let tighter = &others.into_iter().find(is_tighter)?.id.name;
    Some(format!(
        "it never binds where {tighter:?} applies, which matches the same calls with a lower limit; \
             to raise that limit, add `overrides: {tighter}`"
    ))
}

/// The remedy for a key that reads as an expression. Real keys hold `:`, `.`, `-` and `/`, and
/// Envoy Gateway's are paths that may hold a `*` or end in a number.
fn expression_advice(key: &str) -> Option<&'static str> {
    let is_not = |word: &str| word.eq_ignore_ascii_case("not");
    let is_mask = |bits: &str| bits.parse::<u8>().is_ok();
    Some(match key {
        _ if key.contains(['[', ']', '{', '}', '"', '\'']) || key.starts_with('<') => {
            "a bracket or a quote is part of the key, so write the key without it"
        }
        _ if key.contains('!') || key.contains([' ', '(']) && key.split([' ', '(']).any(is_not) => {
            NEGATIONS
        }
        _ if key.contains(['<', '>']) => NO_COMPARISONS,
        _ if key.contains(['(', ')']) => {
            "functions belong in `per`; to match in any letter case, write `key~(?i)value`"
        }
        _ if key.contains([',', ';', '|', '&', '+']) || key.contains(char::is_whitespace) => {
            ONE_AN_ITEM
        }
        _ if key
            .split_once('/')
            .is_some_and(|(_, rest)| rest.split('/').all(is_mask)) =>
        {
            "a key takes no mask; in `per`, write network(key, 24, 64)"
        }
        _ if key.contains('*') && !key.contains('/') => {
            "a key has no wildcards; name each key in full"
        }
        _ => return None,
    })
}

fn has_inner_colon(key: &str) -> bool {
    key.trim_start_matches(':').contains(':')
}

/// These are warnings and not errors, since each is a valid term that someone could mean.
fn looks_mistyped(term: &Term) -> Option<String> {
    let (key, text) = (term.key(), term.to_string());
    let is_term = |word: &str| matches!(word.trim(), "key" | "route") || word.contains('=');
    let is_comparison = |value: &str| {
        let number = value.strip_prefix(['<', '>']);
        number.is_some_and(|number| number.trim().parse::<f64>().is_ok())
    };
    let fate = if term.negated { "always" } else { "never" };
    let warning = |advice| format!("the term {text:?} may {fate} match: {advice}");
    if let Some(advice) = expression_advice(key) {
        return Some(warning(advice));
    }
    let advice = match &term.test {
        Test::Present if has_inner_colon(key) => "to test a value, write key=value",
        Test::Exact(value) if value.starts_with('!') => NEGATIONS,
        Test::Exact(value) if is_comparison(value) => NO_COMPARISONS,
        Test::Exact(value) if value.starts_with('=') => "write one `=`",
        Test::Exact(value) if value.starts_with(['"', '\'']) => "the quotes are part of its value",
        Test::Exact(value) if value.starts_with('[') && value.contains(',') => {
            "for a list of values, write `in` where it has `=`"
        }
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
    Some(warning(advice))
}

fn expression_in_per(rule: &Rule) -> Option<String> {
    let is_matched = |key: &str| rule.terms().any(|term| term.key() == key);
    let advice = |key: &str| match expression_advice(key) {
        // A key that the rule matches on is in every call that it counts.
        _ if is_matched(key) => None,
        None if key.split(['/', '.', ':']).all(is_matched) => Some(ONE_AN_ITEM),
        None if has_inner_colon(key) => Some("write the entry's key alone"),
        advice => advice,
    };
    let (key, advice) = rule
        .per()?
        .iter()
        .find_map(|item| Some((item.key(), advice(item.key())?)))?;
    Some(format!(
        "`per` takes {key:?} as one entry's key, and calls without that entry all share one bucket: {advice}"
    ))
}

fn mistyped_per(rule: &Rule) -> Option<String> {
    let templates = || rule.terms().filter_map(Term::template);
    let placeholders = || templates().flat_map(|it| it.placeholders().map(|(_, name)| name));
    let keys = || rule.terms().map(Term::key).chain(placeholders());
    let mut absent = rule
        .per()?
        .iter()
        .map(PerKey::key)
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
    let mut pairs = rule.terms().flat_map(|a| rule.terms().map(move |b| (a, b)));
    let (a, b) = pairs.find(|(a, b)| a.key() == b.key() && a.excludes(b))?;
    Some(format!(
        "it never matches, unless a descriptor repeats the key: no value fits both {:?} and {:?}",
        a.to_string(),
        b.to_string()
    ))
}

/// A negation holds where its key is absent, which is safe for a limit and not for an exemption.
fn exempts_by_absence(rule: &Rule) -> Option<String> {
    let is_needed = |key: &str| rule.terms().any(|term| !term.negated && term.key() == key);
    let is_open =
        |term: &&Term| term.negated && term.test != Test::Present && !is_needed(term.key());
    let key = rule.terms().find(is_open)?.key();
    rule.definition()?.spec.unlimited.then(|| {
        format!(
            "it exempts every call that leaves out the entry {key:?}; add {key:?} to its `match`"
        )
    })
}

fn never_passes(rule: &Rule) -> Option<String> {
    match rule.effect {
        Effect::Limit(limit) if rule.unit.is_none() && rule.cost > limit.capacity() => {
            Some(format!(
                "its `cost` is above the {} that it holds, so a call that states no cost never passes",
                limit.capacity()
            ))
        }
        _ => None,
    }
}

/// The previous window's count weighs something until this window ends, so a call that needs the
/// whole limit fits only in every second window.
fn halves_its_rate(rule: &Rule) -> Option<String> {
    let Effect::Limit(limit) = rule.effect else {
        return None;
    };
    (limit.algorithm() == Algorithm::SlidingWindow && rule.cost == limit.capacity()).then(|| {
        "a sliding window that holds one call admits one in every two periods, which is half \
         its rate; use `token_bucket` or `fixed_window`"
            .to_owned()
    })
}
