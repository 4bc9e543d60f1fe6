//! The management API's routes. `/openapi.json` is made from them.

mod admin;
mod branches;
mod endpoints;
mod service;
mod tenants;

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use flint_control::api::{PAGE_ITEMS_MAX, Page, PageQuery};
use flint_proto::agent_api::Name;
use flint_service::ApiError;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::Controller;
use crate::store::Window;

const BODY_BYTES_MAX: usize = 256 << 10;
const PAGE_ITEMS_DEFAULT: u32 = 100;

/// What any route can answer.
const ERRORS: [(&str, &str); 8] = [
    ("400", "A name, the query, the body or a Postgres setting is wrong"),
    ("401", "The token is missing or wrong"),
    ("403", "The token is for one tenant, and this is not its to do"),
    ("404", "There is no such thing"),
    ("409", "It does not fit what there is now"),
    ("413", "The body has more than 256 kB"),
    ("422", "Postgres did not start; the message quotes its log"),
    ("503", "An agent or storage does not answer; try again"),
];

type Shared = State<Arc<Controller>>;
type Answer<T> = Result<Json<T>, ApiError>;
type Done = Result<StatusCode, ApiError>;
type Routes = OpenApiRouter<Arc<Controller>>;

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

fn all() -> Routes {
    let parts = [admin::routes(), tenants::routes(), branches::routes(), endpoints::routes()];
    parts.into_iter().fold(Routes::with_openapi(Document::openapi()), Routes::merge)
}

pub fn router(controller: Arc<Controller>) -> Router {
    Router::from(all())
        .layer(middleware::from_fn(run_to_the_end))
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .with_state(controller)
}

fn document() -> utoipa::openapi::OpenApi {
    let mut document = all().into_openapi();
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

/// A handler is dropped when its client goes away. It would then give up its
/// claims while an agent still works on its order. One that cares gets a token.
async fn run_to_the_end(mut request: Request, next: Next) -> Response {
    let caller = request.extensions().get().expect("the server has checked the token");
    if let Err(error) = crate::access::admit(caller, request.method(), request.uri().path()) {
        return error.into_response();
    }
    let client_gone = CancellationToken::new();
    request.extensions_mut().insert(client_gone.clone());
    let _when_dropped = client_gone.drop_guard();
    let outcome = tokio::spawn(next.run(request)).await;
    outcome.unwrap_or_else(|_| ApiError::unavailable("the controller is stopping").into_response())
}

/// JSON, whatever its content type says. An empty body is an empty object.
struct Body<T>(T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        let too_long = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body has up to {BODY_BYTES_MAX} bytes"),
            )
        };
        let announced = request.headers().get(header::CONTENT_LENGTH);
        if announced.and_then(|length| length.to_str().ok()?.parse().ok()) > Some(BODY_BYTES_MAX) {
            return Err(too_long());
        }
        let bytes =
            Bytes::from_request(request, state).await.map_err(|error| match error.status() {
                StatusCode::PAYLOAD_TOO_LARGE => too_long(),
                _ => ApiError::bad_request(error.body_text()),
            })?;
        let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            b"" => b"{}",
            // Serde would also take an array for the fields in their order.
            text if text.starts_with(b"{") => text,
            _ => return Err(ApiError::bad_request("the JSON body is wrong: it must be an object")),
        };
        let wrong = |error| ApiError::bad_request(format!("the JSON body is wrong: {error}"));
        serde_json::from_slice(text).map(Body).map_err(wrong)
    }
}

/// `fetch` gives the rows in the order of their names.
fn page<T>(
    query: &PageQuery,
    name: impl Fn(&T) -> &Name,
    fetch: impl FnOnce(Window) -> anyhow::Result<Vec<T>>,
) -> Result<Page<T>, ApiError> {
    let limit = query.limit.unwrap_or(PAGE_ITEMS_DEFAULT);
    if !(1..=PAGE_ITEMS_MAX).contains(&limit) {
        return Err(ApiError::bad_request(format!("a page has 1 to {PAGE_ITEMS_MAX} items")));
    }
    let mut items =
        fetch(Window { after: query.after.as_ref().map_or("", Name::as_str), count: limit + 1 })?;
    let has_more = items.len() > limit as usize;
    items.truncate(limit as usize);
    Ok(Page { next: items.last().filter(|_| has_more).map(|last| name(last).clone()), items })
}
