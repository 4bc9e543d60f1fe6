//! Whether a running compute can serve, and if not, why. This module does no I/O.

use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::agent_api::{Health, LAPSED, Outage, OutageScope, Role};
use flint_proto::pageserver_api::Readable;

/// A compute reports twice a second.
const SILENCE_MAX: Duration = Duration::from_secs(5);

pub struct Evidence<'a> {
    pub role: Role,
    /// This is `None` before the compute's first report.
    pub health: Option<&'a Health>,
    /// The oldest LSN at which a replica may still read.
    pub reads_at: Option<Lsn>,
    /// The time since the compute's last report, or else since it started.
    pub silence: Duration,
    /// What each page server has said. It is empty until they have been asked.
    pub page_servers: &'a [Readable],
}

/// Returns the first outage found. A cause is checked before the failures that follow from it.
pub fn find(evidence: &Evidence) -> Option<Outage> {
    let outage = |scope, cause: &str| Some(Outage { scope, cause: cause.trim().to_owned() });
    let ingested = match read_access(evidence) {
        Ok(ingested) => ingested,
        Err((scope, cause)) => return outage(scope, &cause),
    };
    if evidence.silence > SILENCE_MAX {
        return outage(OutageScope::Process, "Postgres has stopped reporting to its agent");
    }
    let health = evidence.health?;
    if evidence.role == Role::Primary {
        if let Some(cause) = &health.full_disk {
            // A tenant's own limit, like a full disk in storage, would stop its next primary too.
            let is_own = health.own_disk_is_full;
            return outage(if is_own { OutageScope::Host } else { OutageScope::Branch }, cause);
        }
        if let Some(cause) = &health.push_error {
            let cause = format!("its WAL does not reach the safekeepers: {cause}");
            return outage(OutageScope::Host, &cause);
        }
    }
    // A read of a page that changed after `ingested` would wait for ever.
    let is_ahead = evidence.role == Role::Primary || evidence.reads_at > ingested;
    if ingested.is_some() && is_ahead && !evidence.page_servers.iter().any(Readable::follows) {
        return outage(OutageScope::Branch, "no page server is getting its WAL; see their logs");
    }
    if let Some(cause) = &health.login_error {
        return outage(OutageScope::Host, &format!("a login fails: {cause}"));
    }
    if health.login_hangs {
        return outage(OutageScope::Process, "a login hangs");
    }
    // While the safekeepers are away the branch stands still, and a replica has all of it.
    if let Some(lsn) = health.starved_at.filter(|_| evidence.role == Role::Replica)
        && (!health.has_streamed || Some(lsn) < ingested)
    {
        return outage(OutageScope::Host, "it gets no WAL from the safekeepers; see its log");
    }
    if health.has_locked_catalog && evidence.role == Role::Replica {
        let cause = "its WAL has stopped in a transaction that has locked a system catalog";
        return outage(OutageScope::Branch, cause);
    }
    if !health.has_free_connection {
        return outage(OutageScope::Branch, "all of its max_connections are in use");
    }
    None
}

/// Returns the highest LSN that a page server which can serve the compute has ingested.
fn read_access(evidence: &Evidence) -> Result<Option<Lsn>, (OutageScope, String)> {
    let (mut ingested, mut failures) = (None, Vec::new());
    for answer in evidence.page_servers {
        match answer {
            Readable::Yes { ingested_lsn, .. } => ingested = ingested.max(Some(*ingested_lsn)),
            // A reader's LSN had been ingested when it started.
            Readable::Halted(_) if evidence.role == Role::Reader => return Ok(None),
            Readable::Halted(cause) => failures.push((
                OutageScope::Branch,
                format!("the page server has stopped ingesting the branch: {cause}"),
            )),
            Readable::Expired => failures.push((OutageScope::Process, LAPSED.to_owned())),
            Readable::Unavailable(cause) => {
                failures.push((OutageScope::Host, format!("no page server can serve it: {cause}")))
            }
        }
    }
    match failures.into_iter().min_by_key(|(scope, _)| *scope == OutageScope::Host) {
        Some(failure) if ingested.is_none() => Err(failure),
        _ => Ok(ingested),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(role: Role, health: Health, page_servers: &[Readable]) -> String {
        let health = Health { has_free_connection: true, ..health };
        let (health, silence) = (Some(&health), Duration::ZERO);
        let evidence = Evidence { role, health, reads_at: None, silence, page_servers };
        find(&evidence).map(|outage| outage.cause).unwrap_or_default()
    }

    fn has(lsn: u64) -> Readable {
        Readable::Yes { ingested_lsn: Lsn::new(lsn), is_stalled: false }
    }

    #[test]
    fn one_page_server_is_enough_and_a_reader_needs_no_ingest() {
        let (away, halted) = (Readable::Unavailable("down".into()), Readable::Halted("bad".into()));
        let both = [away.clone(), halted];
        assert_eq!(cause(Role::Primary, Health::default(), &[away, has(8)]), "");
        assert!(cause(Role::Primary, Health::default(), &both).contains("stopped ingesting"));
        assert_eq!(cause(Role::Reader, Health::default(), &both), "");
    }

    #[test]
    fn only_a_full_host_is_a_reason_to_move_a_primary_that_refuses_writes() {
        let scope = |own_disk_is_full| {
            let health =
                Health { own_disk_is_full, full_disk: Some("".into()), ..Health::default() };
            let (role, health, silence) = (Role::Primary, Some(&health), Duration::ZERO);
            let evidence = Evidence { role, health, reads_at: None, silence, page_servers: &[] };
            find(&evidence).unwrap().scope
        };
        assert_eq!([scope(true), scope(false)], [OutageScope::Host, OutageScope::Branch]);
    }

    #[test]
    fn a_replica_without_a_stream_is_ready_only_while_the_branch_stands_still() {
        let starved_at = Some(Lsn::new(8));
        let starved = |has_streamed| Health { starved_at, has_streamed, ..Health::default() };
        assert_eq!(cause(Role::Replica, starved(true), &[has(8)]), "");
        assert!(cause(Role::Replica, starved(true), &[has(16)]).contains("gets no WAL"));
        assert!(cause(Role::Replica, starved(false), &[has(8)]).contains("gets no WAL"));
        assert_eq!(cause(Role::Reader, starved(false), &[has(16)]), "");
    }
}
