//! The flags of `rules set` that set and unset a rule's fields, built from their description.

use std::convert::Infallible;
use std::slice;

use clap::builder::{BoolValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Command};
use jiff::Timestamp;
use serde_json::{Map, Value};

use crate::engine::bucket::Period;
use crate::engine::rules::{FIELDS, Field, FieldKind, Presence, Term, Test, find_keyword};

/// The fields that the command line names, in their JSON form. One that is unset is null.
pub struct FieldFlags(pub Map<String, Value>);

/// A rule's name and domain are arguments of their own.
fn editable_fields() -> impl Iterator<Item = &'static Field> {
    FIELDS.iter().filter(|field| !field.is_key())
}

/// Whether its flag takes no value, as with `--unlimited`.
fn is_switch(field: &Field) -> bool {
    field.kind == FieldKind::Bool && field.presence == Presence::Defaulted
}

impl clap::Args for FieldFlags {
    fn augment_args(command: Command) -> Command {
        let optional = editable_fields().filter(|field| field.presence == Presence::Optional);
        let unset = Arg::new("unset")
            .long("unset")
            .help("Return a field to its default; may be repeated")
            .value_name("FIELD")
            .action(ArgAction::Append)
            .value_delimiter(',')
            .value_parser(Vec::from_iter(optional.map(|field| field.name)));
        command.args(editable_fields().map(flag)).arg(unset)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for FieldFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let unset = matches.get_many::<String>("unset").into_iter().flatten();
        let unset = unset.map(|name| (name.clone(), Value::Null));
        let given = editable_fields().filter_map(|f| Some((f.name.to_owned(), value(f, matches)?)));
        // A field that is both unset and given gets the value.
        Ok(Self(unset.chain(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

/// A flag's text is parsed to a JSON value, so that a bad one is reported under the flag's name.
fn flag(field: &'static Field) -> Arg {
    let long = field.name.replace('_', "-");
    let arg = Arg::new(field.name)
        .long(&long)
        .value_name(field.value_name)
        .help(field.help);
    let text = |text: &str| Ok::<_, Infallible>(Value::from(text));
    match field.kind {
        FieldKind::Text => arg.value_parser(text),
        FieldKind::Count => arg.value_parser(clap::value_parser!(u64).map(Value::from)),
        FieldKind::Period => arg.value_parser(checked_as::<Period>),
        FieldKind::Time => arg.value_parser(checked_as::<Timestamp>),
        FieldKind::Choice { words, .. } => arg
            .help(format!("{}: {}", field.help, words.join(", ")))
            .value_parser(move |text: &str| {
                find_keyword(text, words).map(|at| Value::from(words[at]))
            }),
        FieldKind::Bool if is_switch(field) => Arg::new(field.name)
            .long(long)
            .help(field.help)
            .action(ArgAction::SetTrue),
        FieldKind::Bool => arg
            .num_args(0..=1)
            .default_missing_value("true")
            .value_parser(BoolValueParser::new().map(Value::from)),
        FieldKind::List => {
            let list = arg.action(ArgAction::Append).num_args(1..);
            let list = list.help(format!(
                "{}. May be repeated, and replaces the whole list",
                field.help
            ));
            match field.name {
                // A term's regular expression may hold a comma.
                "match" => list.value_parser(one_term),
                _ => list.value_parser(comma_separated),
            }
        }
    }
}

fn value(field: &Field, matches: &ArgMatches) -> Option<Value> {
    if is_switch(field) {
        return matches.get_flag(field.name).then_some(Value::Bool(true));
    }
    let given = matches.get_many::<Value>(field.name)?;
    let items = given.flat_map(|value| {
        value
            .as_array()
            .map_or(slice::from_ref(value), Vec::as_slice)
    });
    let mut values: Vec<Value> = items.cloned().collect();
    match field.kind {
        // An empty list must be spelt out, so that an unset shell variable cannot make one.
        FieldKind::List if values == ["[]"] => Some(Value::Array(Vec::new())),
        FieldKind::List => Some(values.into()),
        _ => values.pop(),
    }
}

fn checked_as<T: std::str::FromStr>(text: &str) -> Result<Value, T::Err> {
    text.parse::<T>().map(|_| text.into())
}

/// Splits at commas, but not at those of `network(address, 24)`.
fn comma_separated(text: &str) -> Result<Value, Infallible> {
    let mut in_parentheses = false;
    let items = text.split(|character| {
        in_parentheses = character == '(' || in_parentheses && character != ')';
        character == ',' && !in_parentheses
    });
    Ok(items.collect())
}

/// A list written as in YAML or SQL would otherwise be one term, which never matches, and a term
/// that the shell has split would be several.
fn one_term(text: &str) -> Result<Value, &'static str> {
    if matches!(text, "in" | "not" | "like" | "!=" | "!~") {
        return Err(
            "put quotes around a term that has spaces, as in --match 'plan in [pro, team]'",
        );
    }
    let before_regex = text.split('~').next().unwrap_or_default();
    // The service says what is wrong with a term that does not parse.
    let has_list = || {
        let is_list = |term: Term| matches!(term.test, Test::OneOf(_));
        text.contains('[') && text.parse().map_or(true, is_list)
    };
    if text != "[]" && (text.starts_with(['[', '{']) || before_regex.contains(',') && !has_list()) {
        return Err(
            "give each term on its own, as in --match route=orders --match key; for a value with a comma, write key~a,b",
        );
    }
    Ok(text.into())
}
