//! Running a program so that none of its processes outlives the import.
//!
//! pg_upgrade starts servers in sessions of their own, and pg_basebackup forks a process for the
//! WAL. Neither would end if this command were killed. So a second `flint` runs the program, adopts
//! its orphans, and stops them all when the program ends or its own standard input closes.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use flint_host::process::{Process, Signal, detach};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use crate::meter::Meter;

/// A server that gets the first signal also removes its shared memory.
const STOP_STEPS: [(Signal, Duration); 2] =
    [(Signal::SIGINT, Duration::from_secs(5)), (Signal::SIGKILL, Duration::from_secs(5))];

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, num_args = 2)]
    ids: Vec<u32>,
    #[arg(last = true, required = true)]
    words: Vec<OsString>,
}

/// Dropping this waits until the program's processes are gone.
struct Supervisor(Child);

impl Drop for Supervisor {
    fn drop(&mut self) {
        // This closes its input first.
        self.0.wait().ok();
    }
}

/// Runs `command` with only the variables that it sets, and as the user and group in `ids`.
/// Lines of progress go to `meter`. Returns whether it succeeded, and the rest of its output.
pub async fn run(
    command: &Command,
    ids: Option<(u32, u32)>,
    meter: &Meter,
) -> anyhow::Result<(bool, String)> {
    let mut flint = Command::new("/proc/self/exe");
    flint.arg0("flint").arg("supervise");
    flint.args(
        ids.iter().flat_map(|(user, group)| ["--ids".into(), user.to_string(), group.to_string()]),
    );
    flint.arg("--").arg(command.get_program()).args(command.get_args());
    flint.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    flint.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
    let (reader, writer) = io::pipe()?;
    flint.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
    let mut supervisor = Supervisor(detach(&mut flint).spawn().context("cannot run flint")?);
    drop(flint);

    let mut lines = BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?).split(b'\n');
    let mut output = String::new();
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line);
        match parse_progress(&line) {
            Some((bytes, total_bytes)) => {
                meter.set(bytes);
                meter.expect(total_bytes);
            }
            None => output += &format!("{line}\n"),
        }
    }
    Ok((supervisor.0.wait()?.success(), output.trim().into()))
}

/// pg_basebackup and pg_checksums begin such a line like "120/4000 kB".
fn parse_progress(line: &str) -> Option<(u64, u64)> {
    let mut words = line.split_whitespace();
    let (done, total) = words.next()?.split_once('/')?;
    let unit = words.next()?;
    let bytes = |number| flint_control::size::parse(&format!("{number}{unit}")).ok();
    bytes(done).zip(bytes(total))
}

/// This is the second `flint`.
pub async fn supervise(Arguments { ids, words }: Arguments) -> anyhow::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut command = tokio::process::Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null());
    if let [user, group] = ids[..] {
        command.uid(user).gid(group);
    }
    let mut child =
        command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    let mut input = tokio::io::stdin();
    let code = tokio::select! {
        status = child.wait() => status?.code(),
        _ = input.read_u8() => child.kill().await.map(|()| None)?,
    };
    while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG)) {
        if status == WaitStatus::StillAlive
            && let Some(orphan) = Process::find(process::id()).and_then(Process::first_child)
        {
            orphan.stop(&STOP_STEPS).await;
        }
    }
    // The runtime would wait for the read of the input.
    process::exit(code.unwrap_or(1))
}
