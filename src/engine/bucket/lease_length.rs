//! How long a replica may keep the tokens that it leases.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Period;

/// `off`, or from [`LeaseLength::SHORTEST`] to a minute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LeaseLength {
    millis: u16,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a lease: write off, or a time from 100ms to 1m, such as 1s")]
pub struct BadLeaseLength(String);

impl LeaseLength {
    pub const OFF: Self = Self { millis: 0 };
    /// A shorter lease would end about when it arrives from a distant Redis.
    pub const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(60);

    pub fn duration(self) -> Option<Duration> {
        (self != Self::OFF).then(|| Duration::from_millis(self.millis.into()))
    }
}

impl FromStr for LeaseLength {
    type Err = BadLeaseLength;

    fn from_str(text: &str) -> Result<Self, BadLeaseLength> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self::OFF);
        }
        match text
            .parse()
            .map(|period: Period| Duration::from_micros(period.micros()))
        {
            Ok(length) if (Self::SHORTEST..=Self::LONGEST).contains(&length) => Ok(Self {
                millis: length.as_millis() as u16,
            }),
            _ => Err(BadLeaseLength(text.to_owned())),
        }
    }
}

impl fmt::Display for LeaseLength {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.duration().map(Period::exact) {
            Some(Ok(period)) => period.fmt(f),
            _ => f.pad("off"),
        }
    }
}

impl TryFrom<String> for LeaseLength {
    type Error = BadLeaseLength;

    fn try_from(text: String) -> Result<Self, BadLeaseLength> {
        text.parse()
    }
}

impl From<LeaseLength> for String {
    fn from(length: LeaseLength) -> Self {
        length.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_off_or_a_short_time() {
        let read = |text: &str| text.parse().map(|length: LeaseLength| length.to_string());
        for (text, shown) in [
            (" Off", "off"),
            ("1 second", "1s"),
            ("100ms", "100ms"),
            ("60s", "1m"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(shown));
        }
        for text in ["", "on", "1", "99ms", "61s", "1 month", "-1s"] {
            assert_eq!(read(text), Err(BadLeaseLength(text.into())));
        }
    }
}
