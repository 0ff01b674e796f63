//! Generates the gRPC code from `proto/`, with no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_types::FileDescriptorSet;
use prost_types::field_descriptor_proto::Type;

const SERVED: [&str; 2] = [
    "envoy/service/ratelimit/v3/rls.proto",
    "rategate/v1/rategate.proto",
];

const XDS: [&str; 2] = [
    "envoy/service/discovery/v3/ads.proto",
    "ratelimit/config/ratelimit/v3/config.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    // `sqlx::migrate!` embeds this folder, but cannot ask for a rebuild when it grows.
    println!("cargo:rerun-if-changed=migrations");

    let mut files = protox::compile(SERVED, ["proto"])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("descriptors.bin"), files.encode_to_vec())?;

    read_entries_as_bytes(&mut files);
    tonic_prost_build::configure()
        .btree_map(".rategate")
        .compile_fds(files)?;
    tonic_prost_build::configure().compile_fds(protox::compile(XDS, ["proto"])?)?;
    Ok(())
}

/// Envoy forwards invalid UTF-8, and refusing it would let that request through unlimited.
/// Reflection keeps showing `string`, so that `grpcurl` takes plain text.
fn read_entries_as_bytes(files: &mut FileDescriptorSet) {
    let messages = files.file.iter_mut().flat_map(|f| &mut f.message_type);
    let fields = messages
        .filter(|message| message.name() == "RateLimitDescriptor")
        .flat_map(|descriptor| &mut descriptor.nested_type)
        .filter(|nested| nested.name() == "Entry")
        .flat_map(|entry| &mut entry.field);
    for field in fields {
        field.set_type(Type::Bytes);
    }
}
