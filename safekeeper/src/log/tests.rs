use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use flint_pg::Lsn;
use flint_proto::BranchId;
use openraft::storage::RaftLogStorageExt;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, StorageError};
use tempfile::TempDir;

use super::*;
use crate::branch::{Action, Command};
use crate::machine::StateMachine;

struct Builder;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for Builder {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let log = LogStore::open(&dir.path().join("log"), 0, 256).unwrap();
        let machine = StateMachine::open(dir.path(), log.reader(), usize::MAX).unwrap();
        Ok((dir, log, machine))
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn openrafts_storage_suite() {
    Suite::test_all(Builder).await.unwrap();
}

fn log_id(term: u64, index: u64) -> LogId {
    openraft::testing::log_id::<Types>(term, 1, index)
}

fn entry(term: u64, index: u64, length: usize) -> Entry {
    let wal = Bytes::from(vec![(term * 100 + index + 1) as u8; length]);
    let action = Action::Append { epoch: 1, start: Lsn::ZERO, wal };
    let command = Command { branch: BranchId::from_bytes([7; 16]), action };
    Entry { log_id: log_id(term, index), payload: EntryPayload::Normal(command) }
}

fn open(dir: &TempDir, file_bytes: u32) -> anyhow::Result<LogStore> {
    LogStore::open(dir.path(), 1, file_bytes)
}

fn files(dir: &TempDir) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(dir).unwrap().map(|found| found.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Each entry's term and index, after checking its contents.
async fn contents(log: &LogStore) -> Vec<(u64, u64)> {
    let entries = log.reader().try_get_log_entries(..).await.unwrap();
    let check = |found: Entry| {
        let (term, index) = (found.log_id.leader_id.term, found.log_id.index);
        let EntryPayload::Normal(command) = found.payload else { panic!("not a command") };
        assert!(command.wal().iter().all(|&byte| byte == (term * 100 + index + 1) as u8));
        (term, index)
    };
    entries.into_iter().map(check).collect()
}

/// Writes entries 0 to 1 and 2 to 4 as two groups. Returns the file and where the second is.
fn two_groups(dir: &TempDir, sealed: bool) -> (PathBuf, Vec<u8>, std::ops::Range<usize>) {
    let (mut journal, _) = Journal::open(dir.path(), 1, 1 << 20).unwrap();
    let records: Vec<_> = (0..5).map(|index| Record::Entry(entry(1, index, 700))).collect();
    journal.commit(records[..2].iter()).unwrap();
    let locations = journal.commit(records[2..].iter()).unwrap();
    if sealed {
        journal.seal().unwrap();
    }
    let second =
        locations[0].1.offset as usize..(locations[2].1.offset + locations[2].1.length) as usize;
    let path = files(dir).remove(0);
    let mut bytes = fs::read(&path).unwrap();
    bytes.truncate(second.end + 100);
    (path, bytes, second)
}

#[tokio::test]
async fn any_sectors_of_the_last_group_may_be_lost() {
    let dir = TempDir::new().unwrap();
    let (path, whole, last) = two_groups(&dir, false);
    let sectors: Vec<_> = (last.start / 512..last.end.div_ceil(512)).collect();
    for lost in 1..1 << sectors.len() {
        let mut torn = whole.clone();
        for (_, sector) in sectors.iter().enumerate().filter(|(bit, _)| lost >> bit & 1 == 1) {
            torn[(sector * 512).max(last.start)..(sector * 512 + 512).min(last.end)].fill(0);
        }
        fs::write(&path, torn).unwrap();
        let mut log = open(&dir, 1 << 20).unwrap();
        let mut kept = contents(&log).await;
        assert!((2..5).contains(&kept.len()), "{kept:?}");
        let left = fs::metadata(&path).unwrap().len() as usize - last.start;
        assert_eq!(left, (kept.len() - 2) * (last.len() / 3), "nothing follows the kept entries");

        let next = kept.len() as u64;
        log.blocking_append([entry(2, next, 700)]).await.unwrap();
        drop(log);
        kept.push((2, next));
        assert_eq!(contents(&open(&dir, 1 << 20).unwrap()).await, kept);
    }
}

#[tokio::test]
async fn a_file_may_end_anywhere_in_its_last_group() {
    let dir = TempDir::new().unwrap();
    let (path, whole, last) = two_groups(&dir, false);
    for length in last.step_by(97) {
        fs::write(&path, &whole[..length]).unwrap();
        assert!((2..5).contains(&contents(&open(&dir, 1 << 20).unwrap()).await.len()));
    }
}

#[tokio::test]
async fn damage_to_what_was_synced_is_refused() {
    for sealed in [false, true] {
        let dir = TempDir::new().unwrap();
        let (path, whole, last) = two_groups(&dir, sealed);
        let mut refused = 0;
        let offsets = (0..if sealed { last.end } else { last.start }).step_by(13);
        for offset in offsets.clone() {
            let mut damaged = whole.clone();
            damaged[offset] ^= 0x10;
            fs::write(&path, &damaged).unwrap();
            match open(&dir, 1 << 20) {
                // The byte was padding.
                Ok(log) => assert_eq!(contents(&log).await.len(), 5, "byte {offset}"),
                Err(_) => {
                    assert_eq!(fs::read(&path).unwrap(), damaged, "the evidence is left alone");
                    refused += 1;
                }
            }
        }
        assert!(refused + 6 >= offsets.count());
    }
}

#[tokio::test]
async fn votes_truncations_and_purges_outlive_their_files() {
    let dir = TempDir::new().unwrap();
    let mut log = open(&dir, 2000).unwrap();
    log.save_vote(&Vote::new(2, 3)).await.unwrap();
    for index in 0..12 {
        log.blocking_append([entry(1, index, 700)]).await.unwrap();
    }
    log.truncate_after(Some(log_id(1, 8))).await.unwrap();
    log.blocking_append([entry(2, 9, 10)]).await.unwrap();
    let before = files(&dir);
    log.purge(log_id(1, 6)).await.unwrap();
    drop(log);
    assert_eq!(files(&dir), before[2..]);

    let log = open(&dir, 2000).unwrap();
    assert_eq!(contents(&log).await, [(1, 7), (1, 8), (2, 9)]);
    assert_eq!(log.reader().read_vote().await.unwrap(), Some(Vote::new(2, 3)));
    assert_eq!(log.reader().state().last_purged_log_id, Some(log_id(1, 6)));
}

#[tokio::test]
async fn a_missing_or_shortened_older_file_is_refused() {
    let dir = TempDir::new().unwrap();
    let mut log = open(&dir, 1000).unwrap();
    for index in 0..6 {
        log.blocking_append([entry(1, index, 700)]).await.unwrap();
    }
    drop(log);
    let refusal = || format!("{:#}", open(&dir, 1000).err().unwrap());
    for path in &files(&dir)[..2] {
        let whole = fs::read(path).unwrap();
        fs::write(path, &whole[..whole.len() - 100]).unwrap();
        assert!(refusal().contains("is damaged"), "{}", refusal());
        fs::remove_file(path).unwrap();
        assert!(refusal().contains("missing"), "{}", refusal());
        fs::write(path, whole).unwrap();
    }
    assert_eq!(contents(&open(&dir, 1000).unwrap()).await.len(), 6);
}

#[tokio::test]
async fn old_entries_leave_memory_and_are_checked_when_read_back() {
    let dir = TempDir::new().unwrap();
    let mut log = open(&dir, u32::MAX / 2).unwrap();
    log.blocking_append((0..24).map(|index| entry(1, index, 1 << 20))).await.unwrap();
    let mut reader = log.reader();
    assert_eq!(reader.limited_get_log_entries(0, 24).await.unwrap().len(), 1);

    let file = fs::File::options().write(true).open(&files(&dir)[0]).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, b"rot", 5000).unwrap();
    let error = reader.try_get_log_entries(0..1).await.unwrap_err();
    assert!(error.to_string().contains("is damaged"), "{error}");
}
