//! The literals without which a regular expression cannot match.
//!
//! regex-syntax extracts only prefixes and suffixes, and `.*word.*` has neither.

use std::cmp::Reverse;

use regex_syntax::hir::{Class, Hir, HirKind};

/// Literals in lower case, none of them empty, of which a value must hold one in any case.
pub(super) type AnyOf = Vec<Vec<u8>>;

/// A value that matches holds a literal from each of these.
pub(super) fn required(hir: &Hir) -> Vec<AnyOf> {
    match hir.kind() {
        HirKind::Concat(parts) => {
            let (mut all, mut run) = (Vec::new(), Vec::new());
            for part in parts {
                match literal(part) {
                    Some(bytes) => run.extend(bytes),
                    None => {
                        all.extend((!run.is_empty()).then(|| vec![std::mem::take(&mut run)]));
                        all.extend(required(part));
                    }
                }
            }
            all.extend((!run.is_empty()).then(|| vec![run]));
            all
        }
        HirKind::Alternation(choices) => {
            let longest = |choice| required(choice).into_iter().min_by_key(commonness);
            let of_each: Option<Vec<_>> = choices.iter().map(longest).collect();
            Vec::from_iter(of_each.map(|literals| literals.concat()))
        }
        HirKind::Capture(group) => required(&group.sub),
        HirKind::Repetition(repeated) if repeated.min > 0 => required(&repeated.sub),
        _ => Vec::from_iter(literal(hir).map(|bytes| vec![bytes])),
    }
}

/// The lower, the fewer values are likely to hold one of them.
pub(super) fn commonness(literals: &AnyOf) -> Reverse<Option<usize>> {
    Reverse(literals.iter().map(Vec::len).min())
}

/// The one text that it matches, case aside. `(?i)a` is parsed as the class `[Aa]`.
fn literal(hir: &Hir) -> Option<Vec<u8>> {
    match hir.kind() {
        HirKind::Literal(literal) => Some(literal.0.to_ascii_lowercase()),
        HirKind::Class(Class::Bytes(class)) => {
            let mut bytes = class.iter().flat_map(|range| range.start()..=range.end());
            let first = bytes.next()?.to_ascii_lowercase();
            bytes
                .all(|byte| byte.to_ascii_lowercase() == first)
                .then(|| vec![first])
        }
        _ => None,
    }
}
