//! Keeps the certificates of a running compute the same as its host's.
//!
//! A new certificate for SQL gets its signer first, and then Postgres reloads. A session that began
//! earlier still shows the old certificate, so that one's signer stays for a while.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flint_host::process::Signal;
use flint_service::tls::{self, Pair};
use flint_service::{Followed, RepeatedErrorLog, certificate};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::signers::Signers;
use crate::host::Host;
use crate::run::Run;
use crate::{config, data_dir};

const CERTIFICATE: &str = "server.crt";
const RETRY_PAUSE: Duration = Duration::from_millis(500);
const FAILURE_PAUSE: Duration = Duration::from_secs(10);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(5);

/// The files that each compute is known to go by, by its data directory.
static IN_EFFECT: Mutex<BTreeMap<PathBuf, Files>> = Mutex::new(BTreeMap::new());

type Files = Vec<(&'static str, String)>;

/// The files for a compute that has this certificate for SQL, with the present authorities.
pub fn files(sql: Option<&Pair>) -> Files {
    let authorities = tls::services().map(|it| certificate::to_pem(&it.authorities.borrow().all));
    let own = sql.map(|pair| (CERTIFICATE, certificate::to_pem(&pair.chain)));
    authorities.map(|text| (config::AUTHORITY, text)).into_iter().chain(own).collect()
}

/// Whether the compute in `dir` has yet to get the host's present certificates.
pub fn are_pending(host: &Host, dir: &Path) -> bool {
    let wanted = files(host.sql_tls.as_ref().map(tls::Identity::current).as_deref());
    !wanted.is_empty() && IN_EFFECT.lock().get(dir) != Some(&wanted)
}

/// For a postmaster that has just been started.
pub fn start(host: &Arc<Host>, run: &Run) -> anyhow::Result<()> {
    let mut signers = Signers::default();
    if let Some(identity) = &host.sql_tls {
        signers.provide(host, run, &identity.current())?;
    }
    tokio::spawn(supervise(host.clone(), run.clone(), signers));
    Ok(())
}

/// For the computes that an earlier agent left running.
pub fn adopt(host: &Arc<Host>, runs: &[Run]) {
    for (run, signers) in runs.iter().zip(Signers::find(runs)) {
        tokio::spawn(supervise(host.clone(), run.clone(), signers));
    }
}

async fn supervise(host: Arc<Host>, run: Run, signers: Signers) {
    if host.sql_tls.is_some() || tls::services().is_some() {
        tokio::select! {
            biased;
            () = run.postmaster.exited() => {}
            () = follow(&host, &run, signers) => {}
        }
        IN_EFFECT.lock().remove(&run.data_dir);
    }
}

async fn follow(host: &Host, run: &Run, mut signers: Signers) {
    let mut errors = RepeatedErrorLog::new("give a compute its certificates");
    let mut sql = host.sql_tls.clone().filter(|_| run.has_sql_tls).map(|it| it.0);
    let mut authorities = tls::services().map(|it| it.authorities.clone());
    let mut failures = 0;
    loop {
        let pair = sql.as_mut().map(|it| it.borrow_and_update().clone());
        // A SIGHUP would kill a postmaster that has only just begun.
        let outcome = match run.says_ready() {
            true => Some(give(host, run, &mut signers, pair.as_deref()).await),
            false => None,
        };
        match outcome {
            Some(Ok(())) => {
                failures = 0;
                errors.note(anyhow::Ok(()));
                tokio::select! {
                    () = changed(&mut sql) => continue,
                    () = changed(&mut authorities) => continue,
                    () = signers.lose_newest() => {}
                }
            }
            // The first few are those of a compute that is just reloading, stopping or dying.
            Some(Err(_)) if failures < 3 => failures += 1,
            Some(Err(error)) => {
                errors.failed(error.context(run.key.to_string()));
                sleep(FAILURE_PAUSE).await;
            }
            None => {}
        }
        sleep(RETRY_PAUSE).await;
    }
}

async fn changed<T>(followed: &mut Option<Followed<T>>) {
    match followed {
        Some(followed) => followed.changed().await.expect("it is followed while it is held"),
        None => std::future::pending().await,
    }
}

async fn give(
    host: &Host,
    run: &Run,
    signers: &mut Signers,
    sql: Option<&Pair>,
) -> anyhow::Result<()> {
    let wanted = files(sql);
    block_in_place(|| {
        sql.map(|pair| signers.provide(host, run, pair)).transpose()?;
        wanted.iter().try_for_each(|(name, text)| put(run, name, text))
    })?;
    if let Some(pair) = sql.filter(|_| signers.has_older()) {
        if !shows(run.address, pair).await? {
            run.postmaster.signal(Signal::SIGHUP);
            anyhow::bail!("Postgres does not show the new certificate; see the endpoint's log");
        }
        signers.retire_older();
    }
    IN_EFFECT.lock().insert(run.data_dir.clone(), wanted);
    Ok(())
}

fn put(run: &Run, name: &str, text: &str) -> anyhow::Result<()> {
    let old = data_dir::get(&run.data_dir, name, text.len() as u64 + 1);
    if old.is_ok_and(|(bytes, _)| bytes == text.as_bytes()) {
        return Ok(());
    }
    data_dir::put(&run.data_dir, name, text.as_bytes())?;
    // Each process notices new authorities by itself. A reload only saves later ones that work.
    if run.has_sql_tls {
        run.postmaster.signal(Signal::SIGHUP);
    }
    Ok(())
}

async fn shows(address: SocketAddr, pair: &Pair) -> anyhow::Result<bool> {
    let ask = async { tls::shown_by(TcpStream::connect(address).await?, b"postgresql").await };
    let shown = timeout(HANDSHAKE_WAIT, ask).await??;
    Ok(shown.first() == pair.chain.first())
}
