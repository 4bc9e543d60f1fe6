-- What has happened. An event of a node has no tenant. Events outlive their branch and their endpoint.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    tenant TEXT REFERENCES tenants ON DELETE CASCADE,
    branch TEXT,
    endpoint TEXT,
    kind TEXT NOT NULL,
    message TEXT NOT NULL
) STRICT;
CREATE INDEX events_of_kind ON events (tenant, kind);
