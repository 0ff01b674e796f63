//! The admin API: each operation as JSON over HTTP, and the OpenAPI description of them all.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Query, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::{Extension, Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;
use utoipa_axum::router::UtoipaMethodRouterExt;
use utoipa_axum::routes;

use super::access::Identity;
use super::browse::{Preview, RuleFilter, RuleName, RulePage, RuleView, Rules};
use super::callers::{
    CallerEdited, CallerFilter, CallerName, CallerPage, CallerView, DeleteCaller, ExportFilter,
    ImportOptions, Imported, MAX_CSV_BYTES, SetCaller,
};
use super::edit::{Apply, EditOptions, Edited, Put, Rollback};
use super::error::{Error, Failure, Result};
use super::events::{EventSearch, FoundEvents};
use super::grant::{Grant, Granted};
use super::history::{HistoryFilter, Revisions};
use super::inspect::{Explanation, Question};
use super::operations::Operations;
use super::progress::Progress;
use super::reset::{Refilled, Reset};
use super::router::RoleRouter;
use super::users::Role::{Editor, Support, Viewer};
use super::watch::{Status, TopCallers, TopFilter, TopSearch, Traffic, UnmatchedShapes};
use crate::engine::rules::RuleSpec;

/// Room for the largest rule file, as JSON.
const MAX_APPLY_BYTES: usize = 128 * 1024 * 1024;
/// For any other request. JSON takes up to eight times its size once read, in the process that decides calls.
const MAX_BODY_BYTES: usize = 2 * 1024 * 1024;

type Shared = State<Arc<Operations>>;
type Reply<T> = Result<Json<T>>;

/// The API without the check of the token. Each handler's `utoipa::path` gives both its route and
/// its part of the OpenAPI description, so the two cannot disagree.
pub(super) fn api(operations: Operations) -> Router {
    let import = routes!(import_callers, import_progress);
    RoleRouter::new()
        .allow(Viewer, routes!(whoami))
        .allow(Viewer, routes!(status))
        .allow(Viewer, routes!(traffic))
        .allow(Viewer, routes!(top, search_top))
        .allow(Viewer, routes!(unmatched))
        .allow(Viewer, routes!(list_rules))
        .allow(Viewer, routes!(get_rule))
        .allow(Viewer, routes!(preview))
        .allow(Viewer, routes!(export))
        .allow(Viewer, routes!(history))
        .allow(Viewer, routes!(explain))
        .allow(Viewer, routes!(events))
        .allow(Support, routes!(reset))
        .allow(Support, routes!(grant))
        .allow(Editor, routes!(put_rule, delete_rule))
        .allow(
            Editor,
            routes!(apply).layer(DefaultBodyLimit::max(MAX_APPLY_BYTES)),
        )
        .allow(Editor, routes!(rollback))
        .allow(Editor, routes!(set_caller))
        .allow(Editor, routes!(delete_caller))
        .allow(Editor, import.layer(DefaultBodyLimit::max(MAX_CSV_BYTES)))
        // These only read, but they hand out API keys. `get_caller` finds one by its digest.
        .allow(Editor, routes!(get_caller))
        .allow(Editor, routes!(list_callers))
        .allow(Editor, routes!(export_callers))
        .finish(operations)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// The name and the role of the token's holder
#[utoipa::path(get, path = "/api/v1/whoami", responses((status = 200, body = Identity)))]
async fn whoami(Extension(identity): Extension<Identity>) -> Json<Identity> {
    Json(identity)
}

/// The state of this replica, its rule sources and Redis, and a list of all replicas
#[utoipa::path(get, path = "/api/v1/status", responses((status = 200, body = Status)))]
async fn status(State(operations): Shared) -> Reply<Status> {
    operations.status().await.map(Json)
}

/// All replicas' calls in each of the last seconds
#[utoipa::path(get, path = "/api/v1/traffic", responses((status = 200, body = Traffic)))]
async fn traffic(State(operations): Shared) -> Reply<Traffic> {
    operations.traffic().await.map(Json)
}

/// The busiest and the most denied callers of each rule
#[utoipa::path(get, path = "/api/v1/top", params(TopFilter), responses((status = 200, body = TopCallers)))]
async fn top(State(operations): Shared, Params(filter): Params<TopFilter>) -> Reply<TopCallers> {
    operations.top(filter.into()).await.map(Json)
}

/// The same, of the callers that a search finds. It is a POST, so that no URL holds a key
#[utoipa::path(post, path = "/api/v1/top", request_body = TopSearch, responses((status = 200, body = TopCallers)))]
async fn search_top(State(operations): Shared, Body(search): Body<TopSearch>) -> Reply<TopCallers> {
    operations.top(search).await.map(Json)
}

/// The shapes of the descriptors that matched no rule
#[utoipa::path(get, path = "/api/v1/unmatched", responses((status = 200, body = UnmatchedShapes)))]
async fn unmatched(State(operations): Shared) -> Reply<UnmatchedShapes> {
    operations.unmatched().await.map(Json)
}

/// A page of the rules from every source
#[utoipa::path(get, path = "/api/v1/rules", params(RuleFilter), responses((status = 200, body = RulePage)))]
async fn list_rules(
    State(operations): Shared,
    Params(filter): Params<RuleFilter>,
) -> Reply<RulePage> {
    operations.list(filter).await.map(Json)
}

/// One rule
#[utoipa::path(get, path = "/api/v1/rule", params(RuleName), responses((status = 200, body = RuleView), (status = 404, body = Failure)))]
async fn get_rule(State(operations): Shared, Params(name): Params<RuleName>) -> Reply<RuleView> {
    operations.get(&name).await.map(Json)
}

/// Create or replace a rule
#[utoipa::path(put, path = "/api/v1/rule", params(EditOptions), request_body = Put, responses((status = 200, body = Edited), (status = 409, body = Failure)))]
async fn put_rule(
    State(operations): Shared,
    Authored(options): Authored,
    Body(put): Body<Put>,
) -> Reply<Edited> {
    operations.put(put, options).await.map(Json)
}

/// Delete a rule
#[utoipa::path(delete, path = "/api/v1/rule", params(Delete), responses((status = 200, body = Edited), (status = 409, body = Failure)))]
async fn delete_rule(
    State(operations): Shared,
    Extension(identity): Extension<Identity>,
    Params(delete): Params<Delete>,
) -> Reply<Edited> {
    let Delete {
        domain,
        name,
        version,
        author,
        dry_run,
    } = delete;
    let author = identity.author(author);
    operations
        .delete(
            RuleName { domain, name },
            version,
            EditOptions { author, dry_run },
        )
        .await
        .map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Delete {
    domain: Option<String>,
    name: String,
    /// Fail unless the rule is still at this version.
    version: Option<String>,
    author: Option<String>,
    #[serde(default)]
    dry_run: bool,
}

/// Check a rule, and restate it in words
#[utoipa::path(post, path = "/api/v1/preview", request_body = RuleSpec, responses((status = 200, body = Preview)))]
async fn preview(State(operations): Shared, spec: Result<Body<RuleSpec>>) -> Reply<Preview> {
    operations
        .preview(spec.map(|Body(spec)| spec))
        .await
        .map(Json)
}

/// Every rule in Postgres
#[utoipa::path(get, path = "/api/v1/export", responses((status = 200, body = Rules)))]
async fn export(State(operations): Shared) -> Reply<Rules> {
    operations.export().await.map(Json)
}

/// Make Postgres hold these rules, in one transaction
#[utoipa::path(post, path = "/api/v1/apply", params(EditOptions), request_body = Apply, responses((status = 200, body = Edited)))]
async fn apply(
    State(operations): Shared,
    Authored(options): Authored,
    Body(apply): Body<Apply>,
) -> Reply<Edited> {
    operations.apply(apply, options).await.map(Json)
}

/// The revisions of the rules in Postgres, and the resets and grants
#[utoipa::path(get, path = "/api/v1/history", params(HistoryFilter), responses((status = 200, body = Revisions)))]
async fn history(
    State(operations): Shared,
    Params(filter): Params<HistoryFilter>,
) -> Reply<Revisions> {
    operations.history(filter).await.map(Json)
}

/// Undo one revision
#[utoipa::path(post, path = "/api/v1/rollback", params(EditOptions), request_body = Rollback, responses((status = 200, body = Edited), (status = 409, body = Failure)))]
async fn rollback(
    State(operations): Shared,
    Authored(options): Authored,
    Body(rollback): Body<Rollback>,
) -> Reply<Edited> {
    operations.rollback(rollback, options).await.map(Json)
}

/// A page of the callers from every source
#[utoipa::path(post, path = "/api/v1/callers/list", request_body = CallerFilter, responses((status = 200, body = CallerPage)))]
async fn list_callers(
    State(operations): Shared,
    Body(filter): Body<CallerFilter>,
) -> Reply<CallerPage> {
    operations.list_callers(filter).await.map(Json)
}

/// One caller, or the narrowest range around an address. It is a POST, so that no URL holds a key
#[utoipa::path(post, path = "/api/v1/callers/get", request_body = CallerName, responses((status = 200, body = CallerView), (status = 404, body = Failure)))]
async fn get_caller(State(operations): Shared, Body(name): Body<CallerName>) -> Reply<CallerView> {
    operations.get_caller(name).await.map(Json)
}

/// Create a caller, or change the given parts of one
#[utoipa::path(post, path = "/api/v1/callers/set", request_body = SetCaller, responses((status = 200, body = CallerEdited)))]
async fn set_caller(
    State(operations): Shared,
    Params(NoParams {}): Params<NoParams>,
    Body(set): Body<SetCaller>,
) -> Reply<CallerEdited> {
    operations.set_caller(set).await.map(Json)
}

/// Delete a caller
#[utoipa::path(post, path = "/api/v1/callers/delete", request_body = DeleteCaller, responses((status = 200, body = CallerEdited), (status = 404, body = Failure)))]
async fn delete_caller(
    State(operations): Shared,
    Params(NoParams {}): Params<NoParams>,
    Body(delete): Body<DeleteCaller>,
) -> Reply<CallerEdited> {
    operations.delete_caller(delete).await.map(Json)
}

/// A `dry_run` that is put in the query, as it is for rules, must not make the change.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoParams {}

/// Write a CSV file's callers to Postgres, in one transaction
#[utoipa::path(post, path = "/api/v1/callers/import", params(ImportOptions), request_body(content = String, content_type = "text/csv"), responses((status = 200, body = Imported)))]
async fn import_callers(
    State(operations): Shared,
    Params(options): Params<ImportOptions>,
    csv: std::result::Result<Bytes, BytesRejection>,
) -> Reply<Imported> {
    let csv = csv.map_err(|e| Error::Invalid(e.body_text()))?;
    operations.import_callers(csv, options).await.map(Json)
}

/// How far the import on this replica has got
#[utoipa::path(get, path = "/api/v1/callers/import", responses((status = 200, body = Progress)))]
async fn import_progress(State(operations): Shared) -> Json<Progress> {
    Json(operations.imports.progress())
}

/// The callers in Postgres as CSV
#[utoipa::path(get, path = "/api/v1/callers/export", params(ExportFilter), responses((status = 200, body = String, content_type = "text/csv")))]
async fn export_callers(
    State(operations): Shared,
    Params(filter): Params<ExportFilter>,
) -> Result<impl IntoResponse> {
    let csv = operations.export_callers(filter).await?;
    Ok(([(CONTENT_TYPE, "text/csv; charset=utf-8")], csv))
}

/// The rules that apply to a call, and why others do not; it charges nothing
#[utoipa::path(post, path = "/api/v1/explain", request_body = Question, responses((status = 200, body = Explanation)))]
async fn explain(State(operations): Shared, Body(question): Body<Question>) -> Reply<Explanation> {
    operations.explain(question).await.map(Json)
}

/// Who was limited, and when. It is a POST, so that no URL holds a caller's values
#[utoipa::path(post, path = "/api/v1/events", request_body = EventSearch, responses((status = 200, body = FoundEvents)))]
async fn events(State(operations): Shared, Body(search): Body<EventSearch>) -> Reply<FoundEvents> {
    operations.events(search).await.map(Json)
}

/// Refill one caller's buckets
#[utoipa::path(post, path = "/api/v1/reset", params(Claim), request_body = Reset, responses((status = 200, body = Refilled)))]
async fn reset(
    State(operations): Shared,
    Extension(identity): Extension<Identity>,
    Params(claim): Params<Claim>,
    Body(reset): Body<Reset>,
) -> Reply<Refilled> {
    let author = identity.author(claim.author);
    to_the_end(async move { operations.reset_by(author, reset).await }).await
}

/// Give one caller more than their limit, until it is used or the window ends
#[utoipa::path(post, path = "/api/v1/grant", params(Claim), request_body = Grant, responses((status = 200, body = Granted)))]
async fn grant(
    State(operations): Shared,
    Extension(identity): Extension<Identity>,
    Params(claim): Params<Claim>,
    Body(grant): Body<Grant>,
) -> Reply<Granted> {
    let author = identity.author(claim.author);
    to_the_end(async move { operations.grant_by(author, grant).await }).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Claim {
    /// For the history. A user's own name takes its place.
    author: Option<String>,
}

/// Goes on if the client hangs up, which could otherwise leave a reset made and not recorded.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Reply<T> {
    let done = tokio::spawn(work).await;
    done.map_err(|error| Error::Unavailable(error.to_string()))?
        .map(Json)
}

/// An edit's options, with the user's name in place of any author that they claim.
struct Authored(EditOptions);

impl<S: Sync> FromRequestParts<S> for Authored {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Params::<EditOptions>(mut options) = Params::from_request_parts(parts, state).await?;
        if let Some(identity) = parts.extensions.get::<Identity>() {
            options.author = identity.clone().author(options.author);
        }
        Ok(Self(options))
    }
}

/// axum's `Query`, but failing in our format.
struct Params<T>(T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let query = Query::try_from_uri(&parts.uri).map_err(|e| Error::Invalid(cause(&e)))?;
        Ok(Self(query.0))
    }
}

/// The same for `Json`, and whatever the content type.
struct Body<T>(T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state)
            .await
            .map_err(|e| Error::Invalid(e.body_text()))?;
        let json = Json::from_bytes(&bytes).map_err(|e| Error::Invalid(cause(&e)))?;
        Ok(Self(json.0))
    }
}

/// The field and what is wrong with it, without axum's preamble or a position in the JSON.
fn cause(rejection: &dyn std::error::Error) -> String {
    let text = rejection.source().unwrap_or(rejection).to_string();
    text.rsplit_once(" at line ")
        .map_or(&*text, |(cause, _)| cause)
        .to_owned()
}
