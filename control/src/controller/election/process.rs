//! A controller's process: the election, and beside it what each role serves.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use flint_objects::Objects;
use flint_service::{RepeatedErrorLog, Shutdown, http};
use futures_util::TryFutureExt;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::career::{self, ANSWER_WAIT, End};
use super::gate::Gate;
use super::host::{DATABASE_FILE, Host, standing_in};
use super::serving::Front;
use super::snapshots;
use super::standby::Peer;
use super::world::{Source, Standing};
use crate::api::Api;
use crate::lead;
use crate::model::ControllerRow;
use crate::store::{Keys, Store};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LAST_ENTRY_WAIT: Duration = Duration::from_secs(10);

pub struct Setup {
    pub row: ControllerRow,
    pub own: lead::Own,
    pub settings: lead::Settings,
    pub restore: bool,
    pub object_store: String,
    pub password_key_file: Option<PathBuf>,
    pub storage_token_file: PathBuf,
}

pub async fn run(setup: Setup, listener: TcpListener, shutdown: &Shutdown) -> Result<End> {
    let own = &setup.own;
    let standing = standing_in(&own.dir)?;
    let may_be_new = standing == Standing::Outsider && !own.dir.join(DATABASE_FILE).exists();
    let peer = Peer {
        own: setup.row.clone(),
        controllers: own.controllers.clone(),
        token_file: own.token_file.clone(),
        storage_token: own.storage_token.clone(),
        keys: Keys::load(setup.password_key_file.as_deref(), &setup.storage_token_file)?,
        identity: own.identity.clone(),
        view: Default::default(),
    };
    let host = Host {
        dir: own.dir.clone(),
        restore: setup.restore,
        objects: Objects::open(&setup.object_store, may_be_new)?,
        peer: Arc::new(peer),
        gate: Arc::new(Gate::new()),
        work: shutdown.child_token(),
        drained: Shutdown::new(),
        source: Default::default(),
        api: Default::default(),
        unsaved: Default::default(),
        replica: Default::default(),
        last_shape: Default::default(),
        has_cut: Default::default(),
        last_count: Default::default(),
        error_log: RepeatedErrorLog::new("read the controllers' log").into(),
    };
    flint_client::install_gate(host.gate.clone());

    let (end, finished) = (Cell::new(End::Stopped), Shutdown::new());
    let elect = async {
        probe(&host, standing).await?;
        end.set(career::run(&host, standing).await?);
        host.gate.state.send_modify(|it| it.has_ended = true);
        if end.get() == End::Deposed {
            host.unsaved.send_replace(None);
        }
        host.work.cancel();
        finished.cancel();
        Ok(())
    };
    let too_late = async {
        host.drained.cancelled().await;
        if host.source.borrow().is_some() {
            host.gate.news.notify_one();
            sleep(LAST_ENTRY_WAIT).await;
            tracing::warn!("stopping without a backup of the database's last changes");
        }
    };
    tokio::select! {
        outcome = async { tokio::try_join!(elect, serve(&host, setup, listener, &finished)) } => drop(outcome?),
        () = too_late => {}
    }
    let is_removed = host.peer.head().is_some_and(|it| it.member(&host.peer.own.name).is_none());
    Ok(if is_removed && host.api.get().is_some() { End::Removed } else { end.get() })
}

/// Refuses an object store that lacks what Flint needs. Only the store can tell a new Flint from one
/// that lost its disk, so this waits for it. A lone controller probes it when it is back.
async fn probe(host: &Host, standing: Standing) -> Result<()> {
    let (objects, name) = (host.objects.clone(), host.peer.own.name.clone());
    let is_alone = matches!(standing, Standing::Alone { .. });
    if is_alone
        && let Ok(Ok(_)) = timeout(ANSWER_WAIT, objects.list(flint_control::backups::FOLDER)).await
        && let Ok(verdict) = objects.probe(name.as_str()).await
    {
        return verdict;
    }
    let verdict = async move {
        let mut error_log = RepeatedErrorLog::new("read the controllers' log");
        loop {
            match objects.probe(name.as_str()).await {
                Ok(verdict) => break verdict,
                // The log's writer reports the outage.
                Err(_) if is_alone => {}
                Err(error) => error_log.failed(error),
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    if !is_alone {
        return verdict.await;
    }
    // To stop then would only take failover away as well.
    tokio::spawn(verdict.map_err(|error| tracing::error!("{error:#}")));
    Ok(())
}

async fn serve(
    host: &Host,
    setup: Setup,
    listener: TcpListener,
    finished: &Shutdown,
) -> Result<()> {
    let front = Arc::new(Front::new(host.peer.clone()));
    let server = async {
        let _at_the_end = host.drained.drop_guard_ref();
        http::serve(listener, Router::new(), front.clone(), host.work.clone()).await
    };
    let lead = async {
        let mut sources = host.source.subscribe();
        let source = tokio::select! {
            source = sources.wait_for(Option::is_some) => source?.expect("it waited for one"),
            _ = host.work.run_until_cancelled(host.peer.keep_joining()) => return Ok(()),
        };
        let api = open(host, setup, source).await?;
        host.api.get_or_init(|| api.clone());
        host.gate.news.notify_one();
        front.lead(api.clone(), host.gate.clone());
        snapshots::keep_saving(&host.objects, &api.fleet.store, &host.unsaved, finished).await;
        Ok(())
    };
    tokio::try_join!(server, lead).map(drop)
}

/// This takes seconds with a large database, so it runs apart from the heartbeats.
async fn open(host: &Host, setup: Setup, source: Source) -> Result<Arc<Api>> {
    let Setup { row, own, settings, password_key_file, storage_token_file, .. } = setup;
    let (objects, gate, work) = (host.objects.clone(), host.gate.clone(), host.work.clone());
    let (replica, earlier) = (host.replica.take(), host.last_shape.get());
    let is_alone = source == Source::OwnDisk || host.peer.head().is_some_and(|it| it.is_alone());
    let mut with_wal = None;
    if source == (Source::Restore { may_lack_changes: true }) {
        let mut error_log = RepeatedErrorLog::new("restore the database");
        while with_wal.is_none() {
            with_wal = error_log.note(objects.list("v1/wal").await);
            sleep(RETRY_PAUSE * u32::from(with_wal.is_none())).await;
        }
    }
    let open = move || {
        let database = own.dir.join(DATABASE_FILE);
        replica.map(|it| it.install(&database)).transpose().context("cannot keep the database")?;
        let keys = Keys::load(password_key_file.as_deref(), &storage_token_file)?;
        let is_restored = matches!(source, Source::Restore { .. });
        let store = if is_restored { Store::open_restored } else { Store::open }(&database, &keys)?;
        with_wal.map(|it| store.allow_for_lost_changes(&it)).transpose()?;
        if is_restored {
            store.adapt(&settings.agents())?;
        }
        if is_alone {
            store.forget_other_controllers(&row.name)?;
        }
        store.save_controller(&ControllerRow { leads: true, ..row })?;
        gate.changes.get_or_init(|| store.changes());
        lead::start(settings, own, store, objects, &work)
    };
    let api = tokio::task::spawn_blocking(open).await??;
    if let Some(earlier) = earlier.filter(|_| source != Source::Takeover) {
        tracing::info!("restored the database from the object store");
        let shape = lead::shape(&api);
        if shape.is_weaker_than(&earlier) {
            tracing::warn!("this Flint had {earlier}; its settings now give it {shape}");
        }
    }
    Ok(api)
}
