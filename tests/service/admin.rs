//! Operating rategate: the admin API, the CLI and the console.

mod access;

use crate::support::{Builder, Rategate};

const TOKEN: &str = "the-token-of-the-tests";

fn with_admin() -> Builder {
    Rategate::builder().env("RATEGATE_ADMIN_TOKEN", TOKEN)
}
