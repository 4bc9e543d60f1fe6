//! When a branch is suspended, and when the rest of it follows a server that has woken.

use crate::model::{BranchRow, EndpointRow, Survey};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Suspend,
    Wake,
}

/// `rows` are the branch's primaries and replicas. They are suspended together or not at all.
pub fn next_step(branch: &BranchRow, rows: &[&EndpointRow], survey: &Survey) -> Option<Step> {
    let mut running = rows.iter().filter(|row| row.should_run).peekable();
    let is_running = running.peek().is_some();
    if rows.iter().any(|row| row.is_suspended) {
        return (is_running || branch.suspend_after_seconds.is_none()).then_some(Step::Wake);
    }
    let seconds = branch.suspend_after_seconds.filter(|_| is_running)?;
    let is_idle = |row: &&EndpointRow| {
        // A primary that cannot reach storage could not stop cleanly.
        let ready = survey.compute_of(row).filter(|it| it.is_ready());
        ready.and_then(|it| it.report.as_ref()).is_some_and(|it| it.idle_seconds >= seconds)
    };
    running.all(is_idle).then_some(Step::Suspend)
}
