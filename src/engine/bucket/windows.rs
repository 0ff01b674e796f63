//! The windows that a period cuts time into. All calendar arithmetic is here: Redis's script is
//! sent a [`Layout`], and only looks times up in it.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;

use super::period::{DAY, SECOND};
use super::{Alignment, Micros, Period, Zone};

/// Windows up to this long keep their length when the clocks change. Were they to follow the
/// clocks, the last minute before those go back would last 61.
const LONGEST_STEADY: Micros = 3_600 * SECOND;
/// From the first zone's midnight to the last one's.
const WIDEST_OFFSETS: Micros = 26 * 3_600 * SECOND;
/// Without an anchor, such windows follow their zone's offset of 1 January 2027. In 1970 some
/// zones had other minutes.
const OFFSET_AS_OF: Timestamp = Timestamp::constant(1_798_761_600, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Windows {
    period: Period,
    alignment: Alignment,
}

/// How to find a window with no calendar at hand.
pub enum Layout {
    /// All have the same length, and start this long after a multiple of it.
    Even { phase: Micros },
    /// Their lengths differ. [`Windows::starts_around`] lists some.
    Calendar,
}

impl Windows {
    pub fn new(period: Period, alignment: Alignment) -> Self {
        Self { period, alignment }
    }

    #[inline]
    pub fn layout(self) -> Layout {
        let (Alignment { anchor, zone }, length) = (self.alignment, self.period.micros());
        if self.period.months() > 0 || zone != Zone::NONE && length > LONGEST_STEADY {
            return Layout::Calendar;
        }
        let phase = match (anchor, zone) {
            (0, Zone::NONE) => 0,
            (0, _) => -i64::from(zone.rules().to_offset(OFFSET_AS_OF).seconds()) * SECOND as i64,
            _ => self.start_of(0) as i64,
        };
        Layout::Even {
            phase: if phase == 0 {
                0
            } else {
                phase.rem_euclid(length as i64) as Micros
            },
        }
    }

    /// The window that holds `time`.
    #[inline]
    pub fn at(self, time: Micros) -> Range<Micros> {
        match self.layout() {
            Layout::Even { phase } => {
                let length = self.period.micros();
                let end = time + length - (time + length - phase) % length;
                end.saturating_sub(length)..end
            }
            Layout::Calendar => self.on_calendar(time).1,
        }
    }

    /// The window of a count that began at `start`. If the alignment has changed since, the count
    /// still lasts a whole period. It lasts longer if it began in the second half of one of these
    /// windows: the month of a customer who moves from Berlin to London ends an hour later.
    #[inline]
    pub fn begun_at(self, start: Micros) -> Range<Micros> {
        match self.at(start) {
            window if start - window.start < window.end - start => {
                start..start + window.end - window.start
            }
            window => self.at(window.end),
        }
    }

    /// How long a count is kept past its window's end. Were it dropped at midnight in Tokyo, a
    /// customer who then moved to Lima would get the rest of Lima's day afresh.
    pub(super) fn kept_after_end(self) -> Micros {
        match self.layout() {
            Layout::Even { .. } => 0,
            Layout::Calendar => WIDEST_OFFSETS.min(self.mean_length() / 2),
        }
    }

    /// The starts of eight windows of a calendar in a row, of which the fourth holds `time`.
    pub fn starts_around(self, time: Micros) -> [Micros; 8] {
        let (number, _) = self.on_calendar(time);
        std::array::from_fn(|at| self.start_of(number - 3 + at as i64))
    }

    /// No run of windows is more than a few days from its share of this.
    pub fn mean_length(self) -> Micros {
        match self.period.months() {
            0 => self.period.micros(),
            months => u64::from(months) * 2_629_746 * SECOND,
        }
    }

    /// How many windows lie between the starts of two different ones.
    pub(super) fn count_in(self, span: Micros) -> u64 {
        ((span + self.mean_length() / 2) / self.mean_length()).max(1)
    }

    /// The start of the window that is `count` after the one which began at `start`.
    pub(super) fn start_after(self, start: Micros, count: u64) -> Micros {
        let span = count
            .saturating_mul(self.mean_length())
            .min(100 * 366 * DAY);
        self.at(start + span + self.mean_length() / 2)
            .start
            .max(self.begun_at(start).end)
    }

    /// The window that holds `time`, and its number. The anchor's is 0.
    fn on_calendar(self, time: Micros) -> (i64, Range<Micros>) {
        let since_anchor = time as i64 - self.anchor();
        // It is off by one at most, or by a few where a zone's offset is longer than a window.
        let mut number = since_anchor.div_euclid(self.mean_length() as i64);
        let mut window = self.start_of(number)..self.start_of(number + 1);
        while time < window.start {
            number -= 1;
            window = self.start_of(number)..window.start;
        }
        while window.end <= time {
            number += 1;
            window = window.end..self.start_of(number + 1);
        }
        (number, window)
    }

    /// Each start is worked out from the anchor and not from the one before, so that 31 January
    /// leads to 28 February and then to 31 March.
    fn start_of(self, number: i64) -> Micros {
        let on_clocks = match i64::from(self.period.months()) {
            0 => civil(self.anchor() + number * self.period.micros() as i64),
            months => civil(self.anchor()).and_then(|anchor| months_after(anchor, number * months)),
        };
        let zone = self.alignment.zone;
        match on_clocks.and_then(|time| zone.first_reaches(time)) {
            Some(start) => start.as_microsecond().max(0) as Micros,
            // It is after the year 9999, which no clock that we accept reaches.
            None => Micros::MAX / 4,
        }
    }

    fn anchor(self) -> i64 {
        i64::from(self.alignment.anchor) * SECOND as i64
    }
}

/// What clocks show this many microseconds after they showed 1970, if they were never changed.
fn civil(micros: i64) -> Option<DateTime> {
    Some(Offset::UTC.to_datetime(Timestamp::from_microsecond(micros).ok()?))
}

/// A day that the month lacks becomes its last.
fn months_after(time: DateTime, months: i64) -> Option<DateTime> {
    let month = i64::from(time.year()) * 12 + i64::from(time.month() - 1) + months;
    let first = Date::new((month / 12).try_into().ok()?, (month % 12) as i8 + 1, 1).ok()?;
    let date = Date::new(
        first.year(),
        first.month(),
        time.day().min(first.days_in_month()),
    );
    Some(date.ok()?.to_datetime(time.time()))
}

#[cfg(test)]
mod tests;
