//! A stored value behind a magic number, a version, a length and a checksum.
//!
//! A format gets a new version only by getting one more [`Upgrade`], so a build reads all that
//! earlier builds wrote. To change a stored type, keep a copy of the old one and add a step that
//! converts it. If the stamp is a file's header, a step can note in it how the rest is laid out.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use bytes::Buf;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEAD_BYTES: usize = 16;

/// Turns the encoded value of one version into that of the next. See [`convert`].
pub type Upgrade = fn(&[u8]) -> anyhow::Result<Vec<u8>>;

pub struct Format {
    name: &'static str,
    magic: [u8; 4],
    /// The first step turns version 1 into version 2. Only ever add to the end of the list.
    upgrades: &'static [Upgrade],
}

#[derive(Debug, thiserror::Error)]
#[error("the {name} has version {found}, and this build reads version {known}")]
pub struct OtherVersion {
    name: &'static str,
    found: u32,
    known: u32,
}

/// Does the work of an [`Upgrade`], given a function between the two versions' types.
pub fn convert<Old: DeserializeOwned, New: Serialize>(
    body: &[u8],
    change: impl FnOnce(Old) -> New,
) -> anyhow::Result<Vec<u8>> {
    Ok(postcard::to_stdvec(&change(postcard::from_bytes(body)?))?)
}

impl Format {
    /// A format at version 1.
    pub const fn new(name: &'static str, magic: [u8; 4]) -> Format {
        Format { name, magic, upgrades: &[] }
    }

    pub const fn with_upgrades(self, upgrades: &'static [Upgrade]) -> Format {
        Format { upgrades, ..self }
    }

    fn version(&self) -> u32 {
        self.upgrades.len() as u32 + 1
    }

    pub fn encode(&self, value: &impl Serialize) -> Vec<u8> {
        let body = postcard::to_stdvec(value).expect("writing to memory cannot fail");
        let length = u32::try_from(body.len()).expect("stored values are far below 4 GB");
        let numbers = [self.version(), length, crc32c::crc32c(&body)].map(u32::to_le_bytes);
        [&self.magic[..], numbers.as_flattened(), &body].concat()
    }

    /// Returns the value at the start of `bytes`, in this build's version, and its stored length.
    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> anyhow::Result<(T, usize)> {
        let (Format { name, magic, upgrades }, known) = (self, self.version());
        ensure!(bytes.len() >= HEAD_BYTES && bytes.starts_with(magic), "this is not a {name}");
        let mut rest = &bytes[magic.len()..];
        let (found, length, checksum) = (rest.get_u32_le(), rest.get_u32_le(), rest.get_u32_le());
        ensure!((1..=known).contains(&found), OtherVersion { name, found, known });
        let body = rest.get(..length as usize).filter(|body| crc32c::crc32c(body) == checksum);
        let body = body.with_context(|| format!("the {name} is damaged: its checksum is wrong"))?;
        let mut current = Cow::Borrowed(body);
        for upgrade in &upgrades[found as usize - 1..] {
            let failed = || format!("cannot upgrade the {name} from version {found}");
            current = upgrade(&current).with_context(failed)?.into();
        }
        Ok((postcard::from_bytes(&current)?, HEAD_BYTES + body.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME_IT: Upgrade = |body| convert(body, |count: u8| ("unnamed", count));
    const WIDEN: Upgrade =
        |body| convert(body, |(name, count): (String, u8)| (u64::from(count) << 32, name));
    const FIRST: Format = Format::new("sample", *b"FLXX");
    const SECOND: Format = FIRST.with_upgrades(&[NAME_IT]);
    const THIRD: Format = FIRST.with_upgrades(&[NAME_IT, WIDEN]);

    #[test]
    fn every_older_version_is_read_and_keeps_its_stored_length() {
        for (stored, name) in [
            (FIRST.encode(&7u8), "unnamed"),
            (SECOND.encode(&("second", 7u8)), "second"),
            (THIRD.encode(&(7u64 << 32, "third")), "third"),
        ] {
            let followed = [&stored[..], b"what follows the stamp"].concat();
            let found = THIRD.decode::<(u64, String)>(&followed).unwrap();
            assert_eq!(found, ((7 << 32, name.to_owned()), stored.len()));
        }
    }

    #[test]
    fn an_unknown_version_is_refused_and_damage_is_not_upgraded() {
        let error = SECOND.decode::<u8>(&THIRD.encode(&7u8)).unwrap_err();
        assert!(error.is::<OtherVersion>());
        assert_eq!(error.to_string(), "the sample has version 3, and this build reads version 2");

        let mut stored = FIRST.encode(&7u8);
        stored[HEAD_BYTES] ^= 1;
        assert!(THIRD.decode::<u8>(&stored).unwrap_err().to_string().contains("is damaged"));
        stored[4] = 0;
        assert!(THIRD.decode::<u8>(&stored).unwrap_err().is::<OtherVersion>());
    }
}
