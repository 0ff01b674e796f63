//! One spelling for each path: that which Envoy gives it under `deploy/envoy/envoy.yaml`.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPath {
    #[error("the path must start with /")]
    Relative,
    /// Servers disagree on what these mean, so no spelling would be right for all of them.
    #[error("the path must not hold %2F, %5C, %00, #, //.., /;/ or an escape within an escape")]
    Ambiguous,
}

/// Leaves out the query, escapes what needs it and nothing else, resolves `.` and `..`, and merges slashes.
pub(super) fn normalised(uri: &[u8]) -> Result<Vec<u8>, BadPath> {
    if uri.contains(&b'#') {
        return Err(BadPath::Ambiguous);
    }
    let sent = uri.split(|&byte| byte == b'?').next().unwrap_or(uri);
    let segments = match sent {
        b"*" => return Ok(sent.to_vec()),
        [b'/', rest @ ..] => rest.split(|byte| b"/\\".contains(byte)),
        _ => return Err(BadPath::Relative),
    };
    let (mut path, mut has_merged, mut ends_in_slash) =
        (Vec::with_capacity(sent.len()), false, false);
    let mut has_only_parameters = false;
    for segment in segments {
        // Some servers take `/;x/login` for `/login`.
        if std::mem::replace(&mut has_only_parameters, segment.starts_with(b";")) {
            return Err(BadPath::Ambiguous);
        }
        let start = path.len();
        path.push(b'/');
        push_respelled(&mut path, segment)?;
        let segment = &path[start + 1..];
        // Some servers drop a segment's parameters, and so take `..;x` for `..`.
        let kept = match segment.split(|&byte| byte == b';').next() {
            Some(b"..") if has_merged => return Err(BadPath::Ambiguous),
            Some(b"..") => path[..start]
                .iter()
                .rposition(|&byte| byte == b'/')
                .unwrap_or(0),
            Some(b".") => start,
            _ if segment.is_empty() => {
                has_merged |= start > 0;
                start
            }
            _ => path.len(),
        };
        ends_in_slash = kept < path.len();
        path.truncate(kept);
    }
    path.extend(ends_in_slash.then_some(b'/'));
    Ok(path)
}

fn push_respelled(path: &mut Vec<u8>, mut segment: &[u8]) -> Result<(), BadPath> {
    let is_special = |byte: &u8| matches!(byte, 0..=b' ' | b'"' | b'%' | b'<' | b'>' | b'^' | b'`' | b'{'..=b'}' | 0x7f..);
    while let Some(at) = segment.iter().position(is_special) {
        let (before, escape) = segment.split_at(at);
        path.extend_from_slice(before);
        if escape[0] != b'%' {
            path.extend_from_slice(format!("%{:02X}", escape[0]).as_bytes());
            segment = &escape[1..];
            continue;
        }
        let digit = |at: usize| char::from(*escape.get(at)?).to_digit(16);
        let (byte, length) = match digit(1)
            .zip(digit(2))
            .map(|(high, low)| (high * 16 + low) as u8)
        {
            Some(b'/' | b'\\' | 0) => return Err(BadPath::Ambiguous),
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => (byte, 3),
            // Decoding `%%32%66` would make the escape `%2f`.
            None if escape[1..].iter().take(2).any(|&byte| byte == b'%') => {
                return Err(BadPath::Ambiguous);
            }
            _ => (b'%', 1),
        };
        path.push(byte);
        segment = &escape[length..];
    }
    path.extend_from_slice(segment);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_path_meet() {
        for (expected, spellings) in [
            (
                "/login",
                &[
                    "/login?a=/../b%2F",
                    "//login",
                    "/./login",
                    "/../login",
                    "/a/%2e%2E/login",
                    "/a/..;x/login",
                    r"/a\..\login",
                    "/%6cogin",
                ][..],
            ),
            ("/a/", &["/a//", "/a/.", "/a/b/..", "/a/b/../"]),
            ("/%7Ba%7D/%C3%A9", &["/{a}/é", "/%7Ba%7D/%C3%A9"]),
            ("/", &["/", "/?", "/..", "///"]),
            ("/a%20b/%/%zz;x/...", &["/a%20b/%/%zz;x/..."]),
        ] {
            for spelling in spellings {
                assert_eq!(
                    normalised(spelling.as_bytes()).unwrap(),
                    expected.as_bytes(),
                    "{spelling}"
                );
            }
        }
    }

    #[test]
    fn what_servers_read_differently_is_refused() {
        for path in [
            "/a/..%2flogin",
            "/a%5Cb",
            "/login#x",
            "/login%00",
            "/a//../login",
            "/;x/login",
            "/%%32%66",
        ] {
            assert_eq!(
                normalised(path.as_bytes()),
                Err(BadPath::Ambiguous),
                "{path}"
            );
        }
        for path in ["", "login", "?a", "http://shop/login"] {
            assert_eq!(
                normalised(path.as_bytes()),
                Err(BadPath::Relative),
                "{path}"
            );
        }
    }
}
