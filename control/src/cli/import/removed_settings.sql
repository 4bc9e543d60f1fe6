-- Of the settings that a role or a database can have, this is the only one that version 18 has lost since 14.
update pg_db_role_setting
set setconfig = array(select it from unnest(setconfig) as it where not it ^@ 'force_parallel_mode=')
where exists (select from unnest(setconfig) as it where it ^@ 'force_parallel_mode=')
returning 'force_parallel_mode no longer exists, and is not kept for ' || concat_ws(' in ',
    (select format('role "%s"', rolname) from pg_authid where oid = setrole),
    (select format('database "%s"', datname) from pg_database where oid = setdatabase))
