//! The members of each group that has ever changed, in the object store.
//!
//! A member's flags still describe the group that it founded. If it loses its disk, only its
//! group's roster tells it that there are others to ask, so that it does not found a second group.
//! A roster is stored before it gains a member, and after it has lost one.

use anyhow::Context;
use flint_objects::Objects;
use flint_objects::stamp::Format;
use flint_proto::agent_api::Name;

use crate::membership::Addresses;
use crate::peer::OwnIdentity;

const FORMAT: Format = Format::new("roster of a safekeeper group", *b"FLSR");
const FOLDER: &str = "v1/safekeepers";

pub async fn store(
    objects: &Objects,
    own: &OwnIdentity,
    members: &Addresses,
) -> anyhow::Result<()> {
    let group = own.admission.group().expect("a leader has joined");
    let stored =
        objects.put(&format!("{FOLDER}/{group}"), FORMAT.encode(&(&own.group_name, members))).await;
    stored.context("cannot note the members in the object store")
}

/// The rosters that have this member at its address, each with its path. One that `is_alone` in its
/// flags has no other way to find its group, so it goes by the group's name too.
pub async fn naming(
    objects: &Objects,
    own: &OwnIdentity,
    is_alone: bool,
) -> anyhow::Result<Vec<(String, Addresses)>> {
    let mut found = Vec::new();
    for name in objects.list(FOLDER).await?.iter().filter(|name| name.parse::<u64>().is_ok()) {
        let path = format!("{FOLDER}/{name}");
        let Some(bytes) = objects.get(&path).await? else { continue };
        let ((name, members), _): ((Name, Addresses), _) =
            FORMAT.decode(&bytes).context(path.clone())?;
        if members
            .get(&own.id)
            .is_some_and(|it| *it == own.address || is_alone && name == own.group_name)
        {
            found.push((path, members));
        }
    }
    Ok(found)
}
