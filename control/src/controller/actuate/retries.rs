//! The back-off of endpoints that a loop has failed to bring in line with their rows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use flint_proto::agent_api::ComputeKey;
use flint_service::ApiResult;
use parking_lot::Mutex;

const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Retries(Mutex<HashMap<ComputeKey, Retry>>);

struct Retry {
    error: String,
    pause: Duration,
    at: Instant,
}

impl Retries {
    pub fn forget(&self, key: &ComputeKey) {
        self.0.lock().remove(key);
    }

    pub fn last_error(&self, key: &ComputeKey) -> Option<String> {
        self.0.lock().get(key).map(|retry| retry.error.clone())
    }

    pub fn is_due(&self, key: &ComputeKey) -> bool {
        self.0.lock().get(key).is_none_or(|retry| retry.at <= Instant::now())
    }

    pub fn note(&self, key: &ComputeKey, outcome: &ApiResult<()>) {
        let Err(error) = outcome else { return self.forget(key) };
        let mut retries = self.0.lock();
        let pause = retries.get(key).map_or(PAUSE_MIN, |last| (last.pause * 2).min(PAUSE_MAX));
        tracing::info!("cannot settle {key} ({}); trying again in {pause:?}", error.code);
        let retry = Retry { error: error.message.clone(), pause, at: Instant::now() + pause };
        retries.insert(key.clone(), retry);
    }
}
