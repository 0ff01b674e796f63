//! What answers hold besides the decision.

use clap::Args;

use super::values::ParseError;
use crate::api::{EnvoyOptions, HeaderNames, HeaderSet, Headers};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Answers", about = None, long_about = None)]
pub struct AnswerSettings {
    /// The headers in route/key answers
    #[arg(long, env = "RATEGATE_HEADERS", value_name = "SET")]
    #[arg(default_value = "spring", ignore_case = true)]
    pub headers: HeaderSet,

    /// The headers in answers to Envoy, which can write its own
    #[arg(long, env = "RATEGATE_ENVOY_HEADERS", value_name = "SET")]
    #[arg(default_value = "none", ignore_case = true)]
    pub envoy_headers: HeaderSet,

    /// The name of the header for the tokens left
    #[arg(long, env = "RATEGATE_REMAINING_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Remaining", value_parser = header_name)]
    pub remaining_header: String,

    /// The name of the header for the tokens added a second
    #[arg(long, env = "RATEGATE_REPLENISH_RATE_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Replenish-Rate", value_parser = header_name)]
    pub replenish_rate_header: String,

    /// The name of the header for the burst
    #[arg(long, env = "RATEGATE_BURST_CAPACITY_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Burst-Capacity", value_parser = header_name)]
    pub burst_capacity_header: String,

    /// The name of the header for the call's cost
    #[arg(long, env = "RATEGATE_REQUESTED_TOKENS_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Requested-Tokens", value_parser = header_name)]
    pub requested_tokens_header: String,

    /// The names of the three headers of the set `plain`
    #[arg(
        long,
        env = "RATEGATE_PLAIN_HEADERS",
        value_name = "LIMIT,REMAINING,RESET"
    )]
    #[arg(default_value = "RateLimit-Limit,RateLimit-Remaining,RateLimit-Reset", value_parser = three_names)]
    pub plain_headers: [String; 3],

    /// Have Envoy add the set `plain`, under these names, to the request that it passes on
    #[arg(long, env = "RATEGATE_ENVOY_REQUEST_HEADERS")]
    #[arg(value_name = "LIMIT,REMAINING,RESET", value_parser = three_names)]
    pub envoy_request_headers: Option<[String; 3]>,

    /// Add headers for each unit of time, such as RateLimit-Remaining-Hours, to answers to Envoy
    #[arg(long, env = "RATEGATE_ENVOY_UNIT_HEADERS")]
    pub envoy_unit_headers: bool,

    /// Echo each call of Envoy's, and its limits' metadata, in the answer's dynamic metadata
    #[arg(long, env = "RATEGATE_ENVOY_METADATA")]
    pub envoy_metadata: bool,

    /// Tell Envoy to allow every request, while counting as usual
    #[arg(long, env = "RATEGATE_ENVOY_SHADOW_MODE")]
    pub envoy_shadow_mode: bool,

    /// The share of a bucket past which a call counts as near the limit, in metrics and events
    #[arg(long, env = "RATEGATE_NEAR_LIMIT_RATIO", value_name = "SHARE")]
    #[arg(default_value = "0.8", value_parser = share)]
    pub near_limit_ratio: f64,
}

impl AnswerSettings {
    pub fn for_backends(&self) -> Headers {
        self.headers(self.headers)
    }

    pub fn for_envoy(&self, names_rules: bool) -> EnvoyOptions {
        let named = |names| {
            let mut headers = self.headers(HeaderSet::Plain);
            headers.names.plain = names;
            headers
        };
        EnvoyOptions {
            headers: self.headers(self.envoy_headers),
            request_headers: self.envoy_request_headers.clone().map(named),
            unit_headers: self.envoy_unit_headers,
            shadow_mode: self.envoy_shadow_mode,
            metadata: self.envoy_metadata,
            names_rules,
        }
    }

    fn headers(&self, set: HeaderSet) -> Headers {
        let names = HeaderNames {
            remaining: self.remaining_header.clone(),
            replenish_rate: self.replenish_rate_header.clone(),
            burst_capacity: self.burst_capacity_header.clone(),
            requested_tokens: self.requested_tokens_header.clone(),
            plain: self.plain_headers.clone(),
        };
        Headers { set, names }
    }
}

fn header_name(text: &str) -> Result<String, ParseError> {
    hyper::header::HeaderName::try_from(text)?;
    Ok(text.to_owned())
}

fn three_names(text: &str) -> Result<[String; 3], ParseError> {
    let names = text.split(',').map(|name| header_name(name.trim()));
    let names: Vec<_> = names.collect::<Result<_, _>>()?;
    Ok(names
        .try_into()
        .map_err(|_| "write three names, with commas between them")?)
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text
        .trim()
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("write a number from 0 to 1")
}
