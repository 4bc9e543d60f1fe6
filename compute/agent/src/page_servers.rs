//! Asking the page servers, from this host, whether they can serve its computes.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flint_client::{Client, Pageserver};
use flint_proto::agent_api::{ComputeStatus, Storage};
use flint_proto::pageserver_api::{ReadPoint, Readable};
use futures_util::future::join_all;
use parking_lot::Mutex;

const ANSWER_WAIT: Duration = Duration::from_secs(3);

/// The last answers for each run, by its data directory and the server's address.
#[derive(Default)]
pub struct Answers(Mutex<HashMap<PathBuf, HashMap<String, Readable>>>);

impl Answers {
    /// Returns none until each of these servers has been asked. What a server says after the tenant
    /// has left it must not count as an outage.
    pub fn of(&self, dir: &Path, storage: &Storage) -> Vec<Readable> {
        let all = self.0.lock();
        let answers = storage.pageservers.iter().map(|it| all.get(dir)?.get(&it.http).cloned());
        answers.collect::<Option<_>>().unwrap_or_default()
    }

    /// Asks about all the computes, with one call to each page server.
    pub async fn refresh(&self, client: &Client, computes: &[ComputeStatus]) {
        // Any compute's credential opens this call, so the one that lasts longest is used.
        let credentials = computes.iter().map(|it| &it.spec.credential);
        let credential = credentials.max_by_key(|it| it.claims().map(|claims| claims.expires));
        let client = &client.with_token(credential.unwrap_or(&Default::default()).into());
        let mut questions = BTreeMap::<&str, (Vec<&PathBuf>, Vec<ReadPoint>)>::new();
        for status @ ComputeStatus { spec, dir, .. } in computes {
            let Some(dir) = dir else { continue };
            let lsn = spec.at.or(status.reads_at());
            for server in &spec.storage.pageservers {
                let (dirs, points) = questions.entry(&server.http).or_default();
                dirs.push(dir);
                points.push(ReadPoint { branch: spec.branch, lsn });
            }
        }
        let calls = questions.into_iter().map(async |(server, (dirs, points))| {
            let call = Pageserver(client.server(server)).readable(&points).timeout(ANSWER_WAIT);
            let answers = call.await.unwrap_or_else(|error| {
                vec![Readable::Unavailable(error.to_string()); points.len()]
            });
            dirs.into_iter().zip(answers).map(move |(dir, answer)| (dir, server, answer))
        });
        let mut all = HashMap::<_, HashMap<_, _>>::new();
        for (dir, server, answer) in join_all(calls).await.into_iter().flatten() {
            all.entry(dir.clone()).or_default().insert(server.to_owned(), answer);
        }
        *self.0.lock() = all;
    }
}
