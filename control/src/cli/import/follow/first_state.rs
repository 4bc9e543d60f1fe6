//! Turning a base backup into the cluster as it was at the backup's last record.
//!
//! The source goes on from that record, so nothing in the copy may change after it. A session after
//! recovery would take the source's open transactions for aborted, and mark their rows. So the
//! checks run while the copy is a standby. It is then promoted and stopped without a session, which
//! writes out every page and the exact counters. The WAL that this adds is thrown away.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::BytesMut;
use flint_control::data_dir::{self, CONTROL_FILE};
use flint_pg::wal::{ForeignDecoder, SEGMENT_SIZE, TIMELINE, segment_file_name, start_headers};
use flint_pg::{CheckPoint, ControlFile, Effect, Record};
use flint_proto::agent_api::Settings;

use crate::import::directory::backup_start;
use crate::import::offline::OfflineCluster;
use crate::output::progress;

const STANDBY: [(&str, &str); 10] = [
    ("allow_in_place_tablespaces", "on"),
    ("fsync", "off"),
    ("listen_addresses", ""),
    ("log_line_prefix", ""),
    ("recovery_target_timeline", "current"),
    ("shared_preload_libraries", ""),
    ("unix_socket_directories", "."),
    // A standby refuses serializable transactions.
    ("default_transaction_isolation", "read committed"),
    ("hot_standby", "on"),
    ("recovery_target_action", "pause"),
];

/// `inspect` gets the copy while that runs as a standby.
pub async fn prepare<T>(
    copy: &OfflineCluster,
    settings: &Settings,
    timeline: u32,
    inspect: impl AsyncFnOnce(&OfflineCluster) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    progress("recovering and checking the copy");
    let before = data_dir::read_control_file(&copy.data)?;
    let (data, system_id) = (copy.data.clone(), before.system_id());
    let (began, last) =
        tokio::task::spawn_blocking(move || find_end(&data, system_id, timeline)).await??;

    let mut all = settings.clone();
    all.extend(STANDBY.map(|(name, value)| (name.into(), value.into())));
    all.insert("recovery_target_lsn".into(), last.start().to_string());
    copy.configure(all)?;
    copy.write("pg_hba.conf", "local all all trust\n")?;
    copy.write("pg_ident.conf", "")?;
    copy.write("standby.signal", "")?;
    copy.postgres.hand_over(&copy.data)?;
    let drive = async {
        let (postgres, data) = (copy.postgres.clone(), copy.data.clone());
        let standby = Some(await_standby(&data).await);
        let found = inspect(&OfflineCluster { postgres, data, standby }).await?;
        // Each of these writes out the shared buffers at most.
        copy.run("pg_ctl", &["promote", "-t", "3600"].map(OsStr::new), "").await?;
        copy.run("pg_ctl", &["stop", "-W"].map(OsStr::new), "").await?;
        anyhow::Ok(found)
    };
    // The mode for binary upgrades starts no autovacuum, not even against wraparound.
    let as_for_an_upgrade = ["-b".as_ref()];
    let (_, found) = tokio::try_join!(copy.run("postgres", &as_for_an_upgrade, ""), drive)?;

    if !before.has_checksums() {
        progress("turning on data checksums in the copy");
        copy.run("pg_checksums", &["--enable", "--no-sync"].map(OsStr::new), "").await?;
    }
    let control = as_of(data_dir::read_control_file(&copy.data)?, &before, &began, &last);
    for (number, segment) in (last.start().segment_number()..).zip(segments(&last, &control)) {
        copy.write(&format!("pg_wal/{}", segment_file_name(number)), segment)?;
    }
    copy.write(CONTROL_FILE, control.encode())?;
    Ok(found)
}

/// Returns the checkpoint with which the backup began, and the record with which it ended.
fn find_end(data: &Path, system_id: u64, timeline: u32) -> anyhow::Result<(CheckPoint, Record)> {
    let (start, _) = backup_start(data)?;
    let (mut decoder, mut began) = (ForeignDecoder::new(start.canonical(), None, system_id), None);
    loop {
        let at = decoder.position();
        let name = format!("pg_wal/{timeline:08X}{}", &segment_file_name(at.segment_number())[8..]);
        let wal = fs::read(data.join(&name)).with_context(|| format!("the backup lacks {name}"))?;
        ensure!(wal.len() == SEGMENT_SIZE, "{name} has {} bytes", wal.len());
        let mut input = &wal[at.segment_offset()..];
        while let Some(record) = decoder.next_record(&mut input)? {
            if record.ended_backup() == Some(start) {
                return Ok((began.context("the backup has no checkpoint")?, record));
            } else if let Effect::Checkpoint { checkpoint, .. } = record.effect()? {
                began.get_or_insert(checkpoint);
            }
        }
    }
}

/// Returns the folder of the server's socket, by a path that is short enough for one. The caller
/// stops waiting if the server exits.
async fn await_standby(data: &Path) -> String {
    loop {
        let text = fs::read_to_string(data.join("postmaster.pid")).unwrap_or_default();
        if let [pid, .., status] = Vec::from_iter(text.lines())[..]
            && status.trim() == "ready"
        {
            return format!("/proc/{pid}/cwd");
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Makes the control file of the stopped copy describe the source at the record `last`.
fn as_of(
    mut control: ControlFile,
    before: &ControlFile,
    began: &CheckPoint,
    last: &Record,
) -> ControlFile {
    let counters = control.checkpoint();
    // No transaction from before the backup's oldest is open, and none below the commit log's start.
    let oldest_active_xid = match began.oldest_active_xid.precedes(counters.oldest_xid) {
        true => counters.oldest_xid,
        false => began.oldest_active_xid,
    };
    let CheckPoint { redo, full_page_writes, .. } = *began;
    let (timeline, previous_timeline) = (TIMELINE, TIMELINE);
    control.set_checkpoint(&CheckPoint {
        redo,
        timeline,
        previous_timeline,
        full_page_writes,
        oldest_active_xid,
        ..counters
    });
    control.set_checkpoint_lsn(last.start());
    control.set_settings(&before.settings());
    control
}

/// The one or two segments that have `last`, and no other record.
fn segments(last: &Record, control: &ControlFile) -> Vec<Vec<u8>> {
    let (from, system_id) = (last.start().canonical(), control.system_id());
    let mut wal = BytesMut::zeroed(from.segment_offset());
    for (at, header) in start_headers(from, system_id) {
        wal[at..at + header.len()].copy_from_slice(&header);
    }
    last.encode(system_id, &mut wal);
    wal.resize(wal.len().next_multiple_of(SEGMENT_SIZE), 0);
    wal.chunks(SEGMENT_SIZE).map(Vec::from).collect()
}
