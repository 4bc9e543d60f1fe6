//! Refusing the orders of a controller that has been deposed.
//!
//! Each of the controller's calls names its term, which rises with every new leader.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, ensure};
use axum::http::{HeaderMap, HeaderName};
use axum::response::{IntoResponse, Response};
use flint_host::files::{if_found, write_durably};
use serde::{Deserialize, Serialize};

use crate::ApiError;

/// In a request, this is the caller's term. In a refusal, it is the highest that the service knows.
pub const HEADER: HeaderName = HeaderName::from_static("flint-term");
const FILE: &str = "controller-term";
const FILE_VERSION: u32 = 1;

static PATH: OnceLock<PathBuf> = OnceLock::new();
static HIGHEST: AtomicU64 = AtomicU64::new(0);

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    term: u64,
}

/// Turns the check on. The highest term is kept in `dir`, so that it outlasts restarts.
pub fn keep_in(dir: &Path) -> anyhow::Result<()> {
    let path = PATH.get_or_init(|| dir.join(FILE));
    let read = || {
        let Some(bytes) = if_found(std::fs::read(path))? else { return Ok(()) };
        let Saved { version, term } = serde_json::from_slice(&bytes)?;
        ensure!(
            version <= FILE_VERSION,
            "it has version {version}, and this build reads version {FILE_VERSION}"
        );
        HIGHEST.store(term, SeqCst);
        Ok(())
    };
    read().with_context(|| format!("cannot use {}, which can be removed", path.display()))
}

pub fn of(headers: &HeaderMap) -> Option<u64> {
    headers.get(HEADER)?.to_str().ok()?.parse().ok()
}

/// Returns the refusal, if the request names a lower term than an earlier one did.
pub(crate) async fn refusal(headers: &HeaderMap) -> Option<Response> {
    let term = PATH.get().and(of(headers))?;
    let highest = HIGHEST.fetch_max(term, SeqCst);
    if term > highest {
        tokio::task::spawn_blocking(save).await.ok();
    }
    (term < highest).then(|| {
        let message = format!("the controller of term {term} has a successor, of term {highest}");
        ([(HEADER, highest)], ApiError::conflict(message).with_code("stale_term")).into_response()
    })
}

/// A service with a full disk must still take orders, so a failure here refuses nothing.
fn save() {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (_held, Some(path)) = (ONE_AT_A_TIME.lock(), PATH.get()) else { return };
    let saved = Saved { version: FILE_VERSION, term: HIGHEST.load(SeqCst) };
    if let Err(error) = write_durably(path, &serde_json::to_vec(&saved).expect("it is numbers")) {
        tracing::info!("the controller's term is only in memory: {error}");
    }
}
