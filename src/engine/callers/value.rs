//! The three forms of a caller's `value`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use super::error::{CallerError, MAX_VALUE};
use crate::engine::rules::range;

const DIGEST_PREFIX: &str = "sha256:";

/// It has no `Display`, and its `Debug` hides it, because it may be an API key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum CallerValue {
    Exact(String),
    /// A single address is a range of one.
    Range(IpNet),
    /// The SHA-256 of the value that calls carry.
    Digest([u8; 32]),
}

impl CallerValue {
    /// The one spelling that stands for all those of this value.
    pub fn canonical(&self) -> String {
        match self {
            Self::Exact(text) => text.clone(),
            Self::Range(net) if net.prefix_len() == net.max_prefix_len() => net.addr().to_string(),
            Self::Range(net) => net.to_string(),
            Self::Digest(digest) => format!("{DIGEST_PREFIX}{}", hex::encode(digest)),
        }
    }
}

/// What a row is known by in place of its `value`, as `rategate.caller_digest` has it in SQL.
pub(super) fn row_digest(value: &str) -> [u8; 32] {
    let stated = value.strip_prefix(DIGEST_PREFIX).and_then(read_digest);
    stated.unwrap_or_else(|| sha256(value.as_bytes()))
}

pub(super) fn sha256(bytes: &[u8]) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

fn read_digest(digits: &str) -> Option<[u8; 32]> {
    hex::FromHex::from_hex(digits).ok()
}

impl FromStr for CallerValue {
    type Err = CallerError;

    fn from_str(text: &str) -> Result<Self, CallerError> {
        if !(1..=MAX_VALUE).contains(&text.len()) || text.contains(char::is_control) {
            return Err(CallerError::Value);
        }
        if let Some(digits) = text.strip_prefix(DIGEST_PREFIX) {
            return read_digest(digits)
                .map(Self::Digest)
                .ok_or(CallerError::Digest);
        }
        if let Some(range) = range(text.trim()) {
            return Ok(Self::Range(range));
        }
        // As exact text, a mistyped range would leave a silent hole in a deny-list.
        match text.split_once('/') {
            Some((start, _)) if start.parse::<IpAddr>().is_ok() => Err(CallerError::Range),
            _ => Ok(Self::Exact(text.to_owned())),
        }
    }
}

impl fmt::Debug for CallerValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exact(_) => "Exact(..)",
            Self::Range(_) => "Range(..)",
            Self::Digest(_) => "Digest(..)",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn canonical(text: &str) -> Result<String, CallerError> {
        text.parse().map(|value: CallerValue| value.canonical())
    }

    #[test]
    fn spellings_of_one_value_have_one_canonical_form() {
        let (upper, lower) = ("AB".repeat(32), "ab".repeat(32));
        for (text, expected) in [
            ("K_live/123", "K_live/123"),
            ("192.0.2.4:80", "192.0.2.4:80"),
            (" 192.0.2.4 ", "192.0.2.4"),
            ("192.0.2.4/32", "192.0.2.4"),
            ("::ffff:192.0.2.4", "192.0.2.4"),
            ("203.0.113.9/24", "203.0.113.0/24"),
            ("2001:DB8:0::/32", "2001:db8::/32"),
            (&format!("sha256:{upper}"), &format!("sha256:{lower}")),
        ] {
            assert_eq!(canonical(text).as_deref(), Ok(expected));
            assert_eq!(canonical(expected).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn a_mistyped_range_or_digest_is_not_taken_for_text() {
        assert_eq!(canonical("10.0.0.0/33"), Err(CallerError::Range));
        assert_eq!(canonical("sha256:abc"), Err(CallerError::Digest));
        assert_eq!(canonical(""), Err(CallerError::Value));
    }
}
