//! The files that say who may connect to a compute, and its credentials for storage and clients.

pub mod certificates;
pub mod signer;
mod signers;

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
    let sql = host.sql_tls.as_ref().map(tls::Identity::current);
    let certificates = certificates::files(sql.as_deref()).into_iter();
    files.extend(certificates.map(|(name, text)| BundleFile::whole(name, text)));
    Ok(files)
}
