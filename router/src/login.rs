//! Passing a client's login to a server, which alone decides it. No I/O.

use crate::peer::consume;
use crate::relay::Filter;
use crate::wire::{self, HEADER_BYTES, Result};

const ANSWER_BYTES_MAX: usize = 10_000;

#[derive(Default)]
pub struct Login {
    /// The session ends after the login, so the client gets a cancel key that no server knows.
    pub is_trial: bool,
    pub cancel_key: Vec<u8>,
    pub is_done: bool,
}

impl Filter for Login {
    /// A query that follows the password waits for the session that will run it.
    fn for_server(&mut self, input: &mut Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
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

    fn for_client(&mut self, input: &mut Vec<u8>, out: &mut Vec<u8>) -> Result<()> {
        while !self.is_done
            && let Some((kind, body)) = wire::whole(input)?
        {
            if kind == b'K' {
                self.cancel_key = body.into();
                if self.is_trial {
                    aws_lc_rs::rand::fill(&mut self.cancel_key)
                        .expect("the kernel supplies random bytes");
                    // The key begins with a process id, which clients take for a signed number.
                    self.cancel_key.iter_mut().take(1).for_each(|it| *it &= 0x7F);
                }
            }
            wire::put(out, kind, &[if kind == b'K' { &self.cancel_key } else { body }]);
            self.is_done = kind == b'Z';
            let length = HEADER_BYTES + body.len();
            consume(input, length);
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.is_done
    }
}
