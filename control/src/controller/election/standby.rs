//! What a controller does while it does not lead: it joins the leader, and forwards to it.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::response::{IntoResponse, Response};
use flint_client::{ClientError, NO_LEADER_HEADER};
use flint_service::http::dispatch;
use flint_service::metrics::Scrape;
use flint_service::{ApiError, ApiResult, RepeatedErrorLog, Token, tls};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::log::{Head, POLL_INTERVAL, TAKEOVER};
use crate::clients::Controllers;
use crate::model::ControllerRow;
use crate::store::Keys;

/// A request is forwarded only once, so that two standbys never pass one back and forth.
const FORWARDED: HeaderName = HeaderName::from_static("flint-forwarded");
/// How long a request waits for a leader.
pub const LEADER_WAIT: Duration = Duration::from_secs(6);
/// A longer body is streamed, and so can be sent only once.
const KEPT_BODY_BYTES_MAX: u64 = 256 << 10;
const JOIN_PAUSE: Duration = Duration::from_millis(200);
/// Controllers start in any order, so a leader that is away is reported only after this long.
const QUIET_TIME: Duration = Duration::from_secs(60);

/// This controller among the others, in either role.
pub struct Peer {
    pub own: ControllerRow,
    pub controllers: Controllers,
    pub token_file: PathBuf,
    pub storage_token: Token,
    pub keys: Keys,
    pub identity: Option<tls::Identity>,
    /// The head of the log's last entry, and when it was last seen to be that.
    pub view: watch::Sender<Option<(Head, Instant)>>,
}

/// Whether a request does no harm if it is carried out twice, and gets the same answer.
pub fn is_repeatable(method: &Method, path: &str) -> bool {
    method.is_safe() || is_from_a_service(path)
}

pub fn is_from_a_service(path: &str) -> bool {
    path.starts_with("/router/") || path.starts_with("/node/")
}

pub fn no_leader(cause: impl std::fmt::Display) -> Response {
    ([(NO_LEADER_HEADER, "1")], ApiError::unavailable(cause)).into_response()
}

impl Peer {
    pub fn head(&self) -> Option<Head> {
        self.view.borrow().as_ref().map(|it| it.0.clone())
    }

    pub fn measure_election(&self, scrape: &mut Scrape, leads: bool) {
        scrape.flag("flint_controller_leads", "Whether this controller leads", &[], leads);
        if let Some(Head { term, members, .. }) = self.head() {
            scrape.gauge("flint_controller_term", "It rises at each takeover", &[], term as f64);
            let count = members.len() as f64;
            scrape.gauge("flint_controller_members", "The leader and its standbys", &[], count);
        }
    }

    /// Asks the leader to record this controller, whenever the log does not have it as it is.
    pub async fn keep_joining(&self) {
        let (mut error_log, started) = (RepeatedErrorLog::new("join the leader"), Instant::now());
        let (own, mut was_named) = (&self.own, false);
        loop {
            if let Some(head) = self.head().filter(|it| it.leader.name != own.name) {
                let recorded = head.member(&own.name);
                was_named |= recorded.is_some();
                // One that has been removed must not come back by itself.
                if recorded
                    .map_or(!was_named, |it| (&it.address, &it.zone) != (&own.address, &own.zone))
                {
                    match self.controllers.join(&head.leader.address, own).await {
                        Err(error) if error.is_transient() && started.elapsed() < QUIET_TIME => {}
                        outcome => drop(error_log.note(outcome)),
                    }
                }
            }
            sleep(JOIN_PAUSE).await;
        }
    }

    /// Why it could not take over now.
    pub fn outage(&self) -> Option<String> {
        match &*self.view.borrow() {
            Some((head, at)) if at.elapsed() < TAKEOVER => match head.member(&self.own.name) {
                Some(_) if head.is_alone() => Some("it is taking over".into()),
                Some(_) => None,
                None => Some(format!("the leader, {}, has not recorded it", head.leader.name)),
            },
            _ => Some("it has not read the controllers' log in the object store".into()),
        }
    }

    async fn await_successor(&self, run: u64) {
        let is_new = |view: &Option<(Head, _)>| view.as_ref().is_some_and(|it| it.0.run != run);
        self.view.subscribe().wait_for(is_new).await.ok();
    }
}

/// Has the leader answer. `own_api` is set once that is this controller.
pub async fn forward(
    peer: &Peer,
    own_api: &OnceLock<Router>,
    request: Request,
) -> ApiResult<Response> {
    if let Some(api) = own_api.get() {
        return Ok(dispatch(api.clone(), request).await);
    }
    let (mut request, body) = request.into_parts();
    if request.headers.insert(FORWARDED, HeaderValue::from_static("1")).is_some() {
        return Ok(no_leader("this controller does not lead"));
    }
    let (kept, mut stream) = match body.size_hint().upper() {
        Some(length) if length <= KEPT_BODY_BYTES_MAX => {
            let read = timeout(LEADER_WAIT, axum::body::to_bytes(body, length as usize)).await;
            (Some(read.map_err(ApiError::bad_request)?.map_err(ApiError::bad_request)?), None)
        }
        _ => (None, Some(body)),
    };
    let (may_repeat, started) =
        (is_repeatable(&request.method, request.uri.path()), Instant::now());
    let mut cause = "none is known".to_owned();
    while started.elapsed() < LEADER_WAIT && (kept.is_some() || stream.is_some()) {
        let mut body = || stream.take().or(kept.clone().map(Body::from)).unwrap_or_default();
        if let Some(api) = own_api.get() {
            return Ok(dispatch(api.clone(), Request::from_parts(request, body())).await);
        }
        let is_another = |it: &Head| !it.has_resigned && it.leader.name != peer.own.name;
        if let Some(Head { leader, run, .. }) = peer.head().filter(is_another) {
            let mut was_sent = false;
            let attempt = async {
                // What can be sent only once must not go to a leader that is dead or frozen.
                if (!may_repeat || kept.is_none())
                    && let Err(error @ ClientError::Unreachable { .. }) =
                        peer.controllers.health(&leader.address).await
                {
                    return Err(error.to_string());
                }
                was_sent = true;
                let server = peer.controllers.at(&leader.address);
                server.relay(&request, body()).await.map_err(|error| error.to_string())
            };
            let outcome = tokio::select! {
                outcome = attempt => outcome,
                () = peer.await_successor(run) => Err(format!("{} has a successor", leader.name)),
            };
            cause = match outcome {
                Ok(answer) if !answer.headers().contains_key(NO_LEADER_HEADER) => {
                    return Ok(answer);
                }
                Ok(_) => format!("{} does not lead now", leader.name),
                Err(cause) if was_sent && !may_repeat => {
                    let advice = "the change may have been made, and is safe to ask for again";
                    return Err(ApiError::unavailable(format!("{cause}; {advice}")));
                }
                Err(cause) => cause,
            };
        }
        sleep(POLL_INTERVAL / 2).await;
    }
    Ok(no_leader(format!("no controller leads: {cause}")))
}
