-- Every page server, safekeeper and agent has a row, whether it registers or is in the settings.
ALTER TABLE nodes RENAME COLUMN address TO node;
UPDATE nodes SET node = json_object('name', name, 'http', node, 'role', 'agent');

-- These go by id, because storage has a tenant or a branch before its row is made and after that is
-- removed. A tenant without a placement is on every page server.
CREATE TABLE placements (tenant TEXT PRIMARY KEY, placement TEXT NOT NULL) STRICT;
CREATE TABLE wal_homes (branch TEXT PRIMARY KEY, home TEXT NOT NULL) STRICT;
