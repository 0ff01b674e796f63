//! Why the rules that come nearest to a descriptor do not apply to it.
//!
//! The answer may be passed on to the caller, so it leaves out rules that name other callers.
//! Any entry may hold an API key, so only the values of a few well-known keys count as public.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::rules::{
    Descriptor, Entry, MAX_CHAIN, Mode, Rule, RuleSet, RuleSpec, Term, Test, WorkBudget, addresses,
};
use crate::stats::printable;

const MAX_MISSES: usize = 8;
const MAX_SHOWN_BYTES: usize = 80;
const MAX_SHOWN_KEYS: usize = 5;

/// Entries that say what is called, or on which plan. Envoy's configuration fixes the last four.
const IMPERSONAL_KEYS: [&str; 9] = [
    "route",
    "path",
    "method",
    "plan",
    "tier",
    "generic_key",
    "header_match",
    "query_match",
    "destination_cluster",
];

#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct Miss {
    pub domain: String,
    pub rule: String,
    pub why: String,
}

/// The rules that nearly apply to a descriptor, the nearest first, each with the reason why not.
pub fn misses(rules: &RuleSet, domain: &str, descriptor: &Descriptor, now: Timestamp) -> Vec<Miss> {
    let entries = &descriptor.entries;
    let miss = |(domain, rule): (&str, &str), why| Miss {
        domain: domain.to_owned(),
        rule: rule.to_owned(),
        why,
    };
    let applying = rules.applying(domain, entries).into_iter();
    let applying = applying.flat_map(|found| [Some(found.rule), found.cost_rule]);
    let applying: Vec<_> = applying.flatten().collect();
    let mut misses = Vec::new();
    for rule in rules.matching(domain, entries) {
        if !applying.iter().any(|other| other.id == rule.id) {
            misses.push(miss((domain, &rule.id.name), displaced(rule, &applying)));
        }
    }
    let matcher = rules.matchers().get(domain);
    let why = matcher.and_then(|matcher| matcher.why_no_match(descriptor.sent()));
    misses.extend(why.map(|why| miss((domain, "(descriptors)"), why)));

    let active: HashSet<_> = rules
        .active()
        .iter()
        .map(|rule| (&*rule.id.domain, &*rule.id.name))
        .collect();
    let specs = || {
        rules
            .accepted()
            .iter()
            .map(|d| &d.spec)
            .filter(|spec| spec.domain() == domain)
    };
    let by_name: HashMap<_, _> = specs().map(|spec| (&spec.name, spec)).collect();
    let would_match = |spec: &&RuleSpec| {
        let holds = |text: &String| text.parse().is_ok_and(|term: Term| term.holds(entries));
        let chain = std::iter::successors(Some(*spec), |spec| {
            by_name.get(spec.overrides.as_ref()?).copied()
        });
        !active.contains(&spec.key())
            && spec.terms.iter().all(holds)
            && chain
                .take(MAX_CHAIN + 1)
                .last()
                .is_some_and(|root| root.terms.iter().all(holds))
    };
    for spec in specs().filter(would_match).take(MAX_MISSES) {
        let why = match spec.mode {
            Mode::Off => "it is switched off",
            _ if !spec.is_active(now) => "it has expired",
            _ => "the rule that it overrides is off, or has expired",
        };
        misses.push(miss(spec.key(), why.to_owned()));
    }
    let descriptor = [Descriptor {
        entries: descriptor.sent().to_vec(),
        ..Descriptor::default()
    }];
    for (other, matcher) in rules
        .matchers()
        .by_domain
        .iter()
        .filter(|(other, _)| *other != domain)
    {
        let found = WorkBudget::unbounded(|budget| matcher.find(&descriptor, budget));
        let found = found.into_iter().flatten();
        misses.extend(found.map(|found| miss((other, &found.rule.id.name), elsewhere(other))));
    }
    let (nearest, withheld) = nearest(rules, domain, entries);
    for rule in nearest {
        let failing = rule.terms().filter(|term| !term.holds(entries));
        let mut reasons: Vec<_> = failing.map(|term| why_not(term, entries)).collect();
        reasons.extend((rule.id.domain != domain).then(|| elsewhere(&rule.id.domain)));
        reasons.dedup();
        misses.push(miss((&rule.id.domain, &rule.id.name), reasons.join("; ")));
    }
    misses.truncate(MAX_MISSES);
    if !withheld.is_empty() {
        let mut keys: Vec<_> = withheld.into_iter().collect();
        if keys.len() > MAX_SHOWN_KEYS {
            keys.splice(MAX_SHOWN_KEYS.., ["…"]);
        }
        let why = format!(
            "rules that name other values of {} are left out",
            keys.join(", ")
        );
        misses.push(miss((domain, "(other callers)"), why));
    }
    misses
}

/// The rules that do not match: first those with the fewest failing terms, and among those the
/// ones with the most terms that hold.
/// Rules that name other callers are left out, and the keys of those terms are returned instead.
fn nearest<'a>(
    rules: &'a RuleSet,
    domain: &str,
    entries: &[Entry],
) -> (Vec<&'a Rule>, BTreeSet<&'a str>) {
    let distance = |rule: &Rule, holds: &dyn Fn(&Term) -> bool| {
        let is_given = |term: &Term| {
            entries
                .iter()
                .any(|entry| entry.key.eq_ignore_ascii_case(term.key().as_bytes()))
        };
        let (mut wrong, mut right) = (0, 0);
        for term in rule.terms() {
            match holds(term) {
                true => right += 1,
                false => wrong += if is_given(term) { 2 } else { 3 },
            }
        }
        (wrong, Reverse(right))
    };
    let least = |mut rules: Vec<_>, count, holds: &dyn Fn(&Term) -> bool| {
        rules.sort_by_cached_key(|rule: &&Rule| distance(rule, holds));
        rules.truncate(count);
        rules
    };
    // Testing a pattern on its own means compiling it, so that is left for the last few.
    let matching: HashSet<_> = rules
        .matching(domain, entries)
        .iter()
        .map(|rule| &rule.id)
        .collect();
    let here = rules
        .active()
        .iter()
        .filter(|rule| rule.id.domain == domain && !matching.contains(&rule.id));
    let is_plain = |term: &Term| !matches!(term.test, Test::Pattern(_));
    let mut withheld = BTreeSet::new();
    let here = without_others(here, entries, is_plain, &mut withheld);
    let near = least(here, 8 * MAX_MISSES, &|term| {
        is_plain(term) && term.holds(entries)
    });
    let near = without_others(near, entries, |term| !is_plain(term), &mut withheld);

    let elsewhere = rules
        .domains()
        .filter(|other| *other != domain)
        .flat_map(|other| rules.matching(other, entries));
    let elsewhere = elsewhere
        .filter(|rule| rule.terms().next().is_some())
        .take(MAX_MISSES);
    let candidates = elsewhere.chain(near).collect();
    (
        least(candidates, MAX_MISSES, &|term| term.holds(entries)),
        withheld,
    )
}

/// Drops the rules in which a `tested` term names another caller, and adds its key to `withheld`.
fn without_others<'a>(
    rules: impl IntoIterator<Item = &'a Rule>,
    entries: &[Entry],
    tested: impl Fn(&Term) -> bool,
    withheld: &mut BTreeSet<&'a str>,
) -> Vec<&'a Rule> {
    // The reason for a miss shows the terms that fail, but of a negation only the caller's own value.
    let names_other = |term: &&Term| {
        tested(term) && !term.negated && names_others(term, entries) && !term.holds(entries)
    };
    let keep = |rule: &&'a Rule| {
        let other = rule.terms().find(names_other);
        withheld.extend(other.map(Term::key));
        other.is_none()
    };
    rules.into_iter().filter(keep).collect()
}

/// Whether showing the term to the caller who sent `entries` could tell it of another caller.
pub(super) fn names_others(term: &Term, entries: &[Entry]) -> bool {
    let key = term.key();
    let is_given = |test: &Test| {
        let mut of_key = entries.iter().filter(|entry| entry.key == key.as_bytes());
        of_key.any(|entry| test.accepts(&entry.value))
    };
    term.test.choices().iter().any(|test| match test {
        Test::Present => false,
        Test::Exact(value) => !may_show(key, value, entries),
        _ => !is_impersonal(key) && !is_given(test),
    })
}

pub(super) fn is_impersonal(key: &str) -> bool {
    let key = key.trim_start_matches(':');
    IMPERSONAL_KEYS
        .iter()
        .any(|known| known.eq_ignore_ascii_case(key))
}

/// Whether a value from a rule may be shown to the caller who sent `entries`: either it identifies
/// no caller, or this caller sent it, perhaps in another letter case or form of address.
pub fn may_show(key: &str, value: &str, entries: &[Entry]) -> bool {
    let address = addresses(value.as_bytes());
    let gives = |entry: &Entry| {
        entry.value.eq_ignore_ascii_case(value.as_bytes())
            || address.is_some() && address == addresses(&entry.value)
    };
    // Envoy Gateway repeats the key as the value.
    is_impersonal(key) || key == value || entries.iter().any(gives)
}

fn elsewhere(domain: &str) -> String {
    format!("it is in the domain {domain}")
}

fn displaced(rule: &Rule, applying: &[&Rule]) -> String {
    let mut family = applying
        .iter()
        .filter(|other| other.family() == rule.family());
    // The last of a family is the one that is enforced.
    let rival = family
        .clone()
        .rfind(|other| other.sets_only_cost() == rule.sets_only_cost());
    match rival.or_else(|| family.next_back()) {
        Some(winner) if rival.is_none() => format!("{} counts no tokens", winner.id.name),
        Some(winner) => format!("the override {} takes its place", winner.id.name),
        None => {
            let exempting = applying.iter().filter(|other| other.exempts());
            let names: Vec<_> = exempting.map(|other| other.id.name.as_str()).collect();
            format!("the call is exempt under {}", names.join(" and "))
        }
    }
}

fn why_not(term: &Term, entries: &[Entry]) -> String {
    let key = term.key();
    let exact = entries.iter().find(|entry| entry.key == key.as_bytes());
    let similar = entries
        .iter()
        .find(|entry| entry.key.eq_ignore_ascii_case(key.as_bytes()));
    let shown = |bytes| printable(bytes, MAX_SHOWN_BYTES);
    let is_left_out = |entry: &&Entry| entry.key == key.as_bytes() && !term.accepts(&entry.value);
    if let Some(entry) = entries.iter().find(is_left_out).filter(|_| term.negated) {
        return match term.test {
            Test::Present => format!("it leaves out calls that have the entry {key}"),
            _ => format!("it leaves out calls where {key} is {}", shown(&entry.value)),
        };
    }
    match (exact, similar) {
        (Some(entry), _) => format!("it needs {term}, and {key} is {}", shown(&entry.value)),
        (None, Some(entry)) => format!(
            "it needs the entry {key}, not {}: case matters",
            shown(&entry.key)
        ),
        (None, None) => format!("it needs {term}, and there is no entry {key}"),
    }
}
