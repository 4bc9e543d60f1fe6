-- The leader and its standbys. One counts as a standby once an entry of the log names it.
CREATE TABLE controllers (
    name TEXT PRIMARY KEY,
    address TEXT NOT NULL,
    zone TEXT NOT NULL,
    leads INTEGER NOT NULL
) STRICT;
