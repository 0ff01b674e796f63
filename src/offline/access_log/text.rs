//! The default formats of Envoy and nginx.

use std::borrow::Cow;

use memchr::{memchr, memrchr};

use super::fields::{FORWARDED_FOR, Fields, HOST, PEER, REQUEST_LINE, STATUS, TIME, UPSTREAM};

/// `[TIME] "GET /a HTTP/1.1" 200 - 0 5 3 2 "FORWARDED FOR" "AGENT" "ID" "HOST" "UPSTREAM"`
///
/// Envoy escapes nothing, so a URI or an agent may hold quotes. The host is found from the end.
pub fn read_envoy<'a>(line: &'a [u8], fields: &mut Fields<'a>) -> Option<()> {
    let (time, rest) = split(line.strip_prefix(b"[")?, b']')?;
    let request = rest.strip_prefix(b" \"")?;
    let (_, rest) = split(split(request, b' ')?.1, b' ')?;
    let (_, rest) = split(rest, b'"')?;
    fields.set(TIME, time);
    fields.set(REQUEST_LINE, &request[..request.len() - rest.len() - 1]);

    // Istio's default has more fields here, and one in quotes among the first six.
    let mut words = rest.strip_prefix(b" ")?.splitn(7, |&byte| byte == b' ');
    fields.set(STATUS, words.next()?);
    let (forwarded_for, rest) = quoted(words.nth(5)?)?;
    let (rest, upstream) = last_quoted(rest)?;
    let (rest, host) = last_quoted(rest)?;
    // In a line that was cut short, the last two are other fields.
    last_quoted(last_quoted(rest)?.0)?;
    fields.set(FORWARDED_FOR, forwarded_for);
    fields.set(HOST, host);
    fields.set(UPSTREAM, upstream);
    Some(())
}

/// `PEER - USER [TIME] "GET /a HTTP/1.1" 200 5 "REFERER" "AGENT"`, to which the `nginx.conf` of
/// nginx's own packages adds `"FORWARDED FOR"`.
pub fn read_nginx<'a>(line: &'a [u8], fields: &mut Fields<'a>) -> Option<()> {
    let (before, rest) = split(line, b'"')?;
    let (peer, before) = split(before, b' ')?;
    // Whatever stands before the address, such as a virtual host, would be taken for it.
    before.starts_with(b"- ").then_some(())?;
    let time = before[memrchr(b'[', before)? + 1..].strip_suffix(b"] ")?;
    let (request, rest) = split(rest, b'"')?;
    fields.set(PEER, peer);
    fields.set(STATUS, rest.get(1..4)?);
    fields.set(TIME, time);
    fields.set(REQUEST_LINE, unescaped(request));
    if let Some((forwarded_for, _)) = quoted(rest).and_then(|(_, rest)| quoted(quoted(rest)?.1)) {
        fields.set(FORWARDED_FOR, forwarded_for);
    }
    Some(())
}

fn split(text: &[u8], at: u8) -> Option<(&[u8], &[u8])> {
    memchr(at, text).map(|at| (&text[..at], &text[at + 1..]))
}

/// The first text in quotes, and what follows it.
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    split(split(text, b'"')?.1, b'"')
}

/// What comes before the last text in quotes, and that text.
fn last_quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = &text[..memrchr(b'"', text)?];
    memrchr(b'"', text).map(|at| (&text[..at], &text[at + 1..]))
}

/// nginx writes a quote, a backslash and each byte outside printable ASCII as `\xHH`.
fn unescaped(mut text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\\', text).is_none() {
        return text.into();
    }
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(&first) = text.first() {
        let (digits, mut byte) = (
            text.strip_prefix(b"\\x").and_then(|rest| rest.get(..2)),
            [0],
        );
        let is_escape =
            digits.is_some_and(|digits| hex::decode_to_slice(digits, &mut byte).is_ok());
        bytes.push(if is_escape { byte[0] } else { first });
        text = &text[if is_escape { 4 } else { 1 }..];
    }
    bytes.into()
}
