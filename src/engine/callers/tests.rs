use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use jiff::Timestamp;
use proptest::prelude::*;

use super::value::sha256;
use super::*;
use crate::engine::rules::{Entry, FailurePolicy, RuleSet};
use crate::engine::{Call, CallBound, Descriptor, Plan, Policy};

const NOW: Timestamp = Timestamp::constant(1000, 0);

/// `ENTRY VALUE KEY=VALUE…`
fn spec(row: &str) -> CallerSpec {
    let words: Vec<_> = row.split(' ').map(str::to_owned).collect();
    CallerSpec {
        entry: words[0].clone(),
        value: words[1].clone(),
        adds: words[2..].to_vec(),
        ..CallerSpec::default()
    }
}

fn table(rows: &[&str]) -> Arc<CallerTable> {
    CallerTable::of(&rows.iter().map(|row| spec(row)).collect::<Vec<_>>()).into()
}

fn in_database(from_database: Arc<CallerTable>) -> Callers {
    Callers {
        from_database,
        ..Callers::default()
    }
}

fn descriptor(entries: &str) -> Descriptor {
    let pairs = entries.split(' ').filter_map(|entry| entry.split_once('='));
    Descriptor {
        entries: pairs.map(|(key, value)| Entry::new(key, value)).collect(),
        ..Descriptor::default()
    }
}

fn text(entries: &[Entry]) -> String {
    let entries = entries
        .iter()
        .map(|entry| [&*entry.key, &*entry.value].join(&b'='));
    String::from_utf8(entries.collect::<Vec<_>>().join(&b' ')).unwrap()
}

/// The entries after the lookup.
fn after(callers: &Callers, entries: &str) -> String {
    let mut call = Call::new("default".into(), vec![descriptor(entries)]).unwrap();
    callers.look_up(&mut call, || NOW);
    assert_eq!(text(call.descriptors()[0].sent()), entries);
    text(&call.descriptors()[0].entries)
}

fn digest_of(key: &str) -> String {
    CallerValue::Digest(sha256(key.as_bytes())).canonical()
}

#[test]
fn added_entries_replace_those_that_were_sent_and_look_up_nothing_further() {
    let callers = in_database(table(&[
        "key a customer=42 plan=pro",
        "customer 42 vip=yes",
    ]));
    assert_eq!(
        after(&callers, "plan=x key=a plan=y"),
        "key=a customer=42 plan=pro"
    );
    assert_eq!(
        after(&callers, "key=b plan=x user=a"),
        "key=b plan=x user=a"
    );
}

#[test]
fn the_row_of_the_earlier_entry_wins_each_key() {
    let callers = in_database(table(&[
        "key a list=vip plan=pro",
        "ip ::1 list=deny zone=x",
    ]));
    assert_eq!(
        after(&callers, "key=a ip=::1"),
        "key=a ip=::1 list=vip plan=pro zone=x"
    );
    assert_eq!(
        after(&callers, "ip=::1 key=a"),
        "ip=::1 key=a list=deny zone=x plan=pro"
    );
}

#[test]
fn a_digest_stands_for_its_key_but_is_no_key_itself() {
    let digest = digest_of("a");
    let callers = in_database(table(&[&format!("key {digest} plan=pro")]));
    assert_eq!(after(&callers, "key=a"), "key=a plan=pro");
    assert_eq!(
        after(&callers, &format!("key={digest}")),
        format!("key={digest}")
    );
}

#[test]
fn the_narrowest_range_wins_whichever_source_has_it_and_then_the_files() {
    let callers = Callers {
        from_files: table(&[
            "ip 10.0.0.0/8 n=8",
            "ip 10.1.1.1 n=file",
            "ip 0.0.0.0/0 n=0",
        ]),
        from_database: table(&[
            "ip 10.1.0.0/16 n=16",
            "ip 10.1.1.1 n=db",
            "ip 10.1.1.2",
            "ip 2001:db8::/32 n=32",
        ]),
    };
    for (address, added) in [
        ("10.2.0.1", " n=8"),
        ("10.2.0.1:443", " n=8"),
        ("::ffff:10.1.0.1", " n=16"),
        ("10.1.1.0/24", " n=16"),
        ("10.0.0.0/7", " n=0"),
        ("10.1.1.1", " n=file"),
        ("10.1.1.2", ""),
        ("2001:db8::1", " n=32"),
        ("2001:db9::1", ""),
        ("nonsense", ""),
    ] {
        assert_eq!(
            after(&callers, &format!("ip={address}")),
            format!("ip={address}{added}")
        );
    }
}

#[test]
fn an_expired_row_gives_way_to_a_wider_one() {
    for (seconds, added) in [(1001, "n=32"), (1000, "n=8")] {
        let expires_at = Timestamp::from_second(seconds).ok();
        let rows = [
            CallerSpec {
                expires_at,
                ..spec("ip 10.0.0.1 n=32")
            },
            spec("ip 10.0.0.0/8 n=8"),
        ];
        let callers = in_database(CallerTable::of(&rows).into());
        assert_eq!(
            after(&callers, "ip=10.0.0.1"),
            format!("ip=10.0.0.1 {added}")
        );
    }
}

#[test]
fn another_domain_is_left_alone_and_reads_no_clock() {
    let mut call = Call::new("other".into(), vec![descriptor("key=a")]).unwrap();
    in_database(table(&["key a plan=pro"])).look_up(&mut call, || unreachable!());
    assert_eq!(text(&call.descriptors()[0].entries), "key=a");
}

#[test]
fn every_one_of_many_rows_is_found() {
    let rows: Vec<_> = (0..50_000)
        .map(|n| spec(&format!("key k{n} customer={n}")))
        .collect();
    let callers = in_database(CallerTable::of(&rows).into());
    for n in 0..50_000 {
        assert_eq!(
            after(&callers, &format!("key=k{n}")),
            format!("key=k{n} customer={n}")
        );
    }
}

#[test]
fn a_call_whose_lookup_takes_too_much_work_is_denied() {
    let row = |n| {
        format!(
            "key {n}{}",
            String::from_iter((0..32).map(|m| format!(" added-{n}-{m}=1")))
        )
    };
    let rows: Vec<_> = (0..64).map(|n| spec(&row(n))).collect();
    let callers = in_database(CallerTable::of(&rows).into());
    let keys = descriptor(&String::from_iter((0..64).map(|n| format!("key={n} "))));
    let rules = RuleSet::new(&[], None, NOW);
    let policy = Policy::new(FailurePolicy::Local, None, false);
    for (one, exceeded) in [
        (descriptor("key=1"), None),
        (keys, Some(CallBound::Matching)),
    ] {
        let mut call = Call::new("default".into(), vec![one; 1024]).unwrap();
        callers.look_up(&mut call, || NOW);
        assert!(call.size() < 8 << 20);
        assert_eq!(Plan::new(&rules, &policy, &call).exceeded, exceeded);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    /// Several spellings of each value, and some rows that are invalid.
    #[test]
    fn edits_lead_to_the_table_that_a_fresh_load_gives(edits in prop::collection::vec((0..2usize, 0..8usize, 0..5u8), 1..30)) {
        let digest = digest_of("a");
        let values = ["a", &digest, "b", "10.0.0.1", "::ffff:10.0.0.1", "10.0.0.0/8", "10.9.9.9/8", "10.0.0.0/99"];
        let (mut stored, mut edited) = (BTreeMap::new(), CallerTable::default());
        for (entry, value, plan) in edits {
            let row = spec(&format!("{} {} plan={plan}", ["x", "y"][entry], values[value]));
            let name = RowName::of(&row);
            match plan {
                0 => stored.remove(&(entry, value)),
                _ => stored.insert((entry, value), row),
            };
            let mut edit = edited.without(&HashSet::from_iter([name.clone()]));
            stored.values().filter(|row| RowName::of(row) == name).for_each(|row| edit.insert(row));
            edited = edit.finish();

            let seen = |table: CallerTable| {
                let counts = (table.count(), table.rejected_count());
                let callers = in_database(table.into());
                (counts, ["x=a", "x=b", "x=10.0.0.1", "x=10.1.1.1", "y=a", "y=10.0.0.1"].map(|sent| after(&callers, sent)))
            };
            prop_assert_eq!(seen(edited.clone()), seen(CallerTable::of(stored.values())));
        }
    }
}
