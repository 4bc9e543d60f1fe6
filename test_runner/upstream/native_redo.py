"""The page server's own redo against Postgres's, on the WAL that a stock standby has kept."""

import json
import shutil

from fixtures.paths import PATCHED_PG
from fixtures.postgres import Postgres
from formats.waldump import flint_waldump


class RedoComparison:
    """Replays a standby's WAL in both ways. Create it before the standby first starts."""

    def __init__(self, standby: Postgres) -> None:
        self.standby = standby
        self.base = standby.dir.with_name("redo-base")
        shutil.copytree(standby.dir, self.base)
        standby.configure(wal_keep_size="100GB")

    def run(self) -> dict[str, dict[str, int]]:
        """Fails if any byte differs. Gives the changes to pages, native and all, by kind."""
        start, last = map(self.standby.last_checkpoint, [self.base, self.standby.dir])
        options = ["--replay", self.base, "--into", self.base.with_name("redo-result")]
        done = flint_waldump(
            self.standby.dir / "pg_wal", start, last, *options, "--pg-dir", PATCHED_PG
        )
        assert done.returncode == 0, done.stderr
        return dict(json.loads(done.stdout))
