//! The agent's computes. Each has a task that owns it and takes its orders one at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use flint_proto::agent_api::{
    ComputeKey, ComputeSpec, ComputeState, ComputeStatus, Crash, StartOutcome, StartQuery,
    StopQuery,
};
use flint_service::{ApiError, ApiResult};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use crate::compute::Compute;
use crate::history::{self, History};
use crate::host::Host;
use crate::outage::{self, Evidence};
use crate::run::Run;
use crate::{altered, build, page_servers, report};

const ORDERS_WAITING_MAX: usize = 16;
/// A controller that was away for less than this still learns of a crash.
const CRASH_SHOWN_FOR: Duration = Duration::from_secs(3600);

type Reply<T> = oneshot::Sender<ApiResult<T>>;

/// An order is carried out even if the client that gave it goes away.
pub enum Order {
    Start(Box<ComputeSpec>, StartQuery, Reply<StartOutcome>),
    Promote(Box<ComputeSpec>, StartQuery, Reply<StartOutcome>),
    Stop(StopQuery, Reply<()>),
}

struct Handle {
    orders: mpsc::Sender<Order>,
    status: watch::Receiver<Option<ComputeStatus>>,
    crash: watch::Receiver<Option<Crash>>,
}

impl Handle {
    fn status(&self) -> Option<ComputeStatus> {
        let oldest = history::now() - CRASH_SHOWN_FOR.as_micros() as i64;
        let crash = self.crash.borrow().clone().filter(|it| it.at > oldest);
        Some(ComputeStatus { crash, ..self.status.borrow().clone()? })
    }
}

#[derive(Clone)]
pub struct Registry {
    pub host: Arc<Host>,
    pub page_servers: Arc<page_servers::Answers>,
    pub history: Arc<History>,
    /// Orders are sent, and a task retires, under this lock. So no order is lost.
    handles: Arc<Mutex<BTreeMap<ComputeKey, Handle>>>,
}

impl Registry {
    pub fn new(host: Arc<Host>, survivors: Vec<Run>) -> Registry {
        let (page_servers, history, handles) = Default::default();
        let registry = Registry { host, page_servers, history, handles };
        for run in survivors {
            if !run.fenced {
                tracing::info!("adopted {}, process {}", run.key, run.postmaster.pid());
            }
            let key = run.key.clone();
            registry.handles.lock().insert(key.clone(), registry.spawn(key, Some(run)));
        }
        registry
    }

    pub fn list(&self) -> Vec<ComputeStatus> {
        let installed = build::installed(self.host.postgres.dir());
        self.list_without_reports().into_iter().map(|it| self.completed(it, installed)).collect()
    }

    /// This reads no file.
    pub fn list_without_reports(&self) -> Vec<ComputeStatus> {
        self.handles.lock().values().filter_map(Handle::status).collect()
    }

    pub fn status(&self, key: &ComputeKey) -> Option<ComputeStatus> {
        let status = self.handles.lock().get(key)?.status();
        status.map(|status| self.completed(status, build::installed(self.host.postgres.dir())))
    }

    /// The status of a compute that is in the state `Running`.
    pub fn running(&self, key: &ComputeKey) -> Option<ComputeStatus> {
        self.status(key).filter(|status| status.state == ComputeState::Running)
    }

    pub async fn stop(&self, key: ComputeKey, how: StopQuery) -> ApiResult<()> {
        self.order(key.clone(), |reply| Order::Stop(how, reply)).await?;
        if how.forget {
            self.history.forget(&key);
        }
        Ok(())
    }

    /// Queues an order for the compute's task, and waits for its outcome.
    pub async fn order<T>(
        &self,
        key: ComputeKey,
        order: impl FnOnce(Reply<T>) -> Order,
    ) -> ApiResult<T> {
        let (reply, outcome) = oneshot::channel();
        (self.handles.lock().entry(key.clone()))
            .or_insert_with(|| self.spawn(key.clone(), None))
            .orders
            .try_send(order(reply))
            .map_err(|_| ApiError::unavailable(format!("too many requests wait for {key}")))?;
        outcome.await.map_err(|_| ApiError::unavailable("the agent is stopping"))?
    }

    fn spawn(&self, key: ComputeKey, run: Option<Run>) -> Handle {
        let mut compute = Compute::new(self.host.clone(), key.clone(), run);
        let (orders, mut inbox) = mpsc::channel(ORDERS_WAITING_MAX);
        let handle = Handle { orders, status: compute.watch(), crash: compute.watch_crashes() };
        let handles = self.handles.clone();
        tokio::spawn(async move {
            loop {
                let order = tokio::select! {
                    order = inbox.recv() => order,
                    () = compute.supervise() => None,
                };
                match order {
                    Some(Order::Start(spec, how, reply)) => {
                        drop(reply.send(compute.start(*spec, how).await))
                    }
                    Some(Order::Promote(spec, how, reply)) => {
                        drop(reply.send(compute.promote(*spec, how).await))
                    }
                    Some(Order::Stop(how, reply)) => drop(reply.send(compute.stop(how).await)),
                    None => return,
                }
                let mut handles = handles.lock();
                if compute.status().is_none() && inbox.is_empty() {
                    handles.remove(&key);
                    return;
                }
            }
        });
        handle
    }

    fn completed(&self, status: ComputeStatus, installed: Option<u32>) -> ComputeStatus {
        let mut status = self.with_report(status);
        status.is_outdated = status.pid.is_some() && build::is_outdated(status.build, installed);
        self.host.limiter.annotate(&mut status);
        status
    }

    fn with_report(&self, status: ComputeStatus) -> ComputeStatus {
        let Some(dir) = &status.dir.clone() else { return status };
        let (report, age) = report::read(dir).unzip();
        let page_servers = &self.page_servers.of(dir, &status.spec.storage);
        let noted = status.spec.branch_settings.news_in(&altered::read(dir));
        let status = ComputeStatus { report, altered: status.altered.merged(&noted), ..status };
        let start = status.started.map(|it| UNIX_EPOCH + Duration::from_micros(it.at as u64));
        let outage = outage::find(&Evidence {
            role: status.spec.role,
            health: status.report.as_ref().map(|report| &report.health),
            reads_at: status.reads_at(),
            silence: age.or_else(|| start?.elapsed().ok()).unwrap_or_default(),
            page_servers,
        });
        let outage = outage.filter(|_| status.state == ComputeState::Running);
        ComputeStatus { outage, ..status }
    }
}
