//! The one place that every call of the controller's to another service passes.

use std::sync::{Arc, OnceLock};

use flint_service::{ApiError, term};
use futures_util::future::BoxFuture;
use reqwest::{Method, Request, Response};

/// What the controller's election decides. No other program has a gate.
pub trait Gate: Send + Sync {
    fn term(&self) -> u64;

    /// Returns the term as soon as the controller may give an order that rests on its database as
    /// it is now.
    fn pass(&self) -> BoxFuture<'_, Result<u64, ApiError>>;

    /// A service knows this higher term.
    fn refused(&self, term: u64);
}

pub(crate) static GATE: OnceLock<Arc<dyn Gate>> = OnceLock::new();

pub fn install_gate(gate: Arc<dyn Gate>) {
    assert!(GATE.set(gate).is_ok(), "a process leads only once");
}

/// Returns once an order could rest on the controller's database as it is now.
pub async fn await_gate() -> Result<(), ApiError> {
    match GATE.get() {
        Some(gate) => gate.pass().await.map(drop),
        None => Ok(()),
    }
}

/// A `GET` orders nothing, so it does not wait. Otherwise an outage of the object store would look
/// like one of every service.
pub(crate) async fn send(
    gate: &dyn Gate,
    http: &reqwest::Client,
    mut request: Request,
) -> Result<reqwest::Result<Response>, ApiError> {
    let mut must_wait = request.method() != Method::GET;
    let patience = request.timeout().copied().unwrap_or_default();
    let too_long = |_| ApiError::unavailable("the controller cannot write to the object store");
    loop {
        let own = match must_wait {
            true => tokio::time::timeout(patience, gate.pass()).await.map_err(too_long)??,
            false => gate.term(),
        };
        let copy = request.try_clone();
        request.headers_mut().insert(term::HEADER, own.into());
        let answer = http.execute(request).await;
        let higher = answer.as_ref().ok().and_then(|it| term::of(it.headers()));
        let Some(higher) = higher.filter(|higher| *higher > own) else { return Ok(answer) };
        // The gate opens again only if the log shows that the term is not a successor's.
        gate.refused(higher);
        request = copy.ok_or_else(|| ApiError::unavailable("the controller's term is changing"))?;
        must_wait = true;
    }
}
