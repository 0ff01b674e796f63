//! One term of a rule's `match`: a test of one key's values, or the negation of such a test.

mod syntax;

use ipnet::IpNet;

pub use self::syntax::TermError;
use super::address::addresses;
use super::pattern::Pattern;
use super::template::{STEPS_A_PATH_BYTE, Template};
use super::{Entry, WorkBudget};

/// The example value for a term such as `key`. It is not valid UTF-8, so no exact term equals it.
const ANY_VALUE: &[u8] = b"\xff\0";
/// Above that of any range or pattern, and of the most values that a list can hold.
const NARROWNESS_OF_A_VALUE: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    key: Box<str>,
    pub test: Test,
    /// The term holds where no entry of the key passes the test, so also where there is none.
    pub negated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    Present,
    Exact(Box<str>),
    Within(IpNet),
    Pattern(Box<Pattern>),
    Template(Template),
    /// Two or more, none of which is a list or a template.
    OneOf(Box<[Test]>),
}

impl Term {
    pub(super) fn new(key: &str, test: Test) -> Self {
        Self {
            key: key.into(),
            test,
            negated: false,
        }
    }

    /// Takes only this value, whatever stars it holds.
    pub fn exact(key: &str, value: &str) -> Self {
        Self::new(key, Test::Exact(value.into()))
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn is_exact(&self) -> bool {
        matches!(self.test, Test::Exact(_)) && !self.negated
    }

    /// Whether it asks only that the key be there.
    pub fn takes_any_value(&self) -> bool {
        self.test == Test::Present && !self.negated
    }

    /// The template that a matching call fits, whose placeholders `per` can name.
    pub fn template(&self) -> Option<&Template> {
        match &self.test {
            Test::Template(template) if !self.negated => Some(template),
            _ => None,
        }
    }

    /// Whether a rule without `per` has a bucket for each value of this term's key.
    pub(super) fn is_in_default_per(&self) -> bool {
        !self.negated && self.template().is_none()
    }

    /// Tests the entries one by one. This is for `explain`; decisions use the faster index.
    pub fn holds(&self, entries: &[Entry]) -> bool {
        let passes =
            |entry: &Entry| entry.key == self.key.as_bytes() && self.test.accepts(&entry.value);
        entries.iter().any(passes) != self.negated
    }

    /// Whether it holds where this is the key's only value.
    pub fn accepts(&self, value: &[u8]) -> bool {
        self.test.accepts(value) != self.negated
    }

    /// An entry for which it holds. A negated term needs none.
    pub fn example(&self) -> Option<Entry> {
        (!self.negated).then(|| Entry::new(self.key(), self.test.example()))
    }

    /// Whether `other` holds wherever this term does, as `key` does wherever `key=a` does.
    /// Like the two methods below, it takes a key to have one value, and says no when in doubt.
    pub fn implies(&self, other: &Self) -> bool {
        self.key == other.key
            && match (self.negated, other.negated) {
                (false, false) => self.test.is_within(&other.test),
                (true, true) => other.test.is_within(&self.test),
                (false, true) => self.test.is_apart_from(&other.test),
                (true, false) => false,
            }
    }

    /// Whether `other` fails wherever this term holds.
    pub fn excludes(&self, other: &Self) -> bool {
        self.implies(&Self {
            negated: !other.negated,
            ..other.clone()
        })
    }

    /// Whether some call satisfies both.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.key != other.key
            || match (self.negated, other.negated) {
                (false, false) => self.test.overlaps(&other.test),
                (true, true) => true,
                (false, true) => !self.test.is_within(&other.test),
                (true, false) => other.agrees_with(self),
            }
    }

    /// Ranks overrides that have as many exact terms: the higher, the fewer values it takes.
    pub(super) fn narrowness(&self) -> usize {
        match self.test {
            _ if self.negated => 1,
            Test::Exact(_) => 0,
            _ => self.test.narrowness(),
        }
    }
}

impl Test {
    /// A list's items, or else the test itself.
    pub fn choices(&self) -> &[Self] {
        match self {
            Self::OneOf(choices) => choices,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn accepts(&self, value: &[u8]) -> bool {
        match self {
            Self::Present => true,
            Self::Exact(exact) => exact.as_bytes() == value,
            Self::Within(range) => addresses(value).is_some_and(|net| range.contains(&net)),
            Self::Pattern(pattern) => {
                WorkBudget::unbounded(|budget| pattern.matches(value, budget))
            }
            Self::Template(template) => template.fits(value),
            Self::OneOf(choices) => choices.iter().any(|choice| choice.accepts(value)),
        }
    }

    /// The most steps that `accepts` takes on a value of this length.
    pub(super) fn most_steps(&self, length: usize) -> usize {
        match self {
            Self::Present => 1,
            Self::Exact(exact) => 1 + exact.len() / 8,
            Self::Within(_) => 100 + length,
            Self::Pattern(pattern) => pattern.most_steps(length),
            Self::Template(_) => 20 + STEPS_A_PATH_BYTE * length,
            Self::OneOf(choices) => choices.iter().map(|test| 2 + test.most_steps(length)).sum(),
        }
    }

    fn example(&self) -> Vec<u8> {
        match self {
            Self::Present => ANY_VALUE.to_vec(),
            Self::Exact(value) => value.as_bytes().to_vec(),
            Self::Within(range) => range.to_string().into_bytes(),
            Self::Pattern(pattern) => pattern.example(),
            Self::Template(template) => template.example().into_bytes(),
            Self::OneOf(choices) => choices[0].example(),
        }
    }

    /// Whether `wider` takes every value that this does. Two patterns are only compared for equality.
    fn is_within(&self, wider: &Self) -> bool {
        match (self, wider) {
            (_, Self::Present) => true,
            (Self::OneOf(choices), _) => {
                self == wider || choices.iter().all(|choice| choice.is_within(wider))
            }
            (Self::Exact(value), _) => wider.accepts(value.as_bytes()),
            (_, Self::OneOf(choices)) => choices.iter().any(|choice| self.is_within(choice)),
            (Self::Within(range), Self::Within(wider)) => wider.contains(range),
            (Self::Template(template), Self::Template(wider)) => template.narrows(wider).is_some(),
            _ => self == wider,
        }
    }

    fn pairs_with<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a Self, &'a Self)> {
        let with_each = |own| other.choices().iter().map(move |its| (own, its));
        self.choices().iter().flat_map(with_each)
    }

    /// Whether some value is known to pass both.
    fn overlaps(&self, other: &Self) -> bool {
        self.pairs_with(other).any(|pair| match pair {
            (Self::Template(a), Self::Template(b)) => a.overlaps(b),
            (a, b) => a.is_within(b) || b.is_within(a),
        })
    }

    /// Whether it is known that no value passes both.
    fn is_apart_from(&self, other: &Self) -> bool {
        self.pairs_with(other).all(|(a, b)| match (a, b) {
            (Self::Exact(_), _)
            | (_, Self::Exact(_))
            | (Self::Within(_), Self::Within(_))
            | (Self::Template(_), Self::Template(_)) => !a.overlaps(b),
            _ => false,
        })
    }

    fn narrowness(&self) -> usize {
        match self {
            Self::Present => 0,
            Self::Exact(_) => NARROWNESS_OF_A_VALUE,
            Self::Within(range) => 1 + usize::from(range.prefix_len()),
            Self::Pattern(pattern) => 1 + pattern.shortest_match(),
            Self::Template(template) => 1 + template.fixed_bytes(),
            // A list is as wide as its widest item. Of two lists of values, the shorter is narrower.
            Self::OneOf(choices) => {
                let widths = choices.iter().map(Self::narrowness);
                widths.fold(NARROWNESS_OF_A_VALUE - choices.len(), usize::min)
            }
        }
    }
}
