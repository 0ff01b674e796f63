//! Where the replicas that share a Redis find each other, and leave requests and reports.
//!
//! Each replica holds one numbered slot, which expires unless it is renewed. Requests are lines in
//! two short logs. All are plain strings that scripts read and write, so a Redis user needs no right
//! beyond those for buckets, a proxy needs no further command, and no oversized value reaches us.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, Value};

use super::connection::Connection;
use super::errors::within;
use super::key::roster_key;
use super::nodes::{CONNECT_TIMEOUT, Nodes};
use super::settings::RedisSettings;
use super::shard_connection::{ShardConnection, ShardConnector};

const MAX_ENTRY_BYTES: usize = 1024;
const MAX_LOG_BYTES: usize = 32 * 1024;
/// Of an entry and of a report.
const LIFE: Duration = Duration::from_secs(8);

const BEAT: &str = include_str!("script/roster_beat.lua");
const POST: &str = include_str!("script/roster_post.lua");
const READ: &str = "
local values = redis.call('MGET', (table.unpack or unpack)(KEYS, 2))
local most = tonumber(ARGV[1])
for n = 1, #values do
  if not values[n] or #values[n] > most then values[n] = '' end
end
return values";
const LEAVE: &str = "
local entry = redis.call('MGET', KEYS[2])[1]
return entry and entry:sub(1, #ARGV[1]) == ARGV[1] and redis.call('DEL', KEYS[2], KEYS[3])";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot(u16);

impl Slot {
    const COUNT: u16 = 512;

    pub fn random() -> Self {
        Self(fastrand::u16(..Self::COUNT))
    }

    pub fn all() -> Vec<Self> {
        (0..Self::COUNT).map(Self).collect()
    }
}

/// In the order in which a heartbeat takes and gives them.
#[derive(Clone, Copy)]
pub enum Log {
    Resets,
    Questions,
}

impl Log {
    /// The keys of its latest stamp and of its lines.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Resets => ["last-reset", "resets"],
            Self::Questions => ["last-question", "questions"],
        }
    }

    /// Resets are kept for a replica that is cut off for a while.
    fn life(self) -> Duration {
        match self {
            Self::Resets => Duration::from_hours(24),
            Self::Questions => LIFE,
        }
    }
}

/// What a log holds.
pub struct Requests {
    /// The latest stamp, or 0.
    pub head: u64,
    /// Each with its stamp, oldest first. Empty if `head` was known already.
    pub lines: Vec<(u64, String)>,
}

impl Requests {
    fn parse(head: &[u8], log: &[u8]) -> Self {
        let line = |line: &str| {
            let (stamp, text) = line.split_once(' ')?;
            Some((stamp.parse().ok()?, text.to_owned()))
        };
        Self {
            head: String::from_utf8_lossy(head).parse().unwrap_or(0),
            lines: String::from_utf8_lossy(log)
                .lines()
                .filter_map(line)
                .collect(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RosterError {
    #[error("the Redis user may not use the keys {0}")]
    Forbidden(String),
    #[error("Redis failed: {0}")]
    Failed(RedisError),
}

/// It has a connection of its own, on the runtime that uses it. Its failures are not Redis's health:
/// calls show that.
pub struct Roster {
    connector: ShardConnector,
    connection: Mutex<Option<Arc<ShardConnection>>>,
}

impl Roster {
    pub const MAX_REPORT_BYTES: usize = 128 * 1024;

    pub fn new(settings: &Arc<RedisSettings>) -> Self {
        let connector = ShardConnector {
            settings: settings.clone(),
            nodes: Nodes::new(settings).into(),
            tag: 0,
        };
        let connection = Mutex::default();
        Self {
            connector,
            connection,
        }
    }

    /// Stores `owner`'s entry and any report, and gives the resets and the questions if their heads
    /// are not those `seen`. `None` if the slot has another owner.
    pub async fn beat(
        &self,
        (slot, owner): (Slot, u64),
        entry: &[u8],
        report: Option<&[u8]>,
        seen: [u64; 2],
    ) -> Result<Option<[Requests; 2]>, RosterError> {
        let ([_, resets], [last_question, questions]) =
            (Log::Resets.names(), Log::Questions.names());
        let names = [last_question, resets, questions].map(str::to_owned);
        let mut command = self.script(BEAT, [&names[..], &keys_of(slot)].concat());
        command
            .arg(&seen[..])
            .arg(&owner.to_be_bytes()[..])
            .arg(entry);
        command
            .arg(LIFE.as_millis() as u64)
            .arg(MAX_LOG_BYTES)
            .arg(report);
        let reply: Vec<Vec<u8>> = self.run(&command).await?;
        Ok(match &reply[..] {
            [a, b, c, d] => Some([Requests::parse(a, b), Requests::parse(c, d)]),
            _ => None,
        })
    }

    pub async fn leave(&self, (slot, owner): (Slot, u64)) -> Result<(), RosterError> {
        let mut command = self.script(LEAVE, keys_of(slot).into());
        let command = command.arg(&owner.to_be_bytes()[..]);
        self.run::<Value>(command).await.map(drop)
    }

    /// Adds one line to the log, and gives its stamp.
    pub async fn post(&self, log: Log, line: &str) -> Result<u64, RosterError> {
        let mut command = self.script(POST, log.names().map(str::to_owned).into());
        command
            .arg(line)
            .arg(log.life().as_millis() as u64)
            .arg(MAX_LOG_BYTES);
        self.run(&command).await
    }

    /// Those of the slots that are held, each with its owner and entry.
    pub async fn entries(&self, slots: &[Slot]) -> Result<Vec<(Slot, u64, Vec<u8>)>, RosterError> {
        let values = self.read(slots, 0, MAX_ENTRY_BYTES).await?;
        let held = slots.iter().zip(values).filter_map(|(slot, value)| {
            let (owner, entry) = value.split_first_chunk()?;
            Some((*slot, u64::from_be_bytes(*owner), entry.to_vec()))
        });
        Ok(held.collect())
    }

    /// A report that is missing or too large is empty. Redis does nothing else while it copies
    /// them, so ask for a few at a time.
    pub async fn reports(&self, slots: &[Slot]) -> Result<Vec<Vec<u8>>, RosterError> {
        self.read(slots, 1, Self::MAX_REPORT_BYTES).await
    }

    async fn read(
        &self,
        slots: &[Slot],
        key: usize,
        most_bytes: usize,
    ) -> Result<Vec<Vec<u8>>, RosterError> {
        let names = slots.iter().map(|&slot| keys_of(slot)[key].clone());
        self.run(self.script(READ, names.collect()).arg(most_bytes))
            .await
    }

    /// A proxy picks a shard by a script's first key, so that is always the same one.
    fn script(&self, source: &str, names: Vec<String>) -> Cmd {
        let prefix = &self.connector.settings.prefix;
        let mut command = redis::cmd("EVAL");
        command.arg(source).arg(1 + names.len());
        command.arg(roster_key(prefix, Log::Resets.names()[0]));
        for name in names {
            command.arg(roster_key(prefix, name));
        }
        command
    }

    /// A connection may have been closed while it was idle, so a failure on an old one is tried
    /// again. Every script here may run twice.
    async fn run<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, RosterError> {
        let was_open = self.connection.lock().is_some();
        let mut reply = self.run_once(command).await;
        if was_open
            && reply
                .as_ref()
                .is_err_and(|e| !e.is_timeout() && !is_forbidden(e))
        {
            reply = self.run_once(command).await;
        }
        let reply = reply.and_then(|value| Ok(redis::from_redis_value(value)?));
        reply.map_err(|error| match is_forbidden(&error) {
            true => RosterError::Forbidden(format!("{}fleet*", self.connector.settings.prefix)),
            false => RosterError::Failed(error),
        })
    }

    async fn run_once(&self, command: &Cmd) -> RedisResult<Value> {
        let open = self.connection.lock().clone();
        let connection = match open {
            Some(connection) => connection,
            None => Arc::new(within(CONNECT_TIMEOUT, self.connector.without_probe()).await?),
        };
        let reply = within(CONNECT_TIMEOUT, connection.run(command)).await;
        let is_sound = reply.as_ref().err().is_none_or(is_forbidden);
        if !is_sound {
            connection.discard();
        }
        *self.connection.lock() = is_sound.then_some(connection);
        reply
    }
}

/// The names of the slot's entry and of its report.
fn keys_of(Slot(number): Slot) -> [String; 2] {
    [number.to_string(), format!("{number}r")]
}

fn is_forbidden(error: &RedisError) -> bool {
    error.code() == Some("NOPERM")
}
