//! The files that say who may connect to a compute, and its credentials for storage and clients.

use anyhow::Context;
use flint_proto::agent_api::ComputeSpec;
use flint_proto::bundle::BundleFile;
use flint_service::{ApiError, ApiResult, tls};

use crate::config;
use crate::host::Host;

/// The files that a new data directory needs.
pub fn files(host: &Host, spec: &ComputeSpec) -> ApiResult<Vec<BundleFile>> {
    let hba = config::hba(&spec.host_rules, host.sql_tls.is_some());
    let mut files = vec![
        BundleFile::whole("pg_hba.conf", hba.map_err(ApiError::bad_request)?),
        BundleFile::whole("pg_ident.conf", ""),
    ];
    files.extend(config::secrets(spec).map(|(name, text)| BundleFile::whole(name, text)));
    let services = tls::services().map(|services| &services.folder);
    for (name, folder, source) in [
        (config::AUTHORITY, services, tls::AUTHORITY),
        ("server.crt", host.sql_tls.as_ref(), tls::CERTIFICATE),
        ("server.key", host.sql_tls.as_ref(), tls::KEY),
    ] {
        if let Some(path) = folder.map(|folder| folder.join(source)) {
            let read = std::fs::read(&path);
            let bytes = read.with_context(|| format!("cannot read {}", path.display()))?;
            files.push(BundleFile::whole(name, bytes));
        }
    }
    Ok(files)
}
