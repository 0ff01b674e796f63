//! The console's files, served from the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// Nothing from other hosts, no inline script, and no framing.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html", include_str!("console/index.html")),
    ("/style.css", "text/css", include_str!("console/style.css")),
    (
        "/icon.svg",
        "image/svg+xml",
        include_str!("console/icon.svg"),
    ),
    (
        "/main.js",
        "text/javascript",
        include_str!("console/main.js"),
    ),
    ("/kit.js", "text/javascript", include_str!("console/kit.js")),
    (
        "/overview.js",
        "text/javascript",
        include_str!("console/overview.js"),
    ),
    (
        "/rules.js",
        "text/javascript",
        include_str!("console/rules.js"),
    ),
    (
        "/form.js",
        "text/javascript",
        include_str!("console/form.js"),
    ),
    (
        "/callers.js",
        "text/javascript",
        include_str!("console/callers.js"),
    ),
    (
        "/history.js",
        "text/javascript",
        include_str!("console/history.js"),
    ),
];

pub(super) fn router() -> Router {
    FILES
        .into_iter()
        .fold(Router::new(), |router, (path, kind, content)| {
            let headers = [
                (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
                (header::CONTENT_SECURITY_POLICY, POLICY.into()),
                (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
                (header::CACHE_CONTROL, "no-cache".into()),
            ];
            router.route(path, get((headers, content)))
        })
}
