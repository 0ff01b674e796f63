//! Warnings for terms that were meant as a list of values.

use crate::engine::rules::{Rule, Term, Test, addresses, looks_like_address};

const METHODS: &str = "get head post put patch delete options";
const PLANS: &str = "free trial basic starter standard plus pro premium business enterprise";

/// It reads the terms as they were written, since their order and their brackets are the evidence.
pub fn mistyped(rule: &Rule) -> Option<String> {
    let texts = &rule.definition()?.spec.terms;
    let terms = texts
        .iter()
        .filter_map(|text| Some((text, text.parse::<Term>().ok()?)));
    let terms = Vec::from_iter(terms);
    let mut pairs = terms.iter().zip(terms.iter().skip(1));
    pairs
        .find_map(|((_, term), (_, next))| split_at_comma(term, next))
        .or_else(|| terms.iter().find_map(|(text, term)| odd_value(text, term)))
}

/// YAML and Postgres read `method=POST,PUT` as two terms. `route=orders,key` is meant so, and
/// therefore the second must look like a value and unlike a key.
fn split_at_comma(term: &Term, next: &Term) -> Option<String> {
    let (key, word) = (term.key(), next.key());
    let is_among = |words: &str| words.split(' ').any(|it| it.eq_ignore_ascii_case(word));
    let is_value = is_among(METHODS) && key.to_lowercase().ends_with("method")
        || is_among(PLANS) && (key.ends_with("plan") || key.ends_with("tier"))
        || is_upper_case(word) && !is_upper_case(key)
        || is_path(word)
        || is_number(word)
        || looks_like_address(word);
    let has_value = matches!(
        term.test,
        Test::Exact(_) | Test::Within(_) | Test::Pattern(_)
    );
    let not = if term.negated { " not" } else { "" };
    (has_value && next.takes_any_value() && is_value).then(|| {
        format!(
            "{word:?} is a term of its own, so only calls with an entry of that name match; \
             for a list of values, write \"{key}{not} in [{}, {word}]\", with the quotes",
            term.test
        )
    })
}

fn odd_value(text: &str, term: &Term) -> Option<String> {
    let items = match &term.test {
        Test::OneOf(items) => &items[..],
        one => std::slice::from_ref(one),
    };
    items.iter().find_map(|item| {
        let Test::Exact(value) = item else {
            return None;
        };
        let is_list_of_one =
            items.len() == 1 && text.trim_end().ends_with(']') && !value.ends_with(']');
        let advice = if looks_like_address(value)
            && addresses(value.as_bytes()).is_none()
            && !term.key().to_lowercase().contains("version")
        {
            "it is no address or range such as 10.8.0.0/16"
        } else if is_several(value) || is_list_of_one && value.contains(' ') {
            "for several values, write `key in [a, b]`"
        } else {
            return None;
        };
        Some(format!(
            "the term {text:?} takes {value:?} as one exact value: {advice}"
        ))
    })
}

/// The parts must be of one kind, since `auth0|123` and `GET /orders` are real values.
fn is_several(value: &str) -> bool {
    let parts = Vec::from_iter(value.split(['|', ',', ' ']).filter(|part| !part.is_empty()));
    let all = |is: fn(&str) -> bool| parts.iter().all(|part| is(part));
    let is_word = |part: &str| part.chars().all(char::is_alphabetic);
    parts.len() > 1
        && (all(is_upper_case)
            || all(is_path)
            || value.contains('|') && (all(is_word) || all(is_number)))
}

fn is_upper_case(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_uppercase())
}

fn is_number(word: &str) -> bool {
    word.chars().all(|c| c.is_ascii_digit())
}

fn is_path(word: &str) -> bool {
    word.starts_with('/')
}
