//! How long a caller will wait, and how long its call has waited.

use std::time::Duration;

/// A span, or a time since a connection opened. Every call is timed, and plain numbers are cheapest.
pub(super) type Micros = u64;

/// How long a call waited for its connection's turn. It is among the request's extensions, unless
/// that was too short to matter.
#[derive(Clone, Copy, Default)]
pub struct Waited(pub Duration);

/// Reads the value of the header `grpc-timeout`. tonic keeps its own reading of it private.
pub fn grpc_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, count) = value.split_last()?;
    let count = u64::from(str::from_utf8(count).ok()?.parse::<u32>().ok()?);
    Some(match unit {
        b'H' => Duration::from_hours(count),
        b'M' => Duration::from_mins(count),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}
