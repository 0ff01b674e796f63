use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use regex_automata::nfa::thompson::pikevm::PikeVM;
use regex_automata::{Anchored, Input};
use regex_syntax::hir::{Hir, Look};

use super::bit_nfa::BitNfa;
use super::regex::{Automaton, compile, determinize};
use super::*;

fn wildcard(text: &str) -> Pattern {
    Pattern::wildcard(&Vec::from_iter(text.split('*').map(str::to_owned)))
}

fn regex(text: &str) -> Pattern {
    Pattern::regex(text).unwrap()
}

/// The library's plain simulation, which shares only the parser with what is tested.
fn reference(regex: &str) -> impl Fn(&[u8]) -> bool + use<> {
    let hir = Regex::new(regex).unwrap().hir().clone();
    let whole = compile(&Hir::concat(vec![hir, Hir::look(Look::End)])).unwrap();
    let vm = PikeVM::new_from_nfa(whole).unwrap();
    move |value| {
        vm.is_match(
            &mut vm.create_cache(),
            Input::new(value).anchored(Anchored::Yes),
        )
    }
}

fn matching(set: &PatternSet, value: &[u8]) -> Vec<usize> {
    let mut found = Vec::new();
    WorkBudget::unbounded(|budget| set.for_each_match(value, budget, |at| found.push(at)));
    found
}

fn steps(set: &PatternSet, value: &[u8]) -> usize {
    WorkBudget::steps_of(|budget| set.for_each_match(value, budget, drop))
}

fn noise(alphabet: &[u8], length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    Vec::from_iter((0..length).map(|_| alphabet[random.usize(..alphabet.len())]))
}

#[test]
fn ten_thousand_patterns_cost_about_one_pass_over_a_value() {
    let kinds: [fn(usize) -> Pattern; 4] = [
        |n| wildcard(&format!("*word{n}x*")),
        |n| wildcard(&format!("/api/*/word{n}x/*")),
        |n| regex(&format!("(?i).*WORD{n}X.*")),
        |n| regex(&format!(".*(word{n}x|other{n}y)/[a-z0-9]*")),
    ];
    let value = [b"/api/", &noise(b"word0123/", 60_000)[..], b"/word77x/"].concat();
    for kind in kinds {
        let set = PatternSet::new((0..10_000).map(kind).collect());
        assert_eq!(matching(&set, &value), [77]);
        assert!(steps(&set, &value) < 20 * value.len());
    }
}

#[test]
fn a_pattern_with_too_many_states_for_a_dfa_costs_little_a_byte() {
    let value = [&noise(b"ab", 60_000)[..], b"a", &[b'c'; 200]].concat();
    for text in [".*a.{200}", ".*a.{0,200}c", ".*[ax][a-z0-9]{200}"] {
        let set = PatternSet::new(vec![regex(text)]);
        assert_eq!(matching(&set, &value), [0], "{text}");
        assert!(steps(&set, &value) < 25 * value.len(), "{text}");
    }
}

#[test]
fn a_long_list_of_words_costs_little_a_byte() {
    let letters = String::from_utf8(noise(b"abcdefghijklmnopqrstuvwxyz", 2_400)).unwrap();
    let words = Vec::from_iter((0..300).map(|n| &letters[8 * n..][..8]));
    let set = PatternSet::new(vec![regex(&format!(".*({}).*", words.join("|")))]);
    let value = [&noise(b"abc", 60_000)[..], words[7].as_bytes()].concat();
    assert_eq!(matching(&set, &value), [0]);
    assert!(steps(&set, &value) < 4 * value.len());
}

fn any_regex() -> impl Strategy<Value = String> {
    let atoms = [
        "a",
        "b",
        "A",
        "ab",
        "ba",
        " ",
        ".",
        ".*",
        "[ab]",
        "[^a]",
        "(?i:ab)",
        "(?u:[aé])",
        "é",
        "",
        "^",
        "$",
        r"\b",
        r"\B",
        "(?m:^)",
        "(?m:$)",
        "(?:ab|aa|b)",
        "[a&&b]",
    ];
    let atom = prop::sample::select(atoms.to_vec()).prop_map(str::to_owned);
    let small = atom.prop_recursive(3, 12, 4, |inner| {
        let parts = prop::collection::vec(inner.clone(), 2..4);
        prop_oneof![
            parts.clone().prop_map(|parts| parts.concat()),
            parts.prop_map(|parts| format!("({})", parts.join("|"))),
            (inner, r"[*+?]\??|\{2\}|\{0,3\}").prop_map(|(sub, times)| format!("({sub}){times}")),
        ]
    });
    // The padding moves the rest across the edges of words, in sets of each size.
    let padding = prop_oneof![Just(0), 50..64, 115..128, 245..256, 305..320];
    (padding, small.clone(), small).prop_map(|(n, a, b)| format!("(z{{{n}}})?{a}{b}"))
}

fn any_values() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec("[ab]{0,5}|[abAB é\n]{0,6}", 30)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn both_automata_agree_with_the_reference(text in any_regex(), values in any_values()) {
        let nfa = compile(Regex::new(&text).unwrap().hir()).unwrap();
        let (bits, expected) = (Automaton::BitNfa(BitNfa::new(&nfa).into()), reference(&text));
        for automaton in [bits, determinize(&nfa).unwrap()] {
            for value in values.iter().map(String::as_bytes) {
                let matches = |budget: &mut WorkBudget| automaton.matches(value, budget);
                prop_assert_eq!(WorkBudget::unbounded(matches), expected(value), "{:?}", value);
                let most = automaton.most_steps_a_byte() * (value.len() + 1);
                prop_assert!(WorkBudget::steps_of(matches) <= most);
            }
        }
    }

    #[test]
    fn long_repetitions_agree_with_the_reference(
        times in 1..400_usize,
        form in prop::sample::select(vec![".*a.{N}", ".*a.{0,N}b", "(a|bb?){N}.*", r"(.\B){N}a*"]),
        values in prop::collection::vec("[ab]{0,500}", 2),
    ) {
        let text = form.replace('N', &times.to_string());
        let nfa = BitNfa::new(&compile(Regex::new(&text).unwrap().hir()).unwrap());
        let expected = reference(&text);
        for value in values.iter().map(String::as_bytes) {
            let matches = WorkBudget::unbounded(|budget| nfa.matches(value, budget));
            prop_assert_eq!(matches, expected(value));
        }
    }

    #[test]
    fn a_set_agrees_with_a_plain_scan(
        wildcards in prop::collection::vec("[abA*]{0,6}", 0..10),
        regexes in prop::collection::vec(any_regex(), 0..4),
        values in any_values(),
    ) {
        let patterns = wildcards.iter().map(|text| wildcard(text));
        let set = PatternSet::new(patterns.chain(regexes.iter().map(|text| regex(text))).collect());
        let texts = wildcards.iter().map(|text| text.replace('*', ".*")).chain(regexes);
        let references = Vec::from_iter(texts.map(|text| reference(&text)));
        for value in values.iter().map(String::as_bytes) {
            let scanned = Vec::from_iter((0..references.len()).filter(|&at| references[at](value)));
            let first = WorkBudget::unbounded(|budget| set.first_match(value, budget));
            prop_assert_eq!(first, scanned.first().copied());
            prop_assert_eq!(matching(&set, value), scanned);
        }
    }
}
