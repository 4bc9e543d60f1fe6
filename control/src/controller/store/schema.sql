CREATE TABLE tenants (
    name TEXT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    settings TEXT NOT NULL,
    policy TEXT NOT NULL
) STRICT;

-- Branches of which storage may have something, and should have nothing. A child is before its parent.
CREATE TABLE discarded (
    branch TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    is_root INTEGER NOT NULL
) STRICT;

-- A page server that was away may come back with one of these.
CREATE TABLE purged (branch TEXT PRIMARY KEY, tenant TEXT NOT NULL) STRICT;

CREATE TABLE branches (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    parent TEXT,
    base TEXT,
    asked_at TEXT,
    stage INTEGER NOT NULL,
    origin TEXT NOT NULL,
    start TEXT NOT NULL,
    replicas TEXT,
    epoch INTEGER NOT NULL DEFAULT 0,
    UNIQUE (tenant, name),
    FOREIGN KEY (tenant, parent) REFERENCES branches (tenant, name)
) STRICT;
CREATE INDEX children ON branches (tenant, parent);
CREATE INDEX awake ON branches (stage);
CREATE INDEX with_replicas ON branches (tenant) WHERE replicas IS NOT NULL;

-- The superuser's, from each LSN on.
CREATE TABLE passwords (
    branch TEXT NOT NULL REFERENCES branches ON DELETE CASCADE,
    since TEXT NOT NULL,
    password TEXT NOT NULL,
    PRIMARY KEY (branch, since)
) STRICT;

CREATE TABLE endpoints (
    tenant TEXT NOT NULL REFERENCES tenants,
    name TEXT NOT NULL,
    branch TEXT NOT NULL REFERENCES branches,
    role TEXT NOT NULL,
    agent TEXT NOT NULL,
    port INTEGER NOT NULL,
    settings TEXT NOT NULL,
    should_run INTEGER NOT NULL,
    stop_cause TEXT,
    at TEXT,
    managed INTEGER NOT NULL,
    PRIMARY KEY (tenant, name),
    UNIQUE (port, agent)
) STRICT;
CREATE UNIQUE INDEX one_primary ON endpoints (branch) WHERE role = 'primary' AND should_run;

-- The agents that are not in the controller's settings.
CREATE TABLE nodes (name TEXT PRIMARY KEY, address TEXT NOT NULL) STRICT;

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    tenant TEXT REFERENCES tenants ON DELETE CASCADE,
    hash BLOB NOT NULL UNIQUE
) STRICT;

-- What is done only once.
CREATE TABLE done (deed TEXT PRIMARY KEY) STRICT;
