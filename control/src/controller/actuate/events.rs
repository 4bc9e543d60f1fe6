//! Recording events. That waits for neither the disk nor the log, and fails nothing.

use chrono::{DateTime, Utc};
use flint_control::events::EventKind;

use super::Fleet;
use crate::model::Subject;

impl Fleet {
    /// `message` is a whole sentence with the cause. A read-only token for the subject's branch may
    /// read it, so it names no other branch or tenant, and does not quote Postgres's log.
    pub fn record_event<'a>(&self, about: impl Into<Subject<'a>>, kind: EventKind, message: &str) {
        self.record_event_at(Utc::now(), about.into(), kind, message);
    }

    /// Does the same for an event that is learnt of later, and perhaps more than once.
    pub fn record_event_at(
        &self,
        time: DateTime<Utc>,
        about: Subject,
        kind: EventKind,
        message: &str,
    ) {
        if let Err(error) = self.store.add_event(about, (kind, message), (time, Utc::now())) {
            tracing::error!("cannot record the event {message:?}: {error:#}");
        }
    }
}
