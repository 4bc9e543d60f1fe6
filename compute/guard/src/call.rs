//! One system call that the filter has stopped, and access to the process that waits in it.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

nix::ioctl_readwrite!(receive, b'!', 0, libc::seccomp_notif);
nix::ioctl_readwrite!(send, b'!', 1, libc::seccomp_notif_resp);
nix::ioctl_write_ptr!(add_descriptor, b'!', 3, libc::seccomp_notif_addfd);

pub enum Outcome {
    /// The guard has made the call, and it returned 0.
    Done,
    /// The call returns a copy of this descriptor.
    Opened(OwnedFd),
    /// The kernel makes the call. That is safe only if the decision rested on registers alone,
    /// because another thread can change memory and descriptors meanwhile.
    Proceed,
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    listener: &'a OwnedFd,
    notice: libc::seccomp_notif,
}

impl Call<'_> {
    pub fn receive(listener: &OwnedFd) -> nix::Result<Call<'_>> {
        // SAFETY: the structure has only integers, and the kernel wants it zeroed and fills it.
        unsafe {
            let mut notice = std::mem::zeroed();
            receive(listener.as_raw_fd(), &mut notice).map(|_| Call { listener, notice })
        }
    }

    pub fn number(&self) -> libc::c_long {
        self.notice.data.nr.into()
    }

    pub fn arguments(&self) -> [u64; 6] {
        self.notice.data.args
    }

    /// A copy of the descriptor that is the call's first argument.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        let open = |number, first: u32, second: u32| {
            // SAFETY: both calls take only integers, and return a new descriptor.
            unsafe {
                let fd = Errno::result(libc::syscall(number, first, second, 0))?;
                nix::Result::Ok(OwnedFd::from_raw_fd(fd as i32))
            }
        };
        // Before Linux 6.9 only the first thread of a process can be named.
        let caller = open(libc::SYS_pidfd_open, self.notice.pid, libc::PIDFD_THREAD)
            .or_else(|_| open(libc::SYS_pidfd_open, self.notice.pid, 0))?;
        Ok(open(libc::SYS_pidfd_getfd, caller.as_raw_fd() as u32, self.arguments()[0] as u32)?)
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let there = RemoteIoVec { base: address as usize, len: into.len() };
        let length = process_vm_readv(self.caller(), &mut [IoSliceMut::new(into)], &[there])?;
        if length == there.len { Ok(()) } else { Err(Errno::EFAULT.into()) }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let there = RemoteIoVec { base: address as usize, len: bytes.len() };
        let length = process_vm_writev(self.caller(), &[IoSlice::new(bytes)], &[there])?;
        if length == there.len { Ok(()) } else { Err(Errno::EFAULT.into()) }
    }

    /// Lets the caller go on. If it has been killed meanwhile, there is nothing to do.
    pub fn answer(&self, outcome: io::Result<Outcome>) {
        let (id, listener) = (self.notice.id, self.listener.as_raw_fd());
        let result = outcome.and_then(|outcome| match outcome {
            Outcome::Done => Ok((0, 0)),
            Outcome::Proceed => Ok((0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)),
            Outcome::Opened(fd) => {
                let (srcfd, newfd_flags) = (fd.as_raw_fd() as u32, libc::O_CLOEXEC as u32);
                let order =
                    libc::seccomp_notif_addfd { id, flags: 0, srcfd, newfd: 0, newfd_flags };
                // SAFETY: the kernel only reads the structure.
                Ok((unsafe { add_descriptor(listener, &order) }?.into(), 0))
            }
        });
        let error = result.as_ref().err().map_or(0, |it| -it.raw_os_error().unwrap_or(libc::EIO));
        let (val, flags) = result.unwrap_or_default();
        // SAFETY: the structure is the one that this request takes.
        unsafe { send(listener, &mut libc::seccomp_notif_resp { id, val, error, flags }) }.ok();
    }

    fn caller(&self) -> Pid {
        Pid::from_raw(self.notice.pid as i32)
    }
}
