//! Finds a call's `grpc-timeout` in its compressed headers (RFC 7541), without decoding the others.
//!
//! A block of headers can add entries to a table that later blocks refer to. So those additions are
//! also picked out, for h2 to be given even if the call is shed.

use std::collections::VecDeque;

use super::deadline::{Micros, grpc_timeout};

const STATIC_ENTRIES: usize = 61;
/// The table has 4,096 bytes, and an entry takes 32 or more. Entries are numbered from the newest, so
/// keeping some that the client has dropped does no harm.
const MAX_ENTRIES: usize = 128;
const NAME: &[u8] = b"grpc-timeout";
const NAME_IN_HUFFMAN: &[u8] = b"\x9a\xca\xc8\xb2\x4d\x49\x4f\x6a\x7f";
/// The characters that a timeout can have, each with its Huffman code after a leading 1 bit.
const CODES: [(u8, u8); 16] = [
    (b'0', 0b10_0000),
    (b'1', 0b10_0001),
    (b'2', 0b10_0010),
    (b'3', 0b101_1001),
    (b'4', 0b101_1010),
    (b'5', 0b101_1011),
    (b'6', 0b101_1100),
    (b'7', 0b101_1101),
    (b'8', 0b101_1110),
    (b'9', 0b101_1111),
    (b'm', 0b110_1001),
    (b'n', 0b110_1010),
    (b'u', 0b110_1101),
    (b'H', 0b1110_0011),
    (b'M', 0b1110_1000),
    (b'S', 0b1110_1110),
];

/// One per connection. It must be shown every block, in order.
#[derive(Default)]
pub(super) struct Scanner {
    /// Newest first.
    table: VecDeque<Header>,
    /// The latest block's additions to the table, as they were written.
    pub additions: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Header {
    Timeout(Option<Micros>),
    Other,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Block {
    pub timeout: Option<Micros>,
    /// It changes the table's size, which only the start of a block can do.
    pub resizes_table: bool,
}

struct Text<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl Scanner {
    /// `None` if the block is malformed.
    pub fn scan(&mut self, mut rest: &[u8]) -> Option<Block> {
        let (mut block, mut timeout) = (Block::default(), None);
        self.additions.clear();
        while let field @ [first, ..] = rest {
            let header = match first {
                0x80.. => self.entry(integer(&mut rest, 7)?)?,
                0x40.. => {
                    let header = self.literal(&mut rest, 6)?;
                    self.additions.extend(&field[..field.len() - rest.len()]);
                    self.table.truncate(MAX_ENTRIES - 1);
                    self.table.push_front(header);
                    header
                }
                0x20.. => {
                    integer(&mut rest, 5)?;
                    block.resizes_table = true;
                    Header::Other
                }
                _ => self.literal(&mut rest, 4)?,
            };
            if let Header::Timeout(stated) = header {
                timeout.get_or_insert(stated);
            }
        }
        block.timeout = timeout.flatten();
        Some(block)
    }

    fn entry(&self, index: usize) -> Option<Header> {
        match index {
            0..=STATIC_ENTRIES => Some(Header::Other),
            _ => self.table.get(index - STATIC_ENTRIES - 1).copied(),
        }
    }

    fn literal(&self, rest: &mut &[u8], prefix_bits: u32) -> Option<Header> {
        let is_timeout = match integer(rest, prefix_bits)? {
            0 => text(rest).map(|name| {
                name.bytes
                    == if name.is_huffman {
                        NAME_IN_HUFFMAN
                    } else {
                        NAME
                    }
            })?,
            index => matches!(self.entry(index)?, Header::Timeout(_)),
        };
        let value = text(rest)?;
        Some(match is_timeout {
            true if value.is_huffman => Header::Timeout(huffman_timeout(value.bytes)),
            true => Header::Timeout(timeout(value.bytes)),
            false => Header::Other,
        })
    }
}

/// A number that starts in the low bits of a byte and, if it fills them, goes on seven bits a byte.
fn integer(rest: &mut &[u8], prefix_bits: u32) -> Option<usize> {
    let full = (1 << prefix_bits) - 1;
    let mut number = usize::from(*rest.split_off_first()?) & full;
    if number < full {
        return Some(number);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *rest.split_off_first()?;
        number += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

fn text<'a>(rest: &mut &'a [u8]) -> Option<Text<'a>> {
    let is_huffman = *rest.first()? >= 0x80;
    let length = integer(rest, 7)?;
    let bytes = rest.split_off(..length)?;
    Some(Text { bytes, is_huffman })
}

fn timeout(text: &[u8]) -> Option<Micros> {
    grpc_timeout(text)?.as_micros().try_into().ok()
}

fn huffman_timeout(bytes: &[u8]) -> Option<Micros> {
    let (mut text, mut code) = (smallvec::SmallVec::<u8, 16>::new(), 1_u8);
    for bit in bytes
        .iter()
        .flat_map(|byte| (0..8).rev().map(move |at| byte >> at & 1))
    {
        // A code that outgrows a byte is of some other character.
        code = code.checked_mul(2)? + bit;
        if let Some(&(character, _)) = CODES.iter().find(|(_, known)| *known == code) {
            text.push(character);
            code = 1;
        }
    }
    // What is left over must be padding, which is all ones.
    timeout(&text).filter(|_| code.leading_zeros() == code.count_zeros())
}
