//! What is asked. Requests are encoded once; a call only writes its key's digits into a copy.

use std::sync::Arc;
use std::time::Duration;

use prost::Message;

use super::gubernator;
use crate::support::{call, request};

/// Stands for the key in a request's text.
pub const KEY: &str = "########";

#[derive(Clone, Copy, Hash)]
pub enum Api {
    Grpc { path: &'static str },
    JsonOverHttp2 { path: &'static str },
    Http1,
}

#[derive(Clone, Copy)]
pub enum Order {
    /// Each key in turn.
    Sequential,
    Uniform,
    /// Close to Zipf's law: each tenfold range of keys gets the same share of the calls.
    Skewed,
}

#[derive(Hash)]
pub struct Work {
    pub(super) api: Api,
    pub keys: u32,
    /// A key always uses the same one, so there are as many buckets as keys.
    templates: Vec<Template>,
    /// If set, calls alternate between two templates, and the first is this many keys ahead.
    lead: Option<u32>,
}

#[derive(Hash)]
struct Template {
    bytes: Vec<u8>,
    key_offsets: Vec<usize>,
}

impl Work {
    /// Calls of Envoy's API with these descriptors, written as for [`request`].
    pub fn envoy(domain: &str, descriptors: &[String], keys: u32) -> Arc<Self> {
        Self::envoy_varied(domain, [descriptors.to_vec()], keys)
    }

    /// The same, with the keys dealt among several lists of descriptors.
    pub fn envoy_varied(
        domain: &str,
        variants: impl IntoIterator<Item = Vec<String>>,
        keys: u32,
    ) -> Arc<Self> {
        let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let requests = variants.into_iter().map(|descriptors| {
            let descriptors: Vec<_> = descriptors.iter().map(String::as_str).collect();
            grpc_body(&request(domain, &descriptors))
        });
        Self::new(Api::Grpc { path }, requests, keys)
    }

    /// A check and a settlement in turn, of a descriptor that names its hold. Keys go in order, and
    /// each is settled `lead` keys after it was checked.
    pub fn held(domain: &str, descriptor: &str, keys: u32, lead: u32) -> Arc<Self> {
        let variants = [
            descriptor.to_owned(),
            format!("{descriptor},rategate.settle=true"),
        ];
        let mut work = Self::envoy_varied(domain, variants.map(|one| vec![one]), keys);
        Arc::get_mut(&mut work).expect("it is new").lead = Some(lead);
        work
    }

    /// Gubernator's calls, each under these limits: a key, and its calls in a period.
    pub fn gubernator(domain: &str, limits: &[(String, u64, Duration)], keys: u32) -> Arc<Self> {
        let limits = limits.iter().map(|(key, limit, period)| gubernator::Limit {
            name: domain.into(),
            unique_key: key.clone(),
            hits: 1,
            limit: *limit,
            duration_millis: period.as_millis() as u64,
        });
        let request = gubernator::Request {
            limits: limits.collect(),
        };
        Self::new(
            Api::Grpc {
                path: gubernator::PATH,
            },
            [grpc_body(&request)],
            keys,
        )
    }

    pub fn route_key(route: &str, keys: u32) -> Arc<Self> {
        let path = "/rategate.v1.RateLimiter/ShouldRateLimit";
        Self::new(Api::Grpc { path }, [grpc_body(&call(route, KEY))], keys)
    }

    pub fn usage(route: &str, keys: u32) -> Arc<Self> {
        // The two requests have the same numbers for the route and the key.
        let path = "/rategate.v1.RateLimiter/GetUsage";
        Self::new(Api::Grpc { path }, [grpc_body(&call(route, KEY))], keys)
    }

    pub fn json_over_http2(route: &str, keys: u32) -> Arc<Self> {
        let api = Api::JsonOverHttp2 { path: "/v1/check" };
        Self::new(api, [json_body(route).into()], keys)
    }

    pub fn json_over_http1(route: &str, keys: u32) -> Arc<Self> {
        let body = json_body(route);
        let request = format!(
            "POST /v1/check HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        );
        Self::new(Api::Http1, [request.into()], keys)
    }

    /// What a proxy sends for a browser's request, with the key in the header `x-user`.
    pub fn forward_auth(keys: u32) -> Arc<Self> {
        let request = format!(
            "GET /v1/auth HTTP/1.1\r\nhost: bench\r\nuser-agent: Mozilla/5.0 (X11; Linux x86_64)\r\naccept: */*\r\n\
             x-forwarded-for: 203.0.113.7\r\nx-forwarded-host: shop.example\r\nx-forwarded-method: GET\r\n\
             x-forwarded-proto: https\r\nx-forwarded-uri: /api/orders?page=2\r\nx-user: {KEY}\r\n\r\n"
        );
        Self::new(Api::Http1, [request.into()], keys)
    }

    /// A plain request for a proxy, with the key in the header `x-user-id`.
    pub fn http_get(keys: u32) -> Arc<Self> {
        let request = format!("GET / HTTP/1.1\r\nhost: bench\r\nx-user-id: {KEY}\r\n\r\n");
        Self::new(Api::Http1, [request.into()], keys)
    }

    fn new(api: Api, requests: impl IntoIterator<Item = Vec<u8>>, keys: u32) -> Arc<Self> {
        let templates = requests.into_iter().map(Template::new).collect();
        Arc::new(Self {
            api,
            keys,
            templates,
            lead: None,
        })
    }

    /// Replaces `out` with the request of call number `call`.
    pub(super) fn write(
        &self,
        order: Order,
        call: u64,
        random: &mut fastrand::Rng,
        out: &mut Vec<u8>,
    ) {
        let mut key = match order {
            Order::Sequential => call as u32 % self.keys,
            Order::Uniform => random.u32(..self.keys),
            Order::Skewed => f64::from(self.keys + 1).powf(random.f64()) as u32 - 1,
        };
        let mut variant = key as usize % self.templates.len();
        if let Some(lead) = self.lead {
            variant = call as usize % 2;
            key = ((call / 2) as u32 + if variant == 0 { lead } else { 0 }) % self.keys;
        }
        let template = &self.templates[variant];
        let mut digits = [0; KEY.len()];
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (key % 10) as u8;
            key /= 10;
        }
        out.clone_from(&template.bytes);
        for &offset in &template.key_offsets {
            out[offset..][..KEY.len()].copy_from_slice(&digits);
        }
    }
}

impl Template {
    fn new(bytes: Vec<u8>) -> Self {
        let is_key = |offset: &usize| bytes[*offset..].starts_with(KEY.as_bytes());
        let key_offsets = (0..bytes.len()).filter(is_key).collect();
        Self { bytes, key_offsets }
    }
}

fn json_body(route: &str) -> String {
    serde_json::json!({"route": route, "key": KEY}).to_string()
}

/// A message behind gRPC's prefix: not compressed, and so many bytes long.
fn grpc_body(message: &impl Message) -> Vec<u8> {
    let length = (message.encoded_len() as u32).to_be_bytes();
    [&[0][..], &length, &message.encode_to_vec()].concat()
}
