//! The page server's health and metrics, as the HTTP server reports them.

use std::sync::atomic::Ordering;

use flint_service::Token;
use flint_service::http::Service;
use flint_service::metrics::{self, Scrape};

use crate::server::Server;

impl Service for Server {
    fn storage_token(&self) -> &Token {
        &self.token
    }

    fn outage(&self) -> Option<String> {
        self.health.outage()
    }

    fn measure(&self, scrape: &mut Scrape) {
        let is_full = self.health.is_disk_full();
        scrape.flag("flint_pageserver_disk_full", "Whether its disk stops writes", &[], is_full);
        let bytes = self.store.disk_bytes() as f64;
        scrape.gauge("flint_pageserver_store_bytes", "Its tables on disk", &[], bytes);
        let applied = self.pages.records_applied.load(Ordering::Relaxed);
        scrape.counter("flint_pageserver_redo_records_total", "Applied to pages", &[], applied);
        let sent = self.pages.records_sent_to_postgres.load(Ordering::Relaxed);
        let help = "Those that a redo process applied";
        scrape.counter("flint_pageserver_redo_pool_records_total", help, &[], sent);
        for branch in self.branches.all() {
            let (status, history) = (branch.status(), branch.history());
            let labels: metrics::Labels = &[("branch", &branch.id)];
            for (name, help, lsn) in [
                ("flint_pageserver_ingested_lsn", "How far it has the WAL", status.ingested_lsn),
                ("flint_pageserver_uploaded_lsn", "How far its upload has", history.uploaded_lsn),
                ("flint_pageserver_history_lsn", "Where history begins", history.retention.from),
                ("flint_pageserver_collected_lsn", "How far it is removed", branch.collected()),
            ] {
                scrape.gauge(name, help, labels, lsn.get() as f64);
            }
            let help = "Whether bad WAL has stopped it";
            scrape.flag("flint_pageserver_halted", help, labels, status.halted.is_some());
        }
    }
}
