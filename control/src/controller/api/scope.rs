//! Who may call each route. [`Routes`] has no way to add a route without its scope.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{RawPathParams, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use flint_service::ApiResult;
use flint_service::http::Caller;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter, UtoipaMethodRouterExt};

use super::Api;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// Only an admin token may call the route.
    Admin,
    /// So may a token of the tenant that the path names. A path that names none admits no tenant.
    Tenant,
}

pub struct Routes(OpenApiRouter<Arc<Api>>);

impl Routes {
    pub fn new(document: OpenApi) -> Routes {
        Routes(OpenApiRouter::with_openapi(document))
    }

    pub fn add(self, scope: Scope, route: UtoipaMethodRouter<Arc<Api>>) -> Routes {
        let check = middleware::from_fn_with_state(scope, check);
        Routes(self.0.routes(route.map(|methods| methods.route_layer(check))))
    }

    pub fn finish(self) -> (axum::Router<Arc<Api>>, OpenApi) {
        self.0.split_for_parts()
    }
}

async fn check(
    State(scope): State<Scope>,
    Extension(caller): Extension<Caller>,
    path: RawPathParams,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let tenant = path.iter().find(|(name, _)| scope == Scope::Tenant && *name == "tenant");
    caller.require(tenant.map(|(_, tenant)| tenant))?;
    Ok(next.run(request).await)
}
