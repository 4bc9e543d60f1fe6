//! Two calls that Postgres needs, and that would be unsafe as they are.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::register::Restriction;
use io_uring::{IoUring, Parameters, opcode, squeue};
use nix::errno::Errno;
use nix::fcntl::FallocateFlags;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::call::{Call, Outcome};

/// Where `flags` is in `struct io_uring_params`.
const SETUP_FLAGS: std::ops::Range<usize> = 8..12;

/// One such call could take a whole disk before the agent looks, so it works only in memory. On a
/// disk, the C library then writes the blocks.
pub fn fallocate(call: &Call) -> io::Result<Outcome> {
    let ([_, mode, offset, length, ..], file) = (call.arguments(), call.descriptor()?);
    if mode != 0 || fstatfs(&file)?.filesystem_type() != TMPFS_MAGIC {
        return Err(Errno::EOPNOTSUPP.into());
    }
    nix::fcntl::fallocate(&file, FallocateFlags::empty(), offset as i64, length as i64)?;
    Ok(Outcome::Done)
}

/// What a ring does passes no filter, and it could open and connect sockets. So the guard makes
/// the ring, and allows it only the reads and writes that `io_method = io_uring` uses.
pub fn io_uring_setup(call: &Call) -> io::Result<Outcome> {
    let ([entries, pointer, ..], mut asked) = (call.arguments(), [0; size_of::<Parameters>()]);
    call.read(pointer, &mut asked)?;
    if asked[SETUP_FLAGS] != [0; 4] {
        return Err(Errno::EINVAL.into());
    }
    let ring: IoUring = IoUring::builder().setup_r_disabled().build(entries as u32)?;
    ring.submitter().register_restrictions(&mut [
        Restriction::sqe_op(opcode::Read::CODE),
        Restriction::sqe_op(opcode::Readv::CODE),
        Restriction::sqe_op(opcode::Write::CODE),
        Restriction::sqe_op(opcode::Writev::CODE),
        Restriction::sqe_flags_allowed(squeue::Flags::ASYNC.bits()),
    ])?;
    ring.submitter().register_enable_rings()?;
    // SAFETY: `Parameters` is a transparent wrapper of the kernel's structure, which has no padding.
    let mut given: [u8; size_of::<Parameters>()] =
        unsafe { std::mem::transmute_copy(ring.params()) };
    given[SETUP_FLAGS].fill(0);
    call.write(pointer, &given)?;
    // SAFETY: the ring keeps its descriptor open until it is dropped.
    Ok(Outcome::Opened(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }.try_clone_to_owned()?))
}
