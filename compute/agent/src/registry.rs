//! The agent's computes. Each has a task that owns it and takes its orders one at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use flint_proto::agent_api::{ComputeKey, ComputeSpec, ComputeStatus, StopQuery};
use flint_service::ApiError;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};

use crate::compute::Compute;
use crate::launch::Host;
use crate::run::Run;

const ORDERS_WAITING_MAX: usize = 16;

type Reply<T> = oneshot::Sender<Result<T, ApiError>>;

/// An order is carried out even if the client that gave it goes away.
enum Order {
    Start(Box<ComputeSpec>, Option<u64>, Reply<ComputeStatus>),
    Promote(Box<ComputeSpec>, Option<u64>, Reply<ComputeStatus>),
    Stop(StopQuery, Reply<()>),
}

struct Handle {
    orders: mpsc::Sender<Order>,
    status: watch::Receiver<Option<ComputeStatus>>,
}

#[derive(Clone)]
pub struct Registry {
    pub host: Arc<Host>,
    /// Orders are sent, and a task retires, under this lock. So no order is lost.
    handles: Arc<Mutex<BTreeMap<ComputeKey, Handle>>>,
}

impl Registry {
    pub fn new(host: Arc<Host>, survivors: Vec<Run>) -> Registry {
        let registry = Registry { host, handles: Arc::default() };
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
        let status = |handle: &Handle| handle.status.borrow().clone();
        let all: Vec<_> = self.handles.lock().values().filter_map(status).collect();
        all.into_iter().map(with_report).collect()
    }

    pub fn status(&self, key: &ComputeKey) -> Option<ComputeStatus> {
        let status = self.handles.lock().get(key)?.status.borrow().clone();
        status.map(with_report)
    }

    pub async fn start(
        &self,
        key: ComputeKey,
        spec: ComputeSpec,
        epoch: Option<u64>,
    ) -> Result<ComputeStatus, ApiError> {
        self.order(key, |reply| Order::Start(Box::new(spec), epoch, reply)).await
    }

    pub async fn promote(
        &self,
        key: ComputeKey,
        spec: ComputeSpec,
        epoch: Option<u64>,
    ) -> Result<ComputeStatus, ApiError> {
        self.order(key, |reply| Order::Promote(Box::new(spec), epoch, reply)).await
    }

    pub async fn stop(&self, key: ComputeKey, how: StopQuery) -> Result<(), ApiError> {
        self.order(key, |reply| Order::Stop(how, reply)).await
    }

    async fn order<T>(
        &self,
        key: ComputeKey,
        order: impl FnOnce(Reply<T>) -> Order,
    ) -> Result<T, ApiError> {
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
        let handle = Handle { orders, status: compute.watch() };
        let handles = self.handles.clone();
        tokio::spawn(async move {
            loop {
                let order = tokio::select! {
                    order = inbox.recv() => order,
                    () = compute.supervise() => None,
                };
                match order {
                    Some(Order::Start(spec, epoch, reply)) => {
                        drop(reply.send(compute.start(*spec, epoch).await))
                    }
                    Some(Order::Promote(spec, epoch, reply)) => {
                        drop(reply.send(compute.promote(*spec, epoch).await))
                    }
                    Some(Order::Stop(how, reply)) => {
                        drop(reply.send(compute.stop(how).await));
                    }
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
}

fn with_report(status: ComputeStatus) -> ComputeStatus {
    let report = status.dir.as_deref().and_then(crate::report::read);
    ComputeStatus { report: report.map(|(report, _)| report), ..status }
}
