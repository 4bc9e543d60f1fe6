//! Passing a client's login to a server, which alone decides it. No I/O.

use bytes::BytesMut;

use crate::peer::consume;
use crate::relay::Filter;
use crate::wire::{self, HEADER_BYTES, Result};

/// A server reports this setting at a trial login, and wants it back for each session of the pool.
pub const PROOF: &[u8] = b"flint.login";
const PROOF_BYTES_MAX: usize = 64;
/// Postgres's own limit, which leaves room for a Kerberos ticket with many groups.
const ANSWER_BYTES_MAX: usize = 65_535;

#[derive(Default)]
pub struct Login {
    /// The session ends after the login, so the client gets a cancel key that no server knows.
    pub is_trial: bool,
    pub cancel_key: Vec<u8>,
    /// After a trial, the value of [`PROOF`].
    pub proof: Vec<u8>,
    pub is_done: bool,
}

impl Filter for Login {
    /// A query that follows the password waits for the session that will run it.
    fn for_server(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        while let Some((b'p', length)) = wire::header(input)? {
            if length > ANSWER_BYTES_MAX {
                return Err(wire::Failure::malformed(format!(
                    "a password message has up to {ANSWER_BYTES_MAX} bytes"
                )));
            }
            let Some(message) = input.get(..HEADER_BYTES + length) else { break };
            out.extend_from_slice(message);
            consume(input, HEADER_BYTES + length);
        }
        Ok(())
    }

    fn for_client(&mut self, input: &mut BytesMut, out: &mut BytesMut) -> Result<()> {
        while !self.is_done
            && let Some((kind, body)) = wire::whole(input)?
        {
            if kind == b'K' {
                self.cancel_key = wire::cancel_key(body)?;
                if self.is_trial {
                    aws_lc_rs::rand::fill(&mut self.cancel_key)
                        .expect("the kernel supplies random bytes");
                    // The key begins with a process id, which clients take for a signed number.
                    self.cancel_key.iter_mut().take(1).for_each(|it| *it &= 0x7F);
                }
            }
            match (kind, wire::string(body)) {
                (b'S', Some((PROOF, [proof @ .., 0]))) if proof.len() <= PROOF_BYTES_MAX => {
                    self.proof = proof.into()
                }
                (b'K', _) => wire::put(out, kind, &[&self.cancel_key]),
                _ => wire::put(out, kind, &[body]),
            }
            self.is_done = kind == b'Z';
            let length = HEADER_BYTES + body.len();
            consume(input, length);
        }
        Ok(())
    }

    fn needs_more(&self, input: &[u8]) -> bool {
        input.starts_with(b"p")
    }

    fn is_done(&self) -> bool {
        self.is_done
    }
}
