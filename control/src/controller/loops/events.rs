//! Recording the events that only the agents' answers show: crashes, and hosts that come and go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flint_control::events::EventKind;
use flint_control::point::time_of;
use flint_service::RepeatedErrorLog;

use crate::actuate::Fleet;
use crate::model::Subject;
use crate::plan::events;

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn forever(fleet: Arc<Fleet>) {
    let mut error_log = RepeatedErrorLog::new("look for crashes");
    let (mut crashes, mut answers) = (HashMap::new(), HashMap::new());
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(active) = error_log.note(fleet.store.active()) else { continue };
        let (survey, known) = (fleet.agents.last_survey(), std::mem::take(&mut crashes));
        for row in active.running() {
            let compute = survey.compute_of(row).filter(|it| it.spec.branch == row.stored_branch());
            let Some(crash) = compute.and_then(|it| it.crash.as_ref()) else { continue };
            if known.get(&row.key()) != Some(&crash.at) {
                let message = events::crash(&row.name, crash);
                fleet.record_event_at(time_of(crash.at), row.into(), EventKind::Crash, &message);
            }
            crashes.insert(row.key(), crash.at);
        }

        let before = std::mem::take(&mut answers);
        for (agent, _) in fleet.agents.all() {
            let (does, did) = (survey.has_answer_from(&agent), before.get(&agent).copied());
            if did == Some(!does) {
                let news = if does { "answers the controller again" } else { "stopped answering" };
                let message = format!("Agent {agent} {news}.");
                fleet.record_event(Subject::NODE, EventKind::Node, &message);
            }
            // Services start in any order, so an agent counts only from its first answer.
            answers.extend((does || did.is_some()).then_some((agent, does)));
        }
    }
}
