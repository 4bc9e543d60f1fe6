//! The limit on open files, and the share of it that each kind of use gets.
//!
//! Clients must never be able to take the descriptors that a service needs for its own files.
//! So whatever grows with the clients is given a share, and the shares leave a quarter over.

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// systemd and most shells give a soft limit of 1,024, for programs that still use `select`.
pub fn raise_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // The shares follow whichever limit there is.
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok();
    }
}

/// Returns `wanted`, or as many as `eighths` of the limit allow. `users` names the use in the log.
pub fn share(users: &str, wanted: u32, eighths: u32) -> u32 {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).expect("every process has this limit");
    let allowed = u32::try_from(limit / 8).unwrap_or(u32::MAX).saturating_mul(eighths).max(1);
    if allowed < wanted {
        tracing::info!("the limit of {limit} open files allows {allowed} {users}, not {wanted}");
    }
    wanted.min(allowed)
}
