//! The agents: where they are, whether they answer, and orders to them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use flint_client::{Agent, Call, Client, ClientError, Server};
use flint_proto::agent_api::{ComputeStatus, Name, STOP_SECONDS_MAX};
use flint_service::{ApiError, ApiResult, Token};
use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::model::{EndpointRow, Layout, NodeRow, NodeState, Survey};

const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// This is longer than the sum of the agent's own limits on stopping and starting a compute.
const ORDER_TIMEOUT: Duration = Duration::from_secs(STOP_SECONDS_MAX + 500);
/// An order is given up, and its locks with it, once its agent has been away for this long.
const ABSENCE_MAX: Duration = Duration::from_secs(2);

/// Each agent has a token of its own, so that one host cannot give orders to another.
pub struct AgentTokens {
    pub storage_token: Token,
    /// Agents that are found in DNS get their names only once they run, so they share this token.
    /// So do those that are added beside them.
    pub shared: Option<Token>,
}

pub struct Agents {
    client: Client,
    tokens: AgentTokens,
    layout: Arc<RwLock<Layout>>,
    /// The agents that did not answer the last survey, and since when they have not.
    away: watch::Sender<HashMap<Name, Instant>>,
    last_survey: Mutex<Arc<Survey>>,
}

impl Agents {
    pub fn new(client: Client, tokens: AgentTokens, layout: Arc<RwLock<Layout>>) -> Agents {
        Agents { client, tokens, layout, away: Default::default(), last_survey: Mutex::default() }
    }

    fn row<T>(&self, agent: &Name, read: fn(&NodeRow) -> T) -> Option<T> {
        let layout = self.layout.read_recursive();
        layout
            .nodes
            .get(agent)
            .filter(|it| it.is_agent() && it.state != NodeState::Drained)
            .map(read)
    }

    pub fn token(&self, agent: &Name) -> Token {
        let shared = self
            .tokens
            .shared
            .clone()
            .filter(|_| self.row(agent, |it| it.in_settings) != Some(true));
        shared.unwrap_or_else(|| self.tokens.storage_token.for_agent(agent.as_str()))
    }

    pub fn at(&self, agent: &Name, address: &str) -> Agent {
        Agent(self.client.with_token(self.token(agent)).server(address))
    }

    /// For the open routes of a router, which shows the agents' certificate.
    pub fn without_token(&self, address: &str) -> Server {
        self.client.server(address)
    }

    pub fn all(&self) -> Vec<(Name, Agent)> {
        let layout = self.layout.read_recursive();
        let rows = layout.in_use().filter(|it| it.is_agent());
        rows.map(|it| (it.name.clone(), self.at(&it.name, &it.http))).collect()
    }

    pub fn address(&self, agent: &Name) -> Option<String> {
        self.row(agent, |it| it.http.clone())
    }

    /// The `host:port` on which the endpoint's Postgres listens.
    pub fn sql_address(&self, row: &EndpointRow) -> String {
        let agent_address = self.address(&row.agent).unwrap_or_default();
        let host = agent_address.rsplit_once(':').map_or(row.agent.as_str(), |(host, _)| host);
        format!("{host}:{}", row.port)
    }

    /// Notes whether the agent has just answered.
    pub fn note_answer(&self, agent: &Name, answer: Result<(), &ClientError>) {
        match answer {
            Ok(()) => drop(self.away.send_if_modified(|away| away.remove(agent).is_some())),
            Err(error) => self.away.send_modify(|away| {
                away.entry(agent.clone()).or_insert_with(|| {
                    tracing::info!("{agent} is away: {error}");
                    Instant::now()
                });
            }),
        }
    }

    /// An agent that is not known counts as gone for good.
    pub fn away_for(&self, agent: &Name) -> Option<Duration> {
        match self.address(agent) {
            Some(_) => self.away.borrow().get(agent).map(Instant::elapsed),
            None => Some(Duration::MAX),
        }
    }

    pub fn is_away(&self, agent: &Name) -> bool {
        self.away_for(agent).is_some()
    }

    pub fn last_survey(&self) -> Arc<Survey> {
        self.last_survey.lock().clone()
    }

    pub async fn survey(&self) -> Arc<Survey> {
        let ask = |(name, agent): (_, Agent)| async move {
            (name, agent.computes().timeout(STATUS_TIMEOUT).await)
        };
        let mut survey = BTreeMap::new();
        for (agent, answer) in join_all(self.all().into_iter().map(ask)).await {
            self.note_answer(&agent, answer.as_ref().map(drop));
            let by_key = |all: Vec<ComputeStatus>| all.into_iter().map(|it| (it.key.clone(), it));
            survey.extend(answer.map(|all| (agent, by_key(all).collect())));
        }
        let survey = Arc::new(Survey(survey));
        *self.last_survey.lock() = survey.clone();
        survey
    }

    pub async fn status(&self, row: &EndpointRow) -> ApiResult<Option<ComputeStatus>> {
        self.ask(&row.agent, |agent| agent.status(&row.key()).timeout(STATUS_TIMEOUT)).await
    }

    /// Makes a call that the agent answers at once.
    pub async fn ask<T: 'static>(
        &self,
        agent: &Name,
        call: impl FnOnce(Agent) -> Call<T>,
    ) -> ApiResult<T> {
        let address = self.address(agent).ok_or_else(|| {
            ApiError::unavailable(format!("agent \"{agent}\" is not among the controller's nodes"))
        })?;
        call(self.at(agent, &address)).await.map_err(|error| relay(agent, error))
    }

    /// Makes a call that can take long, and waits for as long as the agent answers surveys.
    pub async fn order<T: 'static>(
        &self,
        agent: &Name,
        call: impl FnOnce(Agent) -> Call<T>,
    ) -> ApiResult<T> {
        let mut away = self.away.subscribe();
        // Only a survey that ends after the order was given counts against the order.
        let lost = async {
            while away.changed().await.is_ok() {
                if away.borrow().get(agent).is_some_and(|since| since.elapsed() > ABSENCE_MAX) {
                    break;
                }
            }
        };
        tokio::select! {
            answer = self.ask(agent, |it| call(it).timeout(ORDER_TIMEOUT)) => answer,
            () = lost => Err(ApiError::unavailable(format!("{agent} does not answer"))),
        }
    }
}

/// An agent's verdict on a request is passed on. Its own failures, and its refusal of our token,
/// must not look like the controller's or the caller's.
fn relay(agent: &Name, error: ClientError) -> ApiError {
    const ITS_OWN: [StatusCode; 2] = [StatusCode::UNAUTHORIZED, StatusCode::INTERNAL_SERVER_ERROR];
    match error {
        ClientError::Api(error) if !ITS_OWN.contains(&error.status) => error,
        other => ApiError::unavailable(format!("{agent}: {other}")),
    }
}
