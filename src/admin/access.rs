//! Who gets in: whoever sends a known token, unless a browser sends it for another site. Their role
//! then decides which routes answer them.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use serde::Serialize;
use utoipa::ToSchema;

use super::error::Failure;
use super::token::Token;
use super::users::Role;
use super::users_file::UsersFile;
use crate::stats::printable;

/// `--admin-token` and `--admin-users`.
pub struct Access {
    pub token: Option<Token>,
    pub users: Option<UsersFile>,
}

/// Whose token a request has.
#[derive(Clone, Serialize, ToSchema)]
pub(super) struct Identity {
    /// Null for `--admin-token`, which is shared.
    pub name: Option<String>,
    pub role: Role,
}

impl Identity {
    pub const SHARED: Self = Self {
        name: None,
        role: Role::Editor,
    };

    /// A claim is believed only where there is no name.
    pub fn author(self, claimed: Option<String>) -> Option<String> {
        self.name.or(claimed)
    }
}

/// An author as the history has it.
pub(super) fn author_or_default(author: Option<&str>) -> String {
    printable(author.unwrap_or("admin API"), 200)
}

impl Access {
    /// What replicas that admit the same people have in common, and nobody else can guess.
    pub fn secrets(&self) -> Vec<Vec<u8>> {
        let token = self.token.as_ref().map(Token::digest);
        let users = self.users.as_ref().and_then(UsersFile::digests);
        token.into_iter().chain(users).map(Vec::from).collect()
    }

    async fn identify(&self, headers: &HeaderMap) -> Option<Identity> {
        let credentials = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
        let (scheme, token) = credentials.split_once(' ')?;
        let token: Token = token.parse().ok()?;
        if !scheme.eq_ignore_ascii_case("bearer") {
            return None;
        }
        if self.token.as_ref() == Some(&token) {
            return Some(Identity::SHARED);
        }
        let (name, role) = self.users.as_ref()?.find(&token).await?;
        let name = Some(name);
        Some(Identity { name, role })
    }
}

pub(super) async fn authenticate(
    State(access): State<Arc<Access>>,
    mut request: Request,
    next: Next,
) -> Response {
    // Browsers set this header and pages cannot forge it, so it stops requests from other sites
    // even where a proxy adds the token to every request.
    let site = request.headers().get("sec-fetch-site");
    if site.is_some_and(|site| site != "same-origin" && site != "none") {
        let message = "requests from other sites are refused";
        return (StatusCode::FORBIDDEN, refusal(message)).into_response();
    }
    let Some(identity) = access.identify(request.headers()).await else {
        let challenge = [(header::WWW_AUTHENTICATE, "Bearer")];
        let message = "the admin token is missing or wrong";
        return (StatusCode::UNAUTHORIZED, challenge, refusal(message)).into_response();
    };
    request.extensions_mut().insert(identity);
    let uncached = [(header::CACHE_CONTROL, "no-store")];
    (uncached, next.run(request).await).into_response()
}

pub(super) async fn authorize(
    State(needed): State<Role>,
    Extension(Identity { name, role }): Extension<Identity>,
    request: Request,
    next: Next,
) -> Response {
    if role >= needed {
        return next.run(request).await;
    }
    // A client that is still sending a large file would see a broken connection, and not the reason.
    let mut body = request.into_body().into_data_stream();
    while let Some(Ok(_)) = body.next().await {}
    let name = name.unwrap_or_default();
    let message = format!("this needs the role {needed}, and {name} has the role {role}");
    (StatusCode::FORBIDDEN, refusal(&message)).into_response()
}

fn refusal(message: &str) -> Json<Failure> {
    Json(Failure {
        error: message.to_owned(),
    })
}
