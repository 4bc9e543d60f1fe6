//! The tenants that are deleted, and whose WAL stays because they can be undeleted. Stock tools get
//! none of it. The controller sends the list, and a file keeps it for a restart without the controller.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use flint_host::files::{if_found, write_durably};
use flint_objects::stamp::Format;
use flint_proto::TenantId;
use tokio::sync::watch;

const FORMAT: Format = Format::new("list of deleted tenants", *b"FLDT");

pub struct DeletedTenants {
    path: PathBuf,
    all: watch::Sender<BTreeSet<TenantId>>,
    /// Whether the file lacks the last change. It is locked while the file is written.
    is_unsaved: tokio::sync::Mutex<bool>,
}

impl DeletedTenants {
    pub fn open(dir: &Path) -> anyhow::Result<DeletedTenants> {
        let path = dir.join("deleted-tenants");
        let read = || if_found(std::fs::read(&path))?.map(|it| FORMAT.decode(&it)).transpose();
        let stored = read().with_context(|| format!("cannot read {}", path.display()))?;
        let all = watch::Sender::new(stored.map(|(all, _)| all).unwrap_or_default());
        Ok(DeletedTenants { path, all, is_unsaved: false.into() })
    }

    /// The new list holds even if the disk does not take it.
    pub async fn replace(&self, new: BTreeSet<TenantId>) -> anyhow::Result<()> {
        let (path, bytes) = (self.path.clone(), FORMAT.encode(&new));
        let mut is_unsaved = self.is_unsaved.lock().await;
        *is_unsaved |= self.all.send_if_modified(|all| std::mem::replace(all, new) != *all);
        if *is_unsaved {
            tokio::task::spawn_blocking(move || write_durably(&path, &bytes)).await??;
            *is_unsaved = false;
        }
        Ok(())
    }

    /// Returns when the tenant is deleted.
    pub async fn wait_for(&self, tenant: TenantId) {
        self.all.subscribe().wait_for(|all| all.contains(&tenant)).await.ok();
    }
}
