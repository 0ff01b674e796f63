//! The time zones that are built into the binary, so that every replica reads a name alike.

use std::str::FromStr;
use std::sync::{LazyLock, OnceLock};

use foldhash::HashMap;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase};
use jiff::{SignedDuration, Timestamp};
use smallvec::SmallVec;

/// A zone's place in the table, which keeps a limit small and free to copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Zone(u16);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a zone's IANA name, such as Europe/Berlin or UTC")]
pub struct UnknownZone;

struct Table {
    /// By the name in lower case.
    places: HashMap<Box<[u8]>, Zone>,
    /// Each zone's name, and its rules once they have been needed.
    zones: Vec<(String, OnceLock<TimeZone>)>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let database = TimeZoneDatabase::bundled();
    let mut names: Vec<_> = database.available().map(|name| name.to_string()).collect();
    names.sort_by_key(|name| name != "UTC");
    let place =
        |(name, at): (&String, u16)| (name.as_bytes().to_ascii_lowercase().into(), Zone(at));
    Table {
        places: names.iter().zip(1..).map(place).collect(),
        zones: names
            .into_iter()
            .map(|name| (name, OnceLock::new()))
            .collect(),
    }
});

impl Zone {
    /// The default, for a rule that names no zone. Its clocks are UTC's.
    pub const NONE: Self = Self(0);
    pub const UTC: Self = Self(1);

    pub(super) fn rules(self) -> &'static TimeZone {
        static UTC: TimeZone = TimeZone::UTC;
        if self == Self::NONE {
            return &UTC;
        }
        let (name, rules) = &TABLE.zones[usize::from(self.0 - 1)];
        let load = || TimeZoneDatabase::bundled().get(name);
        rules.get_or_init(|| load().expect("the database listed this name"))
    }

    /// The first moment at which the zone's clocks show `time` or a later one. If they jump from
    /// 02:00 to 03:00, that is the moment of the jump for 02:30 too.
    pub(super) fn first_reaches(self, time: DateTime) -> Option<Timestamp> {
        let moments = self.rules().to_ambiguous_timestamp(time);
        let moment = moments.compatible().ok()?;
        let AmbiguousOffset::Gap { .. } = moments.offset() else {
            return Some(moment);
        };
        let just_after = moment.checked_add(SignedDuration::from_secs(1)).ok()?;
        Some(self.rules().preceding(just_after).next()?.timestamp())
    }
}

impl FromStr for Zone {
    type Err = UnknownZone;

    fn from_str(name: &str) -> Result<Self, UnknownZone> {
        let name: SmallVec<u8, 40> = name
            .trim()
            .bytes()
            .map(|b| b.to_ascii_lowercase())
            .collect();
        TABLE.places.get(&*name).copied().ok_or(UnknownZone)
    }
}
