//! Reading what a running compute says of itself. The extension's `report.c` writes it.
//!
//! A superuser can write the file too, so all that is passed on from it is bounded.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use flint_proto::agent_api::{Health, Report};

use crate::{data_dir, log, warm};

const CRC_DIGITS: usize = 8;
const BYTES_MAX: u64 = 4096;
/// The file is rewritten in place, so a read can find it torn.
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_micros(100);
const STALE_AFTER: Duration = Duration::from_secs(3);
const TEXT_CHARS_MAX: usize = 320;
const NAME_CHARS_MAX: usize = 63;
/// The counters' names become labels of metrics, so only those in this source file are taken.
const COUNTERS_SOURCE: &str = include_str!("../../extension/counters.c");

/// Returns the report and its age. The lag is left out of an old report, since it is unknown now.
pub fn read(dir: &Path) -> Option<(Report, Duration)> {
    (0..ATTEMPTS).find_map(|attempt| {
        std::thread::sleep(RETRY_PAUSE * attempt);
        let (bytes, age) = data_dir::get(dir, "flint_report", BYTES_MAX).ok()?;
        let (crc, json) = bytes.split_at_checked(CRC_DIGITS)?;
        let is_whole = crc == format!("{:08x}", crc32c::crc32c(json)).as_bytes();
        let report: Report = serde_json::from_slice(json).ok().filter(|_| is_whole)?;
        // The compute may not have seen its list of pages yet.
        let warming = report.warming || dir.join(warm::LIST).exists();
        let lag = report.lag.filter(|_| age < STALE_AFTER);
        Some((bounded(Report { lag, warming, ..report }), age))
    })
}

fn bounded(mut report: Report) -> Report {
    static COUNTERS: LazyLock<Vec<&str>> = LazyLock::new(|| {
        COUNTERS_SOURCE
            .lines()
            .filter_map(|it| it.split_once("] = \"")?.1.strip_suffix("\","))
            .collect()
    });
    report.counters.retain(|name, _| COUNTERS.contains(&name.as_str()));
    let Health { login_error, full_disk, push_error, .. } = &mut report.health;
    for text in [login_error, full_disk, push_error].into_iter().flatten() {
        *text = log::printable(text, TEXT_CHARS_MAX);
    }
    if let Some(hold) = &mut report.vacuum_held_by {
        hold.standby = log::printable(&hold.standby, NAME_CHARS_MAX);
    }
    report
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_forged_report_makes_up_no_counter_and_no_log_line() {
        let report = json!({
            "oldest_read": "0/0", "busy_sessions": 0, "warming": false,
            "counters": {"page_requests": 1, "replay_blocks_skipped": 2, "made_up": 3},
            "health": Health { push_error: Some("a\n\x1b[2J".repeat(300)), ..Health::default() },
        });
        let report = bounded(serde_json::from_value(report).unwrap());
        assert_eq!(Vec::from_iter(report.counters.into_values()), [1, 2]);
        let text = report.health.push_error.unwrap();
        assert!(text.starts_with("a  [2Ja") && text.len() == TEXT_CHARS_MAX);
    }
}
