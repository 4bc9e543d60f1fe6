-- Passwords are encrypted. The store does that to the marked ones as soon as it has opened, and
-- the step in "done" is there until no older backup has them in the clear.
ALTER TABLE passwords RENAME COLUMN password TO sealed;
UPDATE passwords SET sealed = 'clear:' || sealed;
INSERT INTO done SELECT 'backups in the clear' FROM passwords LIMIT 1;

-- A branch's own password for the superuser, which its data has only from some LSN on.
ALTER TABLE branches ADD COLUMN own_password TEXT;
ALTER TABLE endpoints ADD COLUMN password_seen TEXT;

ALTER TABLE tokens ADD COLUMN branches TEXT;
ALTER TABLE tokens ADD COLUMN read_only INTEGER NOT NULL DEFAULT 0;

-- What each branch has used. The row whose branch is '' has the tenant's deleted branches.
CREATE TABLE accounts (
    tenant TEXT NOT NULL REFERENCES tenants ON DELETE CASCADE,
    branch TEXT NOT NULL,
    account TEXT NOT NULL,
    PRIMARY KEY (tenant, branch)
) STRICT;

-- The status is null until the request has ended. Entries outlive their tenant, and its id keeps
-- them from a later tenant of the same name.
CREATE TABLE audit (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time INTEGER NOT NULL,
    token TEXT,
    tenant TEXT,
    tenant_id TEXT,
    method TEXT NOT NULL,
    path TEXT NOT NULL,
    status INTEGER
) STRICT;
CREATE INDEX audit_of_token ON audit (tenant, token);
