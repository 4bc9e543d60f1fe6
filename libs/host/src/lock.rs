//! A lock that lets only one process at a time use a data directory.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use crate::files::{create_private_dir, if_found};

const LOCK_FILE: &str = "flint.lock";

/// The lock is held until it is dropped or the process dies.
///
/// It is a lock on the first bytes of a file, as many as the holder's pid. So
/// the kernel reports whether it is held and by whom in one step, and there is
/// no pid file to go stale.
#[derive(Debug)]
pub struct DirLock {
    file: File,
}

/// Closing is not enough: a child that another thread has forked shares the file until its exec.
impl Drop for DirLock {
    fn drop(&mut self) {
        let everything = libc::flock { l_type: libc::F_UNLCK as _, ..first_bytes(0) };
        fcntl(&self.file, FcntlArg::F_OFD_SETLK(&everything)).ok();
    }
}

impl DirLock {
    /// Creates `dir` with mode 0700 if it is missing, and locks it.
    pub fn acquire(dir: &Path) -> anyhow::Result<DirLock> {
        match DirLock::try_acquire(dir)? {
            Some(lock) => Ok(lock),
            None => match DirLock::holder(dir)? {
                Some(pid) => bail!("{} is in use by process {pid}", dir.display()),
                None => bail!("{} is in use by another process", dir.display()),
            },
        }
    }

    /// Like [`acquire`](Self::acquire), but returns `None` if the lock is held.
    pub fn try_acquire(dir: &Path) -> anyhow::Result<Option<DirLock>> {
        let attempt = || -> std::io::Result<_> {
            create_private_dir(dir)?;
            let file = File::options().append(true).create(true).open(dir.join(LOCK_FILE))?;
            match fcntl(&file, FcntlArg::F_OFD_SETLK(&first_bytes(std::process::id()))) {
                Ok(_) => Ok(Some(DirLock { file })),
                Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
                Err(errno) => Err(errno.into()),
            }
        };
        attempt().with_context(|| format!("cannot lock {}", dir.display()))
    }

    /// The pid of the process that has `dir` locked. Asking does not disturb the lock.
    pub fn holder(dir: &Path) -> anyhow::Result<Option<u32>> {
        let ask = || -> std::io::Result<_> {
            let Some(file) = if_found(File::open(dir.join(LOCK_FILE)))? else { return Ok(None) };
            let mut lock = first_bytes(1);
            fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock))?;
            let held = i32::from(lock.l_type) != libc::F_UNLCK;
            Ok(u32::try_from(lock.l_len).ok().filter(|pid| held && *pid > 0))
        };
        ask().with_context(|| format!("cannot test the lock on {}", dir.display()))
    }
}

fn first_bytes(count: u32) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: count.into(),
        l_pid: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lock_excludes_and_names_its_holder() {
        let dir = tempfile::tempdir().unwrap();
        let pid = std::process::id();
        assert_eq!(DirLock::holder(dir.path()).unwrap(), None);
        let lock = DirLock::acquire(dir.path()).unwrap();
        assert_eq!(DirLock::holder(dir.path()).unwrap(), Some(pid));
        let error = DirLock::acquire(dir.path()).unwrap_err().to_string();
        assert!(error.ends_with(&format!("in use by process {pid}")), "{error}");
        let _as_a_child_would = lock.file.try_clone().unwrap();
        drop(lock);
        assert_eq!(DirLock::holder(dir.path()).unwrap(), None);
    }
}
