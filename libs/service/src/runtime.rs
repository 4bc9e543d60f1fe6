//! A service's life: settings, logs, signals and the exit code.

use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::MakeWriterExt;

use crate::tls;

/// A token that is cancelled when the service should stop.
pub type Shutdown = tokio_util::sync::CancellationToken;

/// How long blocking tasks get to end after the service's own future has.
const BLOCKING_TASKS_WAIT: Duration = Duration::from_secs(5);

/// The exit code, once the service's own future has ended.
///
/// Tokio stops its timers and sockets without waiting for a task that is in `block_in_place`.
/// Such a task goes on to its next wait, where it fails or panics. That says nothing about the
/// service, so from then on nothing is logged, and a panic only hastens the exit.
static ENDED: OnceLock<u8> = OnceLock::new();

/// Parses the settings, starts logging and tokio, runs the service, and logs its error if it fails.
pub fn main<S, F>(service: impl FnOnce(S, Shutdown) -> F) -> ExitCode
where
    S: clap::Parser,
    F: Future<Output = anyhow::Result<()>>,
{
    let settings = prepare("info");
    run(&mut Builder::new_multi_thread(), async { service(settings, shutdown_signal()?).await })
}

/// Runs `service`, logs how it ended, and drops the tasks that it left.
pub fn run(threads: &mut Builder, service: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let tokio = match threads.enable_all().build() {
        Ok(tokio) => tokio,
        Err(error) => return end(Err(error).context("cannot start threads")),
    };
    let code = end(tokio.block_on(service));
    tokio.shutdown_timeout(BLOCKING_TASKS_WAIT);
    code
}

fn end(result: anyhow::Result<()>) -> ExitCode {
    match &result {
        Ok(()) => tracing::info!("stopped"),
        Err(error) => tracing::error!("{error:#}"),
    }
    ExitCode::from(*ENDED.get_or_init(|| result.is_err().into()))
}

/// Reads the settings, and starts logging and TLS. It exits if it cannot: with status 2 and the
/// cause for a mistake in the settings.
///
/// The log is filtered by `FLINT_LOG`, or else by `default_filter` (such as `info,openraft=off`).
pub fn prepare<S: clap::Parser>(default_filter: &str) -> S {
    use_one_heap();
    flint_host::descriptors::raise_limit();
    let parsed = crate::settings::parse_from(std::env::args_os().collect());
    let (settings, common) = parsed.unwrap_or_else(|error| error.exit());
    init_logging(default_filter, common.log_format == "json");
    let own = tls::Peer::of_program(S::command().get_name());
    if let Some(Err(error)) = tls::chosen(&common.tls).map(|folder| tls::enable(folder, own)) {
        tracing::error!("{error:#}");
        std::process::exit(1);
    }
    settings
}

/// Buffers and cached pages outlive the threads that made them. With a heap for each thread,
/// every heap would keep what was freed into it, and no bound on memory would hold.
fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only numbers, and no other thread exists yet.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// A panic is logged as an error and ends the process in every build profile:
/// a service that carried on without one of its tasks could serve stale state.
/// A service that can confine a panic to one piece of work puts a hook of its own in front.
pub fn init_logging(default_filter: &str, json: bool) {
    let filter = EnvFilter::try_from_env("FLINT_LOG").unwrap_or_else(|_| default_filter.into());
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr.with_filter(|_| ENDED.get().is_none()))
        .with_ansi(false)
        // On a full disk the report of a failed write would fail too, and panic.
        .log_internal_errors(false);
    if json {
        log.json().flatten_event(true).init()
    } else {
        log.init()
    }
    std::panic::set_hook(Box::new(|panic| {
        if let Some(&code) = ENDED.get() {
            // SAFETY: it runs no destructors, which could pull things from under other threads.
            unsafe { nix::libc::_exit(code.into()) }
        }
        tracing::error!("{panic}\n{}", std::backtrace::Backtrace::capture());
        std::process::abort();
    }));
}

/// A token that SIGTERM or SIGINT cancels. Call it inside the tokio runtime.
pub fn shutdown_signal() -> anyhow::Result<Shutdown> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot handle SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot handle SIGINT")?;
    let shutdown = Shutdown::new();
    let trigger = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
        trigger.cancel();
    });
    Ok(shutdown)
}

#[cfg(test)]
mod tests {
    use super::*;

    const AS_SERVICE: &str = "FLINT_TEST_AS_SERVICE";

    async fn leave_a_blocked_task() -> anyhow::Result<()> {
        let (blocked, is_blocked) = tokio::sync::oneshot::channel();
        tokio::spawn(async {
            tokio::task::block_in_place(|| {
                blocked.send(()).unwrap();
                let sleep = tokio::time::sleep(Duration::from_secs(3600));
                tokio::runtime::Handle::current().block_on(sleep);
            })
        });
        Ok(is_blocked.await?)
    }

    /// The panic hook and the log are the whole process's, so the test runs itself again.
    #[test]
    fn a_task_that_outlives_the_timers_does_not_spoil_a_clean_stop() {
        if std::env::var_os(AS_SERVICE).is_some() {
            init_logging("info", false);
            run(&mut Builder::new_multi_thread(), leave_a_blocked_task());
            return;
        }
        let mut service = std::process::Command::new(std::env::current_exe().unwrap());
        service.arg("a_task_that_outlives_the_timers").env(AS_SERVICE, "").env_remove("FLINT_LOG");
        let output = service.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.ends_with("stopped\n"), "{}: {log}", output.status);
    }
}
