//! As much of HTTP/2's framing (RFC 9113) as it takes to drop a call.

pub(super) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const WINDOW_UPDATE: u8 = 8;

pub(super) const END_STREAM: u8 = 0x01;
pub(super) const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

pub(super) const REFUSED_STREAM: u32 = 7;

const HEAD_BYTES: usize = 9;
/// The protocol's default, which we do not raise.
pub(super) const MAX_FRAME_BYTES: usize = HEAD_BYTES + 16 * 1024;

pub(super) struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame that `bytes` start with, if it is all there.
    pub fn first_in(bytes: &'a [u8]) -> Option<Self> {
        let (&[a, b, c, kind, flags, stream @ ..], rest) =
            bytes.split_first_chunk::<HEAD_BYTES>()?;
        Some(Self {
            kind,
            flags,
            stream: u32::from_be_bytes(stream) & 0x7fff_ffff,
            payload: rest.get(..u32::from_be_bytes([0, a, b, c]) as usize)?,
        })
    }

    pub fn length(&self) -> usize {
        HEAD_BYTES + self.payload.len()
    }

    /// The compressed headers of a HEADERS frame, unless they go on in another frame.
    pub fn header_block(&self) -> Option<&'a [u8]> {
        let mut block = (self.flags & END_HEADERS != 0).then_some(self.payload)?;
        if self.flags & PADDED != 0 {
            let padding = usize::from(*block.split_off_first()?);
            block = &block[..block.len().checked_sub(padding)?];
        }
        block.get(if self.flags & PRIORITY != 0 { 5 } else { 0 }..)
    }
}

pub(super) fn write_frame(to: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    let [_, a, b, c] = (payload.len() as u32).to_be_bytes();
    to.extend([a, b, c, kind, flags]);
    to.extend(stream.to_be_bytes());
    to.extend(payload);
}
