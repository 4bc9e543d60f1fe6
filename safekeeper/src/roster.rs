//! The members of each group that has ever changed, in the object store.
//!
//! A member's flags still describe the group that it founded. If it loses its disk, only its
//! group's roster tells it that there are others to ask, so that it does not found a second group.
//! A roster is stored before it gains a member, and after it has lost one.

use anyhow::Context;
use flint_objects::Objects;
use flint_objects::stamp::Format;

use crate::membership::Addresses;
use crate::raft::MemberId;

const FORMAT: Format = Format::new("roster of a safekeeper group", *b"FLSR");
const FOLDER: &str = "v1/safekeepers";

pub async fn store(objects: &Objects, group: u64, members: &Addresses) -> anyhow::Result<()> {
    let stored = objects.put(&format!("{FOLDER}/{group}"), FORMAT.encode(members)).await;
    stored.context("cannot note the members in the object store")
}

/// The rosters that have this member at this address, each with its path.
pub async fn naming(
    objects: &Objects,
    id: MemberId,
    address: &str,
) -> anyhow::Result<Vec<(String, Addresses)>> {
    let mut found = Vec::new();
    for name in objects.list(FOLDER).await?.iter().filter(|name| name.parse::<u64>().is_ok()) {
        let path = format!("{FOLDER}/{name}");
        let Some(bytes) = objects.get(&path).await? else { continue };
        let (members, _): (Addresses, _) = FORMAT.decode(&bytes).context(path.clone())?;
        if members.get(&id).is_some_and(|stored| stored == address) {
            found.push((path, members));
        }
    }
    Ok(found)
}
