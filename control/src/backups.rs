//! The controller's backups in the object store: its database, and which services it had.
//!
//! A backup is the database after the entry of the controllers' log that has the same number.

use std::fmt;

use anyhow::Context;
use bytes::Bytes;
use flint_objects::Objects;
use flint_objects::stamp::{Format, convert};
use serde::{Deserialize, Serialize};

/// The backups in this folder are numbered, and the one with the highest number is current.
pub const FOLDER: &str = "v1/controller";
const FORMAT: Format = Format::new("controller's backup", *b"FLCB").with_upgrades(&[
    add_shape,
    compress,
    count_controllers,
]);
const ZSTD_LEVEL: i32 = 1;

/// How many services of each kind are in use, and where TLS is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub safekeepers: usize,
    pub pageservers: usize,
    pub agents: usize,
    pub service_tls: bool,
    pub api_tls: bool,
    pub controllers: usize,
}

/// A [`Shape`] before version 4.
type OldShape = (usize, usize, usize, bool, bool);

impl Shape {
    /// Whether this shape has fewer services of some kind than `other`, or lacks TLS that `other`
    /// has.
    pub fn is_weaker_than(&self, other: &Shape) -> bool {
        self.safekeepers < other.safekeepers
            || self.pageservers < other.pageservers
            || self.agents < other.agents
            || other.service_tls && !self.service_tls
            || other.api_tls && !self.api_tls
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (count, role) in [
            (self.safekeepers, "safekeeper"),
            (self.pageservers, "page server"),
            (self.agents, "agent"),
        ] {
            write!(f, "{count} {role}{}, ", if count == 1 { "" } else { "s" })?;
        }
        f.write_str(match (self.service_tls, self.api_tls) {
            (true, true) => "and TLS",
            (true, false) => "and TLS between the services",
            (false, true) => "and TLS for the API",
            (false, false) => "and no TLS",
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Backup {
    /// This is `None` in a backup of version 1, which had only the database.
    pub shape: Option<Shape>,
    pub database: Bytes,
}

fn add_shape(body: &[u8]) -> anyhow::Result<Vec<u8>> {
    convert(body, |database: Bytes| (None::<()>, database))
}

fn compress(body: &[u8]) -> anyhow::Result<Vec<u8>> {
    convert(body, |(shape, database): (Option<OldShape>, Bytes)| (shape, compressed(&database)))
}

fn count_controllers(body: &[u8]) -> anyhow::Result<Vec<u8>> {
    convert(body, |(shape, database): (Option<OldShape>, Bytes)| {
        (shape.map(|it| (it, 1usize)), database)
    })
}

pub fn compressed(bytes: &[u8]) -> Bytes {
    zstd::bulk::compress(bytes, ZSTD_LEVEL).expect("the level is valid").into()
}

impl Backup {
    pub fn encode(self) -> Vec<u8> {
        FORMAT.encode(&Backup { database: compressed(&self.database), ..self })
    }

    pub fn decode(object: &[u8]) -> anyhow::Result<Backup> {
        let failed = || format!("cannot use the newest object in {FOLDER}");
        let (Backup { shape, database }, _) = FORMAT.decode(object).with_context(failed)?;
        Ok(Backup { shape, database: zstd::decode_all(&database[..]).with_context(failed)?.into() })
    }
}

pub fn path(folder: &str, number: u64) -> String {
    format!("{folder}/{number:016X}")
}

/// Returns the numbers of the folder's objects, oldest first.
pub async fn numbers(objects: &Objects, folder: &str) -> anyhow::Result<Vec<u64>> {
    let names = objects.list(folder).await?;
    Ok(names.iter().filter_map(|name| u64::from_str_radix(name, 16).ok()).collect())
}

/// Returns the object for [`Backup::decode`], or `None` if no controller has used this store.
pub async fn newest(objects: &Objects) -> anyhow::Result<Option<Bytes>> {
    let Some(number) = numbers(objects, FOLDER).await?.pop() else { return Ok(None) };
    let path = path(FOLDER, number);
    objects.get(&path).await?.with_context(|| format!("{path} is gone")).map(Some)
}
