//! A caller as people write it, and as it is once validated.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::error::{CallerError, MAX_ADDS, MAX_ADDS_BYTES, MAX_DOMAIN, MAX_KEY, RESERVED};
use super::value::CallerValue;
use crate::engine::rules::{DEFAULT_DOMAIN, looks_like_address};

/// A caller as people write it, in YAML, SQL, the CLI or the admin API.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallerSpec {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub domain: Option<String>,
    /// The key of the entry that is looked up, such as `key` or `remote_address`.
    pub entry: String,
    /// Exact text, an address or range, or `sha256:HEX`.
    pub value: String,
    /// Each is `key=value`.
    pub adds: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Timestamp>,
}

/// A valid [`CallerSpec`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller<'a> {
    pub domain: &'a str,
    pub entry: &'a str,
    pub value: CallerValue,
    /// Keys and their values. No key is there twice.
    pub adds: Vec<(&'a str, &'a str)>,
    pub expires_at: Option<Timestamp>,
}

impl CallerSpec {
    pub fn domain(&self) -> &str {
        self.domain.as_deref().unwrap_or(DEFAULT_DOMAIN)
    }

    pub fn validate(&self) -> Result<Caller<'_>, CallerError> {
        let domain = self.domain();
        if !(1..=MAX_DOMAIN).contains(&domain.len()) || domain.contains(char::is_control) {
            return Err(CallerError::Domain);
        }
        if !is_key(&self.entry) {
            return Err(CallerError::Entry);
        }
        Ok(Caller {
            domain,
            entry: &self.entry,
            value: self.value.parse()?,
            adds: read_adds(&self.adds)?,
            expires_at: self.expires_at,
        })
    }
}

impl Caller<'_> {
    /// For what people type. As exact text, 10.0.0.* would leave a silent hole in a deny-list.
    pub fn check_address(&self) -> Result<(), CallerError> {
        match &self.value {
            CallerValue::Exact(text)
                if looks_like_address(text) || self.entry.ends_with("remote_address") =>
            {
                Err(CallerError::Address)
            }
            _ => Ok(()),
        }
    }

    /// The caller in its canonical spelling, with its domain stated.
    pub fn to_spec(&self) -> CallerSpec {
        let adds = self.adds.iter();
        CallerSpec {
            domain: Some(self.domain.to_owned()),
            entry: self.entry.to_owned(),
            value: self.value.canonical(),
            adds: adds.map(|(key, value)| format!("{key}={value}")).collect(),
            expires_at: self.expires_at,
        }
    }
}

fn is_key(text: &str) -> bool {
    (1..=MAX_KEY).contains(&text.len())
        && text.trim() == text
        && !text.contains(|c: char| c == '=' || c.is_control())
        && !text.starts_with(RESERVED)
}

/// Spaces around a key or a value are dropped, as they are in a rule's terms.
fn read_adds(items: &[String]) -> Result<Vec<(&str, &str)>, CallerError> {
    if items.len() > MAX_ADDS || items.iter().map(String::len).sum::<usize>() > MAX_ADDS_BYTES {
        return Err(CallerError::TooManyAdds);
    }
    let mut adds: Vec<(&str, &str)> = Vec::with_capacity(items.len());
    for (number, item) in (1..).zip(items) {
        let parts = item.split_once('=');
        let parts = parts.filter(|_| !item.contains(char::is_control));
        let (key, value) = parts.ok_or(CallerError::Add(number))?;
        let key = key.trim();
        if !is_key(key) {
            return Err(CallerError::AddedKey(number));
        }
        if adds.iter().any(|(earlier, _)| *earlier == key) {
            return Err(CallerError::RepeatedKey(number));
        }
        adds.push((key, value.trim()));
    }
    Ok(adds)
}

impl fmt::Debug for CallerSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallerSpec")
            .field("domain", &self.domain)
            .field("entry", &self.entry)
            .field("adds", &self.adds)
            .field("expires_at", &self.expires_at)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(entry: &str, adds: &[&str]) -> CallerSpec {
        CallerSpec {
            entry: entry.into(),
            value: "k_secret".into(),
            adds: adds.iter().map(|&item| item.into()).collect(),
            ..CallerSpec::default()
        }
    }

    #[test]
    fn adds_are_split_at_the_first_equals_sign() {
        let spec = spec("key", &["plan = pro", "note=a=b", "tz="]);
        let adds = [("plan", "pro"), ("note", "a=b"), ("tz", "")];
        assert_eq!(spec.validate().unwrap().adds, adds);
    }

    #[test]
    fn a_bad_caller_is_told_why_and_is_never_quoted() {
        for (spec, error) in [
            (spec("key=k_secret", &[]), CallerError::Entry),
            (spec("key", &["a=1", "k_secret"]), CallerError::Add(2)),
            (spec("key", &["=1"]), CallerError::AddedKey(1)),
            (spec("key", &["rategate.hold=1"]), CallerError::AddedKey(1)),
            (spec("key", &["a=1", "a =2"]), CallerError::RepeatedKey(2)),
            (spec("key", &["a=1"; 33]), CallerError::TooManyAdds),
        ] {
            assert_eq!(spec.validate(), Err(error));
            assert!(!error.to_string().contains("k_secret"));
        }
        let valid = spec("key", &["a=1"]);
        assert!(!format!("{valid:?} {:?}", valid.validate()).contains("k_secret"));
    }
}
