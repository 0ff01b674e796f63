//! A rule restated in plain words.

use std::fmt::Write;

use jiff::Timestamp;

use super::misses::names_others;
use crate::engine::bucket::{Algorithm, Limit, Outcome, Period};
use crate::engine::rules::{Entry, Function, Mode, PerKey, RuleSpec, Term, Test, per_items};

/// `root` is the rule at the root of its chain of overrides, or else the rule itself.
/// `caller` is the entries of a call that the rule applies to, if its sender may read the words.
pub fn in_words(spec: &RuleSpec, root: &RuleSpec, caller: Option<&[Entry]>) -> String {
    let (mut words, apart) = match spec.rate {
        _ if spec.unlimited => ("No limit".to_owned(), Vec::new()),
        None => {
            let cost = grouped(spec.under(root).cost());
            (format!("A cost of {cost} for each call"), Vec::new())
        }
        Some(rate @ 1..) if spec.burst != Some(0) => limit_in_words(spec, rate, root),
        _ => ("Blocks every call".to_owned(), Vec::new()),
    };
    let conditions: Vec<_> = terms(spec)
        .filter_map(|term| condition(&term, &apart, caller))
        .collect();
    if !conditions.is_empty() {
        let _ = write!(words, " where {}", conditions.join(" and "));
    }
    if let (Some(lockout), Some(1..)) = (spec.under(root).lockout, spec.rate) {
        let _ = write!(words, ", then a lockout of {lockout}");
    }
    if let Some(other) = &spec.overrides {
        let _ = match spec.sets_only_cost() {
            true => write!(words, ", under {} and its overrides", root.name),
            false => write!(words, ", in place of {other}"),
        };
    }
    if let Some(end) = spec.expires_at {
        let _ = write!(words, ", until {}", in_utc(end));
    }
    words
        + match spec.mode {
            Mode::Enforce => ".",
            Mode::Shadow => ". It only counts, and denies nothing.",
            Mode::Off => ". It is switched off.",
        }
}

/// Also returns the keys that the text names after "for each", which the conditions need not repeat.
fn limit_in_words(spec: &RuleSpec, rate: u64, root: &RuleSpec) -> (String, Vec<String>) {
    let fields = spec.under(root);
    let (period, cost) = (fields.period(), fields.cost());
    let is_for_slots = fields.algorithm() == Algorithm::Concurrency;
    let counts_calls = cost == 1 || is_for_slots;
    let unit = fields.unit.as_deref().filter(|_| !is_for_slots);
    let mut words = match (unit, if counts_calls { "call" } else { "token" }) {
        (Some(unit), _) => amount(rate, unit),
        (None, noun) => format!(
            "{} {noun}{}",
            grouped(rate),
            if rate == 1 { "" } else { "s" }
        ),
    };
    if !is_for_slots {
        let _ = write!(words, " {}", each(period));
    }
    let alignment = [
        ("from", fields.starts_at),
        ("in the time zone", fields.time_zone),
    ]
    .map(|(words, value)| {
        value
            .as_ref()
            .map_or_default(|value| format!(" {words} {value}"))
    })
    .concat();
    let _ = match (fields.algorithm(), spec.burst) {
        (Algorithm::FixedWindow, _) => write!(words, ", in fixed windows{alignment},"),
        (Algorithm::SlidingWindow, _) => write!(words, ", in a sliding window{alignment},"),
        (Algorithm::Concurrency, _) => write!(words, " at a time, each for up to {period},"),
        (_, Some(burst)) if burst != rate => {
            let burst = unit.map_or(grouped(burst), |unit| amount(burst, unit));
            write!(words, ", in bursts of up to {burst},")
        }
        _ => Ok(()),
    };
    if !counts_calls && unit.is_none() {
        words = format!(
            "{}, at {} a call,",
            words.trim_end_matches(','),
            grouped(cost)
        );
    }

    // A key that a term fixes, as in `route=orders`, has one bucket, so "for each" leaves it out.
    let (own_terms, root_terms) = (Vec::from_iter(terms(spec)), Vec::from_iter(terms(root)));
    let per = match spec.per {
        Some(_) => per_items(spec, &root_terms, &own_terms),
        None => per_items(root, &root_terms, &[]),
    };
    let mut per: Vec<_> = per.flatten().collect();
    let pinned = own_terms.iter().chain(&root_terms);
    let pinned: Vec<_> = pinned.filter(|term| term.is_exact()).collect();
    per.dedup();
    let has_callers = !per.is_empty();
    per.retain(|item| !pinned.iter().any(|term| term.key() == item.key()));
    let words = match per.as_slice() {
        [] if has_callers => words + " in all",
        [] => words + " for all callers together",
        items => {
            let items: Vec<_> = items.iter().map(per_in_words).collect();
            format!("{words} for each {}", items.join(" and "))
        }
    };
    (
        words,
        per.iter().map(|item| item.argument().to_owned()).collect(),
    )
}

fn per_in_words(item: &PerKey) -> String {
    let argument = item.argument();
    match item.function() {
        None => argument.to_owned(),
        Some(Function::Lower) => format!("{argument} (in any letter case)"),
        Some(Function::Network { v4, v6 }) => format!("{argument} (by IPv4 /{v4} or IPv6 /{v6})"),
    }
}

/// What is left of a limit, where plain numbers would not say what they count.
pub fn balance_in_words(limit: &Limit, unit: Option<&str>, outcome: &Outcome) -> Option<String> {
    let (capacity, used) = (limit.capacity(), outcome.usage.used);
    if limit.algorithm() == Algorithm::Concurrency {
        return Some(format!(
            "{} of {} slots in use",
            grouped(used),
            grouped(capacity)
        ));
    }
    let unit = unit?;
    let balance = format!(
        "{} of {}",
        amount(outcome.remaining, unit),
        amount(capacity, unit)
    );
    Some(match used.saturating_sub(capacity) {
        0 => balance,
        debt => format!("{balance}, and {} owed", amount(debt, unit)),
    })
}

/// Money is counted in millionths, since costs are whole numbers, and shown in dollars.
fn amount(number: u64, unit: &str) -> String {
    match unit {
        "microusd" => {
            let (dollars, cents, rest) =
                (number / 1_000_000, number / 10_000 % 100, number % 10_000);
            let rest = format!("{rest:04}");
            format!(
                "${}.{cents:02}{}",
                grouped(dollars),
                rest.trim_end_matches('0')
            )
        }
        _ => format!("{} {unit}", grouped(number)),
    }
}

fn terms(spec: &RuleSpec) -> impl Iterator<Item = Term> {
    spec.terms.iter().filter_map(|text| text.parse().ok())
}

fn condition(term: &Term, already_named: &[String], caller: Option<&[Entry]>) -> Option<String> {
    let (key, test) = (term.key(), &term.test);
    let (is, matches) = match term.negated {
        true => ("is not", "does not match"),
        false => ("is", "matches"),
    };
    Some(match test {
        Test::Present if term.negated => format!("{key} is absent"),
        Test::Present if already_named.iter().any(|named| named == key) => return None,
        Test::Present => format!("{key} is present"),
        _ if caller.is_some_and(|entries| names_others(term, entries)) => {
            format!("{key} {is} one that the rule names")
        }
        Test::Exact(value) => format!("{key} {is} {value}"),
        Test::Within(_) | Test::OneOf(_) => format!("{key} {is} in {test}"),
        Test::Pattern(_) | Test::Template(_) => format!("{key} {matches} {test}"),
    })
}

pub fn in_utc(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

fn each(period: Period) -> String {
    match period.to_string().as_str() {
        "1s" => "a second".into(),
        "1m" => "a minute".into(),
        "1h" => "an hour".into(),
        "1d" => "a day".into(),
        "7d" => "a week".into(),
        "1mo" => "a month".into(),
        "1y" => "a year".into(),
        other => format!("every {other}"),
    }
}

fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
