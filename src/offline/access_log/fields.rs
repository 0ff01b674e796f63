//! What a line says, whatever its format.

use std::borrow::Cow;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

pub const TIME: usize = 0;
pub const METHOD: usize = 1;
pub const HOST: usize = 2;
pub const URI: usize = 3;
/// The method, the URI and the protocol.
pub const REQUEST_LINE: usize = 4;
pub const PEER: usize = 5;
pub const FORWARDED_FOR: usize = 6;
pub const STATUS: usize = 7;
pub const UPSTREAM: usize = 8;
/// The place of the first further entry.
pub const FURTHER: usize = 9;

#[derive(Debug, thiserror::Error)]
pub enum BadLine {
    #[error("which is not in Envoy's or nginx's default format, nor a JSON object")]
    Format,
    #[error("which is not valid JSON ({0})")]
    Json(#[from] serde_json::Error),
    #[error("which is longer than 128 KiB")]
    TooLong,
    #[error("which has a carriage return that no line feed follows")]
    CarriageReturn,
    #[error("which has no time (name its field with --field time=NAME)")]
    NoTime,
    #[error(
        "whose time is not like 2027-01-08T14:03:00Z, with a zone and a year from 2000 to 2199"
    )]
    Time,
    #[error("which has no path (name its field with --field path=NAME)")]
    NoPath,
}

#[derive(Default)]
pub struct Fields<'a> {
    usual: [Option<Cow<'a, [u8]>>; FURTHER],
    further: SmallVec<(usize, Cow<'a, [u8]>), 4>,
}

impl<'a> Fields<'a> {
    /// Of two values for one place, the first that says anything stays.
    pub fn set(&mut self, place: usize, value: impl Into<Cow<'a, [u8]>>) {
        let value = value.into();
        match place.checked_sub(FURTHER) {
            None if self.get(place).is_none() => self.usual[place] = Some(value),
            Some(key) if is_stated(&value) && self.further().all(|(other, _)| other != key) => {
                self.further.push((key, value));
            }
            _ => {}
        }
    }

    pub fn get(&self, place: usize) -> Option<&[u8]> {
        self.usual[place]
            .as_deref()
            .filter(|value| is_stated(value))
    }

    /// Each further entry's number and value.
    pub fn further(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.further.iter().map(|(key, value)| (*key, &**value))
    }

    /// Whether the proxy answered 400 itself, before it asked about limits. Envoy then logs no
    /// upstream host. nginx's log does not tell, but `deploy/nginx` refuses each path that has `..`.
    pub fn was_refused(&self) -> bool {
        let goes_up = |uri: &[u8]| {
            let path = uri.split(|&byte| byte == b'?').next().unwrap_or(uri);
            let mut segments = path.split(|byte| b"/\\;".contains(byte));
            segments.any(|segment| percent_decode(segment).eq(*b".."))
        };
        self.get(STATUS) == Some(b"400")
            && match self.usual[UPSTREAM] {
                Some(_) => self.get(UPSTREAM).is_none(),
                None => self.method_and_uri().1.is_some_and(goes_up),
            }
    }

    pub fn method_and_uri(&self) -> (Option<&[u8]>, Option<&[u8]>) {
        let line = self.usual[REQUEST_LINE].as_deref();
        let mut words = line
            .unwrap_or_default()
            .split(|&byte| byte == b' ')
            .filter(|word| !word.is_empty());
        // A request line without a URI has an empty one, which is then refused.
        let (method, uri) = (words.next(), line.map(|_| words.next().unwrap_or_default()));
        (
            self.get(METHOD).or(method),
            self.get(URI).or(uri).map(without_origin),
        )
    }
}

/// Logs write `-` or nothing for a value that is absent.
fn is_stated(value: &[u8]) -> bool {
    !matches!(value, b"" | b"-")
}

/// A client may ask for `http://shop/login`, which a proxy serves as `/login`.
fn without_origin(uri: &[u8]) -> &[u8] {
    let Some(rest) = uri
        .strip_prefix(b"http://")
        .or(uri.strip_prefix(b"https://"))
    else {
        return uri;
    };
    let path = memchr::memchr2(b'/', b'?', rest).map(|at| &rest[at..]);
    path.filter(|path| path.starts_with(b"/")).unwrap_or(b"/")
}
