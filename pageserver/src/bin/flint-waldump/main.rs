//! Shows what Flint makes of WAL, so that it can be compared with Postgres's own tools.

mod compare;
mod replay;

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use flint_pg::wal::segment_file_name;
use flint_pg::{Lsn, Record, WalDecoder};
use serde_json::{Value, json};

/// Prints WAL records as lines of JSON, or replays them and holds native redo against Postgres's
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The folder of segment files
    wal_dir: PathBuf,
    /// The start of the first record
    #[arg(long)]
    start: Lsn,
    /// Stop after the record that starts here
    #[arg(long)]
    last: Lsn,
    /// Replay onto a copy of this data directory, which was shut down at --start
    #[arg(long, value_name = "DIR", requires_all = ["into", "pg_dir"])]
    replay: Option<PathBuf>,
    /// Where that copy goes; it must not exist
    #[arg(long, value_name = "DIR", requires = "replay")]
    into: Option<PathBuf>,
    /// Flint's Postgres install
    #[arg(long, value_name = "DIR", requires = "replay")]
    pg_dir: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = &Arguments::parse();
    let Arguments { replay, into, pg_dir, .. } = arguments;
    if let (Some(base), Some(into), Some(pg_dir)) = (replay, into, pg_dir) {
        let mut replay = replay::Replay::new(base, into.clone(), pg_dir)?;
        read_wal(arguments, |record| replay.apply(record))?;
        return replay.finish();
    }

    let mut out = BufWriter::new(io::stdout().lock());
    let mut unusable = 0;
    read_wal(arguments, |record| {
        let line = describe(record);
        unusable += usize::from(line.get("error").is_some());
        Ok(writeln!(out, "{line}")?)
    })?;
    out.flush()?;
    ensure!(unusable == 0, "{unusable} records would stop a page server");
    Ok(())
}

fn read_wal(arguments: &Arguments, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<()> {
    let mut decoder = WalDecoder::new(arguments.start.canonical(), None, None);
    loop {
        let position = decoder.position();
        let path = arguments.wal_dir.join(segment_file_name(position.segment_number()));
        let segment = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut input = segment.get(position.segment_offset()..).unwrap_or_default();
        ensure!(!input.is_empty(), "{} ends before {position}", path.display());
        while let Some(record) = decoder.next_record(&mut input)? {
            visit(&record)?;
            if record.start() >= arguments.last {
                return Ok(());
            }
        }
    }
}

fn describe(record: &Record) -> Value {
    let blocks = record.blocks().iter().map(|block| {
        json!({
            "id": block.id,
            "rel": block.tag.rel.to_string(),
            "fork": block.tag.fork.name(),
            "block": block.tag.block,
            "image": block.image.as_ref().map(|image| if image.apply { "apply" } else { "verify" }),
            "determines_page": block.determines_page(),
        })
    });
    let mut line = json!({
        "start": record.start(),
        "end": record.end(),
        "previous": record.previous(),
        "length": record.bytes().len(),
        "xid": record.xid(),
        "top_xid": record.top_xid(),
        "origin": record.origin(),
        "blocks": blocks.collect::<Value>(),
    });
    if let Ok(kind) = record.record_type() {
        line["rmgr"] = kind.rmgr.into();
        line["name"] = kind.name.into();
    }
    match record.effect() {
        Ok(effect) => line["effect"] = json!(effect),
        Err(error) => line["error"] = error.to_string().into(),
    }
    line
}
