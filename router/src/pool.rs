//! A pooled client, which has a session only from the start of a transaction to its end.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::cancel::{Slot, Target};
use crate::dial::{Introduction, Link, Purpose};
use crate::fence::Fence;
use crate::peer::{Peer, consume};
use crate::relay::relay;
use crate::search::Search;
use crate::server::{Claim, Pooled, Server};
use crate::shared::Router;
use crate::sharing::Turn;
use crate::startup::VERSION_3_0;
use crate::statements::{ClientState, SessionState};
use crate::table::Branch;
use crate::wire::{self, Failure, HEADER_BYTES, Result, sqlstate};

const RESET: &[u8] = b"SET SESSION AUTHORIZATION DEFAULT; RESET ALL;";

/// The body of the client's startup packet.
type Profile = Arc<[u8]>;

/// The right to use one of a pool's sessions. The session is given back before this is dropped.
struct Permit(Claim);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.0.turns.add_permits(1);
    }
}

pub async fn serve(
    router: &Arc<Router>,
    branch: &Arc<Branch>,
    client: &mut Peer,
    (profile, who): (Profile, Introduction),
    slot: &Slot,
) -> Result<()> {
    let mut state = ClientState::new(router.memory.take(&branch.tenant, 0)?);
    let who = Introduction { purpose: Purpose::Pool, shown: None, ..who };
    while await_work(client).await? {
        let search = Search::new(router, branch, who.clone());
        let found = tokio::select! {
            biased;
            found = find(search, &profile, state.settings()) => found,
            () = slot.while_waiting.notified() => {
                Err(Failure::said(sqlstate::CANCELED, "canceling statement due to user request"))
            }
        };
        let (permit, mut session) = match found {
            Ok(found) => found,
            // No later statement would fare better.
            Err(failure)
                if failure.is(sqlstate::BAD_AUTHORIZATION) || failure.is(sqlstate::REJECTED) =>
            {
                return Err(failure);
            }
            Err(failure) => {
                branch.epochs.check_end()?;
                fail_batch(client, &failure).await?;
                continue;
            }
        };
        let server = &permit.0.0.clone();
        *slot.target.lock().await = Some(session.target.clone());
        let fence = Fence::new(&branch.epochs, &server.address, session.link.epoch);
        let is_leaving = || server.retired.is_cancelled();
        let is_clean = take_turn(client, &mut state, &mut session, &fence, &is_leaving).await?;
        if session.state.is_pinned {
            // The session is now the client's own, and leaves its place in the pool to another.
            let _stay = Claim::new(server).stay();
            drop(permit);
            loop {
                take_turn(client, &mut state, &mut session, &fence, &|| false).await?;
            }
        }
        *slot.target.lock().await = None;
        let has_stray_cancel = slot.has_stray.swap(false, SeqCst);
        if is_clean && !has_stray_cancel && session.link.peer.output.is_empty() {
            session.last_client = Arc::downgrade(&profile);
            server.give_back(session);
        }
    }
    Ok(())
}

/// Returns false if the client leaves.
async fn await_work(client: &mut Peer) -> Result<bool> {
    client.flush().await?;
    loop {
        match wire::header(&client.input)? {
            Some((b'X', _)) => return Ok(false),
            // A server would ignore these too. They can follow a copy that has failed.
            Some((b'H' | b'd' | b'c' | b'f', length)) => {
                skip(client, HEADER_BYTES + length).await?
            }
            Some(_) => return Ok(true),
            None => client.read().await?,
        }
    }
}

async fn skip(client: &mut Peer, mut bytes: usize) -> Result<()> {
    loop {
        let here = bytes.min(client.input.len());
        consume(&mut client.input, here);
        bytes -= here;
        if bytes == 0 {
            return Ok(());
        }
        client.read().await?;
    }
}

/// Answers as a server does whose first statement fails, so that the client can go on.
async fn fail_batch(client: &mut Peer, failure: &Failure) -> Result<()> {
    failure.put("ERROR", &mut client.output);
    client.flush().await?;
    loop {
        let Some((kind, length)) = wire::header(&client.input)? else {
            client.read().await?;
            continue;
        };
        skip(client, HEADER_BYTES + length).await?;
        if matches!(kind, b'S' | b'Q' | b'F') {
            wire::put(&mut client.output, b'Z', &[b"I"]);
            return Ok(());
        }
    }
}

/// Returns whether the session can serve another transaction.
async fn take_turn(
    client: &mut Peer,
    state: &mut ClientState,
    session: &mut Pooled,
    fence: &Fence<'_>,
    is_leaving: &(dyn Fn() -> bool + Sync),
) -> Result<bool> {
    let mut turn = Turn::new(state, &mut session.state, is_leaving);
    let Err(failure) = relay(client, &mut session.link.peer, &mut turn, fence).await else {
        return Ok(!turn.is_in_doubt);
    };
    // What the client sent last, such as a commit without waiting, still goes to the server.
    if fence.check().is_ok() {
        Box::pin(session.link.peer.close()).await;
    }
    Err(if turn.can_interrupt() { failure } else { Failure::Gone(failure.text().into()) })
}

/// Nothing of the client's has reached a server yet, so any failure here can be followed by
/// another attempt.
async fn find(
    mut search: Search<'_>,
    profile: &[u8],
    settings: &[u8],
) -> Result<(Permit, Box<Pooled>)> {
    loop {
        let claim = search.next().await?;
        let server = &claim.0.clone();
        let turn = async { Ok(server.turns.acquire().await.expect("it is never closed")) };
        let turn = match server.turns.try_acquire() {
            Ok(turn) => Some(turn),
            Err(_) => Box::pin(search.attempt(server, turn)).await?,
        };
        let Some(turn) = turn else { continue };
        turn.forget();
        let permit = Permit(claim);
        let idle = match server.take_idle(profile, settings) {
            Some(session) if search.is_fenced(server, &session.link) => continue,
            Some(session) if session.state.settings == settings => return Ok((permit, session)),
            idle => idle,
        };
        let prepare = Box::pin(async {
            let open = search.open(server, VERSION_3_0, profile);
            search.attempt(server, prepare(server, idle, open, profile, settings)).await
        });
        if let Some(session) = prepare.await? {
            return Ok((permit, session));
        }
    }
}

/// Opens a session unless there is an `idle` one, and gives it the client's settings.
async fn prepare(
    server: &Server,
    idle: Option<Box<Pooled>>,
    open: impl Future<Output = Result<Link>>,
    profile: &[u8],
    settings: &[u8],
) -> Result<Box<Pooled>> {
    let opened = async {
        let mut link = open.await?;
        let key = await_ready(&mut link.peer).await?;
        let target = Target { address: server.address.clone(), key }.into();
        let (state, last_client) = (SessionState::default(), Arc::downgrade(&Profile::from([])));
        Ok(Box::new(Pooled { link, state, target, profile: profile.into(), last_client }))
    };
    let mut session = match idle {
        Some(session) => session,
        None => opened.await.map_err(|failure: Failure| {
            if !failure.is(sqlstate::TOO_MANY_CONNECTIONS) {
                return failure;
            }
            // Other sessions have the server's room, so the client waits for one of ours.
            server.close_idle();
            Failure::said(sqlstate::CANNOT_CONNECT_NOW, failure.text())
        })?,
    };
    if session.state.settings != settings {
        wire::put(&mut session.link.peer.output, b'Q', &[RESET, settings, b"\0"]);
        await_ready(&mut session.link.peer).await.map_err(|failure| match failure {
            Failure::Said { text, .. } => Failure::said(
                sqlstate::REJECTED,
                format!("a session cannot be given this client's settings: {text}"),
            ),
            gone => gone,
        })?;
        session.state.settings = settings.into();
    }
    Ok(session)
}

/// Returns the session's cancel key, if the server has sent one.
async fn await_ready(server: &mut Peer) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    loop {
        match server.next().await? {
            (b'Z', _) => return Ok(key),
            (b'K', body) => key = wire::cancel_key(&body)?,
            (b'R', method) if method != [0; 4] => {
                return Err(Failure::said(
                    sqlstate::REJECTED,
                    "the server asks the pool for a password",
                ));
            }
            (b'E', body) => match Failure::from_server(&body) {
                failure if failure.is(sqlstate::ADMIN_SHUTDOWN) => {
                    return Err(Failure::Gone(failure.text().into()));
                }
                failure => return Err(failure),
            },
            _ => {}
        }
    }
}
