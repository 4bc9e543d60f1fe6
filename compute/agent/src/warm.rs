//! Gets the list of one compute's cached pages, and gives it to another to warm its caches.
//! The extension's `warm.c` writes and reads the lists.

use std::path::Path;
use std::time::{Duration, Instant};

use flint_service::{ApiError, ApiResult};
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::data_dir;

pub const LIST_BYTES_MAX: usize = 64 << 20;
/// The compute removes this file when it has read the pages in it.
pub const LIST: &str = "flint_warm";
const REQUEST: &str = "flint_pages_wanted";
const LIST_WAIT: Duration = Duration::from_secs(10);

/// A second request would have the list rewritten while the first reads it.
static LISTING: Mutex<()> = Mutex::const_new(());

pub async fn list(dir: &Path) -> ApiResult<Vec<u8>> {
    let failed = |cause: &dyn std::fmt::Display| {
        ApiError::unavailable(format!("the compute gives no list of its pages: {cause:#}"))
    };
    let (_turn, started) = (LISTING.lock().await, Instant::now());
    data_dir::put(dir, REQUEST, b"").map_err(|error| failed(&error))?;
    while dir.join(REQUEST).exists() {
        if started.elapsed() > LIST_WAIT {
            return Err(failed(&"it does not answer"));
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    let list = block_in_place(|| data_dir::get(dir, "flint_pages", LIST_BYTES_MAX as u64));
    list.map(|(list, _)| list).map_err(|error| failed(&error))
}

pub fn begin(dir: &Path, list: &[u8]) -> ApiResult<()> {
    block_in_place(|| data_dir::put(dir, LIST, list)).map_err(ApiError::unavailable)
}
