//! Reads IP addresses, however they are spelled.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

/// Room for the longest address with a zone and a port.
const MAX_ADDRESS_BYTES: usize = 128;

/// Reads an address, or a masked one such as Envoy's `masked_remote_address`. Brackets, a zone, a
/// port and outer spaces are ignored, and an IPv4-mapped address counts as IPv4.
pub fn addresses(value: &[u8]) -> Option<IpNet> {
    let value = Some(value.trim_ascii()).filter(|value| value.len() <= MAX_ADDRESS_BYTES)?;
    let text = str::from_utf8(value).ok()?;
    range(text).or_else(|| range(host(text)?))
}

/// Reads a bare address or a CIDR, as a rule states one. A rule cannot test a port, so it must not
/// seem to.
pub(in crate::engine) fn range(text: &str) -> Option<IpNet> {
    let net = match text.parse::<IpAddr>() {
        Ok(address) => address.into(),
        Err(_) => text.parse::<IpNet>().ok()?.trunc(),
    };
    match net.addr().to_canonical() {
        IpAddr::V4(v4) if net.addr().is_ipv6() => {
            let length = net.prefix_len().checked_sub(96)?;
            Ipv4Net::new(v4, length).ok().map(IpNet::V4)
        }
        _ => Some(net),
    }
}

/// Whether the text has the shape of an address or a range, be it a valid one or not.
pub fn looks_like_address(text: &str) -> bool {
    let has_only = |radix| {
        text.chars()
            .all(|c| c.is_digit(radix) || ".:/*- ".contains(c))
    };
    (text.matches('.').count() >= 3 && has_only(10)) || (text.contains("::") && has_only(16))
}

/// The text without its port, brackets and zone.
fn host(text: &str) -> Option<&str> {
    let host = match text.rsplit_once(':') {
        // Without brackets or dots, the last group belongs to an IPv6 address.
        Some((host, port)) if host.contains([']', '.']) && port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?,
        None => host,
    };
    host.split('%').next()
}
