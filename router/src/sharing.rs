//! One client's turn on a session of a pool: when it ends, and which prepared statements the
//! session needs for it. No I/O.
//!
//! The client's names for statements are rewritten, and a statement that the session lacks is
//! prepared just before it is used. The answers to the messages that we add are left out. The
//! extension's `pooled.c` tells us the rest.

use std::collections::VecDeque;

use bytes::BytesMut;

use crate::peer::consume;
use crate::relay::{BACKLOG_BYTES_MAX, Filter};
use crate::statements::{self, ClientState, ENTRY_BYTES, Prepared, SessionState, Statement, Text};
use crate::wire::{self, Failure, HEADER_BYTES, Result, sqlstate};

const STATEMENT_BYTES_MAX: usize = 64 << 20;
const NAME_BYTES_MAX: usize = 1024;
/// At this many unanswered messages, the client's next one waits.
const EXPECTED_MAX: usize = 1 << 16;

enum Expected {
    /// `name` is the client's name for the statement, if the client sent the message.
    Parsed {
        statement: Statement,
        batch: u64,
        name: Option<Text>,
    },
    Closed {
        is_ours: bool,
    },
    Synced,
    /// The end of a simple query or a function call
    Answered,
}

impl Expected {
    fn bytes(&self) -> usize {
        let Expected::Parsed { statement, name, .. } = self else { return 0 };
        statement.rest.len() + name.as_ref().map_or(0, |it| it.len())
    }
}

pub struct Turn<'a> {
    client: &'a mut ClientState,
    session: &'a mut SessionState,
    /// Whether the session's server is being drained.
    is_leaving: &'a (dyn Fn() -> bool + Sync),
    expected: VecDeque<Expected>,
    /// The text that those keep alive.
    expected_bytes: usize,
    /// After an error, a server skips the rest of a batch, which ends at the next `Sync`.
    batch: u64,
    batch_is_open: bool,
    batches_unanswered: usize,
    is_in_transaction: bool,
    is_copying_in: bool,
    has_dropped_syncs: bool,
    /// We cannot be sure that the server has nothing more to say, so it gets no other client.
    pub is_in_doubt: bool,
    /// The bytes of the current message that have yet to pass, in each direction.
    to_server: usize,
    to_client: usize,
}

/// Moves as much of the current message as has arrived.
fn pass(rest: &mut usize, input: &[u8], out: &mut BytesMut) -> usize {
    let bytes = input.len().min(*rest);
    out.extend_from_slice(&input[..bytes]);
    *rest -= bytes;
    bytes
}

impl<'a> Turn<'a> {
    pub fn new(
        client: &'a mut ClientState,
        session: &'a mut SessionState,
        is_leaving: &'a (dyn Fn() -> bool + Sync),
    ) -> Turn<'a> {
        session.prepared.pop(&b""[..]);
        Turn {
            client,
            session,
            is_leaving,
            expected: VecDeque::new(),
            expected_bytes: 0,
            batch: 0,
            batch_is_open: false,
            batches_unanswered: 0,
            is_in_transaction: false,
            is_copying_in: false,
            has_dropped_syncs: false,
            is_in_doubt: false,
            to_server: 0,
            to_client: 0,
        }
    }

    /// Whether the client is not in the middle of a message from the server.
    pub fn can_interrupt(&self) -> bool {
        self.to_client == 0
    }

    fn account(&mut self, buffered: usize) -> Result<()> {
        self.client
            .account(buffered + self.expected_bytes + self.expected.capacity() * ENTRY_BYTES / 2)
    }

    fn close(&mut self, name: &[u8], out: &mut BytesMut) {
        wire::put(out, b'C', &[b"S", name, b"\0"]);
        self.expected.push_back(Expected::Closed { is_ours: true });
    }

    /// A client's own `Parse` always reaches the server, so it gets the errors of this moment.
    fn parse(&mut self, statement: Statement, name: Option<Text>, out: &mut BytesMut) {
        if !statement.name.is_empty() {
            self.close(&statement.name, out);
        }
        let (parsed_at, settings_hash) = (statements::now(), self.client.settings_hash);
        let prepared = Prepared { parsed_at, settings_hash, sent_in: Some(self.batch) };
        let replaced = self.session.prepared.push(statement.name.clone(), prepared);
        if let Some((oldest, _)) = replaced.filter(|(it, _)| *it != statement.name) {
            self.close(&oldest, out);
        }
        wire::put(out, b'P', &[&statement.name, b"\0", &statement.rest]);
        let expected = Expected::Parsed { statement, batch: self.batch, name };
        self.expected_bytes += expected.bytes();
        self.expected.push_back(expected);
    }

    fn pop_expected(&mut self) -> Option<Expected> {
        self.expected.pop_front().inspect(|it| self.expected_bytes -= it.bytes())
    }

    /// Makes sure that the session has the client's statement, and returns its name there.
    fn provide(&mut self, name: &[u8], out: &mut BytesMut) -> Text {
        let Some(statement) = self.client.get(name).cloned() else {
            if name.is_empty() {
                self.close(name, out);
            }
            // The server reports that it is missing, unless SQL has prepared it.
            return name.into();
        };
        let fits = self.session.prepared.get(&statement.name).is_some_and(|it| {
            // An earlier batch may fail before its `Parse`, and this one would still run.
            it.sent_in.is_none_or(|batch| batch == self.batch)
                && it.parsed_at > statement.parsed_at
                && it.settings_hash == self.client.settings_hash
        });
        if !fits {
            self.parse(statement.clone(), None, out);
        }
        statement.name
    }

    fn end_batch(&mut self, expected: Expected) {
        self.expected.push_back(expected);
        (self.batch, self.batch_is_open) = (self.batch + 1, false);
        self.batches_unanswered += 1;
    }

    fn must_wait(&self, kind: u8) -> Result<bool> {
        if self.expected.len() >= EXPECTED_MAX && self.batches_unanswered == 0 {
            let text =
                format!("a pooled client can prepare {EXPECTED_MAX} statements before a Sync");
            return Err(Failure::said(sqlstate::OVER_LIMIT, text));
        }
        // A client that pipelines without end would otherwise never let go of its session.
        let begins_batch = !self.batch_is_open && !matches!(kind, b'd' | b'c' | b'f' | b'H' | b'S');
        let may_end = self.batch > 0 && (self.batches_unanswered > 0 || !self.is_in_transaction);
        Ok(self.expected.len() >= EXPECTED_MAX || begins_batch && may_end && (self.is_leaving)())
    }

    /// Deals with the start of the client's next message. Returns the bytes that it has taken.
    fn take_from_client(&mut self, input: &[u8], out: &mut BytesMut) -> Result<usize> {
        let Some((kind, length)) = wire::header(input)? else { return Ok(0) };
        if self.must_wait(kind)? {
            return Ok(0);
        }
        let body = &input[HEADER_BYTES..input.len().min(HEADER_BYTES + length)];
        let named = match kind {
            b'P' => wire::string(body).map(|it| (0, it.0)),
            b'B' => wire::string(body)
                .and_then(|(it, rest)| Some((it.len() + 1, wire::string(rest)?.0))),
            b'C' | b'D' => body.get(1..).and_then(wire::string).map(|it| (1, it.0)),
            _ => Some((0, &[][..])),
        };
        let (at, name) = match named {
            Some((at, name)) if at + name.len() < NAME_BYTES_MAX => (at, name),
            None if body.len() < length.min(NAME_BYTES_MAX) => return Ok(0),
            _ => return Err(Failure::malformed("a message has a malformed or overlong name")),
        };
        let is_statement = kind == b'B' || body.starts_with(b"S");
        self.batch_is_open |= b"PBDEC".contains(&kind);
        match kind {
            b'P' if length > STATEMENT_BYTES_MAX => {
                let text = format!("a pooled statement has a limit of {STATEMENT_BYTES_MAX} bytes");
                return Err(Failure::said(sqlstate::OVER_LIMIT, text));
            }
            b'P' if body.len() < length => return self.account(length).map(|()| 0),
            b'P' => {
                let statement = Statement::new(name, &body[name.len() + 1..]);
                self.client.set(name, Some(statement.clone()));
                self.parse(statement, Some(name.into()), out);
                return Ok(HEADER_BYTES + length);
            }
            b'B' | b'D' if is_statement => {
                let own = self.provide(name, out);
                wire::put_header(out, kind, length - name.len() + own.len());
                out.extend_from_slice(&body[..at]);
                out.extend_from_slice(&own);
                self.to_server = length - at - name.len();
                return Ok(HEADER_BYTES + at + name.len());
            }
            b'C' => {
                if is_statement {
                    self.client.set(name, None);
                    self.session.prepared.pop(name);
                }
                self.expected.push_back(Expected::Closed { is_ours: false });
            }
            b'S' => self.end_batch(Expected::Synced),
            b'Q' | b'F' => {
                if kind == b'Q' {
                    self.client.set(b"", None);
                    self.session.prepared.pop(&b""[..]);
                }
                self.end_batch(Expected::Answered);
            }
            b'c' | b'f' => self.end_copy(self.is_copying_in),
            b'X' => return Err(Failure::Gone("the client has left".into())),
            _ => {}
        }
        out.extend_from_slice(&input[..HEADER_BYTES]);
        self.to_server = length;
        Ok(HEADER_BYTES)
    }

    /// A server ignores a `Sync` during `COPY FROM STDIN`, so the client has to send another. But a
    /// copy that fails at its very start does answer the `Sync` before it.
    fn end_copy(&mut self, is_well: bool) {
        self.is_copying_in = false;
        while let Some(Expected::Synced) = self.expected.back() {
            self.expected.pop_back();
            self.batches_unanswered -= 1;
            (self.batch_is_open, self.has_dropped_syncs) = (true, true);
            self.is_in_doubt |= !is_well;
        }
    }

    fn note_ready(&mut self, status: &[u8]) {
        (self.is_in_transaction, self.is_copying_in) = (status != b"I", false);
        // What is left of the batch has failed, or was skipped.
        while let Some(expected) = self.pop_expected() {
            match expected {
                Expected::Parsed { statement, name, .. } => {
                    self.session.prepared.pop(&statement.name);
                    let is_latest = |name: &Text| {
                        self.client.get(name).is_some_and(|it| it.parsed_at == statement.parsed_at)
                    };
                    if let Some(name) = name.filter(is_latest) {
                        self.client.set(&name, None);
                    }
                }
                Expected::Closed { .. } => {}
                Expected::Synced | Expected::Answered => return self.batches_unanswered -= 1,
            }
        }
        (self.is_in_doubt, self.batch_is_open) = (true, false);
    }

    /// Returns false for the report of a setting that the client should get.
    fn note_report(&mut self, body: &[u8]) -> bool {
        let Some((name, [value @ .., 0])) = wire::string(body) else { return false };
        match name {
            b"flint.session" => {
                self.client.set_settings(value);
                self.session.settings = value.into();
            }
            b"flint.pinned" => self.session.is_pinned = true,
            b"flint.deallocated" => {
                self.client.deallocate(value);
                match value {
                    [] => self.session.prepared.clear(),
                    name => drop(self.session.prepared.pop(name)),
                }
            }
            _ => return false,
        }
        true
    }

    fn take_from_server(&mut self, input: &[u8], out: &mut BytesMut) -> Result<usize> {
        let Some((kind, length)) = wire::header(input)? else { return Ok(0) };
        if !b"13SZ".contains(&kind) {
            self.is_copying_in |= kind == b'G';
            if kind == b'E' && self.is_copying_in {
                self.end_copy(false);
            }
            self.is_in_doubt |= kind == b'E' && self.has_dropped_syncs;
            self.to_client = HEADER_BYTES + length;
            return Ok(pass(&mut self.to_client, input, out));
        }
        let Some((_, body)) = wire::whole(input)? else { return Ok(0) };
        let is_ours = match (kind, self.expected.front()) {
            (b'S', _) => self.note_report(body),
            (b'Z', _) => {
                self.note_ready(body);
                false
            }
            (b'1', Some(Expected::Parsed { statement, batch, name })) => {
                let prepared = self.session.prepared.peek_mut(&statement.name);
                prepared.map(|it| it.sent_in.take_if(|it| it == batch));
                self.client.confirmed_at = self.client.confirmed_at.max(statement.parsed_at);
                name.is_none()
            }
            (b'3', Some(Expected::Closed { is_ours })) => *is_ours,
            _ => return Err(Failure::malformed("the server has answered out of turn")),
        };
        if matches!(kind, b'1' | b'3') {
            self.pop_expected();
        }
        if !is_ours {
            wire::put(out, kind, &[body]);
        }
        Ok(HEADER_BYTES + length)
    }
}

impl Filter for Turn<'_> {
    fn for_server(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        let mut done = 0;
        while let taken @ 1.. = match self.to_server {
            0 if out.len() >= BACKLOG_BYTES_MAX => 0,
            0 => self.take_from_client(&input[done..], out)?,
            _ => pass(&mut self.to_server, &input[done..], out),
        } {
            done += taken;
            self.account(out.len())?;
        }
        consume(input, done);
        Ok(())
    }

    fn for_client(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        let mut done = 0;
        while let taken @ 1.. = match self.to_client {
            0 => self.take_from_server(&input[done..], out)?,
            _ => pass(&mut self.to_client, &input[done..], out),
        } {
            done += taken;
        }
        consume(input, done);
        if self.is_done() { self.client.tidy() } else { Ok(()) }
    }

    fn needs_more(&self, input: &[u8]) -> bool {
        self.expected.len() < EXPECTED_MAX && self.batch_is_open && input.starts_with(b"P")
    }

    fn is_done(&self) -> bool {
        self.batch > 0
            && !(self.batch_is_open || self.is_in_transaction)
            && self.expected.len() + self.to_server + self.to_client == 0
    }
}
