//! How a rule's fields are described. The description itself is in `spec.rs`.
//!
//! Diffs, `rules set`, the OpenAPI schema and the console's form loop over `FIELDS` and match on a
//! field's [`FieldKind`]. YAML, JSON, Postgres rows and the history follow the serde form.

use jiff::Timestamp;
use serde::Serialize;

use crate::engine::bucket::{LeaseLength, Period};

/// One field of a rule.
#[derive(Debug, Serialize)]
pub struct Field {
    /// In YAML and JSON, and of the column. The flag is the same with `-` for `_`.
    pub name: &'static str,
    #[serde(flatten)]
    pub kind: FieldKind,
    pub presence: Presence,
    pub help: &'static str,
    /// What stands for the value in `--help`, such as `N`.
    pub value_name: &'static str,
    /// Whether an override that leaves the field out takes its root's value.
    pub inherited: bool,
    /// Whether the field means nothing without a `rate`, so that an override which sets only a
    /// `cost` must not have it.
    pub needs_rate: bool,
    pub form: FormInput,
}

impl Field {
    /// Whether it identifies the rule, so that no edit can change it.
    pub fn is_key(&self) -> bool {
        matches!(self.name, "domain" | "name")
    }
}

/// What a field's values look like.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum FieldKind {
    Text,
    /// Of texts.
    List,
    /// A whole number from 0 up.
    Count,
    Bool,
    Period,
    /// The moment at which something ends.
    Time,
    /// One of a few words. `type_name` names the enum in the OpenAPI schema.
    Choice {
        type_name: &'static str,
        words: &'static [&'static str],
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Required,
    /// Leaving it out is the same as stating its default, as with `unlimited: false`.
    Defaulted,
    /// It may be null, which differs from every value.
    Optional,
}

/// The field's input in the console's form.
#[derive(Debug, Serialize)]
pub struct FormInput {
    pub section: Section,
    /// Within the section, lowest first.
    pub position: u8,
    pub label: &'static str,
    pub placeholder: &'static str,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    /// Which rule it is, and which calls it takes.
    Identity,
    Limit,
    /// Folded away under "More fields".
    More,
}

impl Section {
    pub(super) const fn input(
        self,
        position: u8,
        label: &'static str,
        placeholder: &'static str,
    ) -> FormInput {
        FormInput {
            section: self,
            position,
            label,
            placeholder,
        }
    }
}

/// A type that a field's value can have. A type that serde writes as a string can be `FieldKind::Text`.
pub(super) trait FieldValue {
    const KIND: FieldKind;
}

impl FieldValue for String {
    const KIND: FieldKind = FieldKind::Text;
}

impl FieldValue for Vec<String> {
    const KIND: FieldKind = FieldKind::List;
}

impl FieldValue for u64 {
    const KIND: FieldKind = FieldKind::Count;
}

impl FieldValue for bool {
    const KIND: FieldKind = FieldKind::Bool;
}

impl FieldValue for Period {
    const KIND: FieldKind = FieldKind::Period;
}

impl FieldValue for LeaseLength {
    const KIND: FieldKind = FieldKind::Text;
}

impl FieldValue for Timestamp {
    const KIND: FieldKind = FieldKind::Time;
}

impl<T: FieldValue> FieldValue for Option<T> {
    const KIND: FieldKind = T::KIND;
}

/// A type that a field can be declared with, which says when the field is left out.
pub(super) trait FieldType: FieldValue {
    const PRESENCE: Presence = Presence::Required;

    /// Such a field is not serialized, so adding a field changes no existing rule's version.
    fn is_left_out(&self) -> bool {
        false
    }
}

impl FieldType for String {}

impl FieldType for Vec<String> {}

impl FieldType for bool {
    const PRESENCE: Presence = Presence::Defaulted;

    fn is_left_out(&self) -> bool {
        !self
    }
}

impl<T: FieldValue> FieldType for Option<T> {
    const PRESENCE: Presence = Presence::Optional;

    fn is_left_out(&self) -> bool {
        self.is_none()
    }
}

/// Declares `RuleSpec`, `FIELDS` and `Inherited` from one list, so that none can lack a field.
macro_rules! rule_fields {
    ($(
        $(#[$serde:meta])*
        $field:ident $(as $renamed:literal)?: $type:ty {
            help: $help:literal,
            value_name: $value_name:literal,
            inherited: $inherited:literal,
            needs_rate: $needs_rate:literal,
            form: $form:expr,
        }
    )+) => {
        /// A rule as people write it. A field that is left out takes its default or, in an
        /// override, may take the value of the rule at the root.
        #[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct RuleSpec {
            $(
                #[doc = $help]
                $(#[$serde])*
                $(#[serde(rename = $renamed)])?
                #[serde(skip_serializing_if = "FieldType::is_left_out")]
                pub $field: $type,
            )+
        }

        /// Every field of [`RuleSpec`], in the order in which they are written out.
        pub const FIELDS: &[Field] = &[$(
            Field {
                // The name after `as` if there is one, and otherwise the Rust name.
                name: [$($renamed,)? stringify!($field)][0],
                kind: <$type as FieldValue>::KIND,
                presence: <$type as FieldType>::PRESENCE,
                help: $help,
                value_name: $value_name,
                inherited: $inherited,
                needs_rate: $needs_rate,
                form: $form,
            },
        )+];

        /// A rule's fields, with its root's values in place of those that it inherits.
        pub struct Inherited<'a> {
            $(pub $field: &'a $type,)+
        }

        impl RuleSpec {
            /// `root` is the rule at the root of the chain of overrides, or else the rule itself.
            pub fn under<'a>(&'a self, root: &'a Self) -> Inherited<'a> {
                Inherited {$(
                    $field: match $inherited && self.$field.is_left_out() {
                        true => &root.$field,
                        false => &self.$field,
                    },
                )+}
            }

            /// The fields that the rule does not leave out.
            pub(super) fn stated_fields(&self) -> impl Iterator<Item = &'static Field> {
                let fields = FIELDS.iter().zip([$(self.$field.is_left_out()),+]);
                fields.filter_map(|(field, is_left_out)| (!is_left_out).then_some(field))
            }
        }
    };
}

pub(super) use rule_fields;
