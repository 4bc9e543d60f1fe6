//! A compute's log file, and the lines to quote from it when Postgres fails.
//!
//! The English words here only shorten a quote. In another language the quote is the last lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use flint_host::files::{create_private_dir, missing_is_fine};

const TAIL_BYTES_MAX: u64 = 4 << 20;
const LOG_BYTES_MAX: u64 = 64 << 20;
const CAUSE_LINES_MAX: usize = 8;
const SEVERITIES: [&str; 7] = ["LOG", "WARNING", "ERROR", "FATAL", "PANIC", "DETAIL", "HINT"];

/// The part of a log that one run writes.
pub struct RunLog {
    path: PathBuf,
    start: u64,
}

impl RunLog {
    /// Marks the present end of the log, and also returns the file, open for appending.
    pub fn open(path: PathBuf) -> io::Result<(RunLog, File)> {
        create_private_dir(path.parent().expect("a log is in a folder"))?;
        let file = File::options().append(true).create(true).open(&path)?;
        Ok((RunLog { path, start: file.metadata()?.len() }, file))
    }

    pub fn text(&self) -> String {
        tail(&self.path, self.start).unwrap_or_else(|error| format!("cannot read the log: {error}"))
    }
}

/// The path to which [`rotate`] moves a log's lines.
fn rotated(path: &Path) -> PathBuf {
    path.with_extension("log.1")
}

/// Moves a long log's lines aside. Postgres keeps the file open, and what it writes between the
/// copy and the truncation is lost.
pub fn rotate(path: &Path) -> io::Result<()> {
    if path.metadata()?.len() > LOG_BYTES_MAX {
        std::fs::copy(path, rotated(path))?;
        File::options().write(true).open(path)?.set_len(0)?;
    }
    Ok(())
}

/// Removes a log, and the lines that were moved aside from it.
pub fn remove(path: &Path) -> io::Result<()> {
    missing_is_fine(std::fs::remove_file(rotated(path)))?;
    missing_is_fine(std::fs::remove_file(path))
}

/// Reads the file from `start`, or only its end if that is too much.
pub fn tail(path: &Path, start: u64) -> io::Result<String> {
    let mut file = File::open(path)?;
    let start = start.max(file.metadata()?.len().saturating_sub(TAIL_BYTES_MAX));
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES_MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns a line without its time and pid.
pub fn message(line: &str) -> &str {
    let start = SEVERITIES.iter().filter_map(|level| line.find(&format!("{level}:  "))).min();
    &line[start.unwrap_or(0)..]
}

/// The lines that say why Postgres stopped, or its last lines if none does.
pub fn cause(log: &str) -> String {
    let lines: Vec<_> = log.lines().map(message).collect();
    let routine = |line: &str| {
        (line.starts_with("LOG:") && !line.contains("terminated by signal"))
            || line.starts_with("FATAL:  the database system is")
    };
    let relevant: Vec<_> = lines.iter().copied().filter(|line| !routine(line)).collect();
    let chosen = if relevant.is_empty() { lines } else { relevant };
    match &chosen[chosen.len().saturating_sub(CAUSE_LINES_MAX)..] {
        [] => "it logged nothing".to_owned(),
        last => last.join("\n"),
    }
}
