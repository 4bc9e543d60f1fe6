//! The route that `flint_proto::base_backup` describes. Its token is the password of a `--wal` URL.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, Request};
use axum::routing::get;
use flint_proto::base_backup;
use flint_proto::credential::{Claims, Grant};
use flint_service::http::bearer_token;
use flint_service::{ApiError, ApiResult};

use super::Api;
use super::extract::Shared;
use crate::ops;

pub fn routes() -> Router<Arc<Api>> {
    Router::new().route(base_backup::PATH, get(take))
}

async fn take(api: Shared, request: Request) -> ApiResult<Body> {
    let offered = bearer_token(&request).unwrap_or_default().as_bytes();
    let Ok(Some(Claims { grant: Grant::Wal, branch, issued, .. })) =
        api.fleet.storage_token.verify(offered)
    else {
        return Err(ApiError::wrong_token());
    };
    if api.fleet.store.branch_by_id(branch)?.is_some_and(|row| issued < row.wal_url_serial()) {
        return Err(ApiError::wrong_token());
    }
    let Query(options) = Query::try_from_uri(request.uri()).map_err(ApiError::bad_request)?;
    ops::base_backup::frames(api.fleet.clone(), branch, options).await
}
