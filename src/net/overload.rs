//! Decides which of a connection's calls to shed, from how long they have waited.

use super::deadline::Micros;

/// A call is overdue when half of its timeout is left, but no more than this.
const MAX_MARGIN: Micros = 100_000;
/// Calls are shed only once they have been overdue for this long. A worker that was held up for a
/// moment catches up sooner, and may yet answer them in time.
const PATIENCE: Micros = 20_000;
/// For this long after an overdue call, a call is shed earlier if newer ones can fill the turn. Those
/// have more time left for Redis. It lapses, so that a queue which is long but steady is left alone.
const PREFER_NEW: Micros = 50_000;
/// This long without an overdue call ends an overload.
const CALM: Micros = 100_000;

#[derive(Default)]
pub(super) struct Overload {
    /// When a call was first and last overdue.
    overdue: Option<(Micros, Micros)>,
}

impl Overload {
    /// `has_replacements` says that enough newer calls are waiting to fill this turn.
    pub fn sheds(
        &mut self,
        timeout: Micros,
        waited: Micros,
        has_replacements: bool,
        now: Micros,
    ) -> bool {
        let (left, margin) = (timeout.saturating_sub(waited), MAX_MARGIN.min(timeout / 2));
        let is_overdue = left < margin;
        if is_overdue {
            let goes_on = self.overdue.filter(|&(_, last)| now - last < CALM);
            self.overdue = Some((goes_on.map_or(now, |(first, _)| first), now));
        }
        self.overdue.is_some_and(|(first, last)| {
            let gives_way =
                has_replacements && now - last < PREFER_NEW && left < margin + margin / 2;
            last - first >= PATIENCE && (is_overdue || gives_way)
        })
    }
}
