//! Calls to the agents.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_client::{Call, Client, ClientError};
use flint_pg::Lsn;
use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeStatus, Name, STOP_SECONDS_MAX, SetPassword, Settings,
    StartOutcome, StartQuery, StopQuery,
};
use flint_service::ApiError;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::store::EndpointRow;

const LOOK_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the sum of the agent's own limits on stopping and starting a compute.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(STOP_SECONDS_MAX + 500);
/// An order is given up, and its claims with it, once its agent has been away for this long.
const ABSENCE_MAX: Duration = Duration::from_secs(2);

/// The computes of each agent that answered.
pub type Survey = BTreeMap<Name, BTreeMap<ComputeKey, ComputeStatus>>;

/// `None` if the endpoint's agent did not answer, or does not run it.
pub fn compute_of<'a>(survey: &'a Survey, row: &EndpointRow) -> Option<&'a ComputeStatus> {
    survey.get(&row.agent)?.get(&row.key())
}

pub struct Agents {
    client: Client,
    in_settings: Vec<Name>,
    addresses: Mutex<BTreeMap<Name, String>>,
    /// Those that did not answer the last survey, and since when.
    away: watch::Sender<HashMap<Name, Instant>>,
    last_survey: Mutex<Arc<Survey>>,
}

impl Agents {
    pub fn new(
        client: Client,
        from_settings: Vec<(Name, String)>,
        added: Vec<(Name, String)>,
    ) -> Agents {
        Agents {
            client,
            in_settings: from_settings.iter().map(|(name, _)| name.clone()).collect(),
            addresses: Mutex::new(added.into_iter().chain(from_settings).collect()),
            away: watch::Sender::default(),
            last_survey: Mutex::default(),
        }
    }

    pub fn addresses(&self) -> BTreeMap<Name, String> {
        self.addresses.lock().clone()
    }

    pub fn is_in_settings(&self, agent: &Name) -> bool {
        self.in_settings.contains(agent)
    }

    pub fn set_address(&self, agent: &Name, address: Option<&str>) {
        match address {
            Some(address) => self.addresses.lock().insert(agent.clone(), address.into()),
            None => self.addresses.lock().remove(agent),
        };
        self.away.send_if_modified(|away| away.remove(agent).is_some());
    }

    /// One that is not known counts as gone for good.
    pub fn away_for(&self, agent: &Name) -> Option<Duration> {
        match self.address(agent) {
            Ok(_) => self.away.borrow().get(agent).map(Instant::elapsed),
            Err(_) => Some(Duration::MAX),
        }
    }

    pub fn is_away(&self, agent: &Name) -> bool {
        self.away_for(agent).is_some()
    }

    pub fn address(&self, agent: &Name) -> Result<String, ApiError> {
        self.addresses.lock().get(agent).cloned().ok_or_else(|| {
            ApiError::unavailable(format!("agent \"{agent}\" is not among the controller's nodes"))
        })
    }

    pub fn last_survey(&self) -> Arc<Survey> {
        self.last_survey.lock().clone()
    }

    pub async fn survey(&self) -> Survey {
        let addresses = self.addresses();
        let answers = join_all(addresses.iter().map(|(agent, address)| async move {
            let call = self.client.get(address, "/v1/computes").timeout(LOOK_TIMEOUT);
            (agent, call.fetch::<Vec<ComputeStatus>>().await)
        }));
        let mut survey = Survey::new();
        for (agent, answer) in answers.await {
            match answer {
                Ok(computes) => {
                    self.away.send_if_modified(|away| away.remove(agent).is_some());
                    let computes = computes.into_iter().map(|status| (status.key.clone(), status));
                    survey.insert(agent.clone(), computes.collect());
                }
                Err(error) => self.away.send_modify(|away| {
                    away.entry(agent.clone()).or_insert_with(|| {
                        tracing::info!("{agent} is away: {error}");
                        Instant::now()
                    });
                }),
            }
        }
        *self.last_survey.lock() = Arc::new(survey.clone());
        survey
    }

    pub async fn status(
        &self,
        agent: &Name,
        key: &ComputeKey,
    ) -> Result<Option<ComputeStatus>, ApiError> {
        let call = self.client.get(&self.address(agent)?, &format!("/v1/computes/{key}"));
        call.timeout(LOOK_TIMEOUT).fetch().await.map_err(|error| relay(agent, error))
    }

    pub async fn start(
        &self,
        agent: &Name,
        key: &ComputeKey,
        spec: &ComputeSpec,
        how: StartQuery,
    ) -> Result<StartOutcome, ApiError> {
        let call = self.client.put(&self.address(agent)?, &format!("/v1/computes/{key}"));
        self.order(agent, call.query(&how).json(spec), Call::fetch).await
    }

    pub async fn promote(
        &self,
        agent: &Name,
        key: &ComputeKey,
        spec: &ComputeSpec,
        how: StartQuery,
    ) -> Result<StartOutcome, ApiError> {
        let call = self.client.post(&self.address(agent)?, &format!("/v1/computes/{key}/promote"));
        self.order(agent, call.query(&how).json(spec), Call::fetch).await
    }

    pub async fn stop(
        &self,
        agent: &Name,
        key: &ComputeKey,
        how: StopQuery,
    ) -> Result<(), ApiError> {
        let call = self.client.delete(&self.address(agent)?, &format!("/v1/computes/{key}"));
        self.order(agent, call.query(&how), Call::send).await.map(drop)
    }

    /// Fails unless Postgres takes them as a branch's.
    pub async fn check_settings(&self, agent: &Name, settings: &Settings) -> Result<(), ApiError> {
        let call = self.client.post(&self.address(agent)?, "/v1/settings");
        self.order(agent, call.json(settings), Call::send).await.map(drop)
    }

    /// Returns an LSN just before the change's commit.
    pub async fn set_password(
        &self,
        agent: &Name,
        key: &ComputeKey,
        order: &SetPassword,
    ) -> Result<Lsn, ApiError> {
        let call = self.client.put(&self.address(agent)?, &format!("/v1/computes/{key}/password"));
        self.order(agent, call.json(order), Call::fetch).await
    }

    /// Takes one compute's list of cached pages to another. Nothing depends on its success.
    pub fn warm(
        &self,
        from: (&Name, ComputeKey),
        to: (&Name, ComputeKey),
    ) -> impl Future<Output = ()> + use<> {
        let [source, target] = [from, to].map(|(agent, key)| {
            (self.address(agent).unwrap_or_default(), format!("/v1/computes/{key}/pages"), key)
        });
        let client = self.client.clone();
        async move {
            let copy = async {
                let list = client.get(&source.0, &source.1).send().await?;
                client.put(&target.0, &target.1).body(list).send().await
            };
            if let Err(error) = copy.await {
                tracing::info!("{} is not warmed from {}: {error}", target.2, source.2);
            }
        }
    }

    async fn order<T, F: Future<Output = Result<T, ClientError>>>(
        &self,
        agent: &Name,
        call: Call<()>,
        send: impl FnOnce(Call<()>) -> F,
    ) -> Result<T, ApiError> {
        let mut away = self.away.subscribe();
        // Only a survey that ends after the order was given counts against it.
        let lost = async {
            while away.changed().await.is_ok() {
                if away.borrow().get(agent).is_some_and(|since| since.elapsed() > ABSENCE_MAX) {
                    break;
                }
            }
        };
        tokio::select! {
            answer = send(call.timeout(CHANGE_TIMEOUT)) => answer.map_err(|error| relay(agent, error)),
            () = lost => Err(ApiError::unavailable(format!("{agent} does not answer"))),
        }
    }

    pub async fn log(&self, agent: &Name, key: &ComputeKey) -> Result<bytes::Bytes, ApiError> {
        let call = self.client.get(&self.address(agent)?, &format!("/v1/computes/{key}/log"));
        call.send().await.map_err(|error| relay(agent, error))
    }
}

/// An agent's verdict on a request is passed on. Its own failures, and its refusal
/// of our token, must not look like the controller's or the caller's.
fn relay(agent: &Name, error: ClientError) -> ApiError {
    match error {
        ClientError::Api(error)
            if !matches!(
                error.status,
                StatusCode::UNAUTHORIZED | StatusCode::INTERNAL_SERVER_ERROR
            ) =>
        {
            error
        }
        other => ApiError::unavailable(format!("{agent}: {other}")),
    }
}
