use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;
use crate::offline::reorder::Reorder;

const ENVOY: &str = r#"[2027-01-08T14:03:00.250Z] "GET /a/../login?x=1 HTTP/1.1" 200 - 0 5 3 2 "10.0.0.1, 192.0.2.1" "curl/8" "id" "Shop:443" "10.1.1.1:80""#;
const NGINX: &str =
    r#"192.0.2.1 - - [08/Jan/2027:15:03:00 +0100] "GET //login HTTP/1.1" 200 5 "-" "curl/8""#;
const AT: &str = "2027-01-08T14:03:00";

fn open(log: &[u8], hops: usize) -> (AccessLog<'_>, Keys) {
    let wanted = ["method", "host", "path", "remote_address", "user", "key"].map(String::from);
    AccessLog::open(log, &wanted, &[("key".into(), "api_key".into())], hops).unwrap()
}

/// Each request as its time and its entries.
fn read(log: impl AsRef<[u8]>, hops: usize) -> (Vec<String>, LineCounts) {
    let (mut log, keys) = open(log.as_ref(), hops);
    let (mut requests, mut entries) = (Vec::new(), Vec::new());
    while let Some(line) = log.read_line().unwrap() {
        if let Some(request) = line {
            request.unpack(&keys, &mut entries);
            let values = entries.iter().map(|entry| printable(&entry.value, 99));
            requests.push(format!(
                "{} {}",
                request.time,
                Vec::from_iter(values).join(" ")
            ));
        }
    }
    (requests, log.counts)
}

#[test]
fn each_format_gives_the_entries_of_forward_auth() {
    let istio =
        ENVOY.replace("200 - 0", r#"200 - via_upstream - "-" 0"#) + " outbound|80 a b - default";
    let quotes = ENVOY
        .replace("curl/8", r#"a "b" "c"#)
        .replace("x=1", r#"x=""#);
    for line in [ENVOY, &istio, &quotes] {
        assert_eq!(
            read(line, 0).0,
            [format!("{AT}.25Z GET shop /login 192.0.2.1")],
            "{line}"
        );
    }
    for line in [
        NGINX,
        &NGINX.replace("- -", "- a [b] c"),
        &NGINX.replace("//login", r"/a\x5C..\x5Clogin"),
        &NGINX.replace("//login", "http://shop/login"),
        r#"{"time":"2027-01-08T14:03:00Z","method":"get","path":"\/login","remote_address":"192.0.2.1:99","user":null}"#,
        r#"{"msec":1799416980.0,"request":"GET /login HTTP/2","remote_addr":"192.0.2.1","user":"-","x":[{}]}"#,
        r#"{"timestamp":1799416980000,"method":"GET","uri":"/login","x_forwarded_for":"192.0.2.1","user":{"a":1}}"#,
    ] {
        assert_eq!(
            read(line, 0).0,
            [format!("{AT}Z GET /login 192.0.2.1")],
            "{line}"
        );
    }
}

#[test]
fn json_fields_give_further_entries() {
    let line = format!(r#"{{"time":"{AT}Z","user":42,"key":"no","api_key":"k\u001b","user":43}}"#);
    assert_eq!(read(line, 0).0, [format!(r"{AT}Z 42 k\u{{1b}}")]);
}

#[test]
fn the_client_is_found_behind_trusted_hops() {
    for line in [ENVOY, &format!(r#"{NGINX} "forged, 10.0.0.1""#)] {
        assert!(read(line, 0).0[0].ends_with(" 192.0.2.1"));
        assert!(read(line, 1).0[0].ends_with(" 10.0.0.1"));
    }
}

#[test]
fn bad_lines_are_counted_and_the_rest_is_read() {
    let lines = [
        &format!("\u{feff}{ENVOY}\r"),
        "",
        "oops \x1b[2J",
        &"x".repeat(10 * MAX_LINE_BYTES),
        &ENVOY[..ENVOY.len() - 20],
        &ENVOY.replace("2027", "1969"),
        &format!("{NGINX}\r{NGINX}"),
        r#"{"path":"/"}"#,
        r#"{"time":"2027-01-08T14:03:00Z","message":"started"}"#,
        &ENVOY.replace("200", "400").replace("10.1.1.1:80", "-"),
        &NGINX.replace("//login", "/a%2fb"),
        &NGINX.replace("//login", "/a/.%2E/b").replace("200", "400"),
        &NGINX.replace("GET //login HTTP/1.1", r"\x16\x03"),
        NGINX,
    ];
    let (requests, counts) = read(lines.join("\n"), 0);
    assert_eq!(
        (
            requests.len(),
            counts.lines,
            counts.unreadable,
            counts.refused
        ),
        (2, 14, 7, 4)
    );
    let first = counts.first_unreadable.unwrap();
    assert!(
        first.starts_with("line 3, ") && first.ends_with(r": oops \u{1b}[2J"),
        "{first}"
    );
}

#[test]
fn a_line_that_is_cut_anywhere_gives_no_other_entries() {
    for line in [ENVOY, NGINX] {
        for end in 0..line.len() {
            let requests = read(&line[..end], 0).0;
            assert!(
                requests.is_empty() || requests == read(line, 0).0,
                "{}",
                &line[..end]
            );
        }
    }
}

#[test]
fn gzip_files_may_be_joined() {
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    writeln!(zipped, "{NGINX}").unwrap();
    assert_eq!(read(zipped.finish().unwrap().repeat(2), 0).0.len(), 2);
}

#[test]
fn lines_a_little_out_of_order_are_sorted_in_bounded_memory() {
    let line = |n: i64| format!("{{\"time\":{},\"path\":\"/\"}}\n", 1_800_000_000 + (n ^ 7));
    let text: String = (0..1000).map(line).collect();
    let (mut log, _) = open(text.as_bytes(), 0);
    let (mut reorder, mut times) = (Reorder::new(1000), Vec::new());
    while let Some(request) = log.read_line().unwrap() {
        reorder.push(request.unwrap(), |request| times.push(request.time));
        assert!(log.counts.lines - times.len() as u64 <= 40);
    }
    reorder.finish(|request| times.push(request.time));
    assert!(times.len() == 1000 && times.is_sorted());
}
