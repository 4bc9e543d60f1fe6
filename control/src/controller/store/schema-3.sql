-- Settings move from tenants and primaries to branches. Each has the LSN of its last change.
ALTER TABLE branches ADD COLUMN settings TEXT NOT NULL DEFAULT '{}';

UPDATE branches AS b SET settings = (
    SELECT json_group_object(key, json_object('value', value, 'lsn', '0/0', 'is_pending', json('false')))
    FROM json_each(coalesce(
        (SELECT settings FROM endpoints WHERE branch = b.id AND role = 'primary' ORDER BY should_run DESC, rowid DESC LIMIT 1),
        (SELECT settings FROM tenants WHERE name = b.tenant)
    ))
    WHERE key != 'recovery_min_apply_delay'
);

-- An endpoint keeps what is neither the branch's now nor a copy of the tenant's.
UPDATE endpoints AS e SET settings = (
    SELECT json_group_object(own.key, own.value) FROM json_each(e.settings) own
    WHERE (own.key, own.value) NOT IN (
        SELECT s.key, s.value ->> 'value' FROM branches b, json_each(b.settings) s WHERE b.id = e.branch
        UNION ALL
        SELECT s.key, s.value FROM tenants t, json_each(t.settings) s WHERE t.name = e.tenant
    )
);

ALTER TABLE tenants DROP COLUMN settings;
