//! One term of a rule's `match`: `k`, `k=v`, `k in CIDR` or `k~regex`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use super::pattern::Pattern;
use super::{Entry, WorkBudget};

const MAX_TERM_BYTES: usize = 4096;
/// The example value for a term such as `key`. It is not valid UTF-8, so no exact term equals it.
const ANY_VALUE: &[u8] = b"\xff\0";

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Term {
    key: Box<str>,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Test {
    Present,
    Exact(Box<str>),
    Within(IpNet),
    Like(Box<Pattern>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TermError {
    #[error("it is longer than {MAX_TERM_BYTES} bytes")]
    TooLong,
    #[error("it names no key")]
    NoKey,
    #[error("write `key`, `key=value`, `key in CIDR` or `key~regex`")]
    NoOperator,
    #[error("there is no `!=`: match all values, and exempt this one with an override")]
    Negation,
    #[error("it needs an address range, such as 10.8.0.0/16 or 2001:db8::/32")]
    Range,
    #[error("{0}")]
    Pattern(String),
}

impl Term {
    /// Takes only this value, whatever stars it holds.
    pub fn exact(key: &str, value: &str) -> Self {
        Self {
            key: key.into(),
            test: Test::Exact(value.into()),
        }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn is_exact(&self) -> bool {
        matches!(self.test, Test::Exact(_))
    }

    /// Tests the entries one by one. This is for `explain`; decisions use the faster index.
    pub fn holds(&self, entries: &[Entry]) -> bool {
        let holds = |entry: &Entry| entry.key == self.key.as_bytes() && self.accepts(&entry.value);
        entries.iter().any(holds)
    }

    pub fn accepts(&self, value: &[u8]) -> bool {
        match &self.test {
            Test::Present => true,
            Test::Exact(exact) => exact.as_bytes() == value,
            Test::Within(range) => addresses(value).is_some_and(|net| range.contains(&net)),
            Test::Like(pattern) => WorkBudget::unbounded(|budget| pattern.matches(value, budget)),
        }
    }

    /// The most steps that `accepts` takes on a value of this length.
    pub(super) fn most_steps(&self, length: usize) -> usize {
        match &self.test {
            Test::Present => 1,
            Test::Exact(exact) => 1 + exact.len() / 8,
            Test::Within(_) => 100 + length,
            Test::Like(pattern) => pattern.most_steps(length),
        }
    }

    /// An entry for which it holds.
    pub fn example(&self) -> Entry {
        let value = match &self.test {
            Test::Present => ANY_VALUE.to_vec(),
            Test::Exact(value) => value.as_bytes().to_vec(),
            Test::Within(range) => range.to_string().into_bytes(),
            Test::Like(pattern) => pattern.example(),
        };
        Entry::new(self.key(), value)
    }

    /// Whether `other` holds wherever this term does, as `key` does wherever `key=a` does. Two
    /// patterns are only compared for equality.
    pub fn implies(&self, other: &Self) -> bool {
        self.key == other.key
            && match (&self.test, &other.test) {
                (_, Test::Present) => true,
                (Test::Exact(value), _) => other.accepts(value.as_bytes()),
                (Test::Within(range), Test::Within(wider)) => wider.contains(range),
                (test, other) => test == other,
            }
    }

    /// Ranks overrides that have as many exact terms: the higher, the fewer values it takes.
    pub(super) fn narrowness(&self) -> usize {
        match &self.test {
            Test::Present | Test::Exact(_) => 0,
            Test::Within(range) => 1 + usize::from(range.prefix_len()),
            Test::Like(pattern) => 1 + pattern.shortest_match(),
        }
    }
}

/// Reads an address, or a masked one such as Envoy's `masked_remote_address`.
/// An IPv4-mapped address counts as IPv4.
pub fn addresses(value: &[u8]) -> Option<IpNet> {
    let text = str::from_utf8(value).ok()?;
    let net = match text.parse::<IpAddr>() {
        Ok(address) => address.into(),
        Err(_) => text.parse::<IpNet>().ok()?.trunc(),
    };
    match net.addr().to_canonical() {
        IpAddr::V4(v4) if net.addr().is_ipv6() => {
            let length = net.prefix_len().checked_sub(96)?;
            Ipv4Net::new(v4, length).ok().map(IpNet::V4)
        }
        _ => Some(net),
    }
}

impl FromStr for Term {
    type Err = TermError;

    fn from_str(text: &str) -> Result<Self, TermError> {
        if text.len() > MAX_TERM_BYTES {
            return Err(TermError::TooLong);
        }
        let text = text.trim();
        let operator_at = |at: usize| match text.as_bytes()[at..] {
            [b'=', ..] => Some((at, "=")),
            [b'~', ..] => Some((at, "~")),
            [b' ', b'i' | b'I', b'n' | b'N', b' ', ..] => Some((at, " in ")),
            _ => None,
        };
        let (at, operator) = (0..text.len())
            .find_map(operator_at)
            .unwrap_or((text.len(), ""));
        let (key, value) = (text[..at].trim(), text[at + operator.len()..].trim());
        let test = match operator {
            _ if key.is_empty() => return Err(TermError::NoKey),
            // `route orders` would otherwise be taken for a key, and never match.
            "" if key.contains([' ', '\t', ',']) => return Err(TermError::NoOperator),
            "=" | "~" if key.ends_with('!') => return Err(TermError::Negation),
            "" => Test::Present,
            "=" => equals(value),
            "~" => Test::Like(Pattern::regex(value).map_err(TermError::Pattern)?.into()),
            _ => Test::Within(addresses(value.as_bytes()).ok_or(TermError::Range)?),
        };
        let key = key.into();
        Ok(Self { key, test })
    }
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
        _ => Test::Like(Pattern::wildcard(&pieces).into()),
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.test {
            Test::Present => write!(f, "{key}"),
            Test::Exact(value) => write!(f, "{key}={}", value.replace('*', "\\*")),
            Test::Within(range) => write!(f, "{key} in {range}"),
            Test::Like(pattern) => write!(f, "{key}{}", pattern.text()),
        }
    }
}
