//! tonic's protobuf codec, set up for small messages and clear errors.

use std::marker::PhantomData;

use prost::Message;
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

/// tonic's default is 8 KiB each way for every call. Buffers grow as needed.
fn buffers() -> BufferSettings {
    BufferSettings::new(256, 32 * 1024)
}

#[derive(Default)]
pub(super) struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> tonic::codec::Codec for Codec<Sent, Received>
where
    Sent: Message + 'static,
    Received: Message + Default + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<Sent, Received: Message + Default> Decoder for Codec<Sent, Received> {
    type Item = Received;
    type Error = Status;

    /// tonic's own decoder answers INTERNAL, which would lay the fault on the server.
    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        let message = Received::decode(bytes).map(Some);
        message.map_err(|error| Status::invalid_argument(error.to_string()))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
