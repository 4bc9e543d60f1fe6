//! What handlers take from a request, and what they answer with.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::{Extension, Json};
use flint_control::api::{PAGE_ITEMS_MAX, Page, PageQuery};
use flint_control::branch_name::BranchName;
use flint_proto::agent_api::Name;
use flint_service::http::bearer_token;
use flint_service::{ApiError, ApiResult};
use serde::de::DeserializeOwned;

use super::Api;
use crate::model::{Access, BranchRow};
use crate::store::Window;

pub const BODY_BYTES_MAX: usize = 256 << 10;
const PAGE_ITEMS_DEFAULT: u32 = 100;

pub type Shared = State<Arc<Api>>;
pub type Caller = Extension<Access>;
pub type TenantPath = Path<TenantParams>;
pub type Answer<T> = ApiResult<Json<T>>;
pub type Paged<T> = Answer<Page<T>>;
pub type Done = ApiResult<StatusCode>;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TenantParams {
    pub tenant: Name,
}

pub type BranchPath = Path<BranchParams>;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub struct BranchParams {
    pub tenant: Name,
    pub branch: BranchName,
}

impl BranchParams {
    pub fn find(&self, api: &Api) -> ApiResult<BranchRow> {
        api.fleet.store.find_branch(&self.tenant, &self.branch)
    }
}

/// A body that is read as JSON, whatever its content type says. An empty body is an empty object.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned> FromRequest<Arc<Api>> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, api: &Arc<Api>) -> ApiResult<Self> {
        let too_long = || {
            let message = format!("a body has up to {BODY_BYTES_MAX} bytes");
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        let announced = request.headers().get(header::CONTENT_LENGTH);
        if announced.and_then(|length| length.to_str().ok()?.parse().ok()) > Some(BODY_BYTES_MAX) {
            return Err(too_long());
        }
        let token = bearer_token(&request).unwrap_or_default().to_owned();
        let bytes =
            Bytes::from_request(request, api).await.map_err(|error| match error.status() {
                StatusCode::PAYLOAD_TOO_LARGE => too_long(),
                _ => ApiError::bad_request(error.body_text()),
            })?;
        // A client can hold its body back for any time, and its token may have ended meanwhile.
        api.access(&token)?;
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
pub fn page<T, N: ToString>(
    query: &PageQuery,
    name: impl Fn(&T) -> N,
    fetch: impl FnOnce(Window) -> anyhow::Result<Vec<T>>,
) -> ApiResult<Page<T>> {
    let limit = query.limit.unwrap_or(PAGE_ITEMS_DEFAULT);
    if !(1..=PAGE_ITEMS_MAX).contains(&limit) {
        return Err(ApiError::bad_request(format!("a page has 1 to {PAGE_ITEMS_MAX} items")));
    }
    let after = query.after.as_deref().unwrap_or_default();
    let mut items = fetch(Window { after, count: limit + 1, ..Window::ALL })?;
    let has_more = items.len() > limit as usize;
    items.truncate(limit as usize);
    Ok(Page { next: items.last().filter(|_| has_more).map(|it| name(it).to_string()), items })
}

/// A page of a list that has its newest item first. An item's id serves as its name. `fetch` gives
/// up to a number of items before an id.
pub fn page_by_id<T>(
    query: &PageQuery,
    id: fn(&T) -> u64,
    fetch: impl FnOnce(i64, u32) -> anyhow::Result<Vec<T>>,
) -> Paged<T> {
    let before = query.after.as_ref().map_or(Ok(i64::MAX), |id| id.parse());
    let before = before.map_err(|_| ApiError::bad_request("`after` takes the id of an entry"))?;
    page(query, id, |window| fetch(before, window.count)).map(Json)
}
