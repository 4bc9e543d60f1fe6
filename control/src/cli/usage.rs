//! `flint tenant usage`

use flint_control::size;
use flint_control::usage::{Figures, Usage};

use crate::{limits, output};

pub fn print(usage: &Usage) -> anyhow::Result<()> {
    let row = |name: &str, it: &Figures| {
        [
            name.to_owned(),
            size::format(it.stored_bytes),
            size::format(it.logical_bytes),
            size::format(it.wal_written_bytes),
            format!("{:.0}s", it.compute_seconds),
            format!("{:.1}s", it.cpu_seconds),
            it.connections.to_string(),
            size::format(it.memory_bytes),
            size::format(it.disk_bytes),
        ]
    };
    let rows = usage.branches.iter().map(|it| row(it.name.as_str(), &it.figures));
    let header = [
        "BRANCH",
        "STORED",
        "LOGICAL",
        "WAL WRITTEN",
        "COMPUTE",
        "CPU",
        "CONNECTIONS",
        "MEMORY",
        "DISK",
    ];
    output::table(header, rows.chain([row("(total)", &usage.total)]))?;
    limits::print(&usage.limits)?;
    if usage.limits.storage_bytes.is_some() {
        let counted = size::format(usage.counted_bytes);
        output::result(format_args!("Counted against the storage limit: {counted}"))?;
    }
    usage.refusal.iter().try_for_each(|it| output::result(format_args!("Writes are refused: {it}")))
}
