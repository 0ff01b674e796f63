use jiff::Timestamp;
use proptest::prelude::*;

use super::*;
use crate::engine::callers::CallerSpec;

fn specs(text: &[u8], defaults: &Defaults) -> Result<Vec<CallerSpec>, Fault> {
    let mut file = CsvFile::open(text, defaults)?;
    let rows = Vec::from_iter(&mut file);
    let mut specs = Vec::new();
    for (offset, row) in rows.into_iter().rev() {
        let spec = row.map_err(|why| file.fault(offset, why))?;
        assert_eq!(file.row_at(offset).unwrap(), spec);
        specs.insert(0, spec);
    }
    Ok(specs)
}

/// The rows as `domain entry=value adds expiry`, or the last fault.
fn read_with(text: impl AsRef<[u8]>, entry: Option<&str>, adds: &[&str]) -> String {
    let defaults = Defaults {
        domain: None,
        entry: entry.map(str::to_owned),
        adds: adds.iter().map(|&item| item.to_owned()).collect(),
    };
    let shown = |spec: CallerSpec| {
        let expiry = spec
            .expires_at
            .map(|time| format!(" {time}"))
            .unwrap_or_default();
        let adds = spec.adds.join(",");
        format!(
            "{} {}={} {adds}{expiry}",
            spec.domain(),
            spec.entry,
            spec.value
        )
    };
    match specs(text.as_ref(), &defaults) {
        Ok(specs) => Vec::from_iter(specs.into_iter().map(shown)).join("\n"),
        Err(fault) => fault.to_string(),
    }
}

fn read(text: impl AsRef<[u8]>) -> String {
    read_with(text, None, &[])
}

#[test]
fn what_spreadsheets_save_reads_like_a_clean_file() {
    let clean = "default key=k1 customer_id=42,plan=pro\ndefault key=k2 customer_id=43";
    for text in [
        "key,customer_id,plan\nk1,42,pro\nk2,43,\n",
        "\u{feff}key,customer_id,plan\r\nk1,42,pro\r\nk2,43,",
        "key,customer_id,plan\rk1,42,pro\rk2,43,\r",
        "key;customer_id;plan\nk1;42;pro\nk2;43;\n",
        "key\tcustomer_id\tplan\nk1\t42\tpro\nk2\t43\t\n",
        "sep=;\r\nkey;customer_id;plan\r\nk1;42;pro\r\nk2;43;\r\n",
        "\u{feff}\"sep=,\"\nkey,customer_id,plan\nk1,42,pro\nk2,43,\n",
        "\n,,\nkey,customer_id,plan\n\nk1,42,pro\n , ,\n\nk2,43,\n,,\n",
        " KEY , Customer ID ,Plan\n k1 ,42\u{a0}, pro\nk2,43, \n",
        "\"key\",\"customer_id\",\"plan\"\n\"k1\",\"42\",\"pro\"\n\"k2\",\"43\",\"\"\n",
        "Customers\nkey,customer_id,plan\nk1,42,pro\nk2,43,\n",
        "Customers, by plan;;\nExported;08.01.2027;\n;;\nkey;customer_id;plan\nk1;42;pro\nk2;43;\n",
        "# From billing, daily\nkey,customer_id,plan\nk1,42,pro\nk2,43,\n",
        ",key,customer_id,plan,,\n,k1,42,pro,,\n,k2,43,,,\n",
        "key,customer_id,plan\nk1,42,pro\nkey,customer_id,plan\nk2,43,\n",
        "Entry,Value,customer_id,plan,Domain,Expires At\nkey,k1,42,pro,default,\nkey,k2,43,,,\n",
    ] {
        assert_eq!(read(text), clean, "{text:?}");
    }
}

#[test]
fn a_plain_list_takes_its_entry_and_adds_from_the_command() {
    let clean =
        "default remote_address=192.0.2.4 list=deny\ndefault remote_address=10.0.0.0/8 list=deny";
    for (top, entry) in [
        ("remote_address\n", None),
        ("Deny list\n\nRemote Address\n", None),
        ("", Some("remote_address")),
        ("# Source: us, \"today\n#\n", Some("remote_address")),
        ("IP address\n", Some("remote_address")),
    ] {
        let text = format!("{top}::ffff:192.0.2.4\n# Ours\n10.1.2.3/8\n");
        assert_eq!(read_with(text, entry, &["list=deny"]), clean, "{top:?}");
    }
    let names = "user\nann\n";
    assert_eq!(
        read_with(names, Some("user"), &["a=1"]),
        "default user=ann a=1"
    );
    assert!(read_with(names, None, &["a=1"]).contains("may be a title, a header or a value"));
    let hosts = read_with("evil.test\n192.0.2.4\n", Some("host"), &["a=1"]);
    assert_eq!(
        hosts,
        "default host=evil.test a=1\ndefault host=192.0.2.4 a=1"
    );
    let renamed = read_with("API Key,Plan\nk1,pro\n", Some("key"), &[]);
    assert_eq!(renamed, "default key=k1 plan=pro");
}

#[test]
fn the_entry_picks_the_column_of_its_name() {
    let text = "customer,Key,plan\n42,k1,pro\n";
    assert_eq!(
        read_with(text, Some("key"), &[]),
        "default key=k1 customer=42,plan=pro"
    );
    let unusual = read_with("project,plan\nx,pro", Some("project"), &[]);
    assert_eq!(unusual, "default project=x plan=pro");
}

#[test]
fn a_first_row_that_could_be_misread_is_refused_and_not_quoted() {
    let headless = "k_SECRET_a,acme,pro\nk_SECRET_b,beta,free";
    for (text, entry, why) in [
        (headless, None, "a header or a caller"),
        (headless, Some("key"), "a header or a caller"),
        ("k_SECRET_a\nk_SECRET_2", None, "a header or a caller"),
        ("customer,key\n42,k_SECRET", None, "a later column"),
        (
            "customer,API Key\n42,k_SECRET",
            Some("key"),
            "a later column",
        ),
        (
            "1.10.16.0/20 ; SBL256894",
            Some("ip"),
            "one value on a line",
        ),
    ] {
        let said = read_with(text, entry, &["a=1"]);
        assert!(said.starts_with("line 1: ") && said.contains(why), "{said}");
        assert!(!said.to_lowercase().contains("secret"), "{said}");
    }
}

#[test]
fn an_expiry_without_an_offset_is_in_utc() {
    for (cell, time) in [
        ("2027-03-01", "2027-03-01T00:00:00Z"),
        ("2027-03-01 10:30", "2027-03-01T10:30:00Z"),
        (
            "2027-03-01 10:30:00.1234567+01",
            "2027-03-01T09:30:00.123456Z",
        ),
        ("9998-12-31", "9998-12-31T00:00:00Z"),
    ] {
        let text = format!("key,a,expires_at\nk1,1,{cell}");
        assert_eq!(read(text), format!("default key=k1 a=1 {time}"));
    }
    assert_eq!(parse_expiry("9998-12-31T00:00:01Z"), None);
}

#[test]
fn a_doubtful_file_is_refused_with_its_line_and_without_its_values() {
    for (text, line, why) in [
        ("", 1, "empty"),
        ("secret1,42,pro\nsecret2,43,pro", 1, "not a header"),
        ("secret1,acme,pro\nsecret2,beta,pro", 1, "not a header"),
        ("192.0.2.4\n192.0.2.5", 1, "give --entry"),
        ("key,plan,Plan\nsecret1,a,b", 1, "column 3 has the name"),
        ("domain,key,plan\nedge,secret1,pro", 1, "first column"),
        (
            "domain,entry,value,adds\nd,key,secret1,{a=1}",
            1,
            "a column of its own",
        ),
        ("key\nsecret1", 2, "adds nothing"),
        (
            "key,plan\r\n\r\nk1,a\r\n1.23E+15,pro",
            4,
            "column 1 holds a number",
        ),
        ("key;id\rsecret1;1,23457E+15", 2, "column 2 holds a number"),
        ("key,a,expires_at\nsecret1,1,01/02/2027", 2, "YYYY-MM-DD"),
        ("key,a,expires_at\nsecret1,1,46419", 2, "must be a time"),
        ("key,start\nsecret1,15.01.2027", 2, "YYYY-MM-DD"),
        ("key,start\nsecret1,15-Jan-27", 2, "YYYY-MM-DD"),
        ("key,plan\nsecret1,#N/A", 2, "spreadsheet's error"),
        ("key,plan\n=\"secret1\",pro", 2, "formula"),
        ("key,plan\nsecret1,pro,extra", 2, "column 3 has a value"),
        ("key,id,plan\nk1,1,a\nsecret1,42", 3, "2 of the header's 3"),
        ("key,plan\nk1,a\nTotal: 1,", 3, "adds nothing"),
        ("key,id\nk1,1\nTotal,1", 3, "a row of totals"),
        ("key,id\nsecret1,\"1,043\"", 2, "thousands"),
        ("key,id\nsecret1,a\tb", 2, "column 2 holds a tab"),
        ("key,id\nk1,1\n\u{feff}key,id", 3, "byte order mark"),
        ("key,plan\n,pro", 2, "value is missing"),
        ("key,plan\nsecret1,\"pro\nsecret2,free", 2, "closing quote"),
        (
            "remote_address,list\n192168001001,deny",
            2,
            "not an address",
        ),
        ("ip,list\n10.0.0.1-10.0.0.9,deny", 2, "not an address"),
        ("ip,list\n10.0.0.0/33,deny", 2, "address range"),
    ] {
        let said = read(text);
        assert!(
            said.starts_with(&format!("line {line}: ")),
            "{text:?}: {said}"
        );
        assert!(
            said.contains(why) && !said.contains("secret"),
            "{text:?}: {said}"
        );
    }
    assert!(read(b"key,name\nk1,M\xfcller").starts_with("line 2: this is not UTF-8"));
    let stray = read_with("key\nk1\nkey_two,oops\nk3\n", None, &["a=1"]);
    assert!(stray.starts_with("line 3: column 2 has a value"), "{stray}");
    assert_eq!(
        read("key,version\nk1,1.2.30"),
        "default key=k1 version=1.2.30"
    );
}

fn export(specs: &[CallerSpec]) -> String {
    let callers = || specs.iter().map(|spec| spec.validate().unwrap());
    let mut columns = Columns::default();
    callers().for_each(|caller| columns.make_room_for(&caller).unwrap());
    let mut writer = CsvWriter::new(columns).unwrap();
    callers().for_each(|caller| writer.write(&caller).unwrap());
    String::from_utf8(writer.finish().unwrap()).unwrap()
}

#[test]
fn ordinary_callers_are_exported_as_people_write_them() {
    for text in [
        "key,customer,plan\nk1,42,pro\nk2,43,\n",
        "key,id,note,'Plan\n'007,'123456789012,','=1+1\n",
        "entry,value,list,domain\nkey,k1,allow,default\nremote_address,10.0.0.0/8,deny,edge\n",
    ] {
        assert_eq!(
            export(&specs(text.as_bytes(), &Defaults::default()).unwrap()),
            text
        );
    }
}

fn awkward() -> impl Strategy<Value = String> {
    prop_oneof![
        "key|entry|value|domain|expires_at|adds|remote_address|Plan|Total|1,043|sep|a b|k1",
        "1\\.23E\\+15|01/02/2027|#N/A|007|10\\.0\\.0\\.(1|0/8|\\*)|::1|sha256:(ab){32}",
        "[-=+@'\";,|# aZ1＝\u{a0}\u{feff}]{0,5}",
        "\\PC{0,4}",
    ]
}

fn caller() -> impl Strategy<Value = Option<CallerSpec>> {
    let domain = proptest::option::of(awkward());
    let entry = prop_oneof![Just("key".to_owned()), awkward()];
    let adds = proptest::collection::btree_map(awkward(), awkward(), 0..3);
    let expiry = proptest::option::of(0..253_370_678_400_000_000_i64);
    (domain, entry, awkward(), adds, expiry).prop_map(|(domain, entry, value, adds, expiry)| {
        let spec = CallerSpec {
            domain,
            entry,
            value,
            adds: adds
                .iter()
                .map(|(key, value)| format!("{key}={value}"))
                .collect(),
            expires_at: expiry.map(|micros| Timestamp::from_microsecond(micros).unwrap()),
        };
        Some(spec.validate().ok()?.to_spec())
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn an_export_holds_no_formula_and_reads_back_the_same(callers in proptest::collection::vec(caller(), 0..5)) {
        let mut callers = Vec::from_iter(callers.into_iter().flatten());
        let text = export(&callers);
        for separator in *b",;\t" {
            let mut cells = csv::ReaderBuilder::new();
            let cells = cells.delimiter(separator).has_headers(false).flexible(true);
            for record in cells.from_reader(text.as_bytes()).records() {
                for cell in &record.unwrap() {
                    prop_assert!(!cell.trim_start().starts_with(['=', '+', '-', '@', '＝']), "{text}");
                }
            }
        }
        let read = specs(text.as_bytes(), &Defaults::default());
        let mut read = read.map_err(|fault| TestCaseError::fail(format!("{fault}\n{text}")))?;
        callers.iter_mut().chain(&mut read).for_each(|spec| spec.adds.sort());
        prop_assert_eq!(read, callers, "{}", text);
    }

    #[test]
    fn no_text_makes_the_reader_panic(text in "(sep=)?[a1é,;\t\"'#\r\n \u{feff}]{0,40}") {
        let said = read_with(text, None, &["k=v"]);
        prop_assert!(said.is_empty() || said.starts_with("line ") || said.contains("k=v"), "{said}");
    }
}
