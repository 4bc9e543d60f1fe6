//! Telling whether a compute runs the programs that are installed now.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What a compute loads as it starts, and keeps until it stops.
const PROGRAMS: [&str; 3] = ["bin/postgres", "lib/flint.so", "bin/flint-guard"];

/// A number that changes with the install's folder, and whenever one of its programs is replaced.
/// A file that a compute runs keeps its inode, so a replacement has another even if it is as long
/// and as old. This is `None` while a program is missing.
pub fn installed(pg_dir: &Path) -> Option<u32> {
    let mut facts = pg_dir.as_os_str().as_encoded_bytes().to_vec();
    for program in PROGRAMS {
        let file = pg_dir.join(program).metadata().ok()?;
        write!(facts, " {} {} {}", file.ino(), file.len(), file.mtime()).ok()?;
    }
    Some(crc32c::crc32c(&facts))
}

/// A run has no `build` if an agent that recorded none has started it.
pub fn is_outdated(build: Option<u32>, installed: Option<u32>) -> bool {
    installed.is_some() && build != installed
}
