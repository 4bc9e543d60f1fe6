-- When a branch is deleted, in microseconds since 1970, and whether it may be.
ALTER TABLE branches ADD COLUMN expires_at INTEGER;
ALTER TABLE branches ADD COLUMN is_protected INTEGER NOT NULL DEFAULT 0;
CREATE INDEX expiring ON branches (expires_at) WHERE expires_at IS NOT NULL;
-- The stock primary that a branch follows, and the encrypted login to it. The login stays until the
-- branch's slot has been removed from that primary.
ALTER TABLE branches ADD COLUMN source TEXT;
CREATE TABLE source_logins (branch TEXT PRIMARY KEY, sealed TEXT NOT NULL) STRICT;

-- A deleted tenant keeps its rows under a name of its own, until it is purged. Its tokens are set
-- aside, so that they open nothing and their names are free.
ALTER TABLE tenants ADD COLUMN deletion TEXT;
CREATE TABLE deleted_tokens (
    name TEXT NOT NULL,
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    hash BLOB NOT NULL,
    branches TEXT,
    read_only INTEGER NOT NULL
) STRICT;

-- What restores have made of a branch.
ALTER TABLE branches ADD COLUMN line TEXT NOT NULL DEFAULT '';
ALTER TABLE branches ADD COLUMN restored TEXT;
ALTER TABLE branches ADD COLUMN replaced TEXT;
ALTER TABLE branches ADD COLUMN presence INTEGER NOT NULL DEFAULT 0;
UPDATE branches SET line = id;
CREATE INDEX bases ON branches (base);
CREATE INDEX hidden ON branches (presence) WHERE presence > 0;
ALTER TABLE endpoints ADD COLUMN stored_in TEXT REFERENCES branches;
ALTER TABLE endpoints ADD COLUMN url_branch TEXT;
CREATE INDEX stored_elsewhere ON endpoints (stored_in) WHERE stored_in IS NOT NULL;

-- The catalog has the password from this LSN on. It is null until a restored branch's primary has stored it.
ALTER TABLE role_passwords ADD COLUMN since TEXT DEFAULT 'FFFFFFFFFFFFFFFF';
