//! `rategate events`.

use std::io;

use anyhow::Result;
use hyper::Method;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::client::{Request, ToService};
use super::explain::Call;
use super::output::{note, say, seconds, table};
use crate::admin::{EventSearch, EventView, FoundEvents, in_utc};
use crate::server::parse_duration;
use crate::stats::events::HIDDEN;

/// Show when a caller was limited, and by which rule; it needs --events postgres
#[derive(clap::Args)]
#[command(mut_arg("words", |words| words.required(false)))]
#[command(after_help = "\
With no call it shows all events of the domain.

Examples:
  rategate events orders alice --since 2h
  rategate events --domain edge user=alice --since '2027-01-07 14:00' --until '2027-01-07 14:10'")]
pub struct Events {
    #[command(flatten)]
    call: Call,
    /// From this long ago, such as 2h, or from this time, in UTC unless it has an offset
    #[arg(long, value_name = "TIME", value_parser = past_time)]
    since: Option<Timestamp>,
    /// Up to this long ago, or to this time
    #[arg(long, value_name = "TIME", value_parser = past_time)]
    until: Option<Timestamp>,
    /// How many to show, the newest first [default: 50]
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    #[command(flatten)]
    to: ToService,
}

impl Events {
    pub async fn run(self) -> Result<()> {
        let search = EventSearch {
            call: self.call.question()?,
            since: self.since,
            until: self.until,
            limit: self.limit,
        };
        let request = Request::new(Method::POST, "events", &[]).body(&search)?;
        let domain = search.call.domain.unwrap_or_default();
        let client = self.to.connect()?;
        client.show(request, |found| print(found, &domain)).await?;
        Ok(())
    }
}

fn print(found: &FoundEvents, domain: &str) -> io::Result<()> {
    if found.events.is_empty() {
        return say(format_args!(
            "No such events in the domain {domain}. Only replicas with --events postgres record them."
        ));
    }
    let titles = ["FROM", "FOR", "KIND", "COUNT", "RULE", "USED", "CALLER"];
    table(titles, found.events.iter().map(row))?;
    if found.more {
        note("There are older ones: see --until and --limit.");
    }
    Ok(())
}

fn row(event: &EventView) -> [String; 7] {
    let used = match (event.used, event.capacity) {
        (_, Some(0)) => "blocked".to_owned(),
        (Some(used), Some(capacity)) => format!("{used} of {capacity}"),
        _ => "-".to_owned(),
    };
    let caller = match &event.caller[..] {
        [] => "(all callers)".to_owned(),
        // A hidden key says nothing, but what its row added does.
        values if values.iter().any(|value| value.ends_with(HIDDEN)) => event.entries.join(" "),
        values => values.join(" "),
    };
    [
        in_utc(event.first_at),
        seconds(event.last_at.duration_since(event.first_at).as_secs_f64()),
        event.kind.clone(),
        event.count.to_string(),
        event.rule.clone(),
        used + if event.degraded {
            " (without Redis)"
        } else {
            ""
        },
        caller,
    ]
}

fn past_time(text: &str) -> Result<Timestamp, &'static str> {
    let ago = || {
        Timestamp::now()
            .checked_sub(parse_duration(text).ok()?)
            .ok()
    };
    let in_utc = || {
        Offset::UTC
            .to_timestamp(text.parse::<DateTime>().ok()?)
            .ok()
    };
    let time = text.parse().ok().or_else(in_utc).or_else(ago);
    time.ok_or("write how long ago, such as 2h, or a time, such as '2027-01-07 14:03' in UTC")
}
