//! A batch of calls as one run of the script in `script/`: its arguments, and its reply.

use std::cell::LazyCell;
use std::sync::LazyLock;

use foldhash::{HashMap, HashMapExt};
use redis::{Cmd, ErrorKind, RedisError, RedisResult, Script, Value};
use rmp::encode::{ByteBuf, write_array_len, write_bool, write_sint, write_uint};

use super::key::KeyWriter;
use crate::engine::bucket::{
    Action, Algorithm, Bucket, Charge, Layout, Leased, Micros, Outcome, Role, Usage, Windows,
    settle,
};
use crate::store::interface::Access;

const SOURCE: &str = concat!(
    include_str!("script/arguments.lua"),
    include_str!("script/algorithms.lua"),
    include_str!("script/state.lua"),
    include_str!("script/holds.lua"),
    include_str!("script/charge.lua"),
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

pub(super) struct Batch<'a> {
    calls: Vec<&'a [Charge]>,
    /// For each charge of each call, the places of its ids among the keys.
    slots: Vec<usize>,
    routing_key: Option<&'a [u8]>,
    keys: Vec<u8>,
    key_length: usize,
    argument: Vec<u8>,
}

/// What came of a batch.
pub(super) struct Settled {
    /// One list for each call.
    pub outcomes: Vec<Vec<Outcome>>,
    /// Why Redis stored nothing. Each call was then tried alone, on the buckets as they stand.
    pub refusal: Option<RedisError>,
}

impl<'a> Batch<'a> {
    /// If `now` is given, as in tests, the script uses it in place of Redis's clock.
    /// `expected_now` says what that clock will show, to within one window of any calendar.
    pub fn new(
        calls: Vec<&'a [Charge]>,
        prefix: &str,
        routing_key: Option<&'a [u8]>,
        access: Access,
        now: Option<Micros>,
        expected_now: impl Fn() -> Micros,
    ) -> Self {
        let count = calls.iter().map(|charges| charges.len()).sum();
        let mut writer = KeyWriter::new(prefix);
        let mut keys = Vec::with_capacity(count * writer.key_length());
        let mut slots = Vec::with_capacity(count);
        let (mut slot_of, mut number_of) = (HashMap::with_capacity(count), HashMap::new());
        let (mut kinds, mut steps) = (ByteBuf::new(), ByteBuf::with_capacity(4 * count));
        let (mut current_kind, mut step_count) = (None, 0);
        let mut calendars = Calendars::default();

        for charges in &calls {
            for (place, charge) in (1..).zip(*charges) {
                let kind = charge_fields(charge, place == charges.len(), &mut calendars);
                if current_kind.replace(kind) != Some(kind) {
                    // Lua counts from 1.
                    let next = number_of.len() as i64 + 1;
                    let number = *number_of.entry(kind).or_insert_with(|| {
                        let Ok(_) = write_array_len(&mut kinds, kind.len() as u32);
                        kind.iter().for_each(|&n| write_number(&mut kinds, n));
                        next
                    });
                    let Ok(_) = write_sint(&mut steps, -number);
                    step_count += 1;
                }
                for id in charge.ids() {
                    let next = slot_of.len();
                    let slot = *slot_of.entry(id).or_insert_with(|| {
                        keys.extend_from_slice(writer.key(id));
                        next
                    });
                    slots.push(slot);
                    write_number(&mut steps, slot as u64 + 1);
                    step_count += 1;
                }
            }
        }

        let mut argument =
            ByteBuf::with_capacity(32 + kinds.as_slice().len() + steps.as_slice().len());
        write_number(&mut argument, now.unwrap_or(0));
        let Ok(()) = write_bool(&mut argument, access == Access::Write);
        write_number(&mut argument, routing_key.is_some().into());
        for (length, items) in [(number_of.len(), kinds), (step_count, steps)] {
            let Ok(_) = write_array_len(&mut argument, length as u32);
            argument.as_mut_vec().extend_from_slice(items.as_slice());
        }
        calendars.write(&mut argument, expected_now);
        Self {
            calls,
            slots,
            routing_key,
            keys,
            key_length: writer.key_length(),
            argument: argument.into_vec(),
        }
    }

    /// With `send_source`, the command works on a Redis that has not seen the script, and loads it.
    pub fn command(&self, send_source: bool) -> Cmd {
        let keys = self.keys.chunks_exact(self.key_length);
        let size = self.keys.len() + self.argument.len() + self.key_length + 64;
        let mut command = Cmd::with_capacity(keys.len() + 5, size);
        match send_source {
            true => command.arg("EVAL").arg(SOURCE),
            false => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        };
        command.arg(keys.len() + usize::from(self.routing_key.is_some()));
        for key in self.routing_key.into_iter().chain(keys) {
            command.arg(key);
        }
        command.arg(&self.argument);
        command
    }

    /// The time on Redis's clock, if the script did nothing because a calendar did not cover it.
    pub fn unexpected_time(reply: &Value) -> Option<Micros> {
        let Value::BulkString(bytes) = reply else {
            return None;
        };
        let bytes = &mut bytes.as_slice();
        read_time(bytes).filter(|_| bytes.is_empty())
    }

    pub fn into_calls(self) -> Vec<&'a [Charge]> {
        self.calls
    }

    /// Works out each call's outcomes. The script returns only the buckets as it found them, and
    /// the same arithmetic is repeated on those here, which keeps that work off Redis.
    pub fn replay(&self, reply: &Value) -> RedisResult<Settled> {
        let (now, mut buckets, refusal) = read_reply(reply, self.keys.len() / self.key_length)
            .ok_or((
                ErrorKind::UnexpectedReturnType,
                "the script's reply is not what it should return",
            ))?;
        let mut slots = self.slots.as_slice();
        let outcomes = self.calls.iter().map(|charges| {
            let own;
            let holds = charges
                .iter()
                .filter(|charge| charge.hold.is_some())
                .count();
            (own, slots) = slots.split_at(charges.len() + holds);
            match refusal {
                None => settle(charges, own, &mut buckets, now),
                Some(_) => try_without_storing(charges, own, &buckets, now),
            }
        });
        let outcomes = outcomes.collect();
        Ok(Settled { outcomes, refusal })
    }
}

fn try_without_storing(
    charges: &[Charge],
    slots: &[usize],
    found: &[Bucket],
    now: Micros,
) -> Vec<Outcome> {
    let mut outcomes = settle(charges, slots, &mut found.to_vec(), now);
    let mut slots = slots.iter();
    for (outcome, charge) in outcomes.iter_mut().zip(charges) {
        if let Some(&slot) = slots.nth(charge.hold.is_some().into()) {
            let mut bucket = found[slot].clone();
            bucket.advance(&charge.limit, now);
            (outcome.usage, outcome.undo) = (bucket.usage, None);
        }
    }
    outcomes
}

/// The distinct calendars of a batch, each with its number. Lua counts from 1.
#[derive(Default)]
struct Calendars(HashMap<Windows, u64>);

impl Calendars {
    fn number(&mut self, windows: Windows) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(windows).or_insert(next)
    }

    fn write(self, argument: &mut ByteBuf, expected_now: impl Fn() -> Micros) {
        let (mut calendars, now) = (Vec::from_iter(self.0), LazyCell::new(expected_now));
        calendars.sort_unstable_by_key(|&(_, number)| number);
        let Ok(_) = write_array_len(argument, calendars.len() as u32);
        for (windows, _) in calendars {
            let starts = windows.starts_around(*now);
            let Ok(_) = write_array_len(argument, starts.len() as u32);
            starts
                .iter()
                .for_each(|&start| write_number(argument, start));
        }
    }
}

/// What the script needs to know of a charge, apart from its bucket. Most charges of a batch have
/// the same fields, so each distinct set is sent only once.
fn charge_fields(charge: &Charge, ends_call: bool, calendars: &mut Calendars) -> [u64; 16] {
    let limit = &charge.limit;
    let (algorithm, (tokens, span)) = match limit.algorithm() {
        Algorithm::TokenBucket => (1, limit.lowest_terms()),
        Algorithm::FixedWindow => (2, (0, limit.windows().mean_length())),
        Algorithm::SlidingWindow => (3, (0, limit.windows().mean_length())),
        Algorithm::Concurrency => (4, (0, limit.period().micros())),
    };
    let (phase, calendar) = match limit
        .algorithm()
        .is_window()
        .then(|| limit.windows().layout())
    {
        None => (0, 0),
        Some(Layout::Even { phase }) => (phase, 0),
        Some(Layout::Calendar) => (0, calendars.number(limit.windows())),
    };
    let (action, time, amount) = match charge.action {
        Action::Take if charge.max_wait > 0 => (0, 0, limit.most_owed()),
        Action::Take => (0, 0, 0),
        Action::Overdraw => (1, 0, 0),
        Action::Refund => (2, 0, 0),
        Action::GiveBack { lapses_at } => (3, lapses_at, 0),
        Action::Inherit => (4, 0, 0),
        Action::Record => (5, 0, 0),
        Action::Lease { length } => (6, length, 0),
        Action::Release { ends_at, spent } => (7, ends_at, spent),
        Action::Reset => (8, 0, 0),
        Action::Settle { replaces: true } => (9, 0, limit.most_owed()),
        Action::Settle { replaces: false } => (10, 0, 0),
        Action::Cancel => (11, 0, limit.most_owed()),
        Action::Grant { revokes: false } => (12, 0, 0),
        Action::Grant { revokes: true } => (13, 0, 0),
    };
    let role = match charge.role {
        Role::Enforce => 0,
        Role::Quota => 1,
        Role::Shadow => 2,
    };
    [
        algorithm,
        tokens,
        span,
        phase,
        limit.capacity(),
        limit.ceiling(),
        charge.cost,
        action,
        role,
        time,
        amount,
        charge.hold.map_or(0, |hold| hold.lifetime(limit)),
        charge.max_wait.into(),
        charge.lockout.into(),
        calendar,
        ends_call.into(),
    ]
}

fn write_number(buffer: &mut ByteBuf, number: u64) {
    let Ok(_) = write_uint(buffer, number);
}

fn read_time(bytes: &mut &[u8]) -> Option<Micros> {
    rmp::decode::read_int(bytes)
        .ok()
        .filter(|&now| now < 1 << 53)
}

fn read_reply(reply: &Value, count: usize) -> Option<(Micros, Vec<Bucket>, Option<RedisError>)> {
    let Value::BulkString(bytes) = reply else {
        return None;
    };
    let bytes = &mut bytes.as_slice();
    let now = read_time(bytes)?;
    if rmp::decode::read_array_len(bytes).ok()? as usize != count {
        return None;
    }
    let mut buckets = vec![Bucket::default(); count];
    for bucket in &mut buckets {
        // A bucket that is not stored is `false`, which is one byte and no string.
        if let Ok(length) = rmp::decode::read_str_len(bytes) {
            *bucket = read_value(bytes.split_off(..length as usize)?)?;
        }
    }
    let refusal = rmp::decode::read_str_len(bytes).ok().map(|_| {
        let as_reply = [b"-", *bytes, b"\r\n"].concat();
        let error = redis::parse_redis_value(&as_reply).and_then(Value::extract_error);
        error
            .err()
            .unwrap_or((ErrorKind::Extension, "Redis refuses to write").into())
    });
    Some((now, buckets, refusal))
}

/// A bucket as the script stores it, in big-endian numbers: its usage in a short or a long form,
/// and after the long form its lockout, whether it owes, its grant and its leases, if it has any of those.
fn read_value(mut value: &[u8]) -> Option<Bucket> {
    let length = value.len();
    let mut number = |width: usize| {
        let bytes = value.split_off(..width)?.iter();
        let number = bytes.fold(0, |number, &byte| number << 8 | u64::from(byte));
        // Within this bound the arithmetic cannot overflow.
        (number < 1 << 53).then_some(number)
    };
    let [at, used, carry] = if length == 12 { [7, 3, 2] } else { [7, 6, 6] }.map(&mut number);
    let mut bucket = Bucket::from(Usage {
        at: at?,
        used: used?,
        carry: carry?,
        owes: false,
    });
    if let Some(for_leases) = length.checked_sub(33) {
        (bucket.locked_until, bucket.usage.owes) = (number(7)?, number(1)? > 0);
        bucket.granted = number(6)?;
        for _ in 0..for_leases / 13 {
            let (ends_at, tokens) = (number(7)?, number(6)?);
            bucket.leased.push(Leased { ends_at, tokens });
        }
    }
    (bucket.leased_tokens() <= bucket.usage.used).then_some(bucket)
}
