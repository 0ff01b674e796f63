//! What a caller adds, as arguments of a command.

use anyhow::{Result, ensure};

/// For each argument that is one `KEY=VALUE`. The error quotes nothing, since it may hold an API key.
pub fn refuse_joined(argument: &str) -> Result<()> {
    let value = argument.split_once('=').unwrap_or_default().1.trim();
    let mut later_words = value.split([',', ';', ' ']).skip(1);
    ensure!(
        !value.ends_with([',', ';']) && !later_words.any(|word| word.contains('=')),
        "give each KEY=VALUE as an argument of its own, with no comma, as in customer=42 plan=pro"
    );
    Ok(())
}

/// As a shell would read them back.
pub fn as_arguments(adds: &[String]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "=_-+.,:/@%".contains(c);
    let quoted = |item: &String| match item.chars().all(is_plain) {
        true => item.clone(),
        false => format!("'{}'", item.replace('\'', r"'\''")),
    };
    Vec::from_iter(adds.iter().map(quoted)).join(" ")
}
