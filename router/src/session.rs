//! A client from its startup packet on: its login, and then its own session or its turns in a pool.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::cancel::Target;
use crate::dial::{Introduction, Link, Purpose};
use crate::fence::Fence;
use crate::login::{Login, PROOF};
use crate::peer::Peer;
use crate::pool;
use crate::relay::{Verbatim, relay};
use crate::search::Search;
use crate::server::Claim;
use crate::shared::Router;
use crate::startup::Startup;
use crate::table::Branch;
use crate::wire::{self, Failure, Result, sqlstate};

/// A pooled login keeps others waiting, so it gets less than Postgres's `authentication_timeout`.
const POOLED_LOGIN_WAIT: Duration = Duration::from_secs(10);
const LOGIN_WAIT: Duration = Duration::from_secs(600);

pub async fn serve(
    router: &Arc<Router>,
    branch: &Arc<Branch>,
    client: &mut Peer,
    (mut startup, who): (Startup, Introduction),
) -> Result<()> {
    let is_pooled = who.purpose == Purpose::Trial;
    let branch = &mut branch.clone();
    // The box is freed after the login, so an idle client does not keep the room for it.
    let (claim, mut link, Login { cancel_key: key, proof, .. }) = loop {
        let search = Search::new(router, branch, who.clone());
        if let Some(done) = Box::pin(log_in(search, branch, client, &startup, is_pooled)).await? {
            break done;
        }
        let heir = router.table.lock().find(&branch.state.borrow().route.key);
        match heir {
            Some(heir) => *branch = heir,
            None => return branch.epochs.check_end(),
        }
    };
    if is_pooled {
        drop((claim, link));
        startup.add(PROOF, &proof);
        let entry = router.cancels.add(key, None);
        return pool::serve(router, branch, client, (startup.body().into(), who), &entry.slot)
            .await;
    }
    let stay = claim.stay();
    let address = &stay.0.address;
    let target = Target { address: address.clone(), key: key.clone() };
    let _entry = router.cancels.add(key, Some(target.into()));
    let fence = Fence::new(&branch.epochs, address, link.epoch);
    let end = relay(client, &mut link.peer, &mut Verbatim, &fence).await;
    // What the client sent last, such as a commit without waiting, still goes to the server.
    if fence.check().is_ok() {
        Box::pin(link.peer.close()).await;
    }
    // We do not follow the messages, so an error of ours could land inside one.
    end.map_err(|failure| Failure::Gone(failure.text().into()))
}

/// A pooled client also logs in to a server, so its password, its host rules and its settings are
/// checked exactly as without a pool. Returns `None` if the branch is restored or deleted while the
/// client waits.
async fn log_in(
    mut search: Search<'_>,
    branch: &Branch,
    client: &mut Peer,
    startup: &Startup,
    is_pooled: bool,
) -> Result<Option<(Claim, Link, Login)>> {
    let body = startup.body();
    loop {
        let claim = match search.next().await {
            Err(_) if branch.epochs.check_end().is_err() => return Ok(None),
            claim => claim?,
        };
        let server = claim.0.clone();
        let open = search.open(&server, startup.version, &body);
        let begin = async {
            let permit = if is_pooled { server.logins.acquire().await.ok() } else { None };
            Ok((permit, open.await?))
        };
        let Some((_permit, mut link)) = search.attempt(&server, begin).await? else { continue };

        let fence = Fence::new(&branch.epochs, &server.address, link.epoch);
        let mut login = Login { is_trial: is_pooled, ..Login::default() };
        let wait = if is_pooled { POOLED_LOGIN_WAIT } else { LOGIN_WAIT };
        let late = |_| Failure::said(sqlstate::CANCELED, format!("the login took over {wait:?}"));
        timeout(wait, relay(client, &mut link.peer, &mut login, &fence)).await.map_err(late)??;
        if is_pooled {
            wire::put(&mut link.peer.output, b'X', &[]);
            link.peer.close().await;
        }
        return Ok(Some((claim, link, login)));
    }
}
