//! Terms as text.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::{Term, Test};
use crate::engine::rules::address::range;
use crate::engine::rules::pattern::Pattern;
use crate::engine::rules::template::{Template, TemplateError};

const MAX_TERM_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TermError {
    #[error("it is longer than {MAX_TERM_BYTES} bytes")]
    TooLong,
    #[error("it names no key")]
    NoKey,
    #[error(
        "write `key`, `!key`, `key=value`, `key != value`, `key in [a, b]`, `key in CIDR`, \
         `key like /path/{{name}}` or `key~regex`"
    )]
    NoOperator,
    #[error(
        "it needs an address range, such as 10.8.0.0/16 or 2001:db8::/32, or a list, such as [a, b]"
    )]
    Range,
    #[error("{0:?} is no address range")]
    RangeInList(String),
    #[error("its list does not end in `]`; put quotes around a term that holds a comma")]
    OpenList,
    #[error("write its list as [a, b], with no empty item and no quotes or brackets inside")]
    ListItem,
    #[error("{0}")]
    Pattern(String),
    #[error(transparent)]
    Template(#[from] TemplateError),
}

#[derive(Clone, Copy)]
enum Operator {
    Equals,
    Regex,
    In,
    Like,
}

impl FromStr for Term {
    type Err = TermError;

    fn from_str(text: &str) -> Result<Self, TermError> {
        if text.len() > MAX_TERM_BYTES {
            return Err(TermError::TooLong);
        }
        let text = text.trim();
        let found = split_at_operator(text);
        let (key, plain_key) = match found {
            None => (text, text.strip_prefix('!')),
            Some((key, Operator::Equals | Operator::Regex, _)) => (key, key.strip_suffix('!')),
            Some((key, Operator::In | Operator::Like, _)) => (key, without_not(key)),
        };
        let (key, negated) = (plain_key.unwrap_or(key).trim(), plain_key.is_some());
        let test = match found {
            _ if key.is_empty() => return Err(TermError::NoKey),
            // `route orders` would otherwise be taken for a key, and never match.
            None if key.contains([' ', '\t', ',']) => return Err(TermError::NoOperator),
            None => Test::Present,
            Some((_, Operator::Equals, value)) => equals(value),
            Some((_, Operator::Regex, regex)) => {
                Test::Pattern(Pattern::regex(regex).map_err(TermError::Pattern)?.into())
            }
            Some((_, Operator::In, value)) => match value.strip_prefix('[') {
                Some(rest) => list(rest.strip_suffix(']').ok_or(TermError::OpenList)?)?,
                None => Test::Within(range(value).ok_or(TermError::Range)?),
            },
            Some((_, Operator::Like, template)) => Test::Template(Template::parse(template)?),
        };
        let key = key.into();
        Ok(Self { key, test, negated })
    }
}

/// The first operator, and the trimmed text on either side of it.
fn split_at_operator(text: &str) -> Option<(&str, Operator, &str)> {
    let operators = [
        ("=", Operator::Equals),
        ("~", Operator::Regex),
        (" in ", Operator::In),
        (" like ", Operator::Like),
    ];
    let split = |at: usize, (word, operator): (&str, Operator)| {
        let end = at + word.len();
        let is_here = text
            .as_bytes()
            .get(at..end)?
            .eq_ignore_ascii_case(word.as_bytes());
        let value = is_here.then(|| text[end..].trim())?;
        // A key may hold spaces, so `a like b=c` tests the key `a like b`.
        let is_operator = !matches!(operator, Operator::Like) || value.starts_with('/');
        is_operator.then(|| (text[..at].trim(), operator, value))
    };
    (0..text.len()).find_map(|at| operators.into_iter().find_map(|each| split(at, each)))
}

fn without_not(key: &str) -> Option<&str> {
    let (key, last_word) = key.rsplit_once(' ')?;
    last_word.eq_ignore_ascii_case("not").then_some(key)
}

fn list(items: &str) -> Result<Test, TermError> {
    let item = |text: &str| match (range(text), text.split_once('/')) {
        _ if text.is_empty() || text.starts_with(['"', '\'']) || text.contains(['[', ']']) => {
            Err(TermError::ListItem)
        }
        (Some(range), _) => Ok(Test::Within(range)),
        (None, Some((address, _))) if address.parse::<IpAddr>().is_ok() => {
            Err(TermError::RangeInList(text.to_owned()))
        }
        (None, _) => Ok(equals(text)),
    };
    let items = items.split(',').map(str::trim).map(item);
    let mut choices = items.collect::<Result<Vec<_>, _>>()?;
    Ok(match choices.len() {
        _ if choices.contains(&Test::Present) => Test::Present,
        1 => choices.remove(0),
        _ => Test::OneOf(choices.into()),
    })
}

fn equals(value: &str) -> Test {
    let mut pieces = vec![String::new()];
    for (i, run) in value.split("\\*").enumerate() {
        let mut parts = run.split('*');
        if let (Some(last), Some(first)) = (pieces.last_mut(), parts.next()) {
            last.extend([if i == 0 { "" } else { "*" }, first]);
        }
        pieces.extend(parts.map(str::to_owned));
    }
    match pieces.as_slice() {
        [exact] => Test::Exact(exact.as_str().into()),
        _ if pieces.iter().all(String::is_empty) => Test::Present,
        _ => Test::Pattern(Pattern::wildcard(&pieces).into()),
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, test) = (&self.key, &self.test);
        let (bang, not) = if self.negated {
            ("!", " not")
        } else {
            ("", "")
        };
        match test {
            Test::Present => write!(f, "{bang}{key}"),
            Test::Exact(_) => write!(f, "{key}{bang}={test}"),
            Test::Pattern(pattern) => write!(f, "{key}{bang}{}", pattern.text()),
            Test::Within(_) | Test::OneOf(_) => write!(f, "{key}{not} in {test}"),
            Test::Template(_) => write!(f, "{key}{not} like {test}"),
        }
    }
}

/// What follows the operator.
impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Present => f.write_str("*"),
            Self::Exact(value) => f.write_str(&value.replace('*', "\\*")),
            Self::Within(range) => write!(f, "{range}"),
            Self::Pattern(pattern) => f.write_str(&pattern.text()[1..]),
            Self::Template(template) => write!(f, "{template}"),
            Self::OneOf(choices) => {
                let items: Vec<_> = choices.iter().map(Self::to_string).collect();
                write!(f, "[{}]", items.join(", "))
            }
        }
    }
}
