//! Where a limit's windows start: on the clocks of a time zone, counted from an anchor.

use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use super::Zone;

/// The default is midnight on 1 January 1970 in UTC. It is packed to fit the padding in a `Limit`,
/// of which every call makes several copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(Rust, packed(2))]
pub struct Alignment {
    /// What the zone's clocks show at the start of one window, in seconds since they showed 1970.
    pub(super) anchor: u32,
    pub(super) zone: Zone,
}

/// The start of any one window, past or future.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anchor {
    /// As the clocks of the limit's zone show it.
    Local(DateTime),
    Instant(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a date or a time from 1970 to 2099, such as 2027-01-15 or 2027-01-15T09:30:00Z")]
pub struct BadAnchor;

impl Alignment {
    pub fn new(zone: Zone, anchor: Option<Anchor>) -> Self {
        let on_clocks = anchor.map(|anchor| match anchor {
            Anchor::Local(time) => time,
            Anchor::Instant(moment) => zone.rules().to_datetime(moment),
        });
        let since_1970 = on_clocks.and_then(|time| Offset::UTC.to_timestamp(time).ok());
        let anchor = since_1970.and_then(|time| time.as_second().try_into().ok());
        Self {
            anchor: anchor.unwrap_or(0),
            zone,
        }
    }
}

impl FromStr for Anchor {
    type Err = BadAnchor;

    fn from_str(text: &str) -> Result<Self, BadAnchor> {
        let pieces = Pieces::parse(text.trim()).map_err(|_| BadAnchor)?;
        // A zone in brackets would not be the one that the windows follow.
        if !(1970..2100).contains(&pieces.date().year()) || pieces.time_zone_annotation().is_some()
        {
            return Err(BadAnchor);
        }
        let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
        match pieces.to_numeric_offset() {
            None => Ok(Self::Local(time)),
            Some(offset) => offset
                .to_timestamp(time)
                .map(Self::Instant)
                .map_err(|_| BadAnchor),
        }
    }
}
