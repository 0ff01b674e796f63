use fastrand::Rng;
use jiff::tz::TimeZoneDatabase;
use jiff::{SignedDuration, Span};

use super::*;
use crate::engine::bucket::Anchor;

fn windows(period: &str, zone: &str, anchor: &str) -> Windows {
    let anchor = (!anchor.is_empty()).then(|| anchor.parse().unwrap());
    let alignment = Alignment::new(zone.parse().unwrap(), anchor);
    Windows::new(period.parse().unwrap(), alignment)
}

fn micros(time: &str) -> Micros {
    time.parse::<Timestamp>().unwrap().as_microsecond() as Micros
}

#[test]
fn windows_follow_the_customers_calendar() {
    // A period, a zone, an anchor, and the start and end of one window.
    let cases = "
        1d  | Europe/Berlin       |            | 2027-03-27T23:00Z | 2027-03-28T22:00Z
        1d  | europe/berlin       |            | 2027-10-30T22:00Z | 2027-10-31T23:00Z
        6h  | Europe/Berlin       |            | 2027-07-01T04:00Z | 2027-07-01T10:00Z
        1m  | Europe/Berlin       |            | 2027-10-31T00:59Z | 2027-10-31T01:00Z
        1d  | Asia/Kolkata        |            | 2027-01-07T18:30Z | 2027-01-08T18:30Z
        1h  | Asia/Kathmandu      |            | 2027-01-07T18:15Z | 2027-01-07T19:15Z
        1d  | Australia/Lord_Howe |            | 2027-10-02T13:30Z | 2027-10-03T13:00Z
        1d  | Atlantic/Azores     |            | 2027-03-28T01:00Z | 2027-03-29T00:00Z
        1d  | Atlantic/Azores     |            | 2027-10-31T00:00Z | 2027-11-01T01:00Z
        1w  | UTC                 | 2027-01-04 | 2026-12-28T00:00Z | 2027-01-04T00:00Z
        1mo | UTC                 |            | 2027-02-01T00:00Z | 2027-03-01T00:00Z
        1mo | UTC                 | 2027-01-31 | 2027-02-28T00:00Z | 2027-03-31T00:00Z
        1mo | UTC                 | 2027-01-31 | 2028-02-29T00:00Z | 2028-03-31T00:00Z
        1y  | UTC                 | 2024-02-29 | 2027-02-28T00:00Z | 2028-02-29T00:00Z
        3mo | America/New_York    | 2040-02-15 | 2027-02-15T05:00Z | 2027-05-15T04:00Z
        1d  | Europe/Berlin       | 2027-01-01T02:30         | 2027-03-28T01:00Z | 2027-03-29T00:30Z
        1mo | Europe/Berlin       | 2027-02-28 23:00:00.5+00 | 2027-03-31T22:00Z | 2027-04-30T22:00Z";
    for case in cases.trim().lines() {
        let cells: Vec<_> = case.split('|').map(str::trim).collect();
        let (windows, window) = (
            windows(cells[0], cells[1], cells[2]),
            micros(cells[3])..micros(cells[4]),
        );
        for time in [window.start, window.end - 1] {
            assert_eq!(windows.at(time), window, "{case}");
        }
    }
}

#[test]
fn windows_agree_with_jiffs_own_arithmetic_in_every_zone() {
    let database = TimeZoneDatabase::bundled();
    let names: Vec<_> = database.available().map(|name| name.to_string()).collect();
    let (from, to) = (micros("2020-01-01T00:00Z"), micros("2045-01-01T00:00Z"));
    for seed in 0..20_000 {
        let rng = &mut Rng::with_seed(seed);
        let name = &names[rng.usize(..names.len())];
        let zone = database.get(name).unwrap();
        let (period, step) = match (rng.bool(), rng.i64(1..=12)) {
            (true, months) => (format!("{months}mo"), Span::new().months(months)),
            (false, 7..) => ("1d".into(), Span::new().days(1)),
            (false, days) => (format!("{days}d"), Span::new().days(days)),
        };
        let mut anchor = civil(rng.u64(from..to) as i64).unwrap().date();
        if rng.bool() {
            anchor = anchor.last_of_month();
        }
        // Half of the times are near a change of the clocks.
        let mut time = Timestamp::from_microsecond(rng.u64(from..to) as i64).unwrap();
        if let Some(change) = zone.following(time).next().filter(|_| rng.bool()) {
            time = change.timestamp() + SignedDuration::from_mins(rng.i64(-1500..1500));
        }

        let start = |number: i64| {
            let date = anchor.checked_add(step * number).unwrap();
            zone.to_timestamp(date.into()).unwrap().as_microsecond() as Micros
        };
        let (time, windows) = (
            time.as_microsecond() as Micros,
            windows(&period, name, &anchor.to_string()),
        );
        let reach = (2 * (to - from) / windows.mean_length()) as i64;
        let (mut before, mut after) = (-reach, reach);
        while after - before > 1 {
            let middle = before.midpoint(after);
            *if start(middle) <= time {
                &mut before
            } else {
                &mut after
            } = middle;
        }
        let case = format!("{period} in {name} from {anchor}, at {time}");
        assert_eq!(windows.at(time), start(before)..start(after), "{case}");
        if let Layout::Calendar = windows.layout() {
            let expected = std::array::from_fn(|at| start(before - 3 + at as i64));
            assert_eq!(windows.starts_around(time), expected, "{case}");
        }
    }
}

#[test]
fn windows_of_any_length_leave_no_gap_and_never_overlap() {
    for zone in [
        "Antarctica/Troll",
        "Australia/Lord_Howe",
        "Europe/Berlin",
        "Pacific/Chatham",
    ] {
        for period in ["50m", "1h", "61m", "90m", "2h", "7h", "36h"] {
            let windows = windows(period, zone, "2027-01-01T00:20");
            let mut window = windows.at(micros("2027-01-01T00:00Z"));
            while window.end < micros("2028-01-01T00:00Z") {
                let next = windows.at(window.end);
                assert_eq!(next.start, window.end, "{period} in {zone}");
                assert_eq!(windows.at(next.end - 1), next, "{period} in {zone}");
                assert_eq!(windows.begun_at(next.start), next, "{period} in {zone}");
                window = next;
            }
        }
    }
}

#[test]
fn an_anchor_that_could_be_misread_is_refused() {
    for text in [
        "",
        "15.01.2027",
        "01/02/2027",
        "2027-02-30",
        "1799971200",
        "1969-12-31",
        "2027-01-15[Asia/Tokyo]",
    ] {
        assert!(text.parse::<Anchor>().is_err(), "{text}");
    }
}
