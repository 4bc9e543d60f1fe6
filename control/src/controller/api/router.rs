//! All the routes together, and `/openapi.json`, which is made from them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use flint_service::ApiError;
use tokio_util::sync::CancellationToken;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

use super::extract::BODY_BYTES_MAX;
use super::scope::{self, Routes};
use super::{
    Api, admin, audit, branches, endpoints, events, logins, restores, routers, tenants, usage,
};

/// The errors with which any route can answer.
const ERRORS: [(&str, &str); 9] = [
    ("400", "A name, the query, the body or a Postgres setting is wrong"),
    ("401", "The token is missing or wrong"),
    ("403", "The token does not allow this, or the tenant is at one of its limits"),
    ("404", "There is no such thing"),
    ("409", "It does not fit what there is now"),
    ("413", "The body has more than 256 kB"),
    ("422", "Postgres did not start; the message quotes its log"),
    ("429", "The tenant's tokens have too many requests in progress"),
    ("503", "An agent or storage does not answer; try again"),
];

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Flint",
        description = "Every call is safe to repeat, and runs to its end even if the client goes away."
    ),
    components(schemas(ApiError)),
    security(("token" = []))
)]
struct Document;

fn all() -> (Router<Arc<Api>>, utoipa::openapi::OpenApi) {
    let parts = [
        admin::routes,
        tenants::routes,
        branches::routes,
        restores::routes,
        logins::routes,
        endpoints::routes,
        usage::routes,
        audit::routes,
        events::routes,
    ];
    parts.into_iter().fold(Routes::new(Document::openapi()), |all, add| add(all)).finish()
}

pub fn router(api: Arc<Api>) -> Router {
    let (routes, _) = all();
    // A request passes these from the last to the first.
    let routes = routes
        .layer(middleware::from_fn_with_state(api.clone(), routers::pass_changes_on))
        .layer(middleware::from_fn_with_state(api.clone(), audit::record))
        .layer(middleware::from_fn_with_state(api.clone(), scope::identify))
        .layer(middleware::from_fn(run_to_the_end));
    routes.merge(routers::routes()).layer(DefaultBodyLimit::max(BODY_BYTES_MAX)).with_state(api)
}

pub fn document() -> utoipa::openapi::OpenApi {
    let (_, mut document) = all();
    document.info.license = None;
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    for item in document.paths.paths.values_mut() {
        let operations =
            [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            for (status, cause) in ERRORS {
                let content = Content::new(Some(Ref::from_schema_name("ApiError")));
                let response =
                    ResponseBuilder::new().description(cause).content("application/json", content);
                operation.responses.responses.insert(status.into(), response.build().into());
            }
        }
    }
    document
}

/// Axum drops a handler whose client goes away, and it would then give up its locks while an agent
/// still works on its order. So it runs in a task, and a `CancellationToken` tells it of that.
async fn run_to_the_end(mut request: Request, next: Next) -> Response {
    let client_gone = CancellationToken::new();
    request.extensions_mut().insert(client_gone.clone());
    let _when_dropped = client_gone.drop_guard();
    let outcome = tokio::spawn(next.run(request)).await;
    outcome.unwrap_or_else(|_| ApiError::unavailable("the controller is stopping").into_response())
}
