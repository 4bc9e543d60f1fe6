//! The start bundle: the files from which a compute starts at one LSN.

use bytes::Bytes;
use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 4] = b"FLSB";
const VERSION: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StartBundle {
    /// The end of the last record whose effects the bundle has.
    pub lsn: Lsn,
    /// Every folder of the data directory, parents first, relative to it.
    pub directories: Vec<String>,
    pub files: Vec<BundleFile>,
}

/// A file that is zero wherever no extent covers it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BundleFile {
    pub path: String,
    pub length: u64,
    /// Offsets and the bytes at them.
    pub extents: Vec<(u64, Bytes)>,
}

impl BundleFile {
    pub fn whole(path: impl Into<String>, contents: impl Into<Bytes>) -> BundleFile {
        let (path, contents) = (path.into(), contents.into());
        BundleFile { path, length: contents.len() as u64, extents: vec![(0, contents)] }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BundleError {
    #[error("this is not a start bundle")]
    NotABundle,
    #[error("the start bundle has version {0}, and this build reads version {VERSION}")]
    Version(u32),
    #[error("the start bundle is damaged: {0}")]
    Damaged(#[from] postcard::Error),
    #[error("the start bundle names {0:?}, which is not inside the data directory")]
    Path(String),
}

impl StartBundle {
    pub fn encode(&self) -> Vec<u8> {
        let header = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        postcard::to_extend(self, header).expect("writing to memory cannot fail")
    }

    pub fn decode(bytes: &[u8]) -> Result<StartBundle, BundleError> {
        let (version, body) = bytes
            .strip_prefix(MAGIC)
            .and_then(|rest| rest.split_first_chunk())
            .ok_or(BundleError::NotABundle)?;
        let version = u32::from_le_bytes(*version);
        if version != VERSION {
            return Err(BundleError::Version(version));
        }
        let bundle: StartBundle = postcard::from_bytes(body)?;
        for path in bundle.directories.iter().chain(bundle.files.iter().map(|file| &file.path)) {
            if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
                return Err(BundleError::Path(path.clone()));
            }
        }
        Ok(bundle)
    }
}
