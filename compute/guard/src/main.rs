//! `flint-guard POLICY PROGRAM ARGUMENT...` is process 1 of a compute's sandbox. It runs the program
//! under a seccomp filter, and makes for it the system calls that the filter cannot judge. The README
//! has the argument for why the program cannot get around it.

mod call;
mod filter;
mod network;
mod resources;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, bail};
use nix::errno::Errno;
use nix::libc;
use nix::sys::wait::{WaitStatus, wait};

use crate::call::{Call, Outcome};

/// Calls that can wait, such as a connection to a silent host, get a thread each.
const WAITING_CALLS_MAX: u32 = 256;

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.as_slice() {
        // The agent runs this under a guard, to learn whether the host allows all that one needs.
        [only] if only == "probe" => UnixListener::bind("probe").map(|_| 0).context("cannot bind"),
        [policy, program, rest @ ..] => guard(policy.as_ref(), Command::new(program).args(rest)),
        _ => Err(anyhow::anyhow!("only flint-agent runs this program")),
    };
    outcome.inspect_err(|error| eprintln!("FATAL:  flint-guard: {error:#}")).unwrap_or(1).into()
}

/// Returns the program's exit status. When this process ends, the kernel kills all the others.
fn guard(policy: &Path, program: &mut Command) -> anyhow::Result<u8> {
    // The program has our user id, and could otherwise read and write our memory.
    nix::sys::prctl::set_dumpable(false)?;
    // A filter applies to the thread that loads it and to later ones, so this thread comes first.
    let (sender, receiver) = mpsc::sync_channel::<OwnedFd>(1);
    let policy = policy.to_owned();
    thread::spawn(move || {
        let Ok(listener) = receiver.recv() else { return };
        eprintln!("FATAL:  flint-guard: cannot receive a call: {}", serve(&listener, &policy));
        std::process::exit(1);
    });
    sender.send(filter::load().context("cannot load the seccomp filter")?)?;

    // The program gets no datagram sockets, so it looks names up over TCP.
    program.env("RES_OPTIONS", "use-vc");
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { program.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let child = program.spawn().context("cannot run the program")?.id() as i32;
    loop {
        match wait() {
            Ok(WaitStatus::Exited(pid, code)) if pid.as_raw() == child => return Ok(code as u8),
            Ok(WaitStatus::Signaled(pid, ..)) if pid.as_raw() == child => return Ok(1),
            Err(Errno::ECHILD) => bail!("the program is gone"),
            _ => {}
        }
    }
}

fn serve(listener: &OwnedFd, policy: &Path) -> io::Error {
    let waiting = &AtomicU32::new(0);
    thread::scope(|scope| {
        loop {
            let call = match Call::receive(listener) {
                Ok(call) => call,
                Err(Errno::EINTR | Errno::ENOENT) => continue,
                Err(error) => return error.into(),
            };
            if !matches!(call.number(), libc::SYS_connect | libc::SYS_fallocate) {
                call.answer(carry_out(&call, policy));
                continue;
            }
            let work = move || {
                call.answer(carry_out(&call, policy));
                waiting.fetch_sub(1, Ordering::Relaxed);
            };
            if waiting.fetch_add(1, Ordering::Relaxed) >= WAITING_CALLS_MAX
                || thread::Builder::new().spawn_scoped(scope, work).is_err()
            {
                waiting.fetch_sub(1, Ordering::Relaxed);
                call.answer(Err(Errno::EAGAIN.into()));
            }
        }
    })
}

fn carry_out(call: &Call, policy: &Path) -> io::Result<Outcome> {
    match call.number() {
        libc::SYS_socket | libc::SYS_socketpair => network::socket(call),
        libc::SYS_connect => network::connect(call, policy),
        libc::SYS_bind => network::bind(call, policy),
        libc::SYS_listen => network::listen(call, policy),
        libc::SYS_fallocate => resources::fallocate(call),
        libc::SYS_io_uring_setup => resources::io_uring_setup(call),
        _ => Err(Errno::ENOSYS.into()),
    }
}
