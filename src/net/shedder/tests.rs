use super::*;

fn call(stream: u32, timeout: &str) -> Vec<u8> {
    let block = [
        b"\x83\0\x0cgrpc-timeout",
        &[timeout.len() as u8][..],
        timeout.as_bytes(),
    ]
    .concat();
    let mut bytes = Vec::new();
    write_frame(&mut bytes, HEADERS, END_HEADERS, stream, &block);
    write_frame(&mut bytes, DATA, END_STREAM, stream, &[0; 10]);
    bytes
}

fn reset(stream: u32, code: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_frame(&mut bytes, RST_STREAM, 0, stream, &code.to_be_bytes());
    bytes
}

struct Connection {
    shedder: Shedder,
    backlog: Backlog,
}

impl Connection {
    fn new() -> Self {
        let mut connection = Self {
            shedder: Shedder::default(),
            backlog: Backlog::default(),
        };
        assert_eq!(connection.turn(PREFACE, [0, 0, 0]), PREFACE);
        connection
    }

    /// What h2 gets of bytes that arrive between two times, in a turn at a third. All are milliseconds.
    fn turn(&mut self, bytes: &[u8], times: [u64; 3]) -> Vec<u8> {
        let [earliest, latest, now] = times.map(|time| time * 1_000);
        self.backlog.bytes.extend(bytes);
        self.backlog.arrived(bytes.len(), earliest, latest);
        let mut passed = Vec::new();
        self.shedder
            .take_turn(&mut self.backlog, &mut passed, CALLS_A_TURN, now);
        passed
    }

    /// One whose calls have been overdue for 20 ms at 1,000 ms.
    fn overloaded() -> Self {
        let mut connection = Self::new();
        connection.turn(&call(1, "20m"), [960, 960, 980]);
        connection
    }

    fn refusals(&mut self) -> Vec<u8> {
        let mut refusals = Vec::new();
        self.shedder.write_refusals(&mut refusals);
        refusals
    }
}

#[test]
fn a_stall_sheds_only_what_its_callers_have_given_up() {
    let mut connection = Connection::new();
    let bytes = [call(1, "20m"), call(3, "20m"), reset(1, 8)].concat();
    let passed = connection.turn(&bytes, [0, 0, 300]);
    assert_eq!(passed, call(3, "20m"));
    let mut credit = Vec::new();
    write_frame(&mut credit, WINDOW_UPDATE, 0, 0, &10_u32.to_be_bytes());
    assert_eq!(connection.refusals(), credit);
}

#[test]
fn an_overload_sheds_the_older_calls_of_a_read() {
    let mut connection = Connection::overloaded();
    let calls = [3, 5, 7, 9].map(|stream| call(stream, "20m"));
    // They have waited about 18, 13.5, 9 and 4.5 ms.
    assert_eq!(
        connection.turn(&calls.concat(), [982, 1_000, 1_000]),
        calls[2..].concat()
    );
    let refused = [3, 5].map(|stream| reset(stream, REFUSED_STREAM));
    assert!(connection.refusals().starts_with(&refused.concat()));
}

#[test]
fn an_overload_prefers_new_calls_when_there_are_enough() {
    let calls: Vec<_> = (1..=30).map(|n| call(2 * n + 1, "20m")).collect();
    let mut connection = Connection::overloaded();
    assert!(connection.turn(&calls[0], [985, 985, 1_000]).is_empty());
    assert_eq!(
        connection.turn(&calls[1..].concat(), [1_000, 1_000, 1_006]),
        calls[6..].concat()
    );
}

#[test]
fn a_caller_who_can_wait_is_never_shed() {
    for timeout in ["1151m", "2S", "1M", "1H", "soon"] {
        let calls = [call(3, "20m"), call(5, timeout), call(7, "20m")];
        assert_eq!(
            Connection::overloaded().turn(&calls.concat(), [0, 0, 1_000]),
            calls[1]
        );
    }
}

#[test]
fn an_overload_ends() {
    let late = call(3, "20m");
    assert_eq!(
        Connection::overloaded().turn(&late, [1_070, 1_070, 1_085]),
        late
    );
}

#[test]
fn what_cannot_be_followed_is_passed_on_whole() {
    let (mut continued, mut malformed, mut too_long) = (Vec::new(), Vec::new(), Vec::new());
    write_frame(&mut continued, HEADERS, 0, 3, &[0x83]);
    write_frame(&mut malformed, HEADERS, END_HEADERS, 3, &[0xff, 0x7f]);
    write_frame(&mut too_long, DATA, 0, 1, &[0; 20_000]);
    for odd in [
        continued,
        malformed,
        too_long[..17_000].to_vec(),
        call(1, "20m"),
    ] {
        let (mut connection, late) = (Connection::overloaded(), call(5, "20m"));
        let passed = [&odd, &late].map(|bytes| connection.turn(bytes, [0, 0, 1_000]));
        assert_eq!(passed.concat(), [odd, late].concat());
    }
}

#[test]
fn no_bytes_cause_a_panic_or_are_kept_for_good() {
    for seed in 0..2_000 {
        let (mut connection, mut rng) = (Connection::overloaded(), fastrand::Rng::with_seed(seed));
        let calls = (1..9).map(|n| [call(2 * n + 1, "20m"), reset(rng.u32(..30), 8)].concat());
        let mut bytes = calls.collect::<Vec<_>>().concat();
        for _ in 0..rng.u8(..6) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        for piece in bytes.chunks(rng.usize(1..200)) {
            connection.turn(piece, [0, 0, 1_000]);
        }
        let Connection {
            shedder, backlog, ..
        } = connection;
        assert!(!shedder.can_go_on(&backlog.bytes), "{seed}");
        assert!(
            shedder.abandoned.is_empty() || shedder.protocol == Protocol::Opaque,
            "{seed}"
        );
    }
}
