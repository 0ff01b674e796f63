//! Reads an access log's lines as requests: a time, and the entries that a proxy would have sent.

mod fields;
mod json;
mod text;

use std::io::{self, BufRead, BufReader, Read};

use flate2::read::MultiGzDecoder;
use jiff::Timestamp;

use self::fields::{BadLine, Fields};
use self::json::JsonFields;
use super::sandbox::CLOCK_SECONDS;
use crate::api::{AuthOptions, client_address, request_values};
use crate::engine::rules::Entry;
use crate::stats::printable;

/// Envoy takes 60 KiB of headers by default.
const MAX_LINE_BYTES: usize = 128 * 1024;
const BUFFER_BYTES: usize = 256 * 1024;
const SHOWN_BYTES: usize = 200;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub struct AccessLog<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    line: Vec<u8>,
    parser: Parser,
    pub counts: LineCounts,
}

#[derive(Default)]
pub struct LineCounts {
    pub lines: u64,
    /// Requests that a proxy refuses as malformed, and so asks no limit about.
    pub refused: u64,
    pub unreadable: u64,
    /// Its number, its fault and its start.
    pub first_unreadable: Option<String>,
}

/// Small and in one piece, since many wait to be put in order.
pub struct Request {
    pub time: Timestamp,
    /// For each entry: its key's number and its value's length, in four bytes each, and its value.
    packed: Box<[u8]>,
}

/// The entries to make: the five of forward auth, and then those from JSON fields.
pub struct Keys(Vec<String>);

struct Parser {
    json: JsonFields,
    trusted_hops: usize,
    /// For each key, whether a rule or a caller reads it. No other can change an answer.
    is_wanted: Vec<bool>,
    is_seen: Vec<bool>,
    /// Many lines in a row have the same time.
    last_time: (Vec<u8>, Option<Timestamp>),
    packed: Vec<u8>,
}

impl Keys {
    pub fn new(wanted: &[String]) -> Self {
        let further = wanted
            .iter()
            .map(String::as_str)
            .filter(|key| !AuthOptions::KEYS.contains(key));
        Self(
            AuthOptions::KEYS
                .into_iter()
                .chain(further)
                .map(str::to_owned)
                .collect(),
        )
    }
}

impl<'a> AccessLog<'a> {
    /// `renames` has keys, each with the JSON field that holds its value.
    pub fn open(
        mut input: impl Read + 'a,
        wanted: &[String],
        renames: &[(String, String)],
        trusted_hops: usize,
    ) -> io::Result<(Self, Keys)> {
        let mut start = Vec::new();
        input
            .by_ref()
            .take(GZIP_MAGIC.len() as u64)
            .read_to_end(&mut start)?;
        let is_gzipped = start == GZIP_MAGIC;
        let input = io::Cursor::new(start).chain(input);
        let input: Box<dyn Read> = match is_gzipped {
            true => Box::new(MultiGzDecoder::new(input)),
            false => Box::new(input),
        };
        let keys = Keys::new(wanted);
        let parser = Parser {
            json: JsonFields::new(&keys.0[AuthOptions::KEYS.len()..], renames),
            trusted_hops,
            is_wanted: keys.0.iter().map(|key| wanted.contains(key)).collect(),
            is_seen: vec![false; keys.0.len()],
            last_time: Default::default(),
            packed: Vec::new(),
        };
        let log = Self {
            input: BufReader::with_capacity(BUFFER_BYTES, input),
            line: Vec::new(),
            parser,
            counts: LineCounts::default(),
        };
        Ok((log, keys))
    }

    /// Reads one line, which may hold no request. `None` at the end.
    pub fn read_line(&mut self) -> io::Result<Option<Option<Request>>> {
        self.line.clear();
        let mut bounded = self.input.by_ref().take(MAX_LINE_BYTES as u64 + 1);
        if bounded.read_until(b'\n', &mut self.line)? == 0 {
            return Ok(None);
        }
        self.counts.lines += 1;
        let line = self
            .line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&self.line)
            .trim_ascii();
        let parsed = if self.line.len() > MAX_LINE_BYTES && !self.line.ends_with(b"\n") {
            self.input.skip_until(b'\n')?;
            Err(BadLine::TooLong)
        } else if line.is_empty() {
            return Ok(Some(None));
        } else if memchr::memchr(b'\r', line).is_some() {
            Err(BadLine::CarriageReturn)
        } else {
            self.parser.parse(line)
        };
        let counts = &mut self.counts;
        match parsed {
            Ok(Some(request)) => return Ok(Some(Some(request))),
            Ok(None) => counts.refused += 1,
            Err(fault) => {
                counts.unreadable += 1;
                counts.first_unreadable.get_or_insert_with(|| {
                    format!(
                        "line {}, {fault}: {}",
                        counts.lines,
                        printable(line, SHOWN_BYTES)
                    )
                });
            }
        }
        Ok(Some(None))
    }

    /// The wanted keys that some line has had.
    pub fn seen<'k>(&self, keys: &'k Keys) -> Vec<&'k str> {
        let keys = keys.0.iter().zip(&self.parser.is_seen);
        keys.filter(|(_, is_seen)| **is_seen)
            .map(|(key, _)| key.as_str())
            .collect()
    }
}

impl Parser {
    /// `None` for a request that was refused before any limit was asked.
    fn parse(&mut self, line: &[u8]) -> Result<Option<Request>, BadLine> {
        let json;
        let mut fields = Fields::default();
        match line.first() {
            Some(b'{') => {
                json = String::from_utf8_lossy(line);
                self.json.read(&json, &mut fields)?;
            }
            Some(b'[') => text::read_envoy(line, &mut fields).ok_or(BadLine::Format)?,
            _ => text::read_nginx(line, &mut fields).ok_or(BadLine::Format)?,
        }
        let time = self.time(fields.get(fields::TIME).ok_or(BadLine::NoTime)?)?;
        if fields.was_refused() {
            return Ok(None);
        }
        let (method, uri) = fields.method_and_uri();
        if uri.is_none() && fields.further().next().is_none() {
            return Err(BadLine::NoPath);
        }
        let hops = [fields.get(fields::FORWARDED_FOR), fields.get(fields::PEER)];
        let address = client_address(hops.into_iter().flatten(), self.trusted_hops);
        let method = method.filter(|_| self.is_wanted[0]);
        let host = fields.get(fields::HOST).filter(|_| self.is_wanted[1]);
        let Ok(values) = request_values(method, host, uri, address) else {
            return Ok(None);
        };

        self.packed.clear();
        let usual = values
            .iter()
            .enumerate()
            .filter_map(|(key, value)| Some((key, value.as_deref()?)));
        let further = fields
            .further()
            .map(|(key, value)| (values.len() + key, value));
        for (key, value) in usual.chain(further).filter(|&(key, _)| self.is_wanted[key]) {
            self.is_seen[key] = true;
            self.packed.extend((key as u32).to_ne_bytes());
            self.packed.extend((value.len() as u32).to_ne_bytes());
            self.packed.extend_from_slice(value);
        }
        let packed = self.packed.as_slice().into();
        Ok(Some(Request { time, packed }))
    }

    fn time(&mut self, text: &[u8]) -> Result<Timestamp, BadLine> {
        let (last_text, time) = &mut self.last_time;
        if last_text != text {
            text.clone_into(last_text);
            *time = str::from_utf8(text).ok().and_then(parse_time);
        }
        time.ok_or(BadLine::Time)
    }
}

/// RFC 3339, nginx's `$time_local`, or a count since 1970, whose size tells its unit.
fn parse_time(text: &str) -> Option<Timestamp> {
    let is_in_range = |time: &Timestamp| CLOCK_SECONDS.contains(&time.as_second());
    if let Ok(count) = text.parse::<f64>() {
        let in_unit =
            |micros: f64| Timestamp::from_microsecond((count * micros).round() as i64).ok();
        return [1e6, 1e3, 1.0, 1e-3]
            .into_iter()
            .filter_map(in_unit)
            .find(is_in_range);
    }
    let time = match text.as_bytes().get(2) {
        Some(b'/') => Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", text).ok(),
        _ => text.parse().ok(),
    };
    time.filter(is_in_range)
}

impl Request {
    /// About how many bytes it takes up.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.packed.len()
    }

    /// Puts its entries in the place of those in `entries`, whose memory is used again.
    pub fn unpack(&self, keys: &Keys, entries: &mut Vec<Entry>) {
        let (mut rest, mut count) = (&*self.packed, 0);
        while let Some((key, after)) = rest.split_first_chunk()
            && let Some((length, after)) = after.split_first_chunk()
        {
            let (key, value) = (
                keys.0[u32::from_ne_bytes(*key) as usize].as_bytes(),
                &after[..u32::from_ne_bytes(*length) as usize],
            );
            match entries.get_mut(count) {
                Some(entry) => {
                    key.clone_into(&mut entry.key);
                    value.clone_into(&mut entry.value);
                }
                None => entries.push(Entry::new(key, value)),
            }
            (rest, count) = (&after[value.len()..], count + 1);
        }
        entries.truncate(count);
    }
}

#[cfg(test)]
mod tests;
