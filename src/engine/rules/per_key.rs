//! One item of a rule's `per`: an entry's key, a template's `{name}`, or a function of either.

use std::borrow::Cow;

use ipnet::IpNet;

use super::address::addresses;
use super::template::{STEPS_A_PATH_BYTE, Template};
use super::{Term, Test};

/// What `network` makes of every value that is no address, so that inventing one gains no bucket.
const NO_ADDRESS: &[u8] = b"(no address)";
/// For reading an address and writing its network, or for allocating a value.
const STEPS_A_FUNCTION: usize = 300;
/// For three look-ups in Unicode's tables of case.
const STEPS_A_UNICODE_BYTE: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PerKey {
    /// One spelling for each meaning. It goes into the buckets' names, so it must never change.
    name: Box<str>,
    /// `None` if `name` is an entry's key, whose value counts as it is.
    derived: Option<Box<Derived>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Derived {
    key: Box<str>,
    /// The entry's key, or the placeholder in braces.
    argument: Box<str>,
    /// The template, and the placeholder's place in it.
    segment: Option<(Template, usize)>,
    function: Option<Function>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Lower,
    /// With the lengths of the prefixes.
    Network {
        v4: u8,
        v6: u8,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PerError {
    #[error("it takes entry keys, a template's {{name}}, lower(key) or network(key)")]
    NoKey,
    #[error("there is no function {0:?}; there are `lower` and `network`")]
    UnknownFunction(String),
    #[error("it does not end in `)`; put quotes around an item that holds a comma")]
    OpenFunction,
    #[error("`lower` takes one key")]
    LowerArguments,
    #[error(
        "`network` takes a key, then prefix lengths of up to 32 for IPv4 and 128 for IPv6, \
         as in network(address, 24, 48)"
    )]
    NetworkArguments,
    #[error("no `like` term of the rule has that placeholder")]
    UnknownPlaceholder,
}

impl PerKey {
    pub(super) fn of_entry(key: &str) -> Self {
        let name = key.into();
        Self {
            name,
            derived: None,
        }
    }

    /// A name means the placeholder of the first of `terms` that has it, and otherwise an entry.
    pub fn parse<'a>(
        text: &str,
        terms: impl IntoIterator<Item = &'a Term>,
    ) -> Result<Self, PerError> {
        let (function, argument) = split_function(text.trim())?;
        if argument.is_empty() || argument.contains(['=', '~']) {
            return Err(PerError::NoKey);
        }
        let in_braces = argument.strip_circumfix('{', '}');
        let placeholder = in_braces.unwrap_or(argument);
        let found = terms.into_iter().find_map(|term| {
            let template = term.template()?;
            let place = template.place_of(placeholder)?;
            Some((term.key(), (template.clone(), place)))
        });
        let (key, argument, segment) = match found {
            Some((key, segment)) => (key, format!("{{{placeholder}}}"), Some(segment)),
            None if in_braces.is_some() => return Err(PerError::UnknownPlaceholder),
            None if function.is_none() => return Ok(Self::of_entry(argument)),
            None => (argument, argument.to_owned(), None),
        };
        let name = match function {
            None => argument.clone(),
            Some(Function::Lower) => format!("lower({argument})"),
            Some(Function::Network { v4, v6 }) => format!("network({argument}, {v4}, {v6})"),
        };
        let derived = Derived {
            key: key.into(),
            argument: argument.into(),
            segment,
            function,
        };
        Ok(Self {
            name: name.into(),
            derived: Some(derived.into()),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The key of the entries that it reads.
    pub fn key(&self) -> &str {
        self.derived.as_ref().map_or(&self.name, |it| &it.key)
    }

    /// The name without its function.
    pub fn argument(&self) -> &str {
        self.derived.as_ref().map_or(&self.name, |it| &it.argument)
    }

    pub fn function(&self) -> Option<Function> {
        self.derived.as_ref()?.function
    }

    fn segment(&self) -> Option<&(Template, usize)> {
        self.derived.as_ref()?.segment.as_ref()
    }

    /// What an entry's value counts as. `None` if it does not fit the template.
    #[inline]
    pub(super) fn value_of<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        match &self.derived {
            None => Some(value.into()),
            Some(derived) => derived.value_of(value),
        }
    }

    /// The most steps that `value_of` takes.
    pub(super) fn most_steps(&self, value: &[u8]) -> usize {
        let Some(derived) = &self.derived else {
            return 0;
        };
        let is_segment = derived.segment.is_some();
        let steps_a_byte = match derived.function {
            // An escape in a path can stand for any character.
            Some(Function::Lower) if is_segment || !value.is_ascii() => STEPS_A_UNICODE_BYTE,
            _ => 1,
        };
        let for_segment = usize::from(is_segment) * 2 * STEPS_A_PATH_BYTE;
        STEPS_A_FUNCTION + (steps_a_byte + for_segment) * value.len()
    }

    /// Whether `counted`, which `value_of` gave, stands for many callers' values.
    pub(super) fn is_catch_all(&self, counted: &[u8]) -> bool {
        matches!(self.function(), Some(Function::Network { .. })) && counted == NO_ADDRESS
    }

    /// A term that takes the values which count as this one does, if a term can say that.
    pub(super) fn term_for(&self, value: &[u8]) -> Option<Term> {
        let (counted, text) = (self.value_of(value)?, String::from_utf8_lossy(value));
        let test = match (self.segment(), self.function()) {
            (None, None) => return Some(Term::exact(self.key(), &text)),
            (Some((template, place)), None) => {
                Test::Template(template.with_literal(*place, &counted))
            }
            (None, Some(Function::Network { .. })) => Test::Within(addresses(&counted)?),
            (None, Some(Function::Lower)) => {
                let flags = if text.is_ascii() { "i" } else { "iu" };
                let literal = regex_syntax::escape(&text.trim().to_ascii_lowercase());
                let term = format!(r"{}~(?{flags})\s*{literal}\s*", self.key());
                return term.parse().ok();
            }
            (Some(_), Some(_)) => return None,
        };
        Some(Term::new(self.key(), test))
    }

    /// Whether `term` gives one answer for all the calls that share a bucket under `per`.
    /// `key=Ann` does under `key`, but not under `lower(key)`, where `ann` has the same bucket.
    pub(super) fn settles(per: &[Self], term: &Term) -> bool {
        let mut on_key = per.iter().filter(|item| item.key() == term.key());
        let all_on_key = on_key.clone();
        on_key.any(|item| match (item.segment(), item.function(), &term.test) {
            (None, None, _) | (_, _, Test::Present) => true,
            (None, Some(Function::Network { v4, v6 }), test) => {
                test.choices().iter().all(|choice| match choice {
                    Test::Within(IpNet::V4(range)) => range.prefix_len() <= v4,
                    Test::Within(IpNet::V6(range)) => range.prefix_len() <= v6,
                    _ => false,
                })
            }
            (Some((wider, _)), None, Test::Template(template)) => {
                let plain = all_on_key.clone().filter(|item| item.function().is_none());
                let counted = plain.filter_map(Self::segment);
                let is_counted = |&place: &usize| {
                    (counted.clone()).any(|(its, at)| its == wider && *at == place)
                };
                let fixed = template.narrows(wider);
                fixed.is_some_and(|places| places.iter().all(is_counted))
            }
            _ => false,
        })
    }
}

impl Derived {
    fn value_of<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let value = match &self.segment {
            Some((template, place)) => template.segment(*place, value)?,
            None => value.into(),
        };
        Some(match self.function {
            None => value,
            Some(Function::Lower) => lower(&value).into_bytes().into(),
            Some(Function::Network { v4, v6 }) => match network(&value, v4, v6) {
                Some(net) if net.prefix_len() == net.max_prefix_len() => {
                    net.addr().to_string().into_bytes().into()
                }
                Some(net) => net.to_string().into_bytes().into(),
                None => NO_ADDRESS.into(),
            },
        })
    }
}

/// Goes by way of upper case, since applications that compare in it take `ſ` for `s` and `ß` for `ss`.
fn lower(value: &[u8]) -> String {
    let text = String::from_utf8_lossy(value);
    if text.is_ascii() {
        return text.trim().to_ascii_lowercase();
    }
    let lower = text.trim().chars().flat_map(char::to_lowercase);
    let upper = lower.flat_map(char::to_uppercase);
    upper.flat_map(char::to_lowercase).collect()
}

/// A value that is masked more widely already stays as it is.
fn network(value: &[u8], v4: u8, v6: u8) -> Option<IpNet> {
    let net = addresses(value)?;
    let length = if net.addr().is_ipv4() { v4 } else { v6 };
    let net = IpNet::new(net.addr(), length.min(net.prefix_len()));
    Some(net.ok()?.trunc())
}

/// The function, if the text calls one, and the key.
fn split_function(text: &str) -> Result<(Option<Function>, &str), PerError> {
    let Some((name, rest)) = text.split_once('(') else {
        return Ok((None, text));
    };
    let arguments = || {
        let all = rest.strip_suffix(')').ok_or(PerError::OpenFunction)?;
        match all.contains(['(', ')']) {
            true => Err(PerError::NoKey),
            false => Ok(Vec::from_iter(all.split(',').map(str::trim))),
        }
    };
    match name.trim().to_ascii_lowercase().as_str() {
        "lower" => match arguments()?[..] {
            [key] => Ok((Some(Function::Lower), key)),
            _ => Err(PerError::LowerArguments),
        },
        "network" => {
            let arguments = arguments()?;
            let length = |text: &&str| text.trim_start_matches('/').parse::<u8>().ok();
            let lengths: Option<Vec<_>> = arguments[1..].iter().map(length).collect();
            let (v4, v6) = match lengths.as_deref() {
                Some([]) => (32, 64),
                Some(&[v4 @ ..=32]) => (v4, 64),
                Some(&[v6 @ ..=128]) => (32, v6),
                Some(&[v4 @ ..=32, v6 @ ..=128]) => (v4, v6),
                _ => return Err(PerError::NetworkArguments),
            };
            Ok((Some(Function::Network { v4, v6 }), arguments[0]))
        }
        _ => Err(PerError::UnknownFunction(name.trim().to_owned())),
    }
}
