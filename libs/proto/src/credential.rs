//! What a credential for storage allows. The controller issues them, and `flint_service::Token`
//! signs and checks them.

use std::str::FromStr;
use std::time::UNIX_EPOCH;

use derive_more::{Debug, Display};
use flint_pg::Lsn;
use serde::{Deserialize, Serialize};

use crate::{BranchId, TenantId};

#[derive(Debug, Display, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// Begin an epoch and push WAL, and all that a replica may do.
    #[display("primary")]
    Primary,
    /// Read the branch's pages and WAL.
    #[display("replica")]
    Replica,
    /// Read pages at one LSN. A reader of a dormant branch reads an ancestor's pages, and must not
    /// see that ancestor at any other point.
    #[display("reader-{}", _0.get())]
    Reader(Lsn),
    /// Stream the branch's WAL, as stock tools do.
    #[display("wal")]
    Wal,
}

/// The text of a credential without its signature.
#[derive(Debug, Display, Clone, Copy, PartialEq, Eq)]
#[display("{tenant}.{branch}.{grant}.{issued}.{expires}")]
pub struct Claims {
    pub tenant: TenantId,
    pub branch: BranchId,
    pub grant: Grant,
    /// In seconds since 1970, like `expires`. With [`Grant::Wal`] it is the serial number of the URL.
    pub issued: u64,
    /// From this time on the credential opens no connection. 0 means never.
    pub expires: u64,
}

/// The present, in the unit of [`Claims`].
pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Claims {
    pub fn has_expired(&self, now: u64) -> bool {
        self.expires != 0 && now >= self.expires
    }

    /// A credential is replaced after an eighth of its life, so that the rest can bridge an outage
    /// of the controller.
    pub fn is_due_for_renewal(&self, now: u64) -> bool {
        now.saturating_sub(self.issued) > self.expires.saturating_sub(self.issued) / 8
    }

    pub fn is_for(&self, tenant: TenantId, branch: BranchId) -> bool {
        (self.tenant, self.branch) == (tenant, branch)
    }
}

impl FromStr for Claims {
    type Err = ();

    fn from_str(text: &str) -> Result<Claims, ()> {
        let parts: Vec<_> = text.splitn(6, '.').collect();
        let [tenant, branch, grant, issued, expires] = parts[..] else { return Err(()) };
        let grant = match (grant, grant.strip_prefix("reader-")) {
            (_, Some(lsn)) => Grant::Reader(Lsn::new(lsn.parse().map_err(drop)?)),
            ("primary", _) => Grant::Primary,
            ("replica", _) => Grant::Replica,
            ("wal", _) => Grant::Wal,
            _ => return Err(()),
        };
        Ok(Claims {
            tenant: tenant.parse().map_err(drop)?,
            branch: branch.parse().map_err(drop)?,
            grant,
            issued: issued.parse().map_err(drop)?,
            expires: expires.parse().map_err(drop)?,
        })
    }
}

/// Claims, a dot and their signature. `Debug` hides it, so that it stays out of logs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[debug("Credential(hidden)")]
pub struct Credential(pub String);

impl Credential {
    /// Reads the claims without checking the signature.
    pub fn claims(&self) -> Option<Claims> {
        self.0.rsplit_once('.')?.0.parse().ok()
    }
}
