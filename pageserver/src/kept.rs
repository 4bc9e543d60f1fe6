//! What a branch's primaries have logged for their successors, and its way into start bundles.
//!
//! [`flint_proto::kept`] has the messages, and `ingest/kept.rs` stores them.

use std::collections::BTreeMap;
use std::fmt::Write;

use bytes::{BufMut, Bytes};
use flint_pg::{BlockTag, FullXid, Lsn, RelFileLocator};
use flint_proto::bundle::BundleFile;
use flint_proto::kept::{FILE_PREFIX, SETTINGS_FILE, Slot};
use flint_proto::settings::{BranchSetting, BranchSettings};

use crate::state::IngestProgress;
use crate::store::{Key, Result, StoreView, TableId};
use crate::stored_branch::BranchOrigin;
use crate::table::Table;

/// A primary logs all its statistics again once the changes add up to as much. Changes beyond this
/// are left out of a bundle, which then has the statistics of an earlier time.
const STATISTICS_CHANGES_BYTES_MAX: usize = 16 << 20;

/// The replication slots by name, each with the LSN at which it was saved.
pub type Slots = Table<String, (Lsn, Slot)>;
/// The LSN and the value of each setting's last `ALTER SYSTEM`, by the setting's name.
pub type AlteredSettings = Table<String, (Lsn, Option<String>)>;
/// The stretches of WAL with the mappings of a catalog rewrite that a slot may need: each one's
/// end, by its start.
pub type Rewrites = Table<Lsn, Lsn>;
/// The chunks of unlogged relations that are stored. To list their keys would read them all.
pub type Chunks = Table<BlockTag, ()>;
/// The relations that were made by a transaction which has not committed. Relation 0 stands for
/// the folder of a new database.
pub type Uncommitted = Table<(FullXid, RelFileLocator), ()>;

/// Loads the branch's own slots. A branch inherits none from its parent.
pub fn slots(origin: &BranchOrigin, view: &mut StoreView<'_>) -> Result<Slots> {
    let all = Slots::load(view, TableId::Slots)?;
    Ok(all.ignoring(|(saved_at, _)| *saved_at <= origin.start_lsn))
}

pub fn restart_lsns(
    origin: &BranchOrigin,
    view: &mut StoreView<'_>,
) -> Result<BTreeMap<String, Lsn>> {
    let slots = slots(origin, view)?;
    let lsns = slots.rows().iter().map(|(name, (_, it))| Some((name.clone(), it.restart_lsn?)));
    Ok(lsns.flatten().collect())
}

pub fn settings_file(view: &mut StoreView<'_>) -> Result<BundleFile> {
    let altered = AlteredSettings::load(view, TableId::Settings)?;
    let settings = altered.rows().iter().map(|(name, (lsn, value))| {
        (name.clone(), BranchSetting { value: value.clone(), lsn: *lsn, is_pending: true })
    });
    let json = serde_json::to_vec(&BranchSettings(settings.collect()));
    Ok(BundleFile::whole(SETTINGS_FILE, json.expect("its keys are strings")))
}

/// The files for a primary whose epoch begins at the view's LSN.
pub fn primary_files(origin: &BranchOrigin, view: &mut StoreView<'_>) -> Result<Vec<BundleFile>> {
    let slots = slots(origin, view)?;
    let slots = slots.rows().values().filter(|(_, slot)| slot.is_persistent);
    let rewrites = Rewrites::load(view, TableId::Rewrites)?;
    let range = |(start, end): (&Lsn, &Lsn)| [start, end].map(|it| it.get().to_le_bytes()).concat();
    let statistics = view.chain_within((Key::Statistics, None), STATISTICS_CHANGES_BYTES_MAX)?;
    let changes = statistics.changes.into_iter().map(|(_, change)| change);

    let mut files = vec![
        file_of("slots", slots.map(|(_, slot)| slot.body.clone())),
        file_of("rewrites", rewrites.rows().iter().map(range).map(Bytes::from)),
        file_of("statistics", statistics.base.into_iter().chain(changes)),
        file_of("clean_stop", clean_stop(origin, view)?),
        orphans_order(&Uncommitted::load(view, TableId::Uncommitted)?),
    ];
    files.retain(|file| file.length > 0);
    Ok(files)
}

/// The record of the last clean stop, if the branch's own WAL ends with it and the shutdown
/// checkpoint. More WAL means that a later primary has run, and has not stopped cleanly.
fn clean_stop(origin: &BranchOrigin, view: &mut StoreView<'_>) -> Result<Option<Bytes>> {
    let progress: IngestProgress = view.require(Key::Progress)?;
    let stop = view.chain(Key::CleanStop)?;
    let is_last = stop.newest >= progress.last_record.canonical() && stop.newest > origin.start_lsn;
    // A first state has such a record for an import's unlogged relations.
    let is_first_state = origin.parent.is_none() && progress.end == origin.start_lsn;
    Ok(stop.base.filter(|_| is_last || is_first_state))
}

/// Builds a file in which each piece follows its length.
fn file_of(name: &str, pieces: impl IntoIterator<Item = Bytes>) -> BundleFile {
    let mut contents = Vec::new();
    for piece in pieces {
        contents.put_u32_le(piece.len() as u32);
        contents.put_slice(&piece);
    }
    BundleFile::whole(format!("{FILE_PREFIX}{name}"), contents)
}

/// An order for the extension's `orders.c`, with an empty id. Every transaction that has not
/// committed when an epoch begins is dead, unless it is prepared, and then it has no rows here.
fn orphans_order(uncommitted: &Uncommitted) -> BundleFile {
    let mut text = String::from(if uncommitted.rows().is_empty() { "" } else { "\n" });
    for (_, RelFileLocator { tablespace, database, relation }) in uncommitted.rows().keys() {
        writeln!(text, "{tablespace} {database} {relation}").expect("memory takes any text");
    }
    BundleFile::whole(format!("{FILE_PREFIX}orphans"), text)
}
