//! Lengths of time as Flint prints them.

use std::time::Duration;

/// Writes days and smaller units. Months and years have no one length, so they would only confuse.
pub fn format(seconds: u32) -> String {
    const DAY: u32 = 24 * 3600;
    let rest = humantime::format_duration(Duration::from_secs((seconds % DAY).into()));
    let days = format!("{}day{}", seconds / DAY, if seconds / DAY == 1 { "" } else { "s" });
    match seconds {
        ..DAY => rest.to_string(),
        _ if seconds.is_multiple_of(DAY) => days,
        _ => format!("{days} {rest}"),
    }
}
