//! The LSNs at which a compute's credential may read its branch.
//!
//! Up to its branch point a branch is its parent, so a read at an earlier LSN would show what the
//! parent had deleted before the branch was made.

use flint_pg::Lsn;
use flint_proto::credential::Grant;
use flint_proto::page::Request;
use flint_proto::pageserver_api::{BundleQuery, PositionQuery};
use flint_service::http::Caller;

use crate::error::{ReadError, ReadResult};
use crate::stored_branch::BranchOrigin;

/// A credential's grant, or `None` for the storage token, which allows everything.
#[derive(Clone, Copy)]
pub struct Access(pub Option<Grant>);

impl Access {
    pub fn of(caller: &Caller) -> Access {
        Access(if let Caller::Compute(claims) = caller { Some(claims.grant) } else { None })
    }

    /// Returns the request as it is to be answered.
    pub fn check_request(self, origin: &BranchOrigin, request: Request) -> ReadResult<Request> {
        self.check_lsn(origin, request.lsn)?;
        Ok(match self.0 {
            // A promise that nothing has changed would let a server that is behind read earlier.
            Some(Grant::Reader(lsn)) => Request { lsn, unchanged_since: lsn, ..request },
            _ => request,
        })
    }

    pub fn check_bundle(self, origin: &BranchOrigin, query: &BundleQuery) -> ReadResult<()> {
        if query.primary && self.0.is_some_and(|grant| grant != Grant::Primary) {
            return Err(ReadError::Denied("only a primary's gets a primary's bundle".into()));
        }
        self.check_lsn(origin, if query.pinned || query.exact { query.min_lsn } else { Lsn::MAX })
    }

    /// A search by time looks back as far as the branch's own history goes.
    pub fn check_position(self, origin: &BranchOrigin, query: PositionQuery) -> ReadResult<()> {
        self.check_lsn(origin, query.lsn)?;
        query.time.map_or(Ok(()), |_| self.check_lsn(origin, origin.start_lsn))
    }

    fn check_lsn(self, origin: &BranchOrigin, lsn: Lsn) -> ReadResult<()> {
        let allowed = match self.0 {
            Some(Grant::Reader(only)) if lsn != only => format!("it reads only at {only}"),
            Some(Grant::Primary | Grant::Replica)
                if origin.parent.is_some() && lsn < origin.start_lsn =>
            {
                format!("it reads only from {} on, where its branch begins", origin.start_lsn)
            }
            Some(Grant::Wal) => "it is only for WAL".into(),
            _ => return Ok(()),
        };
        Err(ReadError::Denied(allowed))
    }
}
