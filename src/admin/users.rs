//! The format of `--admin-users`: a name, a role and a token's digest on each line.

use std::fmt;
use std::str::FromStr;

use foldhash::HashMap;
use serde::Serialize;
use utoipa::ToSchema;

use super::token::Token;

const MAX_NAME_BYTES: usize = 100;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// Each role may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Viewer,
    Support,
    Editor,
}

pub struct User {
    pub name: String,
    pub role: Role,
    pub(super) token: Token,
}

/// None of these quotes the line, where someone may have pasted a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadUser {
    #[error("write NAME ROLE sha256:DIGEST")]
    Fields,
    #[error("a name must be 1 to {MAX_NAME_BYTES} bytes of letters, digits and . _ - @ + '")]
    Name,
    #[error("the role must be viewer, support or editor")]
    Role,
    #[error("the token must be given as its digest: sha256: and 64 hexadecimal digits")]
    Digest,
    #[error("another line has the same name or token")]
    Repeated,
}

impl FromStr for Role {
    type Err = BadUser;

    fn from_str(text: &str) -> Result<Self, BadUser> {
        let mut roles = [Self::Viewer, Self::Support, Self::Editor].into_iter();
        let role = roles.find(|role| role.to_string() == text);
        role.ok_or(BadUser::Role)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Viewer => "viewer",
            Self::Support => "support",
            Self::Editor => "editor",
        })
    }
}

impl User {
    pub fn new(name: &str, role: Role, token: Token) -> Result<Self, BadUser> {
        let is_allowed = |c: char| c.is_alphanumeric() || "._-@+'".contains(c);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(BadUser::Name);
        }
        let name = name.to_owned();
        Ok(Self { name, role, token })
    }

    pub fn to_line(&self) -> String {
        format!("{} {} {}\n", self.name, self.role, self.token.digest())
    }

    /// The name on a line, even if the rest of the line is bad.
    pub fn name_on(line: &str) -> Option<&str> {
        fields(line).next()
    }

    fn from_line(line: &str) -> Result<Self, BadUser> {
        let [name, role, digest] = Vec::from_iter(fields(line))[..] else {
            return Err(BadUser::Fields);
        };
        let token = Token::from_digest(digest).ok_or(BadUser::Digest)?;
        Self::new(name, role.parse()?, token)
    }
}

fn fields(line: &str) -> impl Iterator<Item = &str> {
    let before_comment = line.split('#').next().unwrap_or_default();
    before_comment
        .trim_start_matches(BYTE_ORDER_MARK)
        .split_whitespace()
}

/// What a file says. Each line stands alone, so that a bad one cannot undo a removal.
#[derive(Default)]
pub struct Users {
    pub valid: Vec<User>,
    /// The lines that let nobody in, by number.
    pub bad: Vec<(usize, BadUser)>,
}

impl Users {
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let lines = (1..).zip(text.lines());
        let lines = Vec::from_iter(lines.filter_map(|(number, line)| {
            Some((number, User::name_on(line)?, User::from_line(line)))
        }));
        // Whoever adds a line to demote a user or to replace a token means the old one to end.
        let (mut names, mut tokens) = (HashMap::default(), HashMap::default());
        for (_, name, user) in &lines {
            *names.entry(*name).or_insert(0) += 1;
            if let Ok(user) = user {
                *tokens.entry(user.token.digest()).or_insert(0) += 1;
            }
        }
        let mut users = Self::default();
        for (number, name, user) in lines {
            match user {
                Ok(user) if names[name] == 1 && tokens[&user.token.digest()] == 1 => {
                    users.valid.push(user);
                }
                Ok(_) => users.bad.push((number, BadUser::Repeated)),
                Err(error) => users.bad.push((number, error)),
            }
        }
        users
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(token: &str) -> String {
        token.parse::<Token>().unwrap().digest()
    }

    fn names(users: &Users) -> Vec<&str> {
        users.valid.iter().map(|user| &*user.name).collect()
    }

    #[test]
    fn a_file_from_any_editor_is_read() {
        let (a, b) = (digest("a"), digest("b"));
        let text = format!(
            "\u{feff}ann editor {a}\r\n\r\n# bob editor {a}\r\n\tzoë@example.com\tviewer  {b} # "
        );
        let users = Users::parse(&[text.as_bytes(), b"caf\xe9"].concat());
        assert_eq!(names(&users), ["ann", "zoë@example.com"]);
        assert_eq!(users.bad, []);
    }

    #[test]
    fn a_bad_line_lets_nobody_in_and_spoils_no_other() {
        let (a, b) = (digest("a"), digest("b"));
        for (line, error) in [
            ("bob editor".to_owned(), BadUser::Fields),
            (format!("bob smith editor {b}"), BadUser::Fields),
            (format!("bob admin {b}"), BadUser::Role),
            (format!("b\u{1b}b editor {b}"), BadUser::Name),
            ("bob editor the-token-itself".to_owned(), BadUser::Digest),
            (format!("bob editor {}", &b[..70]), BadUser::Digest),
        ] {
            let users = Users::parse(format!("{line}\nann viewer {a}").as_bytes());
            assert_eq!(names(&users), ["ann"]);
            assert_eq!(users.bad, [(1, error)]);
        }
    }

    #[test]
    fn a_repeated_name_or_token_counts_on_neither_line() {
        let (a, b) = (digest("a"), digest("b"));
        for second in [
            format!("ann viewer {b}"),
            format!("bob viewer {a}"),
            "ann nobody".to_owned(),
        ] {
            let users = Users::parse(format!("ann editor {a}\n{second}").as_bytes());
            assert!(users.valid.is_empty(), "{second}");
            assert_eq!(users.bad[0], (1, BadUser::Repeated));
        }
    }
}
