//! Bringing what is stored with the storage token or the password key in line with their files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flint_service::{RepeatedErrorLog, Token};
use tokio::task::block_in_place;

use crate::actuate::Fleet;

const INTERVAL: Duration = Duration::from_millis(500);

/// `files` are the tokens that the controller writes for agents and routers, with their places.
pub async fn forever(fleet: Arc<Fleet>, files: Vec<(Token, PathBuf)>) {
    let mut sealing = RepeatedErrorLog::new("encrypt the passwords with the new keys");
    let (mut writing, mut written) = (RepeatedErrorLog::new("write the new tokens"), None);
    loop {
        sealing.note(block_in_place(|| fleet.store.follow_keys()));
        let lines = Some(fleet.storage_token.fingerprints());
        if lines != written {
            let write = || files.iter().try_for_each(|(token, file)| token.save(file));
            written = writing.note(block_in_place(write)).and(lines);
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
