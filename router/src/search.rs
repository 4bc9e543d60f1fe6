//! Finding a server for a client, which is held while its branch wakes or gets a new primary.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flint_proto::router_api::Primary;
use tokio::time::timeout;

use crate::dial::{Introduction, Link, Purpose};
use crate::fence::Fence;
use crate::server::{Claim, Server};
use crate::shared::{Router, WAITS};
use crate::table::{Branch, Waking};
use crate::wire::{Failure, Result, sqlstate};

const HOLD_MAX: Duration = Duration::from_secs(60);
const PAUSE_MIN: Duration = Duration::from_millis(2);
const PAUSE_MAX: Duration = Duration::from_millis(250);
/// A replica that is slower than this is passed over. There is no other primary to try.
const REPLICA_WAIT: Duration = Duration::from_secs(2);
const WAKE_PAUSE: Duration = Duration::from_millis(200);

pub struct Search<'a> {
    router: &'a Arc<Router>,
    branch: &'a Arc<Branch>,
    who: Introduction,
    began: Instant,
    /// Why the client is still waiting, if it has had to.
    cause: Option<Failure>,
    pause: Duration,
}

fn not_now(text: impl std::fmt::Display) -> Failure {
    Failure::said(sqlstate::CANNOT_CONNECT_NOW, text)
}

impl<'a> Search<'a> {
    pub fn new(router: &'a Arc<Router>, branch: &'a Arc<Branch>, who: Introduction) -> Search<'a> {
        Search { router, branch, who, began: Instant::now(), cause: None, pause: Duration::ZERO }
    }

    /// Returns the server to try next.
    pub async fn next(&mut self) -> Result<Claim> {
        let mut has_current_routes = false;
        loop {
            if let Some(cause) = self.cause.as_ref().filter(|_| self.began.elapsed() > HOLD_MAX) {
                WAITS.with_label_values(&["refused"]).observe(HOLD_MAX.as_secs_f64());
                let text = format!("{}; the router has waited {HOLD_MAX:?}", cause.text());
                self.cause = None;
                return Err(not_now(text));
            }
            let mut changes = self.branch.state.subscribe();
            self.branch.epochs.check_end()?;
            let pause = std::mem::take(&mut self.pause);
            let (cause, pause) =
                match self.branch.choose(self.who.reads, self.who.purpose != Purpose::Own) {
                    Ok(claim) if pause.is_zero() || !claim.0.is_suspect() => return Ok(claim),
                    Ok(_) => (None, pause),
                    Err(Primary::Stopped) if !has_current_routes => {
                        Box::pin(self.router.await_current_routes()).await?;
                        has_current_routes = true;
                        continue;
                    }
                    Err(Primary::Stopped) => {
                        return Err(not_now(
                            "the branch has no primary; start one with `flint endpoint start`",
                        ));
                    }
                    Err(Primary::Suspended) => (Some(self.wake()?), PAUSE_MAX),
                    Err(_) => (Some("the branch's primary is being changed"), PAUSE_MAX),
                };
            self.cause = cause.map(not_now).or(self.cause.take());
            timeout(pause, changes.changed()).await.ok();
        }
    }

    /// However many clients wait, one call goes to the controller at a time.
    fn wake(&self) -> Result<&'static str> {
        let mut waking = self.branch.waking.lock();
        let failure = waking.failure.filter(|_| waking.ended_at > Some(self.began));
        if let Some((cause, true)) = failure {
            return Err(not_now(cause));
        }
        if !waking.is_under_way && waking.ended_at.is_none_or(|at| at.elapsed() > WAKE_PAUSE) {
            waking.is_under_way = true;
            let (call, branch) = (self.router.controller.wake(self.branch.id), self.branch.clone());
            tokio::spawn(async move {
                // The client has not logged in, and the error can quote Postgres's log.
                let failure =
                    call.timeout(HOLD_MAX).await.err().map(|error| match error.is_transient() {
                        true => (
                            "the branch is suspended, and the controller cannot wake it now",
                            false,
                        ),
                        false => (
                            "the branch is suspended, and does not start; see `flint status`",
                            true,
                        ),
                    });
                let ended_at = Some(Instant::now());
                *branch.waking.lock() = Waking { is_under_way: false, ended_at, failure };
            });
        }
        Ok(failure.map_or("the branch is waking", |(cause, _)| cause))
    }

    /// Runs one step on a server. Returns `None` if another attempt should be made.
    pub async fn attempt<T>(
        &mut self,
        server: &Server,
        step: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let left = HOLD_MAX.saturating_sub(self.began.elapsed());
        let outcome = tokio::select! {
            biased;
            () = server.retired.cancelled() => Err(Failure::Gone("the server has left".into())),
            outcome = timeout(left, step) => {
                outcome.unwrap_or_else(|_| Err(not_now("no session on the server has become free")))
            }
        };
        let failure = match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(Failure::Gone(cause)) => {
                not_now(format!("the branch's server cannot be reached: {cause}"))
            }
            Err(failure) if failure.is(sqlstate::CANNOT_CONNECT_NOW) => failure,
            Err(failure) => return Err(failure),
        };
        server.note_failure();
        self.pause = (self.began.elapsed() / 4).clamp(PAUSE_MIN, PAUSE_MAX);
        self.cause = Some(failure);
        Ok(None)
    }

    pub fn is_fenced(&self, server: &Server, link: &Link) -> bool {
        Fence::new(&self.branch.epochs, &server.address, link.epoch).check().is_err()
    }

    /// Begins a login. The link has the server's first answer, which is not an error.
    pub fn open<'b>(
        &self,
        server: &'b Server,
        version: u32,
        startup: &'b [u8],
    ) -> impl Future<Output = Result<Link>> + use<'a, 'b> {
        let (Router { dialer, .. }, branch, who) = (&**self.router, self.branch, self.who.clone());
        let open = async move {
            let mut link = dialer.open(&branch.tenant, branch.id, &server.address).await?;
            if link.epoch == 0 && !who.reads {
                return Err(not_now("the branch's next primary is still being promoted"));
            }
            let fence = Fence::new(&branch.epochs, &server.address, link.epoch);
            fence.check().map_err(|_| not_now("the branch's primary is fenced"))?;
            dialer.introduce(&mut link, &who, version, startup);
            match link.peer.peek().await? {
                (b'E', body) => Err(Failure::from_server(&body)),
                _ => Ok(link),
            }
        };
        let wait = if server.is_primary { HOLD_MAX } else { REPLICA_WAIT };
        let silent = |_| Failure::Gone("it does not answer".into());
        async move { timeout(wait, Box::pin(open)).await.map_err(silent)? }
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        if self.cause.is_some() {
            WAITS.with_label_values(&["ended"]).observe(self.began.elapsed().as_secs_f64());
        }
    }
}
