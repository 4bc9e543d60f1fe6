//! Tars that are streamed over HTTP, made in pieces by more than one service.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tar::{EntryType, Header};
use tokio::sync::mpsc;

pub const BLOCK_BYTES: usize = 512;
pub const END: [u8; 2 * BLOCK_BYTES] = [0; 2 * BLOCK_BYTES];
const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_WAITING_MAX: usize = 8;
const SILENCE_MAX: Duration = Duration::from_secs(60);

fn entry(path: &str, kind: EntryType, mode: u32, size: u64) -> Vec<u8> {
    let mut header = Header::new_ustar();
    header.set_path(path).expect("the paths of a data directory are short and relative");
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    header.set_cksum();
    header.as_bytes().to_vec()
}

pub fn folder(path: &str) -> Vec<u8> {
    entry(path, EntryType::Directory, 0o700, 0)
}

/// The header of a file. The caller sends the contents next, which must fill whole blocks.
pub fn header(path: &str, size: u64) -> Vec<u8> {
    entry(path, EntryType::Regular, 0o600, size)
}

pub fn file(path: &str, contents: &[u8]) -> Vec<u8> {
    let mut entry = header(path, contents.len() as u64);
    entry.extend_from_slice(contents);
    entry.resize(entry.len().next_multiple_of(BLOCK_BYTES), 0);
    entry
}

/// A writer that feeds a stream, and blocks while the stream's reader is behind.
pub struct Pipe(mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(chunk)));
        sent.map(|()| chunk.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `write` on a thread of its own. Its failure is the stream's last item.
pub fn written_by(
    write: impl FnOnce(&mut BufWriter<Pipe>) -> anyhow::Result<()> + Send + 'static,
) -> BoxStream<'static, io::Result<Bytes>> {
    let (chunks, mut receiver) = mpsc::channel(CHUNKS_WAITING_MAX);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Pipe(chunks.clone()));
        if let Err(error) = write(&mut out).and_then(|()| Ok(out.flush()?)) {
            drop(out.into_parts());
            chunks.blocking_send(Err(io::Error::other(format!("{error:#}")))).ok();
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

/// A request's body, which fails if its sender falls silent.
pub fn received(body: Body) -> BoxStream<'static, io::Result<Bytes>> {
    fail_on_silence(body.into_data_stream())
}

/// Makes a stream fail when its sender falls silent.
pub fn fail_on_silence<E: std::error::Error + Send + Sync + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
) -> BoxStream<'static, io::Result<Bytes>> {
    let next = |mut chunks: BoxStream<'static, Result<Bytes, E>>| async move {
        let chunk = tokio::time::timeout(SILENCE_MAX, chunks.try_next()).await?;
        io::Result::Ok(chunk.map_err(io::Error::other)?.map(|chunk| (chunk, chunks)))
    };
    stream::try_unfold(chunks.boxed(), next).boxed()
}
