//! Making a running replica its branch's primary, with its connections and caches.

use std::time::{Duration, Instant};

use anyhow::ensure;
use flint_host::process::Signal;
use flint_pg::control::DbState;
use flint_proto::bundle::StartBundle;
use flint_proto::kept;
use flint_proto::safekeeper_api::BranchStatus;

use crate::data_dir;
use crate::run::Run;

/// A replica that is further behind than this is better started afresh.
const REPLAY_WAIT: Duration = Duration::from_secs(30);

/// Has the replica replay to the start of the new epoch, and returns when it takes writes.
/// `bundle` is the start bundle that a primary would get for that LSN.
pub async fn leave_recovery(
    run: &Run,
    branch: &BranchStatus,
    bundle: &StartBundle,
) -> anyhow::Result<()> {
    for file in bundle.files.iter().filter(|file| file.path.starts_with(kept::FILE_PREFIX)) {
        let contents = file.extents.first().map(|(_, bytes)| &bytes[..]);
        data_dir::put(&run.data_dir, &file.path, contents.unwrap_or_default())?;
    }
    let epoch = format!("{} {}\n", branch.epoch, branch.end_lsn);
    for (name, text) in [("flint_epoch", epoch.as_str()), ("promote", "")] {
        data_dir::put(&run.data_dir, name, text.as_bytes())?;
    }
    run.postmaster.signal(Signal::SIGUSR1);

    let started = Instant::now();
    while run.control_file().is_none_or(|file| file.state() != DbState::InProduction) {
        ensure!(run.is_alive(), "it has exited");
        ensure!(started.elapsed() < REPLAY_WAIT, "it is still replaying after {REPLAY_WAIT:?}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    Ok(())
}
