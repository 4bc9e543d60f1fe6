//! Who may call each route. [`Routes`] has no way to add a route without saying so.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{RawPathParams, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use flint_proto::agent_api::{ComputeKey, Name};
use flint_service::http::bearer_token;
use flint_service::{ApiError, ApiResult};
use tokio::sync::OwnedSemaphorePermit;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter, UtoipaMethodRouterExt};

use super::{Api, REQUESTS_MAX};
use crate::model::{Access, forbidden};
use crate::store::TOKEN_TENANT;

/// The narrowest token that may call a route. A path that lacks the names which its scope needs
/// admits only wider tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Admin,
    /// A token for all the branches of the tenant that the path names.
    Tenant,
    /// Any token of that tenant. The handler shows only the branches that the token has.
    List,
    /// A token that has the branch that the path names.
    Branch,
    /// A token that has the branch of the endpoint that the path names, if that exists. The handler
    /// checks the row that it acts on again, with [`Access::endpoint`].
    Endpoint,
    /// Any valid token.
    Any,
}

/// Whether a read-only token may call a route's `GET`. It may never call another method.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadOnly {
    /// The answer has no secret, or the handler leaves it out for such a token.
    MayGet,
    Refused,
}

pub struct Routes(OpenApiRouter<Arc<Api>>);

impl Routes {
    pub fn new(document: OpenApi) -> Routes {
        Routes(OpenApiRouter::with_openapi(document))
    }

    pub fn add(
        self,
        scope: Scope,
        read_only: ReadOnly,
        route: UtoipaMethodRouter<Arc<Api>>,
    ) -> Routes {
        let check = middleware::from_fn_with_state((scope, read_only), check);
        Routes(self.0.routes(route.map(|methods| methods.route_layer(check))))
    }

    pub fn finish(self) -> (axum::Router<Arc<Api>>, OpenApi) {
        self.0.split_for_parts()
    }
}

/// A request's place among those of its token's tenant. An answer that streams keeps it.
#[derive(Clone)]
pub struct Place(
    #[expect(dead_code, reason = "it is only held")] Option<Arc<OwnedSemaphorePermit>>,
);

/// Gives the request its [`Access`].
pub async fn identify(
    api: State<Arc<Api>>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let access = api.access(bearer_token(&request).unwrap_or_default())?;
    request.extensions_mut().insert(access);
    request.extensions_mut().insert(api.0.clone());
    Ok(next.run(request).await)
}

async fn check(
    State((scope, read_only)): State<(Scope, ReadOnly)>,
    Extension(api): Extension<Arc<Api>>,
    Extension(access): Extension<Access>,
    path: RawPathParams,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let text = |key| path.iter().find(|it| it.0 == key).map(|it| it.1);
    let name = |key| text(key)?.parse::<Name>().ok();
    let tenant = name("tenant").filter(|_| scope != Scope::Admin);
    let is_foreign = |own: &&Name| scope != Scope::Any && tenant.as_ref() != Some(own);
    if let Some(own) = access.tenant.as_ref().filter(is_foreign) {
        let scope = format!("the branches, endpoints and settings of tenant \"{own}\"");
        return Err(forbidden(format!("this token is only for {scope}")));
    }
    if access.read_only && !request.method().is_safe() {
        return Err(forbidden("this token is read-only"));
    }
    if access.read_only && read_only == ReadOnly::Refused {
        return Err(forbidden("this token is read-only, and the answer could have a password"));
    }
    match (scope, tenant.zip(name("endpoint"))) {
        _ if access.branches.is_none() => {}
        (Scope::List | Scope::Any, _) => {}
        (Scope::Branch, _) => {
            access.require_branch(text("branch").and_then(|it| it.parse().ok()).as_ref())?
        }
        (Scope::Endpoint, Some((tenant, endpoint))) => {
            let row = api.fleet.store.endpoint(&ComputeKey { tenant, endpoint })?;
            row.map(|row| access.endpoint(row)).transpose()?;
        }
        _ => access.require_branch(None)?,
    }
    let named = name("tenant").map(|name| api.fleet.store.tenant(&name)).transpose()?.flatten();
    if let Some(row) = named.as_ref().filter(|row| row.is_deleted()) {
        return Err(ApiError::not_found(format!("tenant \"{}\" is deleted", row.id)));
    }
    let permit = access
        .tenant
        .as_ref()
        .map(|tenant| api.requests.of(tenant).try_acquire_owned().map(Arc::new));
    let place = Place(permit.transpose().map_err(|_| {
        let message =
            format!("a tenant's tokens have a limit of {REQUESTS_MAX} requests at a time");
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
    })?);
    request.extensions_mut().insert(place.clone());
    match (access.tenant, named) {
        (Some(own), Some(row)) => Ok(TOKEN_TENANT.scope((own, row.id), next.run(request)).await),
        (Some(_), None) if scope != Scope::Any => Err(ApiError::wrong_token()),
        _ => Ok(next.run(request).await),
    }
}
