//! The process that runs one service as its child, and starts it again when it dies.
//!
//! Each service has a supervisor of its own, so it comes back with the environment that it was
//! started with. Its arguments come from the folder's plan at each start, because the plan changes.
//! A supervisor is running if, and only if, its folder `supervisors/NAME` is locked.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use flint_host::DirLock;
use flint_host::process::Signal;
use tokio::process::Child;
use tokio::time::sleep;

use super::cluster::Cluster;
use super::install::Install;
use super::service::{POLL_INTERVAL, STOP_WAIT, Service};

const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(30);
/// A service that has run for this long gets the shortest pause again.
const STEADY_AFTER: Duration = Duration::from_secs(60);
const FOLDER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Runs until the service needs no supervisor any more. `words` are from `Cluster::supervisor_command`.
pub async fn run(dir: &Path, words: &[OsString]) -> anyhow::Result<()> {
    let [name, bin, pg_dir] = words else { bail!("--supervise takes three values") };
    let install = Install { bin: bin.into(), pg_dir: pg_dir.into() };
    let service = Cluster::load(dir)?.all_services().into_iter().find(|it| *it.name == *name);
    let service = service.context("the folder has no such service")?;
    let told_to_stop = flint_service::shutdown_signal()?;
    let _lock = DirLock::acquire(&service.supervisor_dir)?;
    // The command that started us closes our input when it has stopped waiting for the service.
    let starter = std::thread::spawn(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
    let leave = async {
        told_to_stop.run_until_cancelled(folder_is_gone(&service)).await;
    };
    tokio::pin!(leave);

    let mut pause = PAUSE_MIN;
    loop {
        let started = Instant::now();
        // We do not leave in this step, or `down` could miss a service that has no lock yet.
        let ending = match start(dir, &service, &install).await {
            Ok(mut child) => tokio::select! {
                status = child.wait() => Ok(status?),
                () = &mut leave => return Ok(()),
            },
            Err(error) => Err(error),
        };
        let cause = match ending {
            Ok(status) if !starter.is_finished() => std::process::exit(exit_code(status)),
            Err(error) if !starter.is_finished() => return Err(error),
            Ok(status) if was_stopped(status) => return Ok(()),
            Ok(status) => status.to_string(),
            Err(error) => format!("{error:#}"),
        };
        if started.elapsed() >= STEADY_AFTER {
            pause = PAUSE_MIN;
        }
        note(&service, "WARN", &format!("has died ({cause}), and starts again in {pause:?}"));
        let reason = tokio::select! {
            biased;
            () = &mut leave => return Ok(()),
            reason = async { sleep(pause).await; reason_not_to_start(dir, &service).await } => reason,
        };
        if let Some(reason) = reason {
            note(&service, "INFO", &format!("is not started again, because {reason}"));
            return Ok(());
        }
        pause = PAUSE_MAX.min(pause * 2);
    }
}

/// Returns once the service has locked its folder, or has exited.
async fn start(dir: &Path, service: &Service, install: &Install) -> anyhow::Result<Child> {
    let command = Cluster::load(dir)?.command(service, install);
    let mut child = service.spawn(command, Stdio::null())?;
    let deadline = Instant::now() + STOP_WAIT;
    while !service.is_running() && matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline
    {
        sleep(POLL_INTERVAL).await;
    }
    Ok(child)
}

/// A service exits with 0 after SIGTERM or SIGINT, and so does a controller that has been drained.
/// It dies of those signals only if they come before it has set its handlers.
fn was_stopped(status: ExitStatus) -> bool {
    let signal = status.signal().and_then(|it| Signal::try_from(it).ok());
    status.success() || matches!(signal, Some(Signal::SIGTERM | Signal::SIGINT))
}

/// Reports a signal as a shell does.
fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

async fn reason_not_to_start(dir: &Path, service: &Service) -> Option<&'static str> {
    // If the plan cannot be read, the start fails and says so.
    let cluster = Cluster::load(dir).ok()?;
    let drained = cluster.ask_for_drained().await.unwrap_or_default();
    let is_in_plan = cluster.services().iter().any(|it| it.name == service.name);
    if !is_in_plan || drained.contains(&service.name) {
        return Some("it has been drained");
    }
    (service.is_running() || !has_own_folder(service)).then_some("another process has its place")
}

/// A new Flint in the same place has another lock file, which we do not hold.
fn has_own_folder(service: &Service) -> bool {
    DirLock::holder(&service.supervisor_dir).map_or(true, |pid| pid == Some(std::process::id()))
}

async fn folder_is_gone(service: &Service) {
    while has_own_folder(service) {
        sleep(FOLDER_CHECK_INTERVAL).await;
    }
}

/// Adds a line to the service's log, in the service's format. A full disk must not end us.
fn note(service: &Service, level: &str, event: &str) {
    let now = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Micros, true);
    let message = format!("{} {event}", service.name);
    let line = match std::env::var("FLINT_LOG_FORMAT").as_deref() {
        Ok("json") => serde_json::json!(
            {"timestamp": now, "level": level, "message": message, "target": "supervisor"}
        )
        .to_string(),
        _ => format!("{now} {level:>5} supervisor: {message}"),
    };
    if let Ok(mut log) = std::fs::File::options().append(true).open(&service.log) {
        log.write_all(format!("{line}\n").as_bytes()).ok();
    }
}
