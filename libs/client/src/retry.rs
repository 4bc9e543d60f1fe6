//! Asking a group of servers, any of which can answer. The call must be safe to repeat.

use std::fmt;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::call::{ClientError, Server};

/// A server that is frozen or cut off delays a call to its group by this much.
const HEAD_START: Duration = Duration::from_millis(250);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_max_delay(Duration::from_millis(200))
    .without_max_times();

/// Each server's address and error.
#[derive(Debug, thiserror::Error)]
pub struct Failures(Vec<(String, ClientError)>);

impl Failures {
    pub fn errors(&self) -> impl Iterator<Item = &ClientError> {
        self.0.iter().map(|(_, error)| error)
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let causes = self.0.iter().map(|(server, error)| match error {
            ClientError::Api(error) => format!("{server}: {error}"),
            other => other.to_string(),
        });
        f.write_str(&causes.collect::<Vec<_>>().join("; "))
    }
}

/// Asks one server after another, without waiting long for any before the next is asked too.
pub async fn first_answer<'a, S: AsRef<Server>, T, F>(
    servers: &'a [S],
    ask: impl Fn(&'a S) -> F,
) -> Result<T, Failures>
where
    F: IntoFuture<Output = Result<T, ClientError>>,
{
    let (mut asked, mut errors, mut rest) = (FuturesUnordered::new(), Vec::new(), servers.iter());
    while errors.len() < servers.len() {
        if let Some(server) = rest.next() {
            let address = server.as_ref().address.clone();
            asked.push(ask(server).into_future().map(|answer| (address, answer)));
        }
        match tokio::time::timeout(HEAD_START, asked.next()).await {
            Ok(Some((_, Ok(answer)))) => return Ok(answer),
            Ok(Some((address, Err(error)))) => errors.push((address, error)),
            _ => {}
        }
    }
    Err(Failures(errors))
}

/// Repeats [`first_answer`] until it succeeds. `patience` says for how long, counted from the
/// first attempt, the latest failures are worth waiting out.
pub async fn ask_any<'a, S: AsRef<Server>, T, F>(
    servers: &'a [S],
    patience: impl Fn(&Failures) -> Duration,
    ask: impl Fn(&'a S) -> F,
) -> Result<T, Failures>
where
    F: IntoFuture<Output = Result<T, ClientError>>,
{
    let started = Instant::now();
    let attempt = || first_answer(servers, &ask);
    attempt.retry(BACKOFF).when(|failures| started.elapsed() < patience(failures)).await
}
