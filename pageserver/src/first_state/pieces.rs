//! Stores a tar of any length as several objects. S3 limits an object's size and number of parts.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use flint_objects::Objects;
use flint_service::Shutdown;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use object_store::buffered::BufWriter;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;

const PIECE_BYTES: usize = 128 << 20;
/// Pieces that are not deleted within this time are removed with the tenant's folder.
const DISCARD_WAIT: Duration = Duration::from_secs(5);

/// The first piece has the tar's own name.
fn path(tar: &str, index: u32) -> String {
    if index == 0 { tar.to_owned() } else { format!("{tar}.{index}") }
}

/// Writes a tar as pieces. `write` blocks, and must not be called again once it has failed.
pub struct PieceWriter<'a> {
    objects: &'a Objects,
    shutdown: &'a Shutdown,
    tar: String,
    begun: u32,
    /// The piece that is being written, and the room left in it.
    open: Option<(BufWriter, usize)>,
}

impl<'a> PieceWriter<'a> {
    pub fn new(objects: &'a Objects, shutdown: &'a Shutdown, tar: String) -> Self {
        PieceWriter { objects, shutdown, tar, begun: 0, open: None }
    }

    async fn append(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (piece, room) = match &mut self.open {
            Some(open) => open,
            closed => {
                let piece = self.objects.writer(&path(&self.tar, self.begun));
                self.begun += 1;
                closed.insert((piece.map_err(io::Error::other)?, PIECE_BYTES))
            }
        };
        let length = bytes.len().min(*room);
        piece.write_all(&bytes[..length]).await?;
        *room -= length;
        if *room == 0 {
            self.finish().await?;
        }
        Ok(length)
    }

    /// Stores what has been written, and returns the number of pieces.
    pub async fn finish(&mut self) -> io::Result<u32> {
        if let Some((mut piece, _)) = self.open.take() {
            piece.shutdown().await?;
        }
        Ok(self.begun)
    }

    /// Removes what has been written, as far as the object store lets it.
    pub async fn discard(self) {
        let remove = async {
            if let Some((mut piece, _)) = self.open {
                piece.abort().await.ok();
            }
            for index in 0..self.begun {
                self.objects.delete(&path(&self.tar, index)).await.ok();
            }
        };
        tokio::time::timeout(DISCARD_WAIT, remove).await.ok();
    }
}

impl Write for PieceWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let shutdown = self.shutdown;
        let written = Handle::current().block_on(shutdown.run_until_cancelled(self.append(bytes)));
        written.unwrap_or_else(|| Err(io::ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0} is missing")]
pub struct MissingPiece(String);

pub fn read(objects: &Objects, tar: String, pieces: u32) -> impl Stream<Item = Result<Bytes>> {
    let paths = stream::iter(0..pieces).map(move |index| path(&tar, index));
    let downloads = paths.then(move |path| async move {
        let found = objects.download(&path).await?;
        found.context(MissingPiece(path))
    });
    downloads.try_flatten()
}
