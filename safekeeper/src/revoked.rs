//! The `--wal` URLs that are refused although their passwords are right. The controller sends the
//! list, and a file keeps it for a restart without the controller.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use flint_host::files::{if_found, write_durably};
use flint_objects::stamp::Format;
use flint_proto::credential::{Claims, Grant};
use flint_proto::safekeeper_api::Revocations;
use tokio::sync::{Mutex, watch};

const FORMAT: Format = Format::new("list of revocations", *b"FLRV");

pub enum Revocation {
    TenantDeleted,
    BranchReplaced,
}

fn revocation(all: &Revocations, claims: &Claims) -> Option<Revocation> {
    if claims.grant != Grant::Wal {
        None
    } else if all.deleted_tenants.contains(&claims.tenant) {
        Some(Revocation::TenantDeleted)
    } else {
        (all.serials.get(&claims.branch) > Some(&claims.issued))
            .then_some(Revocation::BranchReplaced)
    }
}

pub struct Revoked {
    path: PathBuf,
    all: watch::Sender<Revocations>,
    /// Whether the file lacks the last change. It is locked while the file is written.
    is_unsaved: Arc<Mutex<bool>>,
}

impl Revoked {
    pub fn open(dir: &Path) -> anyhow::Result<Revoked> {
        let path = dir.join("revocations");
        let read = || if_found(std::fs::read(&path))?.map(|it| FORMAT.decode(&it)).transpose();
        let stored = read().with_context(|| format!("cannot read {}", path.display()))?;
        let all = watch::Sender::new(stored.map(|(all, _)| all).unwrap_or_default());
        Ok(Revoked { path, all, is_unsaved: Arc::default() })
    }

    /// The new list holds even if the disk does not take it.
    pub async fn replace(&self, new: Revocations) -> anyhow::Result<()> {
        let (path, bytes) = (self.path.clone(), FORMAT.encode(&new));
        let mut is_unsaved = self.is_unsaved.clone().lock_owned().await;
        *is_unsaved |= self.all.send_if_modified(|all| std::mem::replace(all, new) != *all);
        if *is_unsaved {
            // The write keeps the lock, because it goes on if the caller hangs up.
            let save = move || write_durably(&path, &bytes).map(|()| *is_unsaved = false);
            tokio::task::spawn_blocking(save).await??;
        }
        Ok(())
    }

    /// Returns when the credential is revoked, which only a stock tool's can be.
    pub async fn wait_for(&self, claims: Option<Claims>) -> Revocation {
        let mut all = self.all.subscribe();
        loop {
            if let Some(found) = claims.and_then(|it| revocation(&all.borrow_and_update(), &it)) {
                return found;
            }
            all.changed().await.expect("this has the sender");
        }
    }
}
