-- What routers need: the random part of a branch's URLs, and which endpoint may be taking writes.
ALTER TABLE branches ADD COLUMN route_key TEXT NOT NULL DEFAULT '';
ALTER TABLE branches ADD COLUMN suspend_after_seconds INTEGER;
ALTER TABLE branches ADD COLUMN writer TEXT;
UPDATE branches AS b SET route_key = lower(hex(randomblob(12))), writer = (
    SELECT json_object('agent', agent, 'endpoint', name, 'fence', 0) FROM endpoints
    WHERE branch = b.id AND role = 'primary' AND should_run
);

ALTER TABLE endpoints ADD COLUMN is_suspended INTEGER NOT NULL DEFAULT 0;

-- The passwords of other roles than the superuser, if they were set through the API.
CREATE TABLE role_passwords (
    branch TEXT NOT NULL REFERENCES branches ON DELETE CASCADE,
    role TEXT NOT NULL,
    sealed TEXT NOT NULL,
    PRIMARY KEY (branch, role)
) STRICT;
