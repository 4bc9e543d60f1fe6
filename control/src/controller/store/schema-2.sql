-- When a stock tool last streamed the branch's WAL, in seconds since 1970.
ALTER TABLE branches ADD COLUMN stock_reader_seen INTEGER;

ALTER TABLE endpoints ADD COLUMN delayed_from TEXT;
ALTER TABLE endpoints ADD COLUMN port_is_reused INTEGER NOT NULL DEFAULT 0;

-- Every port that an endpoint has had, with its branch if that was always the same one's end.
CREATE TABLE used_ports (port INTEGER PRIMARY KEY, branch TEXT) STRICT;
INSERT OR IGNORE INTO used_ports SELECT port, iif(at IS NULL, branch, NULL) FROM endpoints;
