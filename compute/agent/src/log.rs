//! A compute's log file, and the lines to quote from it when Postgres fails.
//!
//! The English words here only shorten a quote. In another language the quote is the last lines.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use flint_host::files::{create_private_dir, missing_is_fine};
use flint_proto::TenantId;

const TAIL_BYTES_MAX: u64 = 4 << 20;
const LOG_BYTES_MAX: u64 = 64 << 20;
const LOG_BYTES_MIN: u64 = 256 << 10;
/// A log that fills faster than this is a flood, and is not worth copying.
const FLOOD_INTERVAL: Duration = Duration::from_secs(10);
const CAUSE_LINES_MAX: usize = 8;
const CAUSE_LINE_CHARS_MAX: usize = 1000;
const SEVERITIES: [&str; 7] = ["LOG", "WARNING", "ERROR", "FATAL", "PANIC", "DETAIL", "HINT"];

/// The part of a log that one run writes.
pub struct RunLog {
    path: PathBuf,
    start: u64,
}

impl RunLog {
    /// Marks the present end of the log, and also returns the file, open for appending.
    pub fn open(path: PathBuf, tenant: TenantId) -> io::Result<(RunLog, File)> {
        create_private_dir(path.parent().expect("a log is in a folder"))?;
        if is_foreign(&path, tenant) {
            remove(&path)?;
        }
        // A link is made whole or not at all, and takes no block of a full disk.
        match std::os::unix::fs::symlink(tenant.to_string(), owner(&path)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            outcome => outcome?,
        }
        let file = File::options().append(true).create(true).open(&path)?;
        Ok((RunLog { path, start: file.metadata()?.len() }, file))
    }

    pub fn text(&self) -> String {
        tail(&self.path, self.start).unwrap_or_else(|error| format!("cannot read the log: {error}"))
    }
}

/// The path of a symbolic link whose target is the id of the log's tenant.
fn owner(path: &Path) -> PathBuf {
    path.with_extension("tenant")
}

/// Whether the log is that of an earlier tenant with the same name, which was deleted while this
/// agent was away.
pub fn is_foreign(path: &Path, tenant: TenantId) -> bool {
    owner(path).read_link().is_ok_and(|id| id != Path::new(&tenant.to_string()))
}

/// The path to which [`rotate`] moves a log's lines.
fn rotated(path: &Path) -> PathBuf {
    path.with_extension("log.1")
}

/// Moves a long log's last lines aside and drops the rest. Returns the space that both files take.
///
/// Postgres keeps the file open, and what it writes between the copy and the truncation is lost.
pub fn rotate(path: &Path, bytes_max: Option<u64>) -> u64 {
    let bytes_max = bytes_max.unwrap_or(LOG_BYTES_MAX).clamp(LOG_BYTES_MIN, LOG_BYTES_MAX);
    // The compute can also make the file sparse, or allocate space beyond its end.
    let size = |path: &Path| path.metadata().map_or(0, |it| it.len().max(it.blocks() * 512));
    let aside = rotated(path);
    if size(path) > bytes_max || size(&aside) > 2 * bytes_max {
        let age = aside.metadata().and_then(|it| it.modified()).map(|it| it.elapsed());
        let is_flood = matches!(age, Ok(Ok(age)) if age < FLOOD_INTERVAL);
        let copy = || {
            let mut lines = open_tail(path, 0, if is_flood { LOG_BYTES_MIN } else { bytes_max })?;
            io::copy(&mut lines, &mut File::create(&aside)?)
        };
        // The log is emptied even if a full disk takes no copy.
        let copied = copy();
        let emptied = File::options().write(true).open(path).and_then(|file| file.set_len(0));
        if let Err(error) = copied.and(emptied) {
            tracing::debug!("cannot rotate {}: {error}", path.display());
        }
    }
    size(path) + size(&aside)
}

/// Adds a line of the agent's own, in the form of Postgres's.
pub fn append(path: &Path, message: &str) -> io::Result<()> {
    let now = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
    let line =
        format!("{} [agent] WARNING:  {message}\n", now.replace('T', " ").replace('Z', " UTC"));
    File::options().append(true).open(path)?.write_all(line.as_bytes())
}

/// Removes a log, and the lines that were moved aside from it.
pub fn remove(path: &Path) -> io::Result<()> {
    let files = [rotated(path), path.into(), owner(path)];
    files.into_iter().try_for_each(|file| missing_is_fine(std::fs::remove_file(file)))
}

fn open_tail(path: &Path, start: u64, bytes_max: u64) -> io::Result<io::Take<File>> {
    let mut file = File::open(path)?;
    let start = start.max(file.metadata()?.len().saturating_sub(bytes_max));
    file.seek(SeekFrom::Start(start))?;
    Ok(file.take(bytes_max))
}

/// Reads the file from `start`, or only its end if that is too much.
pub fn tail(path: &Path, start: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    open_tail(path, start, TAIL_BYTES_MAX)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Cuts a compute's text short, and blanks what could forge a log line or control a terminal.
pub fn printable(text: &str, chars_max: usize) -> String {
    text.chars().take(chars_max).map(|it| if it.is_control() { ' ' } else { it }).collect()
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
        last => {
            Vec::from_iter(last.iter().map(|it| printable(it, CAUSE_LINE_CHARS_MAX))).join("\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_of_any_size_is_cut_to_its_last_lines() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.log");
        for kept in [1 << 20, LOG_BYTES_MIN] {
            File::create(&path).unwrap().set_len(1 << 40).unwrap();
            append(&path, "the last line").unwrap();
            assert_eq!(rotate(&path, Some(1 << 20)), kept);
            assert!(tail(&rotated(&path), 0).unwrap().ends_with("WARNING:  the last line\n"));
        }
    }
}
