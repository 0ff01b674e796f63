//! The records of CSV text, each known by where it starts.

use std::io::Cursor;

use csv::{Position, Reader, ReaderBuilder, StringRecord};

/// Bytes from the start of the text.
pub type Offset = usize;

/// It never quotes a cell, which may hold an API key.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

impl Fault {
    pub(super) fn at(text: &[u8], offset: Offset, message: impl ToString) -> Self {
        Self {
            line: line_at(text, offset),
            message: message.to_string(),
        }
    }
}

/// The crate's own count is one short after a CRLF, and does not count a lone CR.
pub(super) fn line_at(text: &[u8], offset: Offset) -> usize {
    let ends = memchr::memchr2_iter(b'\r', b'\n', &text[..offset.min(text.len())]);
    1 + ends.filter(|&at| !text[at..].starts_with(b"\r\n")).count()
}

pub(super) struct Records<'a> {
    text: &'a str,
    reader: Reader<Cursor<&'a str>>,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, separator: u8) -> Self {
        let reader = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            // Each seek fills the buffer anew.
            .buffer_capacity(512)
            .from_reader(Cursor::new(text));
        Self { text, reader }
    }

    pub fn position(&self) -> Offset {
        self.reader.position().byte() as Offset
    }

    pub fn starting_at(mut self, offset: Offset) -> Self {
        self.seek(offset);
        self
    }

    pub fn seek(&mut self, offset: Offset) {
        let position = Position::new().set_byte(offset as u64).clone();
        // Text in memory can be read at any offset.
        let _ = self.reader.seek(position);
    }

    /// Reads the next record that is not blank.
    pub fn read(&mut self, record: &mut StringRecord) -> Option<Offset> {
        loop {
            let rest = self.text.get(self.position()..)?;
            let offset = self.text.len() - rest.trim_start_matches(['\r', '\n']).len();
            // The text is UTF-8 and rows may be of any length, so the crate finds no errors.
            if !self.reader.read_record(record).ok()? {
                return None;
            }
            if filled(record) > 0 {
                return Some(offset);
            }
        }
    }
}

pub(super) fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !cell.trim().is_empty()).count()
}

pub(super) fn is_comment(record: &StringRecord) -> bool {
    record
        .get(0)
        .is_some_and(|cell| cell.trim_start().starts_with('#'))
}
