//! Forward auth: a proxy describes a request in headers, and the status says whether to serve it.
//!
//! Proxies pass on the client's own headers and query too. So only the headers that the proxy sets
//! are read, and those that `--auth-entry` names.

mod path;

use std::net::IpAddr;

use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use ipnet::IpNet;

pub use self::path::BadPath;
use crate::engine::rules::{Entry, addresses};

static METHOD: HeaderName = HeaderName::from_static("x-forwarded-method");
static HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static URI: HeaderName = HeaderName::from_static("x-forwarded-uri");
static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static STATUS: HeaderName = HeaderName::from_static("rategate-status");

#[derive(Clone, Debug)]
pub struct AuthOptions {
    pub domain: String,
    /// Each further entry's key, and the header that has its value.
    pub entries: Vec<(String, HeaderName)>,
    /// How many addresses at the end of `X-Forwarded-For` are our own load balancers'.
    pub trusted_hops: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum BadRequest {
    #[error("the proxy must set the header {0}")]
    Missing(&'static str),
    #[error("X-Forwarded-For must end in the client's address")]
    NoAddress,
    /// We could count one value while the application reads the other.
    #[error("the header {0} may be given only once")]
    Repeated(HeaderName),
    #[error(transparent)]
    Path(#[from] BadPath),
}

impl AuthOptions {
    /// The keys of the entries that every request has, which `--auth-entry` cannot take.
    pub const KEYS: [&str; 5] = [
        "method",
        "host",
        "path",
        "remote_address",
        "masked_remote_address",
    ];

    pub(super) fn entries(&self, headers: &HeaderMap) -> Result<Vec<Entry>, BadRequest> {
        let uri = only(headers, &URI)?.ok_or(BadRequest::Missing("X-Forwarded-Uri"))?;
        let address = self.client_address(headers)?;
        let (method, host) = (only(headers, &METHOD)?, only(headers, &HOST)?);
        let values = request_values(method, host, Some(uri), Some(address))?;
        let mut entries = Vec::with_capacity(values.len() + self.entries.len());
        for (key, value) in Self::KEYS.into_iter().zip(values) {
            entries.extend(value.map(|value| Entry::new(key, value)));
        }
        for (key, header) in &self.entries {
            // Like Envoy, we take an empty header for an absent one.
            let value = only(headers, header)?.filter(|value| !value.is_empty());
            entries.extend(value.map(|value| Entry::new(key.as_str(), value)));
        }
        Ok(entries)
    }

    fn client_address(&self, headers: &HeaderMap) -> Result<IpAddr, BadRequest> {
        let lines = headers.get_all(&FOR).into_iter().map(HeaderValue::as_bytes);
        client_address(lines, self.trusted_hops).ok_or_else(|| match headers.contains_key(&FOR) {
            true => BadRequest::NoAddress,
            false => BadRequest::Missing("X-Forwarded-For"),
        })
    }
}

/// The values of [`AuthOptions::KEYS`], each in its one spelling.
pub fn request_values(
    method: Option<&[u8]>,
    authority: Option<&[u8]>,
    uri: Option<&[u8]>,
    address: Option<IpAddr>,
) -> Result<[Option<Vec<u8>>; 5], BadPath> {
    let spelled = |address: IpAddr| {
        let text = address.to_string();
        let network = match address {
            IpAddr::V4(_) => [&text, "/32"].concat(),
            IpAddr::V6(_) => IpNet::new_assert(address, 64).trunc().to_string(),
        };
        (text.into_bytes(), network.into_bytes())
    };
    let (address, network) = address.map(spelled).unzip();
    Ok([
        method.map(<[u8]>::to_ascii_uppercase),
        authority.map(host),
        uri.map(path::normalised).transpose()?,
        address,
        network,
    ])
}

/// The client among the lines of `X-Forwarded-For`, which end in the proxy's peer. A request that
/// lacks the trusted hops did not come through them, so as in Envoy its client is that peer.
pub fn client_address<'a>(
    lines: impl DoubleEndedIterator<Item = &'a [u8]>,
    trusted_hops: usize,
) -> Option<IpAddr> {
    let mut hops = lines
        .rev()
        .flat_map(|line| line.rsplit(|&byte| byte == b','));
    let peer = hops.next()?;
    let behind = trusted_hops
        .checked_sub(1)
        .and_then(|skipped| hops.nth(skipped));
    Some(
        behind
            .and_then(addresses)
            .or_else(|| addresses(peer))?
            .addr(),
    )
}

fn only<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Option<&'a [u8]>, BadRequest> {
    let mut values = headers.get_all(name).into_iter();
    match (values.next(), values.next()) {
        (first, None) => Ok(first.map(HeaderValue::as_bytes)),
        _ => Err(BadRequest::Repeated(name.clone())),
    }
}

/// `Shop.Example.:443` is `shop.example`.
fn host(value: &[u8]) -> Vec<u8> {
    let digits = value
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let name = value[..value.len() - digits]
        .strip_suffix(b":")
        .unwrap_or(value);
    name.strip_suffix(b".").unwrap_or(name).to_ascii_lowercase()
}

/// nginx's `auth_request` takes any refusal but 401 and 403 for a failure of ours, on which it may
/// let the request through. So each that a client can bring about becomes 403.
pub(super) fn for_nginx<B>(mut response: Response<B>) -> Response<B> {
    let status = response.status();
    if status.is_client_error() {
        response
            .headers_mut()
            .insert(&STATUS, status.as_u16().into());
        *response.status_mut() = StatusCode::FORBIDDEN;
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(trusted_hops: usize, lines: &[&'static str]) -> Result<String, BadRequest> {
        let options = AuthOptions {
            domain: "edge".into(),
            entries: Vec::new(),
            trusted_hops,
        };
        let headers = lines
            .iter()
            .map(|line| (FOR.clone(), HeaderValue::from_static(line)));
        Ok(options.client_address(&headers.collect())?.to_string())
    }

    #[test]
    fn the_address_is_counted_from_the_end_over_all_lines() {
        let lines = ["forged, 192.0.2.1", "[2001:DB8::1]:443 ,::ffff:192.0.2.3"];
        let expected = [
            "192.0.2.3",
            "2001:db8::1",
            "192.0.2.1",
            "192.0.2.3",
            "192.0.2.3",
        ];
        for (hops, expected) in expected.into_iter().enumerate() {
            assert_eq!(address(hops, &lines).unwrap(), expected);
        }
        assert_eq!(
            address(0, &["192.0.2.1, unknown"]),
            Err(BadRequest::NoAddress)
        );
        assert_eq!(address(0, &[]), Err(BadRequest::Missing("X-Forwarded-For")));
    }

    #[test]
    fn a_host_has_one_spelling() {
        for (sent, expected) in [
            ("Shop.Example.:443", "shop.example"),
            ("shop:", "shop"),
            ("web1", "web1"),
            ("[::1]:80", "[::1]"),
            ("[::1]", "[::1]"),
        ] {
            assert_eq!(host(sent.as_bytes()), expected.as_bytes());
        }
    }
}
