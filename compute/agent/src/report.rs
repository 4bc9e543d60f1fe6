//! Reading what a running compute says of itself. The extension's `report.c` writes it.

use std::path::Path;
use std::time::Duration;

use flint_proto::agent_api::Report;

use crate::data_dir;

const CRC_DIGITS: usize = 8;
const BYTES_MAX: u64 = 4096;
/// The file is rewritten in place, so a read can find it torn.
const ATTEMPTS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_micros(100);
const STALE_AFTER: Duration = Duration::from_secs(3);

/// Returns the report and its age. The lag is left out of an old report, since it is unknown now.
pub fn read(dir: &Path) -> Option<(Report, Duration)> {
    (0..ATTEMPTS).find_map(|attempt| {
        std::thread::sleep(RETRY_PAUSE * attempt);
        let (bytes, age) = data_dir::get(dir, "flint_report", BYTES_MAX).ok()?;
        let (crc, json) = bytes.split_at_checked(CRC_DIGITS)?;
        let is_whole = crc == format!("{:08x}", crc32c::crc32c(json)).as_bytes();
        let report: Report = serde_json::from_slice(json).ok().filter(|_| is_whole)?;
        Some((Report { lag: report.lag.filter(|_| age < STALE_AFTER), ..report }, age))
    })
}
