//! The reading that goes with a branch's ingest, and that ingest must not wait for.

use std::sync::Arc;
use std::time::Duration;

use flint_pg::BlockTag;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::block_in_place;

use super::Ingest;
use crate::branch::Branch;
use crate::error::ReadResult;
use crate::state::relations_in;

/// After a start every branch adds up its relations, a few at a time.
static SUMS: Semaphore = Semaphore::const_new(4);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Ingest {
    /// Adds up the relations, and then reads the pages that ingest picks, which leaves an image
    /// where the chain was long.
    pub async fn keep_up(
        self: Arc<Self>,
        branch: Arc<Branch>,
        mut images: mpsc::Receiver<BlockTag>,
    ) {
        loop {
            while branch.blocks().is_none()
                && let Err(error) = self.add_up_relations(&branch).await
            {
                tracing::debug!(branch = %branch.id, "cannot add up the relations yet: {error}");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            let tag = tokio::select! {
                () = branch.skipped.notified() => continue,
                Some(tag) = images.recv() => tag,
            };
            let _turn = branch.tenant.upkeep_turn.acquire().await;
            let BlockTag { rel, fork, block } = tag;
            let reader = || self.pages.reader_at(&branch, branch.ingested());
            let read = || reader()?.read(rel, fork, block..block + 1);
            // The relation may be gone. Whoever needs the page hears of any other failure.
            if let Err(error) = block_in_place(|| branch.contain("image", read)) {
                tracing::debug!(branch = %branch.id, "made no image of {tag}: {error}");
            }
            if self.shutdown.is_cancelled() || branch.removed.is_cancelled() {
                return;
            }
        }
    }

    /// Ingest keeps the sum current from then on.
    async fn add_up_relations(&self, branch: &Branch) -> ReadResult<()> {
        let _turns = (branch.tenant.upkeep_turn.acquire().await, SUMS.acquire().await);
        let add_up = || {
            let ((lsn, added, skips), mut blocks) = (branch.blocks_added(), 0);
            for found in relations_in(branch.view(lsn)?, None, None) {
                branch.check_open()?;
                blocks += found?.1.blocks();
            }
            branch.note_blocks_before(blocks - added, skips);
            Ok(())
        };
        block_in_place(|| branch.contain("sum", add_up))
    }
}
