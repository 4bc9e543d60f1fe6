//! The files that say who may connect to a compute, and its credentials for storage and clients.

pub mod signer;
pub mod signers;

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
    if let Some(services) = tls::services() {
        let authority = tls::public_part(&services.folder.join(tls::AUTHORITY))?;
        files.push(BundleFile::whole(config::AUTHORITY, authority));
    }
    if let Some(folder) = &host.sql_tls {
        files.push(BundleFile::whole(signers::CERTIFICATE, signers::certificate(folder)?));
    }
    Ok(files)
}
