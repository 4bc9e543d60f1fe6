//! Bringing what is stored with the storage token or the password key in line with their files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flint_service::{RepeatedErrorLog, Token};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::actuate::Fleet;

const INTERVAL: Duration = Duration::from_millis(500);

/// `files` are the tokens that the controller writes for agents and routers, with their places.
pub async fn forever(fleet: Arc<Fleet>, files: Vec<(Token, PathBuf)>) {
    tokio::join!(keep_sealing(&fleet), keep_writing(&fleet.storage_token, &files));
}

async fn keep_sealing(fleet: &Fleet) {
    let mut error_log = RepeatedErrorLog::new("encrypt the passwords with the new keys");
    loop {
        error_log.note(fleet.store.follow_keys(flint_client::await_gate()).await);
        sleep(INTERVAL).await;
    }
}

async fn keep_writing(storage_token: &Token, files: &[(Token, PathBuf)]) {
    let (mut error_log, mut written) = (RepeatedErrorLog::new("write the new tokens"), None);
    loop {
        let lines = Some(storage_token.fingerprints());
        if lines != written {
            let write = || files.iter().try_for_each(|(token, file)| token.save(file));
            written = error_log.note(block_in_place(write)).and(lines);
        }
        sleep(INTERVAL).await;
    }
}
