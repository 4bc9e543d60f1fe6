//! One `postgres --library=flint_redo`, which is trusted no more than the WAL it has seen.

use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flint_host::PgInstall;
use flint_pg::{PAGE_SIZE, page};

use super::{RedoJob, wire};

const MESSAGE_BYTES_MAX: u64 = 1000;

pub struct Process {
    pub(super) child: Child,
    /// The process's stdin and stdout. Unlike a pipe, a socket has timeouts without a call to poll.
    pub(super) socket: Arc<UnixStream>,
    timeout: Duration,
}

impl Process {
    pub fn start(install: &PgInstall, timeout: Duration) -> io::Result<Process> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let child = install
            .command("postgres")
            .args(["--library=flint_redo", &wire::VERSION.to_string()])
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(Stdio::piped())
            .spawn()?;
        Ok(Process { child, socket: socket.into(), timeout })
    }

    /// After an error the process is good only for [`explain`](Self::explain).
    pub fn run(&mut self, batch: &[RedoJob]) -> io::Result<Vec<Bytes>> {
        // The socket's timeouts are for each call, and would let a trickle go on for ever.
        let deadline = Instant::now() + self.timeout;
        let progress = |result: io::Result<usize>| match result {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            _ if Instant::now() >= deadline => Err(ErrorKind::TimedOut.into()),
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
            other => other,
        };

        // The process reads a whole request before it writes, so this cannot deadlock.
        let request = wire::encode(batch);
        let mut unsent = &request[..];
        while !unsent.is_empty() {
            unsent = &unsent[progress((&*self.socket).write(unsent))?..];
        }

        // Each page gets its own allocation, so that a cache of them frees what it evicts.
        let mut pages: Vec<_> = batch.iter().map(|_| vec![0; PAGE_SIZE]).collect();
        let mut slices: Vec<_> = pages.iter_mut().map(|page| IoSliceMut::new(page)).collect();
        let mut unfilled = &mut slices[..];
        while !unfilled.is_empty() {
            let read = progress((&*self.socket).read_vectored(unfilled))?;
            IoSliceMut::advance_slices(&mut unfilled, read);
        }

        if let Some(bad) = pages.iter().position(|page| !page::is_well_formed(page)) {
            let reason = format!("{}: the page came out with an invalid header", batch[bad].block);
            return Err(io::Error::new(ErrorKind::InvalidData, reason));
        }
        Ok(pages.into_iter().map(Bytes::from).collect())
    }

    /// Ends the process, and says why [`run`](Self::run) gave `error`.
    pub fn explain(mut self, error: &io::Error) -> String {
        let _ = self.child.kill();
        let status = self.child.wait();
        let mut message = Vec::new();
        if let Some(stderr) = self.child.stderr.take() {
            let _ = stderr.take(MESSAGE_BYTES_MAX).read_to_end(&mut message);
        }
        let message = String::from_utf8_lossy(&message).trim().replace(char::is_control, " ");
        match (error.kind(), status) {
            _ if !message.is_empty() => message,
            (ErrorKind::TimedOut | ErrorKind::WouldBlock, _) => {
                format!("the process gave no answer in {:?}", self.timeout)
            }
            (ErrorKind::InvalidData, _) | (_, Err(_)) => error.to_string(),
            (_, Ok(status)) => format!("the process ended with {status}"),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both calls do nothing to a child that has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
