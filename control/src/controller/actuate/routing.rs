//! Giving the routers their routes, and taking a server out of them before it stops.

use std::collections::HashMap;
use std::time::Duration;

use flint_proto::agent_api::ComputeKey;
use flint_proto::router_api::LEASE;

use super::Fleet;
use crate::model::EndpointRow;
use crate::plan::routes::route;

/// How long a planned stop waits for pooled transactions. Other pooled clients are held meanwhile.
pub const DRAIN_WAIT: Duration = Duration::from_secs(10);

/// Makes the routes agree with the database and the last survey.
pub fn publish(fleet: &Fleet) -> anyhow::Result<()> {
    tokio::task::block_in_place(|| {
        // With the lock held throughout, older routes never replace newer ones.
        let mut sources = fleet.route_sources.lock();
        let survey = fleet.agents.last_survey();
        let (old, new) = sources.update(&*fleet.store.active()?, &survey);
        let address = |row: &EndpointRow| {
            (!sources.withdrawn.contains(&row.key())).then(|| fleet.agents.sql_address(row))
        };
        let mut routes: HashMap<_, _> =
            old.iter().flat_map(|it| &it.branches).map(|it| (it.id, None)).collect();
        for (branch, rows) in
            new.iter().filter(|it| !it.row.is_deleted()).flat_map(|it| it.by_branch())
        {
            routes.insert(
                branch.id,
                Some(route((branch, &rows), &survey, address, |it| fleet.agents.away_for(it))),
            );
        }
        fleet.routers.set(routes);
        Ok(())
    })
}

/// Returns when the routers that are alive go by the database as it is now.
pub async fn synchronize(fleet: &Fleet) -> anyhow::Result<()> {
    publish(fleet)?;
    fleet.routers.await_idle(&[], LEASE).await;
    Ok(())
}

/// While this exists, the endpoints get no new clients. Those that need one of them are held.
#[must_use]
pub struct Withdrawal<'a>(&'a Fleet, Vec<ComputeKey>);

pub fn withdraw<'a>(fleet: &'a Fleet, rows: &[&EndpointRow]) -> anyhow::Result<Withdrawal<'a>> {
    let withdrawal = Withdrawal(fleet, rows.iter().map(|row| row.key()).collect());
    fleet.route_sources.lock().withdrawn.extend(withdrawal.1.clone());
    publish(fleet).map(|()| withdrawal)
}

/// Returns whether the logins and pooled transactions on withdrawn endpoints have ended in time.
pub async fn drain(fleet: &Fleet, rows: &[&EndpointRow], patience: Duration) -> bool {
    let servers = Vec::from_iter(rows.iter().map(|row| fleet.agents.sql_address(row)));
    fleet.routers.await_idle(&servers, patience).await
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        for key in &self.1 {
            let withdrawn = &mut self.0.route_sources.lock().withdrawn;
            withdrawn.iter().position(|it| it == key).map(|index| withdrawn.swap_remove(index));
        }
        // A loop tries again, and reports a failure.
        publish(self.0).ok();
    }
}
