//! Keeps this replica in the roster, and does what the others ask.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::member::{Entry, Local, heartbeat_pause, parse_question, parse_reset, report_bytes};
use crate::stats::{Recent, Report};
use crate::store::redis::{Requests, Roster, RosterError, Slot};

const FAILED_PAUSE: Duration = Duration::from_secs(1);
/// Rights may be granted while we run, but each refusal goes into Redis's ACL log.
const FORBIDDEN_PAUSE: Duration = Duration::from_secs(30);
/// The replicas are counted this often, to pace the heartbeats.
const COUNT_EVERY: Duration = Duration::from_secs(120);
const FIRST_RECOUNT: Duration = Duration::from_secs(15);
/// A slot is picked at random, so in a large fleet the first few may be taken.
const SLOT_TRIES: usize = 8;
const MAX_SEARCHES: usize = 16;

pub struct Heartbeat {
    local: Arc<Local>,
    roster: Roster,
    slot: Slot,
    seen: [u64; 2],
    replicas: usize,
    started: Instant,
    count_at: Instant,
}

impl Heartbeat {
    /// `None` without Redis.
    pub fn new(local: &Arc<Local>) -> Option<Self> {
        Some(Self {
            roster: Roster::new(local.redis.as_ref()?),
            local: local.clone(),
            slot: Slot::random(),
            seen: [0; 2],
            replicas: 1,
            started: Instant::now(),
            count_at: Instant::now(),
        })
    }

    /// Runs until `stop`, and then leaves the roster.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut has_said_forbidden = false;
        while !stop.is_cancelled() {
            let started = Instant::now();
            let pause = match self.beat().await {
                Ok(()) => heartbeat_pause(self.replicas),
                Err(RosterError::Failed(_)) => FAILED_PAUSE,
                Err(forbidden @ RosterError::Forbidden(_)) => {
                    if !std::mem::replace(&mut has_said_forbidden, true) {
                        tracing::info!("{forbidden}, so `top` and `status` show one replica");
                    }
                    FORBIDDEN_PAUSE
                }
            };
            stop.run_until_cancelled(sleep_until(started + pause)).await;
        }
        let _ = self.roster.leave((self.slot, self.local.id)).await;
    }

    async fn beat(&mut self) -> Result<(), RosterError> {
        let Some([resets, questions]) = self.publish(self.seen, None).await? else {
            return Ok(());
        };
        let heads = [resets.head, questions.head];
        self.forget(&resets);
        self.seen[0] = resets.head;
        let report = self.answer(&questions);
        if !resets.lines.is_empty() || !questions.lines.is_empty() {
            // Whoever asked is waiting. What has been posted meanwhile is left for the next beat.
            self.publish(heads, report.as_deref()).await?;
        }
        self.seen = heads;

        if Instant::now() >= self.count_at {
            self.replicas = self.roster.entries(&Slot::all()).await?.len();
            // Replicas often start together, so the first counts come sooner.
            self.count_at =
                Instant::now() + self.started.elapsed().clamp(FIRST_RECOUNT, COUNT_EVERY);
        }
        Ok(())
    }

    /// `None` if no free slot was found.
    async fn publish(
        &mut self,
        seen: [u64; 2],
        report: Option<&[u8]>,
    ) -> Result<Option<[Requests; 2]>, RosterError> {
        let member = self.local.member();
        let entry = serde_json::to_vec(&Entry { member, seen }).unwrap_or_default();
        for _ in 0..SLOT_TRIES {
            let place = (self.slot, self.local.id);
            match self.roster.beat(place, &entry, report, seen).await? {
                None => self.slot = Slot::random(),
                requests => return Ok(requests),
            }
        }
        Ok(None)
    }

    fn forget(&self, Requests { head, lines }: &Requests) {
        // Stamps go back if Redis fails over to a server whose clock is behind.
        let is_new = |stamp: u64| stamp > self.seen[0] || *head < self.seen[0];
        let new = lines.iter().filter(|(stamp, _)| is_new(*stamp));
        new.flat_map(|(_, line)| parse_reset(line))
            .for_each(|bucket| self.local.forget(bucket));
    }

    /// One report answers all the questions of the last seconds, since their askers may not have
    /// read the report that it replaces.
    fn answer(&mut self, questions: &Requests) -> Option<Vec<u8>> {
        let Local {
            keys, stats, id, ..
        } = &*self.local;
        let newest_first = questions.lines.iter().rev();
        let (counts, searches): (Vec<_>, Vec<_>) = newest_first
            .filter_map(|(_, line)| parse_question(line, keys))
            .unzip();
        self.replicas = *counts.first()?;
        let mut distinct = Vec::new();
        for search in searches.into_iter().flatten() {
            if distinct.len() < MAX_SEARCHES && !distinct.contains(&search) {
                distinct.push(search);
            }
        }
        let recent = stats.recent(Recent::clone);
        let report = Report::encode(&recent, &distinct, report_bytes(self.replicas));
        keys.seal(&id.to_be_bytes(), &report)
    }
}
