//! Lines that are JSON objects. Only the fields that are needed are kept, and most are not copied.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::fields::{
    FORWARDED_FOR, FURTHER, Fields, HOST, METHOD, PEER, REQUEST_LINE, STATUS, TIME, UPSTREAM, URI,
};

/// Our name for each field, and then those in Istio's format and of nginx's variables.
const NAMES: [(usize, &[&str]); FURTHER] = [
    (
        TIME,
        &[
            "time",
            "timestamp",
            "@timestamp",
            "start_time",
            "time_iso8601",
            "time_local",
            "msec",
        ],
    ),
    (METHOD, &["method", "request_method"]),
    (HOST, &["host", "authority", "http_host"]),
    (URI, &["path", "uri", "request_uri"]),
    (REQUEST_LINE, &["request"]),
    (
        PEER,
        &["remote_address", "downstream_remote_address", "remote_addr"],
    ),
    (FORWARDED_FOR, &["x_forwarded_for", "http_x_forwarded_for"]),
    (STATUS, &["status", "response_code"]),
    (UPSTREAM, &["upstream_host"]),
];

/// For the name of each field that is needed, its places in [`Fields`].
pub struct JsonFields(HashMap<Vec<u8>, Vec<usize>>);

impl JsonFields {
    /// A further entry comes from the field of its own name, unless `renames` gives another.
    pub fn new(further: &[String], renames: &[(String, String)]) -> Self {
        let usual = NAMES
            .into_iter()
            .map(|(place, names)| (place, names.to_vec()));
        let further = (FURTHER..).zip(further.iter().map(|key| vec![key.as_str()]));
        let mut places = HashMap::<_, Vec<_>>::default();
        for (place, mut names) in usual.chain(further) {
            if let Some((_, field)) = renames.iter().rfind(|(key, _)| key == names[0]) {
                names = vec![field];
            }
            for name in names {
                places.entry(name.into()).or_default().push(place);
            }
        }
        Self(places)
    }

    pub fn read<'a>(&self, line: &'a str, fields: &mut Fields<'a>) -> serde_json::Result<()> {
        let mut json = serde_json::Deserializer::from_str(line);
        json.deserialize_map(Line(self, fields))?;
        json.end()
    }
}

struct Line<'a, 'de>(&'a JsonFields, &'a mut Fields<'de>);

impl<'de> Visitor<'de> for Line<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(JsonFields(places), fields) = self;
        while let Some(Text(name)) = map.next_key()? {
            let Some((&last, others)) = places.get(&*name).and_then(|places| places.split_last())
            else {
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            let Text(value) = map.next_value()?;
            others
                .iter()
                .for_each(|&place| fields.set(place, value.clone()));
            fields.set(last, value);
        }
        Ok(())
    }
}

/// A string, a number or a boolean as text. Anything else is empty.
#[derive(Default)]
struct Text<'a>(Cow<'a, [u8]>);

impl Text<'_> {
    fn of<E>(value: impl ToString) -> Result<Self, E> {
        Ok(Self(value.to_string().into_bytes().into()))
    }
}

impl<'de> Deserialize<'de> for Text<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Text<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self, E> {
        Ok(Self(text.as_bytes().into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        Self::of(text)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        Self::of(number)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self, E> {
        Self::of(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self, E> {
        Self::of(number)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self, E> {
        Self::of(value)
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| self)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(fields).map(|_| self)
    }
}
