//! Choosing among several controllers. Any will do, since a standby forwards to the leader.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use reqwest::header::HeaderName;
use reqwest::{Method, Request, Response, StatusCode, Url};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

/// In the API's answers, this lists the origins of all controllers.
pub const CONTROLLERS_HEADER: HeaderName = HeaderName::from_static("flint-controllers");
/// A 503 with this header says that the request can be sent again, to any controller.
pub const NO_LEADER_HEADER: HeaderName = HeaderName::from_static("flint-no-leader");
/// A call goes on to other controllers for this long, which is twice what a takeover takes.
pub const TAKEOVER_WAIT: Duration = Duration::from_secs(8);
/// A controller that is frozen or cut off delays the choice of one by this much.
const HEAD_START: Duration = Duration::from_millis(250);
/// A call is given up when its controller has not answered `/health` for this long.
const SILENCE_MAX: Duration = Duration::from_millis(2500);
const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const FILE_VERSION: u32 = 1;

/// Checks a controller's origin in a flag.
pub fn parse_origin(text: &str) -> Result<String> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url.context("write it as an origin like http://127.0.0.1:7400")?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    origins: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Controllers {
    given: Vec<String>,
    file: OnceLock<PathBuf>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    learnt: Vec<String>,
    /// The one that took the last call, and whether it answered.
    last: Option<(String, bool)>,
}

impl Controllers {
    pub fn new(given: &[String]) -> Controllers {
        assert!(!given.is_empty(), "the flags require a controller");
        let given = given.iter().map(|it| parse_origin(it).unwrap_or_else(|_| it.clone()));
        Controllers { given: given.collect(), ..Controllers::default() }
    }

    /// Requests are made for this one, and [`send`](Self::send) readdresses them.
    pub fn first(&self) -> &str {
        &self.given[0]
    }

    /// The file is only a cache, so one that cannot be used is ignored.
    pub fn remember_in(&self, file: PathBuf) {
        let saved = serde_json::from_slice::<Saved>(&std::fs::read(&file).unwrap_or_default());
        let saved = saved.ok().filter(|it| it.version <= FILE_VERSION);
        self.state.lock().learnt = saved.map(|it| it.origins).unwrap_or_default();
        self.file.set(file).ok();
    }

    /// Sends the request to a controller that answers, and to another if that is safe.
    pub async fn send(&self, http: &reqwest::Client, mut request: Request) -> Result<Response> {
        let deadline = Instant::now() + TAKEOVER_WAIT;
        loop {
            let (all, copy) = (self.all(), request.try_clone());
            let (is_read, has_choice) = (request.method() == Method::GET, all.len() > 1);
            let origin = match self.trusted().filter(|it| all.contains(it)) {
                Some(trusted) => trusted,
                None if has_choice => first_to_answer(http, &all).await?,
                None => all[0].clone(),
            };
            let path = request.url().as_str().strip_prefix(self.first());
            *request.url_mut() = format!("{origin}{}", path.context("it is no origin")?).parse()?;
            let answer = tokio::select! {
                answer = http.execute(request) => answer,
                error = silence(http, &origin), if has_choice => Err(error),
            };
            let (has_failed, may_repeat) = match &answer {
                Ok(answer) => {
                    self.learn(answer).await;
                    let is_away = answer.status() == StatusCode::SERVICE_UNAVAILABLE;
                    (is_away && answer.headers().contains_key(NO_LEADER_HEADER), true)
                }
                Err(error) => (true, is_read || error.is_connect()),
            };
            self.state.lock().last = Some((origin, !has_failed));
            let goes_on = has_failed && may_repeat && has_choice && Instant::now() < deadline;
            match copy.filter(|_| goes_on) {
                Some(copy) => request = copy,
                None => return Ok(answer?),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    fn all(&self) -> Vec<String> {
        let state = self.state.lock();
        let learnt = state.learnt.iter().filter(|it| !self.given.contains(it));
        let mut all = Vec::from_iter(self.given.iter().chain(learnt).cloned());
        // One that has failed comes last.
        let last = state.last.as_ref().and_then(|last| all.iter().position(|it| *it == last.0));
        all.rotate_left(last.map_or(0, |index| index + 1));
        all
    }

    fn trusted(&self) -> Option<String> {
        self.state.lock().last.clone().filter(|it| it.1).map(|it| it.0)
    }

    async fn learn(&self, answer: &Response) {
        let list = answer.headers().get(CONTROLLERS_HEADER).and_then(|it| it.to_str().ok());
        let Some((file, list)) = self.file.get().cloned().zip(list) else { return };
        let mut origins = Vec::from_iter(list.split(',').filter_map(|it| parse_origin(it).ok()));
        // Behind a proxy that adds TLS, the token must not go round it in the clear.
        origins.retain(|it| it.starts_with(&format!("{}://", answer.url().scheme())));
        {
            let learnt = &mut self.state.lock().learnt;
            // A controller that has always been alone need not know how others reach it.
            if *learnt == origins || learnt.is_empty() && origins.len() < 2 {
                return;
            }
            learnt.clone_from(&origins);
        }
        let saved = Saved { version: FILE_VERSION, origins };
        let write = move || flint_host::files::write_durably(&file, &serde_json::to_vec(&saved)?);
        if let Ok(Err(error)) = tokio::task::spawn_blocking(write).await {
            tracing::info!("the list of controllers is only in memory: {error}");
        }
    }
}

async fn probe(http: &reqwest::Client, origin: &str) -> reqwest::Result<Response> {
    http.get(format!("{origin}/health")).timeout(SILENCE_MAX).send().await
}

async fn first_to_answer(http: &reqwest::Client, origins: &[String]) -> Result<String> {
    let mut errors = Vec::new();
    let mut asked = FuturesUnordered::new();
    let mut rest = origins.iter();
    while errors.len() < origins.len() {
        asked.extend(rest.next().map(|origin| async move { (origin, probe(http, origin).await) }));
        match timeout(HEAD_START, asked.next()).await {
            Ok(Some((origin, Ok(_)))) => return Ok(origin.clone()),
            Ok(Some((_, Err(error)))) => errors.push(error),
            _ => {}
        }
    }
    Err(errors.swap_remove(0).into())
}

/// A controller that is stopping refuses connections, but still finishes its requests.
async fn silence(http: &reqwest::Client, origin: &str) -> reqwest::Error {
    loop {
        sleep(PROBE_INTERVAL).await;
        if let Some(error) = probe(http, origin).await.err().filter(reqwest::Error::is_timeout) {
            return error;
        }
    }
}
