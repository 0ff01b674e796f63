//! `--limit`, which keeps a long list from flooding a terminal or a job's log.

use std::num::ParseIntError;

use super::output::{counted, note};

/// The lines of a page, unless `--limit` says otherwise.
const LINES: usize = 50;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Page {
    /// How many lines to print: a number, or `all` [default: 50]
    #[arg(long, value_name = "N", value_parser = number_or_all)]
    limit: Option<usize>,
}

impl Page {
    /// A program would take a page for the whole list, so by default it gets every line.
    pub fn lines(&self, for_a_program: bool) -> usize {
        self.limit
            .unwrap_or(if for_a_program { usize::MAX } else { LINES })
    }
}

fn number_or_all(text: &str) -> Result<usize, ParseIntError> {
    match text {
        "all" => Ok(usize::MAX),
        number => number.parse(),
    }
}

/// Says so if the page is not all there is.
pub fn note_rest(shown: usize, total: usize, noun: &str) {
    if shown < total {
        note(format_args!(
            "Showing {shown} of {}; --limit all prints every one.",
            counted(total, noun)
        ));
    }
}
