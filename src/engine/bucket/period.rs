//! The span over which a rate is counted.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Span;
use serde::{Deserialize, Serialize};

use super::Micros;

pub(super) const SECOND: Micros = 1_000_000;
pub(super) const DAY: Micros = 86_400 * SECOND;

/// From a millisecond to a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period {
    length: Micros,
    /// 0 unless the period follows the calendar.
    months: u8,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PeriodError {
    #[error("{0:?} is not a period: write a number and a unit, such as 1s, 5 minutes or 1 month")]
    Unreadable(String),
    #[error("a period must be between 1 ms and a year")]
    OutOfRange,
    #[error("a period cannot mix months with shorter units")]
    Mixed,
}

impl Period {
    pub const SECOND: Self = Self {
        length: SECOND,
        months: 0,
    };

    pub fn exact(length: Duration) -> Result<Self, PeriodError> {
        Self::from_parts(0, length.as_micros().try_into().unwrap_or(i64::MAX))
    }

    /// Takes either calendar months or microseconds.
    pub fn from_parts(months: i64, micros: i64) -> Result<Self, PeriodError> {
        let (months, length) = match (months, micros.try_into().unwrap_or(0)) {
            (0, length) if (1_000..=366 * DAY).contains(&length) => (0, length),
            (1.., _) if micros != 0 => return Err(PeriodError::Mixed),
            (1..12, _) => (months as u8, months as u64 * 30 * DAY),
            (12, _) => (12, 365 * DAY),
            _ => return Err(PeriodError::OutOfRange),
        };
        Ok(Self { length, months })
    }

    /// The length, with a month as 30 days and a year as 365. Only windows follow the calendar.
    pub fn micros(self) -> Micros {
        self.length
    }

    /// Calendar months, or 0 for a period of one fixed length.
    pub fn months(self) -> u8 {
        self.months
    }

    /// The same length, but with windows that ignore the calendar.
    pub fn off_calendar(self) -> Self {
        Self { months: 0, ..self }
    }
}

impl FromStr for Period {
    type Err = PeriodError;

    fn from_str(text: &str) -> Result<Self, PeriodError> {
        let text = text.trim();
        let unreadable = || PeriodError::Unreadable(text.to_owned());
        // "1M" is a month to some tools and a minute to others.
        if text.ends_with('M') && !text.starts_with('P') {
            return Err(unreadable());
        }
        let lower = text.to_lowercase();
        let span = lower.parse().or_else(|_| format!("1 {lower}").parse());
        let span: Span = span.map_err(|_| unreadable())?;

        let months = i64::from(span.get_years()) * 12 + i64::from(span.get_months());
        let rest = span.years(0).months(0);
        let rest = rest.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
        let micros = rest.map_err(|_| PeriodError::OutOfRange)?.as_micros();
        Self::from_parts(months, micros.try_into().unwrap_or(i64::MAX))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            (DAY, "d"),
            (3_600 * SECOND, "h"),
            (60 * SECOND, "m"),
            (SECOND, "s"),
            (1_000, "ms"),
        ];
        let whole = units.iter().find(|(n, _)| self.length.is_multiple_of(*n));
        match (self.months, whole) {
            (12, _) => write!(f, "1y"),
            (months @ 1.., _) => write!(f, "{months}mo"),
            (0, Some((size, unit))) => write!(f, "{}{unit}", self.length / size),
            (0, None) => write!(f, "{}us", self.length),
        }
    }
}

impl TryFrom<String> for Period {
    type Error = PeriodError;

    fn try_from(text: String) -> Result<Self, PeriodError> {
        text.parse()
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_periods_as_people_write_them() {
        let spellings = [
            (
                "1m",
                &["60s", "1 minute", " 1 Minute ", "minute", "PT1M"][..],
            ),
            ("90m", &["1h30m", "1.5h", "1 hour 30 minutes"]),
            ("7d", &["1 week", "WEEK", "168h"]),
            ("1mo", &["1 month", "month", "P1M"]),
            ("1y", &["12 months", "1 year"]),
            ("1500us", &["1.5ms"]),
        ];
        for (shown, texts) in spellings {
            for text in texts.iter().chain([&shown]) {
                assert_eq!(text.parse::<Period>().unwrap().to_string(), shown);
            }
        }
    }

    #[test]
    fn refuses_what_is_ambiguous_or_out_of_range() {
        for text in ["60", "1M", "", "soon"] {
            let error = PeriodError::Unreadable(text.into());
            assert_eq!(text.parse::<Period>(), Err(error));
        }
        for text in ["0s", "-1s", "999us", "367d", "13 months", "-1 month"] {
            assert_eq!(text.parse::<Period>(), Err(PeriodError::OutOfRange));
        }
        assert_eq!("1mo 1d".parse::<Period>(), Err(PeriodError::Mixed));
    }
}
