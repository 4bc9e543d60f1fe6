//! Copies of the page store in the object store, so that a lost disk costs a download.
//!
//! ```text
//! v1/pageservers/ID/generations/G      one for each uploader that there has been
//! v1/pageservers/ID/files/G-N-NAME     a file of RocksDB's, from that uploader's N-th attempt
//! v1/pageservers/ID/manifests/G-N      the files of one checkpoint; the greatest name counts
//! ```
//!
//! Nothing is ever overwritten. Two processes can have one id, so an uploader claims a generation
//! before it looks at which files it can reuse, and deletes files only if no later generation had
//! been claimed when its own manifest was already there. So it never deletes what another counts on.

mod restore;
mod upload;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use serde::{Deserialize, Serialize};

pub use self::restore::{drop_deleted_branches, restore_if_empty};
pub use self::upload::{Uploader, upload_regularly};

const FORMAT: Format = Format::new("page server's manifest", *b"FLPM");
const ROOT: &str = "v1/pageservers";
/// The file in the store's folder that has the last manifest which was uploaded or restored.
const LOCAL_MANIFEST: &str = "flint-manifest";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct UploadedFile {
    object: String,
    length: u64,
    crc: u32,
}

/// The uploaded copy of each of a checkpoint's files, by the file's name.
type Manifest = BTreeMap<String, UploadedFile>;

/// The name of a server's newest manifest, and its bytes.
async fn newest_manifest(objects: &Objects, id: &str) -> Result<Option<(String, Bytes)>> {
    let Some(name) = objects.list(&format!("{ROOT}/{id}/manifests")).await?.pop() else {
        return Ok(None);
    };
    let bytes = objects.get(&format!("{ROOT}/{id}/manifests/{name}")).await?;
    Ok(Some((name, bytes.context("a newer manifest has just replaced the newest")?)))
}

fn write_local_manifest(store_dir: &Path, manifest: &Manifest) -> Result<()> {
    let path = store_dir.join(LOCAL_MANIFEST);
    flint_host::files::write_durably(&path, &FORMAT.encode(manifest))
        .with_context(|| format!("cannot write {}", path.display()))
}
