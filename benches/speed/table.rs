//! Figures: medians as a Markdown table, and ratios against their targets.

use std::fmt::{self, Display, Formatter};

/// What one round measured. Latencies are in microseconds.
pub struct Round {
    pub per_second: f64,
    pub server_micros: Option<f64>,
    pub redis_micros: Option<f64>,
    pub redis_reads: Option<f64>,
    pub p50: f64,
    pub p99: f64,
    pub slowest: f64,
    /// Calls that would have missed Envoy's default timeout.
    pub late: f64,
    pub peak_megabytes: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Figure(&'static str, fn(&Round) -> Option<f64>);

pub const RATE: Figure = Figure("Calls/s", |round| Some(round.per_second));
pub const SERVER_CPU: Figure = Figure("Server µs/call", |round| round.server_micros);
pub const REDIS_CPU: Figure = Figure("Redis µs/call", |round| round.redis_micros);
pub const REDIS_READS: Figure = Figure("Redis reads/call", |round| round.redis_reads);
pub const P50: Figure = Figure("p50 µs", |round| Some(round.p50));
pub const P99: Figure = Figure("p99 µs", |round| Some(round.p99));
pub const MEMORY: Figure = Figure("Peak MB", |round| round.peak_megabytes);
const COLUMNS: [Figure; 7] = [RATE, SERVER_CPU, REDIS_CPU, REDIS_READS, P50, P99, MEMORY];

pub struct Row {
    pub name: String,
    /// `None` for a round that does not count.
    pub rounds: Vec<Option<Round>>,
}

impl Row {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            rounds: Vec::new(),
        }
    }

    fn values(&self, Figure(_, value): Figure) -> impl Iterator<Item = Option<f64>> {
        self.rounds
            .iter()
            .map(move |round| round.as_ref().and_then(value))
    }

    pub fn median(&self, figure: Figure) -> Option<f64> {
        median(self.values(figure).flatten())
    }

    /// Prints this row's figure over `base`'s.
    pub fn versus(&self, base: &Self, figure: Figure, target: Target) {
        let pairs = self.values(figure).zip(base.values(figure));
        let ratio = median(pairs.filter_map(|(ours, theirs)| Some(ours? / theirs?)));
        target.report(
            &format!("{}, {} ÷ {}", figure.0, self.name, base.name),
            ratio,
        );
    }
}

pub struct Table {
    pub rows: Vec<Row>,
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let names = self.rows.iter().map(|row| row.name.chars().count());
        let width = names.max().unwrap_or_default();
        write!(f, "| {:width$} |", "")?;
        for Figure(title, _) in COLUMNS {
            write!(f, " {title:>9} |")?;
        }
        let widths = COLUMNS.map(|Figure(title, _)| title.chars().count().max(9));
        write!(f, "\n|-{:-<width$}-|", "")?;
        for width in widths {
            write!(f, "-{:-<width$}:|", "")?;
        }
        for row in &self.rows {
            write!(f, "\n| {:width$} |", row.name)?;
            for (figure, width) in COLUMNS.into_iter().zip(widths) {
                let cell = row.median(figure).map(number).unwrap_or_default();
                write!(f, " {cell:>width$} |")?;
            }
        }
        writeln!(f)
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// The figure is only reported.
    None,
}

impl Target {
    pub fn report(self, what: &str, value: Option<f64>) {
        let Some(value) = value else {
            return println!("- {what}: not measured");
        };
        let verdict = |met| if met { "met" } else { "MISSED" };
        let target = match self {
            Self::AtLeast(bound) => format!(" (at least {bound}: {})", verdict(value >= bound)),
            Self::AtMost(bound) => format!(" (at most {bound}: {})", verdict(value <= bound)),
            Self::None => String::new(),
        };
        println!("- {what}: {}{target}", number(value));
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (low, high) = (values.len().checked_sub(1)? / 2, values.len() / 2);
    Some(values[low].midpoint(values[high]))
}

/// About three digits, as no figure here is steadier than that.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        ..0.1 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..10_000.0 => format!("{value:.0}"),
        _ => {
            let hundreds = (value / 100.0).round() as i64;
            format!("{},{}00", hundreds / 10, hundreds.abs() % 10)
        }
    }
}
