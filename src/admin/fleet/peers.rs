//! Asks the other replicas, and adds up their answers.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use utoipa::ToSchema;

use super::member::{
    Entry, Local, Member, heartbeat_pause, question_line, report_bytes, reset_line,
};
use crate::engine::bucket::BucketId;
use crate::stats::{Recent, Report, Search};
use crate::store::redis::{Log, Roster, RosterError, Slot};

/// How long the others have to answer: the longest pause between heartbeats, and a second.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long their answers are reused, so that many viewers cost no more than one.
const REUSE: Duration = Duration::from_secs(1);
/// About this many bytes of reports are read at a time, so that no call waits long behind them.
const READ_BYTES: usize = 128 * 1024;
const MAX_NAMES_IN_A_NOTE: usize = 5;

/// Whose traffic an answer adds up.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Coverage {
    /// The one that was asked comes first.
    pub replicas: Vec<String>,
    /// What is left out, and why.
    pub notes: Vec<String>,
}

/// The replicas that share this one's Redis. Where they cannot be reached, it is this one alone.
pub struct Fleet {
    local: Arc<Local>,
    roster: Option<Roster>,
    latest: Mutex<Option<(Instant, Arc<Answers>)>>,
}

struct Peer {
    slot: Slot,
    id: u64,
    entry: Entry,
}

#[derive(Default)]
struct Answers {
    sum: Recent,
    /// In seconds since the Unix epoch.
    asked_at: i64,
    coverage: Coverage,
}

#[derive(Debug, thiserror::Error)]
enum Alone {
    #[error("Redis cannot be reached")]
    Down,
    #[error("no replica has lately been able to write to Redis")]
    NoEntries,
    #[error(transparent)]
    Roster(#[from] RosterError),
}

impl Alone {
    fn note(&self) -> String {
        format!("only this replica is shown, as {self}")
    }
}

impl Fleet {
    pub fn new(local: Arc<Local>) -> Self {
        Self {
            roster: local.redis.as_ref().map(Roster::new),
            local,
            latest: Mutex::default(),
        }
    }

    /// This replica and then the others by name, and why those are missing if they are.
    pub(in crate::admin) async fn members(&self) -> (Vec<Member>, Vec<String>) {
        let mut members = vec![self.local.member()];
        match self.peers().await {
            Ok(peers) => members.extend(peers.into_iter().map(|peer| peer.entry.member)),
            Err(why) => return (members, vec![why.note()]),
        }
        (members, Vec::new())
    }

    /// The traffic of all replicas. Of the callers, it is most complete in those that `search` finds.
    pub(in crate::admin) async fn recent(&self, search: &Search) -> (Recent, Coverage) {
        let answers = match *search == Search::default() {
            true => self.latest_answers().await,
            false => self.ask(search).await.into(),
        };
        let (mut recent, mut coverage) = (
            self.local.stats.recent(Recent::clone),
            answers.coverage.clone(),
        );
        if !coverage.replicas.is_empty() {
            recent.merge(&answers.sum, answers.asked_at);
        }
        coverage.replicas.insert(0, self.local.name.clone());
        (recent, coverage)
    }

    /// Has every replica drop what it remembers of buckets that were reset in Redis, and waits for
    /// that. Gives a warning if any may not have.
    pub(in crate::admin) async fn forget(&self, buckets: &[BucketId]) -> Option<String> {
        let roster = self.roster.as_ref().filter(|_| !buckets.is_empty())?;
        buckets.iter().for_each(|&bucket| self.local.forget(bucket));
        let told = async {
            // It is posted even if no other replica is listed, since one may be cut off.
            let stamp = roster.post(Log::Resets, &reset_line(buckets)).await?;
            let (_, late) = wait_for(roster, self.peers().await?, Log::Resets, stamp).await?;
            Ok::<_, Alone>(late)
        };
        let risk = "may go on from the old count in an outage";
        match told.await {
            Ok(late) => note(&late, &format!("did not confirm the reset, and {risk}")),
            Err(why) => Some(format!("other replicas {risk}, as {why}")),
        }
    }

    async fn latest_answers(&self) -> Arc<Answers> {
        let mut latest = self.latest.lock().await;
        if let Some((_, answers)) = latest.as_ref().filter(|(at, _)| at.elapsed() < REUSE) {
            return answers.clone();
        }
        let answers = Arc::new(self.ask(&Search::default()).await);
        *latest = Some((Instant::now(), answers.clone()));
        answers
    }

    async fn ask(&self, search: &Search) -> Answers {
        self.try_to_ask(search).await.unwrap_or_else(|why| {
            let mut answers = Answers::default();
            answers.coverage.notes.push(why.note());
            answers
        })
    }

    async fn try_to_ask(&self, search: &Search) -> Result<Answers, Alone> {
        let (peers, keys, mut answers) =
            (self.peers().await?, &self.local.keys, Answers::default());
        let Some(roster) = self.roster.as_ref().filter(|_| !peers.is_empty()) else {
            return Ok(answers);
        };
        let replicas = peers.len() + 1;
        answers.asked_at = Timestamp::now().as_second();
        let stamp = roster
            .post(Log::Questions, &question_line(replicas, search, keys))
            .await?;
        let (answered, late) = wait_for(roster, peers, Log::Questions, stamp).await?;

        let (mut unreadable, mut is_cut) = (Vec::new(), false);
        for peers in answered.chunks((READ_BYTES / report_bytes(replicas)).max(1)) {
            for (peer, sealed) in peers.iter().zip(roster.reports(&slots_of(peers)).await?) {
                let report = keys.open(&peer.id.to_be_bytes(), &sealed);
                let Some(report) = report.and_then(|bytes| Report::decode(&bytes)) else {
                    unreadable.push(peer);
                    continue;
                };
                is_cut |= match *search == Search::default() {
                    true => report.is_cut,
                    false => report.found_but_cut > 0,
                };
                report.add_to(&mut answers.sum);
                answers
                    .coverage
                    .replicas
                    .push(peer.entry.member.name.clone());
            }
        }
        let secret = "left out, with no report that this replica can read; replicas must share an admin token or a file of users";
        let cut = "other replicas had more to report than fits, so quiet callers, rules and shapes may be missing or too low; a search for one caller counts it in full";
        let notes = [
            note(&late, "left out, with no answer in time"),
            note(unreadable, secret),
            is_cut.then(|| cut.to_owned()),
        ];
        answers.coverage.notes.extend(notes.into_iter().flatten());
        Ok(answers)
    }

    /// The others, by name.
    async fn peers(&self) -> Result<Vec<Peer>, Alone> {
        let Some((roster, redis)) = self.roster.as_ref().zip(self.local.redis.as_ref()) else {
            return Ok(Vec::new());
        };
        let mut peers =
            read(roster, &Slot::all())
                .await
                .map_err(|error| match redis.health.is_up() {
                    true => Alone::Roster(error),
                    false => Alone::Down,
                })?;
        if peers.is_empty() {
            return Err(Alone::NoEntries);
        }
        peers.retain(|peer| peer.id != self.local.id);
        sort(&mut peers);
        peers.dedup_by_key(|peer| peer.id);
        Ok(peers)
    }
}

async fn read(roster: &Roster, slots: &[Slot]) -> Result<Vec<Peer>, RosterError> {
    let entries = roster.entries(slots).await?.into_iter();
    let peers = entries.filter_map(|(slot, id, entry)| {
        let entry = Entry::parse(&entry)?;
        Some(Peer { slot, id, entry })
    });
    Ok(peers.collect())
}

/// Gives the peers that have dealt with the request at `stamp`, and those that are late. One that
/// leaves meanwhile is in neither list.
async fn wait_for(
    roster: &Roster,
    mut waiting: Vec<Peer>,
    log: Log,
    stamp: u64,
) -> Result<(Vec<Peer>, Vec<Peer>), RosterError> {
    let (until, pause) = (
        Instant::now() + PATIENCE,
        heartbeat_pause(waiting.len()) / 8,
    );
    let mut done = Vec::new();
    while !waiting.is_empty() && Instant::now() < until {
        sleep(pause).await;
        waiting = read(roster, &slots_of(&waiting)).await?;
        done.extend(waiting.extract_if(.., |peer| peer.entry.seen[log as usize] >= stamp));
    }
    sort(&mut done);
    Ok((done, waiting))
}

fn sort(peers: &mut [Peer]) {
    peers.sort_by_cached_key(|peer| (peer.entry.member.name.clone(), peer.id));
}

fn slots_of(peers: &[Peer]) -> Vec<Slot> {
    peers.iter().map(|peer| peer.slot).collect()
}

/// Says `what` of the peers, if there are any.
fn note<'a>(peers: impl IntoIterator<Item = &'a Peer>, what: &str) -> Option<String> {
    let names = Vec::from_iter(peers.into_iter().map(|peer| &*peer.entry.member.name));
    let (named, others) = names.split_at(names.len().min(MAX_NAMES_IN_A_NOTE));
    let more = match others.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!named.is_empty()).then(|| format!("{}{more}: {what}", named.join(", ")))
}
