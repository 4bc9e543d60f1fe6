//! A member's health and metrics, as the HTTP server reports them.

use flint_service::Token;
use flint_service::http::Service;
use flint_service::metrics::Scrape;

use crate::member::Member;

impl Service for Member {
    fn storage_token(&self) -> &Token {
        &self.token
    }

    fn outage(&self) -> Option<String> {
        (!*self.in_touch.borrow())
            .then(|| "it is not in step with a leader that has a quorum".into())
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.flag("flint_safekeeper_leader", "Whether it leads a quorum", &[], self.leads());
        for (id, handle) in self.handles.all() {
            let now = *handle.position.borrow();
            let mut gauge =
                |name, help, value: u64| scrape.gauge(name, help, &[("branch", &id)], value as f64);
            gauge("flint_safekeeper_end_lsn", "The end of the branch's WAL", now.end.get());
            gauge("flint_safekeeper_epoch", "Rises with each start of a primary", now.epoch);
            gauge("flint_safekeeper_wal_bytes", "WAL on its disk", handle.bytes_on_disk());
        }
    }
}
