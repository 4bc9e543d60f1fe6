//! An executor with a clock of its own, on which openraft does the same on every run.
//!
//! Tasks that are ready run in the order of their creation, however they were woken, and time passes
//! only while none is ready. Each task belongs to a process, which can be frozen or killed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, Map, Select, select};
use openraft::AsyncRuntime;
use openraft::impls::TokioRuntime as Tokio;
use tokio::sync::oneshot;

/// A member's id, or 0 for the clients and the test itself.
pub type Process = u64;

#[derive(Default)]
struct Executor {
    now: Duration,
    /// The task that is being polled, and its process.
    current: (u64, Process),
    last_task: u64,
    tasks: BTreeMap<u64, (Process, BoxFuture<'static, ()>)>,
    ready: BTreeSet<u64>,
    timers: BTreeSet<(Duration, u64)>,
    /// The frozen processes, each with its tasks that have been woken meanwhile.
    frozen: BTreeMap<Process, BTreeSet<u64>>,
}

thread_local!(static EXECUTOR: RefCell<Executor> = RefCell::default());

fn with<T>(work: impl FnOnce(&mut Executor) -> T) -> T {
    EXECUTOR.with_borrow_mut(work)
}

struct TaskWaker(u64);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        // After a panic, tasks wake each other while the executor is dropped.
        EXECUTOR.try_with(|all| all.borrow_mut().ready.insert(self.0)).ok();
    }
}

pub fn spawn_in<T: Send + 'static>(
    process: Process,
    future: impl Future<Output = T> + Send + 'static,
) -> oneshot::Receiver<T> {
    let (result, handle) = oneshot::channel();
    let task = future.map(|value| drop(result.send(value))).boxed();
    with(|all| {
        all.last_task += 1;
        all.tasks.insert(all.last_task, (process, task));
        all.ready.insert(all.last_task);
    });
    handle
}

pub fn kill(process: Process) {
    // The tasks are dropped outside the executor, because that wakes others.
    drop(with(|all| Vec::from_iter(all.tasks.extract_if(.., |_, task| task.0 == process))));
    thaw(process);
}

pub fn freeze(process: Process) {
    with(|all| {
        all.frozen.entry(process).or_default();
    });
}

pub fn thaw(process: Process) {
    with(|all| all.ready.extend(all.frozen.remove(&process).unwrap_or_default()));
}

/// Runs `main` as task 0, and then drops all the others.
pub fn run<T>(main: impl Future<Output = T>) -> T {
    with(|all| *all = Executor { now: Duration::from_secs(1000), ..Executor::default() });
    let (mut main, mut batch) = (pin!(main), BTreeSet::from([0]));
    loop {
        for id in batch {
            let waker = Waker::from(Arc::new(TaskWaker(id)));
            let context = &mut Context::from_waker(&waker);
            if id == 0 {
                with(|all| all.current = (0, 0));
                if let Poll::Ready(value) = main.as_mut().poll(context) {
                    drop(with(|all| std::mem::take(&mut all.tasks)));
                    return value;
                }
            } else if let Some((process, mut task)) = with(|all| all.take(id))
                && task.as_mut().poll(context).is_pending()
            {
                with(|all| all.tasks.insert(id, (process, task)));
            }
        }
        batch = with(|all| {
            if all.ready.is_empty() {
                let (due, id) = all.timers.pop_first().expect("some task waits for a time");
                all.now = due;
                all.ready.insert(id);
            }
            std::mem::take(&mut all.ready)
        });
    }
}

impl Executor {
    fn take(&mut self, id: u64) -> Option<(Process, BoxFuture<'static, ()>)> {
        self.current = (id, self.tasks.get(&id)?.0);
        if let Some(woken) = self.frozen.get_mut(&self.current.1) {
            woken.insert(id);
            return None;
        }
        self.tasks.remove(&id)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl openraft::Instant for Instant {
    fn now() -> Instant {
        Instant(with(|all| all.now))
    }

    fn checked_add(&self, time: Duration) -> Option<Instant> {
        self.0.checked_add(time).map(Instant)
    }

    fn checked_sub(&self, time: Duration) -> Option<Instant> {
        self.0.checked_sub(time).map(Instant)
    }
}

impl Add<Duration> for Instant {
    type Output = Instant;
    fn add(self, time: Duration) -> Instant {
        Instant(self.0 + time)
    }
}

impl Sub<Duration> for Instant {
    type Output = Instant;
    fn sub(self, time: Duration) -> Instant {
        Instant(self.0 - time)
    }
}

impl Sub for Instant {
    type Output = Duration;
    fn sub(self, earlier: Instant) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, time: Duration) {
        self.0 += time;
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, time: Duration) {
        self.0 -= time;
    }
}

pub struct Sleep(Duration);

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context) -> Poll<()> {
        with(|all| {
            if all.now >= self.0 {
                return Poll::Ready(());
            }
            all.timers.insert((self.0, all.current.0));
            Poll::Pending
        })
    }
}

#[derive(Debug)]
pub struct Simulated;

type Race<R, T> = Either<(R, Sleep), ((), Pin<Box<T>>)>;

impl AsyncRuntime for Simulated {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: Send + 'static> = oneshot::Receiver<T>;
    type Sleep = Sleep;
    type Instant = Instant;
    type TimeoutError = &'static str;
    type Timeout<R, T: Future<Output = R> + Send> =
        Map<Select<Pin<Box<T>>, Sleep>, fn(Race<R, T>) -> Result<R, &'static str>>;
    /// openraft draws only its election timeout, for which our settings leave a single value.
    type ThreadLocalRng = <Tokio as AsyncRuntime>::ThreadLocalRng;
    type Mpsc = <Tokio as AsyncRuntime>::Mpsc;
    type Watch = <Tokio as AsyncRuntime>::Watch;
    type Oneshot = <Tokio as AsyncRuntime>::Oneshot;
    type Mutex<T: Send + 'static> = <Tokio as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future<Output: Send + 'static> + Send + 'static>(
        future: T,
    ) -> Self::JoinHandle<T::Output> {
        spawn_in(with(|all| all.current.1), future)
    }

    fn sleep(time: Duration) -> Sleep {
        Sleep(with(|all| all.now.saturating_add(time)))
    }

    fn sleep_until(end: Instant) -> Sleep {
        Sleep(end.0)
    }

    fn timeout<R, F: Future<Output = R> + Send>(time: Duration, future: F) -> Self::Timeout<R, F> {
        Self::timeout_at(Instant(Self::sleep(time).0), future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(end: Instant, future: F) -> Self::Timeout<R, F> {
        select(Box::pin(future), Sleep(end.0)).map(|race| match race {
            Either::Left((value, _)) => Ok(value),
            Either::Right(_) => Err("the time is up"),
        })
    }

    fn is_panic(_: &Self::JoinError) -> bool {
        false
    }

    fn thread_rng() -> Self::ThreadLocalRng {
        Tokio::thread_rng()
    }

    fn new(_: usize) -> Simulated {
        Simulated
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        run(future)
    }
}
