//! Reading a JSON file whose field `version` says which builds can read it.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

/// Refuses a version above `newest`. Older versions are read as `T` too.
pub fn read<T: DeserializeOwned>(path: &Path, newest: u64) -> anyhow::Result<T> {
    let read = || {
        let json: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
        let found = json["version"].as_u64().context("it has no version")?;
        ensure!(found <= newest, "it has version {found}, and this build reads version {newest}");
        Ok(serde_json::from_value(json)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
