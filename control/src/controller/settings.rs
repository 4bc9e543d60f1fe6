//! A branch's Postgres settings: changing them, learning of `ALTER SYSTEM`, and taking both to its
//! replicas and readers.
//!
//! A change is recorded once one endpoint runs with it, the primary if there is one. The others
//! then get it one at a time, because it may restart them. With none running, an agent has
//! Postgres parse it.

use std::collections::HashSet;
use std::sync::Arc;

use flint_pg::Lsn;
use flint_proto::BranchId;
use flint_proto::agent_api::{ComputeKey, ComputeState, ComputeStatus, Role};
use flint_proto::settings::{SettingChanges, Settings};
use flint_service::ApiError;

use crate::agents::{Survey, compute_of};
use crate::store::{BranchRow, EndpointRow};
use crate::{Controller, endpoints, points};

pub const BYTES_MAX: usize = 64 << 10;

/// One that is not recorded yet.
pub struct Change {
    changes: SettingChanges,
    /// The branch's end when it was asked for.
    lsn: Lsn,
}

impl Change {
    /// `None` if there is nothing to change.
    pub async fn new(
        controller: &Controller,
        branch: &BranchRow,
        changes: SettingChanges,
    ) -> Result<Option<Change>, ApiError> {
        if changes.is_empty() {
            return Ok(None);
        }
        let change = Change { changes, lsn: points::end(controller, branch, None).await? };
        let mut draft = branch.clone();
        change.apply(&mut draft);
        // A setting that is removed keeps its name.
        let all =
            draft.settings.0.into_iter().map(|(name, it)| (name, it.value.unwrap_or_default()));
        check_size(&all.collect())?;
        Ok(Some(change))
    }

    pub fn apply(&self, branch: &mut BranchRow) {
        branch.settings.change(&self.changes, self.lsn);
    }

    pub fn record(&self, controller: &Controller, branch: BranchId) -> anyhow::Result<()> {
        controller.store.update_settings(branch, |mut settings| {
            settings.change(&self.changes, self.lsn);
            settings
        })
    }
}

pub fn in_lower_case(changes: SettingChanges) -> SettingChanges {
    changes.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect()
}

pub fn check_size(settings: &Settings) -> Result<(), ApiError> {
    match settings.iter().map(|(name, value)| name.len() + value.len()).sum() {
        ..=BYTES_MAX => Ok(()),
        _ => Err(ApiError::bad_request(format!("the settings may have {BYTES_MAX} bytes in all"))),
    }
}

/// Returns when every running endpoint of the branch has them.
pub async fn set(
    controller: &Controller,
    branch: &BranchRow,
    changes: SettingChanges,
) -> Result<(), ApiError> {
    let Some(change) = Change::new(controller, branch, in_lower_case(changes)).await? else {
        return Ok(());
    };
    let running = controller.store.endpoints_on(branch.id)?.into_iter().filter(|it| it.should_run);
    match running.min_by_key(|it| (it.role != Role::Primary, controller.agents.is_away(&it.agent)))
    {
        Some(first) => endpoints::try_change(controller, &first.key(), &change).await?,
        None => {
            let mut draft = branch.clone();
            change.apply(&mut draft);
            let agent = endpoints::place(controller, branch.id, None)?;
            controller.agents.check_settings(&agent, &draft.settings.values()).await?;
            change.record(controller, branch.id)?;
        }
    }
    spread(controller, branch.id).await
}

/// Records what a compute knows of `ALTER SYSTEM`. A reader may be reading another branch.
pub fn learn(controller: &Controller, compute: &ComputeStatus) -> anyhow::Result<()> {
    if compute.spec.role == Role::Reader || compute.altered.0.is_empty() {
        return Ok(());
    }
    controller.store.update_settings(compute.spec.branch, |known| known.merged(&compute.altered))
}

/// The branch with every `ALTER SYSTEM` so far, if its primary's agent answers.
pub async fn current(controller: &Controller, branch: BranchRow) -> Result<BranchRow, ApiError> {
    let Controller { agents, store, .. } = controller;
    for row in store.endpoints_on(branch.id)? {
        if row.role == Role::Primary
            && row.should_run
            && !agents.is_away(&row.agent)
            && let Ok(Some(compute)) = agents.status(&row.agent, &row.key()).await
        {
            learn(controller, &compute)?;
        }
    }
    Ok(store.branch_by_id(branch.id)?.unwrap_or(branch))
}

/// Whether it is for [`spread`] to give the compute the branch's settings.
pub fn awaits_its_turn(row: &EndpointRow, compute: &ComputeStatus) -> bool {
    row.should_run
        && row.role != Role::Primary
        && (compute.state, compute.spec.role) == (ComputeState::Running, row.role)
        && compute.spec.branch_settings != row.branch.settings
}

/// Gives each running replica and reader the branch's settings in turn.
pub async fn spread(controller: &Controller, branch: BranchId) -> Result<(), ApiError> {
    let _claim = controller.spreading_settings.claim(&branch).await?;
    spread_claimed(controller, branch, |_| true).await
}

/// Does so for every branch that needs it, each in a task of its own.
pub fn spread_in_background(controller: &Arc<Controller>, rows: &[EndpointRow], survey: &Survey) {
    let waiting = rows
        .iter()
        .filter(|row| compute_of(survey, row).is_some_and(|compute| awaits_its_turn(row, compute)));
    for branch in waiting.map(|row| row.branch.id).collect::<HashSet<_>>() {
        let controller = controller.clone();
        tokio::spawn(async move {
            if let Some(_claim) = controller.spreading_settings.try_claim(&branch) {
                // An endpoint that fails is logged with its back-off.
                spread_claimed(&controller, branch, |key| controller.retries.is_due(key))
                    .await
                    .ok();
            }
        });
    }
}

async fn spread_claimed(
    controller: &Controller,
    branch: BranchId,
    is_due: impl Fn(&ComputeKey) -> bool,
) -> Result<(), ApiError> {
    let Controller { agents, store, retries, .. } = controller;
    let mut rows = store.endpoints_on(branch)?;
    rows.retain(|row| row.should_run && row.role != Role::Primary && !agents.is_away(&row.agent));
    let held_up = |row: &EndpointRow, cause: &dyn std::fmt::Display| {
        ApiError::unavailable(format!(
            "the branch has the settings, and its other endpoints wait until \"{}\" runs with them: \
             {cause}",
            row.name
        ))
    };
    // The settings may be why one does not start, and would then stop one after the other.
    for key in rows.iter().map(EndpointRow::key) {
        let _claim = controller.changing_endpoint.claim(&key).await?;
        if let Some(row) = store.endpoint(&key)?.filter(|row| row.should_run)
            && (agents.status(&row.agent, &key).await?)
                .is_none_or(|compute| compute.state != ComputeState::Running)
        {
            let cause = retries.last_error(&key).unwrap_or_else(|| "it is not running".into());
            return Err(held_up(&row, &cause));
        }
    }
    for key in rows.iter().map(EndpointRow::key).filter(is_due) {
        let _claim = controller.changing_endpoint.claim(&key).await?;
        if let Some(row) = store.endpoint(&key)?
            && agents.status(&row.agent, &key).await?.is_some_and(|it| awaits_its_turn(&row, &it))
        {
            let outcome = endpoints::run(controller, &row).await.map(drop);
            retries.note(&key, &outcome);
            outcome.map_err(|error| held_up(&row, &error))?;
        }
    }
    Ok(())
}
