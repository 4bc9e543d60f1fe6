//! Results go to stdout, and progress to stderr.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

const ERASE_LINE: &str = "\r\x1b[K";

static LINE_IS_OPEN: AtomicBool = AtomicBool::new(false);
static JSON: AtomicBool = AtomicBool::new(false);

pub fn choose_json(json: bool) {
    JSON.store(json, Ordering::Relaxed);
}

pub fn is_json() -> bool {
    JSON.load(Ordering::Relaxed)
}

/// Prints `value` with `--json`, and otherwise leaves the printing to `for_people`.
pub fn show<T: serde::Serialize>(
    value: &T,
    for_people: impl FnOnce(&T) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if is_json() { result(serde_json::to_string_pretty(value)?) } else { for_people(value) }
}

/// Prints `value` with `--json`, and otherwise nothing.
pub fn quietly(value: &impl serde::Serialize) -> anyhow::Result<()> {
    show(value, |_| Ok(()))
}

pub fn deleted(name: &impl serde::Serialize) -> anyhow::Result<()> {
    quietly(&serde_json::json!({"deleted": name}))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn result(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Prints a line on stderr. A closed stderr is no reason to stop the work, so errors are ignored.
pub fn progress(text: impl Display) {
    let mut stderr = io::stderr().lock();
    let erase = if LINE_IS_OPEN.swap(false, Ordering::Relaxed) { ERASE_LINE } else { "" };
    let _ = writeln!(stderr, "{erase}{text}");
}

/// Like [`progress`], but on a terminal the next line takes this one's place.
pub fn progress_in_place(text: impl Display) {
    let mut stderr = io::stderr().lock();
    if !stderr.is_terminal() {
        return progress(text);
    }
    LINE_IS_OPEN.store(true, Ordering::Relaxed);
    let _ = write!(stderr, "{ERASE_LINE}{text}");
}

/// Whether the reader of our output, such as `head`, has seen enough.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> anyhow::Result<()> {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    for row in rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        result(cells.collect::<String>().trim_end())?;
    }
    Ok(())
}
