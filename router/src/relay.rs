//! Passing bytes both ways between a client and a server.

use std::future::poll_fn;
use std::task::{Context, Poll};

use bytes::BytesMut;

use crate::fence::Fence;
use crate::peer::Peer;
use crate::wire::Result;

/// A side is not read while this much of what it sent is waiting.
pub const BACKLOG_BYTES_MAX: usize = 16 << 10;

/// Decides what passes. Each method takes from `input` what it has dealt with.
pub trait Filter {
    fn for_server(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()>;
    fn for_client(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()>;

    /// Whether the client's `input` begins with a long message that has to be seen whole.
    fn needs_more(&self, _input: &[u8]) -> bool {
        false
    }

    fn is_done(&self) -> bool {
        false
    }
}

/// Passes everything, for ever.
pub struct Verbatim;

impl Filter for Verbatim {
    fn for_server(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        match out.is_empty() {
            true => std::mem::swap(input, out),
            false => out.extend_from_slice(&std::mem::take(input)),
        }
        Ok(())
    }

    fn for_client(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        self.for_server(input, out)
    }
}

/// Returns when the filter is done. The client may then have output to be sent, and so may it after
/// an error. All that the server has sent passes the fence first.
pub async fn relay(
    client: &mut Peer,
    server: &mut Peer,
    filter: &mut impl Filter,
    fence: &Fence<'_>,
) -> Result<()> {
    let pass = async {
        let mut has_answer = !server.input.is_empty();
        loop {
            if has_answer {
                fence.pass().await?;
                filter.for_client(&mut server.input, &mut client.output)?;
            }
            if !filter.is_done() {
                filter.for_server(&mut client.input, &mut server.output)?;
            }
            if filter.is_done() {
                return Ok(());
            }
            let is_full = server.output.len() >= BACKLOG_BYTES_MAX;
            has_answer = poll_fn(|context| match poll_both(context, client, server, filter) {
                // The filter may have left input for when there is room.
                Poll::Pending if is_full && server.output.len() < BACKLOG_BYTES_MAX => {
                    Poll::Ready(Ok(false))
                }
                outcome => outcome,
            })
            .await?;
        }
    };
    fence.guard(pass).await
}

/// Writes what it can, and reads. Returns whether it has read from the server.
fn poll_both(
    context: &mut Context,
    client: &mut Peer,
    server: &mut Peer,
    filter: &impl Filter,
) -> Poll<Result<bool>> {
    // A server that hangs up says why first, so its end is left for the read to find.
    if let Poll::Ready(Err(_)) = server.poll_flush(context) {
        server.output.clear();
    }
    let _is_flushed = client.poll_flush(context)?;
    let has_answer =
        client.output.len() < BACKLOG_BYTES_MAX && server.poll_read(context)?.is_ready();
    let has_room = client.input.len() < BACKLOG_BYTES_MAX || filter.needs_more(&client.input);
    let has_request = has_room
        && server.output.len() < BACKLOG_BYTES_MAX
        && client.poll_read(context)?.is_ready();
    if has_answer || has_request { Poll::Ready(Ok(has_answer)) } else { Poll::Pending }
}
