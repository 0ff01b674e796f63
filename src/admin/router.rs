//! A router that takes no route without a role.

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router, middleware};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};

use super::access::authorize;
use super::error::Failure;
use super::operations::Operations;
use super::users::Role;

pub(super) struct RoleRouter(OpenApiRouter<Arc<Operations>>);

#[derive(OpenApi)]
#[openapi(
    info(title = "rategate admin API", description = "Any answer but 200 has a `Failure` as its body."),
    components(schemas(Failure)),
    security(("token" = []))
)]
struct Description;

impl RoleRouter {
    pub fn new() -> Self {
        Self(OpenApiRouter::with_openapi(Description::openapi()))
    }

    /// Opens the routes to this role and those above it, and says so in their description.
    pub fn allow(self, role: Role, routes: UtoipaMethodRouter<Arc<Operations>>) -> Self {
        let (schemas, mut paths, handlers) = routes;
        for path in paths.paths.values_mut() {
            let methods = [
                &mut path.get,
                &mut path.put,
                &mut path.post,
                &mut path.delete,
            ];
            for operation in methods.into_iter().flatten() {
                let needs = SecurityRequirement::new("token", [role.to_string()]);
                operation.security = Some(vec![needs]);
            }
        }
        let handlers = handlers.route_layer(middleware::from_fn_with_state(role, authorize));
        Self(self.0.routes((schemas, paths, handlers)))
    }

    /// Adds the description, which every role may read.
    pub fn finish(self, operations: Operations) -> Router {
        let (router, mut description) = self.0.split_for_parts();
        let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        let components = description.components.get_or_insert_default();
        components.add_security_scheme("token", bearer);
        router
            .route("/api/v1/openapi.json", get(Json(description)))
            .with_state(operations.into())
    }
}
