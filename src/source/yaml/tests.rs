use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CLEAN: &str = "\
domain: shop
rules:
  - name: orders
    match: [route=orders, key]
    rate: 1000
    period: 1m
    mode: shadow
";

fn specs(yaml: impl AsRef<[u8]>) -> Result<Vec<RuleSpec>, String> {
    let definitions = RuleFiles.parse(&Path::new("r.yaml").into(), yaml.as_ref());
    let definitions = definitions.map_err(|error| error.to_string())?.definitions;
    Ok(definitions.iter().map(|d| d.spec.clone()).collect())
}

#[test]
fn a_file_as_people_save_it_means_the_same() {
    let utf16 = format!("\u{feff}{CLEAN}");
    let utf16: Vec<u8> = utf16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(specs(utf16), specs(CLEAN));
    for variant in [
        format!("\u{feff}{CLEAN}"),
        format!("---\n# limits\n{CLEAN}\n\n---\n"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "  \n"),
        CLEAN.replace("1000", "\"1000\""),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1m", "60s"),
        CLEAN.replace("1m", "1 Minute"),
        CLEAN.replace("shadow", "SHADOW"),
    ] {
        assert_eq!(specs(&variant).unwrap(), specs(CLEAN).unwrap(), "{variant}");
    }
}

#[test]
fn words_that_yaml_could_read_as_other_types_stay_words() {
    let rules = specs("rules: [{name: 007, match: [no, 1.50], rate: 1, mode: off}]").unwrap();
    assert_eq!(rules[0].name, "007");
    assert_eq!(rules[0].terms, ["no", "1.50"]);
    assert_eq!(rules[0].mode, crate::engine::rules::Mode::Off);
}

#[test]
fn each_document_and_each_rule_may_name_a_domain() {
    let more =
        "rules:\n- {name: a, match: [], rate: 1}\n- {domain: x, name: b, match: [], rate: 1}";
    let rules = specs(format!("{CLEAN}---\n{more}")).unwrap();
    let domains: Vec<_> = rules.iter().map(RuleSpec::domain).collect();
    assert_eq!(domains, ["shop", "default", "x"]);
}

#[test]
fn an_error_gives_the_line_and_the_likely_intent() {
    for (from, to, line, hint) in [
        ("period", "perod", 6, "did you mean `period`?"),
        ("rate:", "replenishRate:", 5, "did you mean `rate`?"),
        ("rules", "rule", 2, "did you mean `rules`?"),
        ("    mode", "mode", 7, "check the indentation"),
        ("shadow", "shade", 7, "enforce, shadow, off"),
        ("1m", "60", 6, "a number and a unit"),
        ("1000", "-1", 5, "0 or more"),
        ("1000", "1,000", 5, "whole number"),
        (" [route=orders, key]", "", 4, "`match` is blank"),
        (" shop", "", 1, "`domain` must not be empty"),
        (": shop", ":\u{a0}shop", 1, "no-break space"),
        ("[route=orders, key]", "route=orders", 4, "expected a list"),
        ("route=orders", "route: orders", 4, "key=value"),
        ("mode: shadow", "rate: 2", 7, "duplicate"),
        ("key]", "!staff]", 4, "put quotes"),
        ("key]", "! staff]", 4, "put quotes"),
        ("route=orders,", "!staff", 4, "put quotes"),
        ("[route=orders, key]", "\n      - !staff", 5, "put quotes"),
        ("[route=orders, key]", "!not [key]", 4, "put quotes"),
        ("key]", "plan in [a, b]]", 4, "put quotes"),
        ("key]", "path like /users/{id}]", 4, "put quotes"),
        ("mode: shadow", "per: [{id}]", 7, "put quotes"),
    ] {
        let error = specs(CLEAN.replace(from, to)).unwrap_err();
        let place = format!("r.yaml:{line}: ");
        assert!(error.starts_with(&place) && error.contains(hint), "{error}");
    }
}

#[test]
fn terms_that_yaml_could_misread_are_written_so_that_they_read_back() {
    let terms = [
        "!staff",
        "! staff",
        "k != v",
        "k not in [a, b]",
        "k like /u/{id}",
    ];
    let per = ["{id}", "lower(k)", "network(k, 24, 48)"];
    let rules = specs(format!(
        "rules: [{{name: a, match: {terms:?}, per: {per:?}, rate: 1}}]"
    ));
    assert_eq!(rules.as_ref().unwrap()[0].terms, terms);
    assert_eq!(specs(write(rules.as_ref().unwrap())), rules);
    assert_eq!(specs(CLEAN.replace("key]", "!!str key]")), specs(CLEAN));
}

#[test]
fn only_a_stated_empty_list_means_no_rules() {
    for empty in ["", "# nothing\n", "domain: shop\n", "rules:\n"] {
        assert!(specs(empty).unwrap_err().contains("rules: []"), "{empty:?}");
    }
    assert_eq!(specs("rules: []"), Ok(vec![]));
}

#[test]
fn an_alias_bomb_and_deep_nesting_are_refused() {
    let mut bomb = "rules:\n- &r0 {name: a, match: [k], rate: 1}\n".to_owned();
    for level in 1..30 {
        let parents = vec![format!("*r{}", level - 1); 9].join(", ");
        bomb += &format!("- &r{level} {{<<: [{parents}]}}\n");
    }
    assert!(specs(bomb).is_err());
    assert!(specs(format!("rules: [{}", "{<<: ".repeat(100_000))).is_err());
    assert!(specs(format!("rules: {}", "[".repeat(100_000))).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_gives_rules_or_an_error_that_names_it(
        edits in prop::collection::vec(
            (0..CLEAN.len(), "[-:\\[\\]{}&*!|>'\"%#, \t\r\n0-9\\x00\u{feff}é]{0,3}"),
            1..6,
        ),
    ) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        for (at, text) in edits {
            let at = at % bytes.len();
            bytes.splice(at..=at, text.bytes());
        }
        if let Err(error) = specs(bytes) {
            prop_assert!(error.starts_with("r.yaml"));
        }
    }
}
