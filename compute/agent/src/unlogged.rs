//! Whether a primary has unlogged data, which a promotion of one of its replicas would lose.
//!
//! The answer comes from its files, so it is also there after a stop, and for any build.

use std::io::ErrorKind;
use std::path::Path;

use flint_proto::kept::FILE_PREFIX;

use crate::{data_dir, disk_users};

/// Any page counts, such as an empty index's first. In doubt, the answer is yes.
pub fn has_data(dir: &Path) -> bool {
    awaits_fetch(dir) || disk_users::walk(dir).map_or(true, |space| space.has_unlogged_pages)
}

/// The relations that the last primary saved have no files until they are used. Their number is the
/// first thing in its record of a clean stop, after that record's length.
fn awaits_fetch(dir: &Path) -> bool {
    match data_dir::get(dir, &format!("{FILE_PREFIX}clean_stop"), 8) {
        Ok((bytes, _)) => bytes.iter().skip(4).any(|byte| *byte != 0),
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}
