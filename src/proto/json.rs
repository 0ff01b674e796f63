//! `google.protobuf.Struct` to and from a JSON object.

use prost_reflect::{DynamicMessage, ReflectMessage};
use prost_types::Struct;
use serde_json::{Map, Value};

/// Every JSON object is a `Struct`, unless it nests deeper than protobuf allows.
pub fn to_struct(object: Value) -> Option<Struct> {
    let message = DynamicMessage::deserialize(Struct::default().descriptor(), object);
    message.ok()?.transcode_to().ok()
}

/// `None` if it holds what JSON cannot, such as NaN.
pub fn from_struct(message: &Struct) -> Option<Map<String, Value>> {
    match serde_json::to_value(message.transcode_to_dynamic()) {
        Ok(Value::Object(object)) => Some(object),
        _ => None,
    }
}
