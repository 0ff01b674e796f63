//! Path templates, such as `/users/{id}/orders`.
//!
//! A path is read as the most lenient server would route it, so that no other spelling of it dodges
//! a limit. Segments are taken from the end: `..` then needs only a count, and a long path no memory.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use smallvec::SmallVec;

use super::{OverBudget, WorkBudget};

/// For splitting and decoding a path, at its worst.
pub(super) const STEPS_A_PATH_BYTE: usize = 8;
const STEPS_A_BRANCH: usize = 40;
/// Stands for a placeholder in an example. It is not valid UTF-8.
const ANY_SEGMENT: &str = "%FF%00";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'@');

/// A segment's text, or `None` for a placeholder.
type Literal<'a> = Option<&'a [u8]>;

/// Its segments, the last first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Template(Box<[Segment]>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Segment {
    /// Decoded.
    Literal(Box<[u8]>),
    Placeholder(Box<str>),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("a template starts with `/`, as in `path like /users/{{id}}`")]
    NoSlash,
    #[error(
        "each segment of a template is plain text or one {{name}}, and {0:?} is neither; \
         for other patterns, write `key~regex`"
    )]
    Segment(String),
    #[error("it names {{{0}}} twice")]
    Repeated(String),
}

/// A path's segments, decoded, the last first. The query, `;parameters`, and segments that are
/// empty, `.` or undone by `..` are left out.
fn segments(value: &[u8]) -> impl Iterator<Item = Cow<'_, [u8]>> {
    let path = &value[..memchr::memchr2(b'?', b'#', value).unwrap_or(value.len())];
    let mut to_undo = 0;
    path.rsplit(|&byte| byte == b'/').filter_map(move |raw| {
        let segment = Cow::from(percent_decode(raw.split(|&byte| byte == b';').next()?));
        match &*segment {
            b"" | b"." => {}
            b".." => to_undo += 1,
            _ if to_undo > 0 => to_undo -= 1,
            _ => return Some(segment),
        }
        None
    })
}

impl Segment {
    fn parse(text: &str) -> Result<Self, TemplateError> {
        let fits_name = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
        let name = text.strip_circumfix('{', '}');
        // `:id`, `<id>` and `*` are other routers' placeholders, and must not pass for plain text.
        let is_plain =
            !text.contains(['{', '}', '<', '*', '?', '#', ';', ' ']) && !text.starts_with(':');
        match (name, segments(text.as_bytes()).next()) {
            (Some(name), _) if !name.is_empty() && name.chars().all(fits_name) => {
                Ok(Self::Placeholder(name.into()))
            }
            (None, Some(literal)) if is_plain => Ok(Self::Literal(literal.into())),
            _ => Err(TemplateError::Segment(text.to_owned())),
        }
    }

    fn literal(&self) -> Literal<'_> {
        match self {
            Self::Literal(literal) => Some(literal),
            Self::Placeholder(_) => None,
        }
    }
}

impl Template {
    pub(super) fn parse(text: &str) -> Result<Self, TemplateError> {
        let texts = text.strip_prefix('/').ok_or(TemplateError::NoSlash)?;
        let texts = texts.rsplit('/').filter(|text| !text.is_empty());
        let template = Self(texts.map(Segment::parse).collect::<Result<_, _>>()?);
        let repeated = (template.placeholders())
            .find(|&(place, name)| template.place_of(name) != Some(place))
            .map(|(_, name)| TemplateError::Repeated(name.to_owned()));
        repeated.map_or(Ok(template), Err)
    }

    /// Each with its place, counted from the end.
    pub fn placeholders(&self) -> impl Iterator<Item = (usize, &str)> {
        let segments = self.0.iter().enumerate();
        segments.filter_map(|(place, segment)| match segment {
            Segment::Placeholder(name) => Some((place, &**name)),
            Segment::Literal(_) => None,
        })
    }

    pub(super) fn place_of(&self, name: &str) -> Option<usize> {
        let found = self.placeholders().find(|(_, other)| *other == name);
        found.map(|(place, _)| place)
    }

    pub(super) fn fits(&self, value: &[u8]) -> bool {
        let mut given = segments(value);
        let fits = |segment: &Segment| {
            let given = given.next();
            given.is_some_and(|given| segment.literal().is_none_or(|text| *text == *given))
        };
        self.0.iter().all(fits) && given.next().is_none()
    }

    /// The segment at `place` of a value that fits.
    pub(super) fn segment<'a>(&self, place: usize, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        self.fits(value).then(|| segments(value).nth(place))?
    }

    /// The same template, with only this text allowed at `place`.
    pub(super) fn with_literal(&self, place: usize, text: &[u8]) -> Self {
        let mut narrower = self.clone();
        narrower.0[place] = Segment::Literal(text.into());
        narrower
    }

    /// The places at which it has text and `wider` a placeholder. `None` if it takes a path that
    /// `wider` does not.
    pub(super) fn narrows(&self, wider: &Self) -> Option<Vec<usize>> {
        let pairs = self.literals_beside(wider)?.enumerate();
        let differing = pairs.filter(|(_, (own, its))| own != its);
        differing
            .map(|(place, (_, its))| its.is_none().then_some(place))
            .collect()
    }

    /// Whether some path fits both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.literals_beside(other).is_some_and(|mut pairs| {
            pairs.all(|(own, its)| own.is_none() || its.is_none() || own == its)
        })
    }

    fn literals(&self) -> impl Iterator<Item = Literal<'_>> {
        self.0.iter().map(Segment::literal)
    }

    fn literals_beside<'a>(
        &'a self,
        other: &'a Self,
    ) -> Option<impl Iterator<Item = (Literal<'a>, Literal<'a>)>> {
        (self.0.len() == other.0.len()).then(|| self.literals().zip(other.literals()))
    }

    /// How many bytes of a path it fixes.
    pub(super) fn fixed_bytes(&self) -> usize {
        self.0.len() + self.literals().flatten().map(<[u8]>::len).sum::<usize>()
    }

    pub(super) fn example(&self) -> String {
        self.spelled(|_| ANY_SEGMENT.to_owned())
    }

    fn spelled(&self, placeholder: impl Fn(&str) -> String) -> String {
        let texts = self.0.iter().rev().map(|segment| match segment {
            Segment::Literal(text) => percent_encode(text, ESCAPED).to_string(),
            Segment::Placeholder(name) => placeholder(name),
        });
        format!("/{}", Vec::from_iter(texts).join("/"))
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelled(|name| format!("{{{name}}}")))
    }
}

/// Tests a path against many templates at once. It is a trie of their segments, with the root first.
pub(super) struct TemplateSet(Vec<Branch>);

#[derive(Default)]
struct Branch {
    by_literal: HashMap<Box<[u8]>, usize>,
    by_placeholder: Option<usize>,
    /// That of the template which ends here.
    number: Option<u32>,
}

impl Default for TemplateSet {
    fn default() -> Self {
        Self(vec![Branch::default()])
    }
}

impl TemplateSet {
    /// Gives the template the number `new`, unless one that takes the same paths has a number already.
    pub fn number(&mut self, template: &Template, new: u32) -> u32 {
        let mut at = 0;
        for literal in template.literals() {
            let next = self.0.len();
            at = match literal {
                Some(text) => *self.0[at].by_literal.entry(text.into()).or_insert(next),
                None => *self.0[at].by_placeholder.get_or_insert(next),
            };
            self.0.extend((at == next).then(Branch::default));
        }
        *self.0[at].number.get_or_insert(new)
    }

    /// The numbers of the templates that `value` fits.
    pub fn matches(
        &self,
        value: &[u8],
        budget: &mut WorkBudget,
    ) -> Result<impl Iterator<Item = u32>, OverBudget> {
        budget.spend(STEPS_A_PATH_BYTE * value.len())?;
        let mut reached: SmallVec<&Branch, 4> = SmallVec::from([&self.0[0]]);
        for segment in segments(value) {
            budget.spend(reached.len() * (STEPS_A_BRANCH + segment.len() / 8))?;
            let onward = reached.iter().flat_map(|branch| {
                let by_literal = branch.by_literal.get(&*segment).copied();
                by_literal.into_iter().chain(branch.by_placeholder)
            });
            reached = onward.map(|at| &self.0[at]).collect();
            if reached.is_empty() {
                break;
            }
        }
        Ok(reached.into_iter().filter_map(|branch| branch.number))
    }
}
