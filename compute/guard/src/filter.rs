//! The seccomp filter: which system calls are refused, and which go to the guard.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{FromRawFd, OwnedFd};

use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use nix::errno::Errno;
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

/// The calls that need a capability are not listed, because the sandbox has none and can gain none.
const REFUSED: &[&str] = &[
    // A new user namespace would give capabilities, and another filter could answer for the guard.
    "unshare",
    "setns",
    "seccomp",
    // These reach into other processes.
    "ptrace",
    "process_vm_readv",
    "process_vm_writev",
    "process_madvise",
    "pidfd_getfd",
    "kcmp",
    // These reach what namespaces do not separate, or what one user id shares.
    "add_key",
    "keyctl",
    "request_key",
    "syslog",
    "sync",
    "name_to_handle_at",
    "open_by_handle_at",
    "quotactl",
    "fanotify_init",
    "inotify_init",
    "inotify_init1",
    "sched_setaffinity",
    // A rule would keep a deleted file's space where the agent cannot see it.
    "landlock_create_ruleset",
    // Postgres needs none of these, and each opens a large part of the kernel.
    "bpf",
    "perf_event_open",
    "userfaultfd",
    "io_uring_register",
];

/// A filter cannot read the memory in which these have their arguments, or name a set of values.
const GUARDED: &[&str] = &["socket", "socketpair", "connect", "bind", "listen", "io_uring_setup"];

/// The requests `FS_IOC_RESVSP`, `FS_IOC_RESVSP64` and `FS_IOC_ZERO_RANGE` allocate as `fallocate` does.
const ALLOCATING_IOCTLS: [i32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];

fn compile() -> anyhow::Result<Vec<u8>> {
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow)?;
    let mut add = |action, name: &str, conditions: &[ScmpArgCompare]| {
        filter.add_rule_conditional(action, ScmpSyscall::from_name(name)?, conditions).map(drop)
    };
    let bits = |argument, mask: i32, value: i32| {
        [ScmpArgCompare::new(
            argument,
            ScmpCompareOp::MaskedEqual((mask as u32).into()),
            value as u64,
        )]
    };
    let refuse = ScmpAction::Errno(libc::EPERM);
    REFUSED.iter().try_for_each(|name| add(refuse, name, &[]))?;
    GUARDED.iter().try_for_each(|name| add(ScmpAction::Notify, name, &[]))?;
    add(ScmpAction::Notify, "fallocate", &bits(1, libc::FALLOC_FL_PUNCH_HOLE, 0))?;
    add(refuse, "clone", &bits(0, libc::CLONE_NEWUSER, libc::CLONE_NEWUSER))?;
    // Its flags are in memory. The C library then uses clone.
    add(ScmpAction::Errno(libc::ENOSYS), "clone3", &[])?;
    ALLOCATING_IOCTLS.iter().try_for_each(|it| add(refuse, "ioctl", &bits(1, !0, *it)))?;
    // A lease on a file of the install would make other tenants wait to open it.
    add(refuse, "fcntl", &bits(1, !0, libc::F_SETLEASE))?;
    // That would hide the process's open files from the agent, which counts their space.
    add(refuse, "prctl", &bits(0, !0, libc::PR_SET_DUMPABLE))?;
    // With this flag, sending also connects.
    for (name, flags) in [("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)] {
        add(refuse, name, &bits(flags, libc::MSG_FASTOPEN, libc::MSG_FASTOPEN))?;
    }

    let (mut file, mut code) =
        (File::from(memfd_create("bpf", MFdFlags::MFD_CLOEXEC)?), Vec::new());
    filter.export_bpf(&file)?;
    file.rewind()?;
    file.read_to_end(&mut code)?;
    Ok(code)
}

/// Puts this thread under the filter, and returns the descriptor from which its calls are received.
pub fn load() -> anyhow::Result<OwnedFd> {
    let mut code = compile()?;
    let len = u16::try_from(code.len() / size_of::<libc::sock_filter>())?;
    let program = libc::sock_fprog { len, filter: code.as_mut_ptr().cast() };
    // libseccomp 2.5 lacks the second flag. Without it, a signal would have a call made twice.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the program outlives the call, which returns a new descriptor.
    unsafe {
        let fd = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        Ok(OwnedFd::from_raw_fd(Errno::result(fd)? as i32))
    }
}
