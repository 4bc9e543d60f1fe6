//! The packets with which a client begins. No I/O.

use flint_proto::router_api::{Destination, OPTION};

use crate::wire::{self, CANCEL_KEY_BYTES, Failure, Result, sqlstate};

/// This is Postgres's own limit.
const PACKET_BYTES_MAX: usize = 10_000;

pub const VERSION_3_0: u32 = 3 << 16;
pub const CANCEL: u32 = 1234 << 16 | 5678;
const TLS: u32 = 1234 << 16 | 5679;
const GSS: u32 = 1234 << 16 | 5680;

#[derive(Debug, PartialEq, Eq)]
pub enum Packet {
    WantsTls,
    WantsGss,
    Cancel(Vec<u8>),
    Startup(Startup),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Startup {
    pub version: u32,
    pub destination: Option<Destination>,
    pub is_replication: bool,
    /// Names and values as the packet has them, without the destination and the final zero.
    parameters: Vec<u8>,
}

/// Returns the first packet and its length, once all of it is there.
pub fn parse(input: &[u8]) -> Result<Option<(Packet, usize)>> {
    let Some(length) = input.first_chunk().map(|it| u32::from_be_bytes(*it) as usize) else {
        return Ok(None);
    };
    if !(8..=PACKET_BYTES_MAX).contains(&length) {
        return Err(Failure::malformed(format!(
            "a startup packet has 8 to {PACKET_BYTES_MAX} bytes"
        )));
    }
    let Some((code, body)) = input.get(4..length).and_then(<[u8]>::split_first_chunk) else {
        return Ok(None);
    };
    let packet = match u32::from_be_bytes(*code) {
        TLS => Packet::WantsTls,
        GSS => Packet::WantsGss,
        CANCEL if CANCEL_KEY_BYTES.contains(&body.len()) => Packet::Cancel(body.into()),
        version if version >> 16 == 3 => Packet::Startup(
            Startup::parse(version, body)
                .ok_or(Failure::malformed("the startup packet is malformed"))?,
        ),
        _ => return Err(Failure::said(sqlstate::NOT_SUPPORTED, "only protocol 3 is supported")),
    };
    Ok(Some((packet, length)))
}

impl Startup {
    fn parse(version: u32, mut body: &[u8]) -> Option<Startup> {
        let mut startup =
            Startup { version, destination: None, is_replication: false, parameters: Vec::new() };
        while body != [0] {
            let (name, rest) = wire::string(body).filter(|(name, _)| !name.is_empty())?;
            let (value, rest) = wire::string(rest)?;
            body = rest;
            match name {
                b"options" => {
                    let others = startup.take_option(value);
                    startup.add(name, &others);
                }
                _ if name == OPTION.as_bytes() => startup.set_destination(value),
                _ => startup.add(name, value),
            }
            let is_off = [&b"false"[..], b"off", b"no", b"0"].contains(&value);
            startup.is_replication |= name == b"replication" && !is_off;
        }
        Some(startup)
    }

    fn set_destination(&mut self, text: &[u8]) {
        self.destination = Some(Destination::parse(&String::from_utf8_lossy(text)));
    }

    /// Takes the destination out of `options`, however Postgres would let a setting be written.
    fn take_option(&mut self, options: &[u8]) -> Vec<u8> {
        let (name, mut kept) = (format!("{OPTION}="), Vec::<&[u8]>::new());
        // Splitting and joining at each space keeps the spaces that are escaped.
        for word in options.split(|it| *it == b' ') {
            let joined = word.strip_prefix(b"-c").or(word.strip_prefix(b"--"));
            let flag = kept.iter().rposition(|it| !it.is_empty()).filter(|at| kept[*at] == b"-c");
            match (joined.or(flag.and(Some(word)))).and_then(|it| it.strip_prefix(name.as_bytes()))
            {
                Some(value) => {
                    self.set_destination(value);
                    kept.truncate(flag.filter(|_| joined.is_none()).unwrap_or(kept.len()));
                }
                None => kept.push(word),
            }
        }
        kept.join(&b' ')
    }

    pub fn add(&mut self, name: &[u8], value: &[u8]) {
        self.parameters.extend([name, b"\0", value, b"\0"].concat());
    }

    /// The body of the startup packet for the server.
    pub fn body(&self) -> Vec<u8> {
        [&self.parameters[..], b"\0"].concat()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn packet(body: &[u8]) -> bytes::BytesMut {
        let mut packet = bytes::BytesMut::new();
        wire::put_packet(&mut packet, VERSION_3_0, body);
        packet
    }

    #[test]
    fn the_destination_is_found_however_it_is_written_and_the_rest_is_kept() {
        for (options, rest) in [
            ("-cflint.route=k-read", ""),
            ("-c flint.route=k-read", ""),
            ("-c a=1  -c  flint.route=k-read -cb=x\\ y", "-c a=1  -cb=x\\ y"),
            ("--a=1 --flint.route=k-read", "--a=1"),
        ] {
            let input = packet(format!("user\0u\0options\0{options}\0\0").as_bytes());
            let Ok(Some((Packet::Startup(startup), _))) = parse(&input) else {
                panic!("{options}")
            };
            assert_eq!(startup.body(), format!("user\0u\0options\0{rest}\0\0").as_bytes());
            assert_eq!(startup.destination.unwrap().to_string(), "k-read");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_packet_is_refused_or_passed_on_unchanged(body in "[ab\0]{0,12}") {
            let input = packet(body.as_bytes());
            prop_assert_eq!(parse(&input[..input.len() - 1]), Ok(None));
            match parse(&input) {
                Ok(Some((Packet::Startup(it), _))) => prop_assert_eq!(it.body(), body.as_bytes()),
                other => prop_assert!(other.unwrap_err().is(sqlstate::PROTOCOL_VIOLATION)),
            }
        }
    }
}
