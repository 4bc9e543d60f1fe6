//! Changing a role's password on a primary, through the socket in its data directory.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use flint_pg::Lsn;
use flint_proto::agent_api::SetPassword;
use flint_service::{ApiError, PgInstall};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const WAIT: Duration = Duration::from_secs(20);
/// The statement stays out of the log.
const OPTIONS: &str = "-c log_statement=none -c log_min_error_statement=panic \
    -c log_min_duration_statement=-1 -c search_path=pg_catalog -c role=none -c lock_timeout=10s \
    -c default_transaction_read_only=off -c synchronous_commit=on";
const SCRIPT: &str = r#"
\getenv role ROLE
\getenv verifier VERIFIER
SELECT count(*) > 0 AS found FROM pg_authid WHERE rolname = :'role' \gset
\if :found
    BEGIN;
    ALTER ROLE :"role" PASSWORD :'verifier';
    SELECT pg_current_wal_insert_lsn();
    COMMIT;
\endif
"#;

pub async fn set(
    postgres: &PgInstall,
    (dir, port): (&Path, u16),
    SetPassword { role, verifier }: &SetPassword,
) -> Result<Lsn, ApiError> {
    let mut psql = Command::from(postgres.command("psql"));
    // The socket's whole path may be longer than an address can be.
    psql.current_dir(dir).args(["-h", "/proc/self/cwd", "-p", &port.to_string()]);
    psql.args(["-XqAt", "-v", "ON_ERROR_STOP=1", "-U", "postgres", "-d", "postgres"]);
    psql.envs([("PGOPTIONS", OPTIONS), ("PGCLIENTENCODING", "UTF8")]);
    psql.envs([("ROLE", role), ("VERIFIER", verifier)]);
    psql.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let run = async {
        let mut child = psql.spawn()?;
        // If it has exited already, its output says why.
        child.stdin.take().expect("it is piped").write_all(SCRIPT.as_bytes()).await.ok();
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(WAIT, run).await;
    let output = output.map_err(|_| ApiError::unavailable("the primary does not answer"))?;
    let output =
        output.map_err(|error| ApiError::unavailable(format!("cannot run psql: {error}")))?;
    if !output.status.success() {
        let cause = String::from_utf8_lossy(&output.stderr);
        return Err(ApiError::conflict(format!("the primary refuses: {}", cause.trim())));
    }
    let lsn = String::from_utf8_lossy(&output.stdout).trim().parse();
    lsn.map_err(|_| ApiError::not_found(format!("there is no role {role:?}")))
}
