//! A stored value behind a magic number, a version, a length and a checksum.

use anyhow::{Context, ensure};
use bytes::Buf;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEAD_BYTES: usize = 16;

pub struct Format {
    pub name: &'static str,
    pub magic: [u8; 4],
    pub version: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("the {name} has version {found}, and this build reads version {known}")]
pub struct OtherVersion {
    name: &'static str,
    found: u32,
    known: u32,
}

impl Format {
    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let body = postcard::to_stdvec(value).expect("writing to memory cannot fail");
        let length = u32::try_from(body.len()).expect("stored values are far below 4 GB");
        let numbers = [self.version, length, crc32c::crc32c(&body)].map(u32::to_le_bytes);
        [&self.magic[..], numbers.as_flattened(), &body].concat()
    }

    /// The value at the start of `bytes`, and how many of them it took.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> anyhow::Result<(T, usize)> {
        let Format { name, magic, version } = self;
        ensure!(bytes.len() >= HEAD_BYTES && bytes.starts_with(magic), "this is not a {name}");
        let mut rest = &bytes[magic.len()..];
        let (found, length, checksum) = (rest.get_u32_le(), rest.get_u32_le(), rest.get_u32_le());
        ensure!(found == *version, OtherVersion { name, found, known: *version });
        let body = rest.get(..length as usize).filter(|body| crc32c::crc32c(body) == checksum);
        let body = body.with_context(|| format!("the {name} is damaged: its checksum is wrong"))?;
        Ok((postcard::from_bytes(body)?, HEAD_BYTES + body.len()))
    }
}
