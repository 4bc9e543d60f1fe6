-- What this database has that a cutover would lose, each with the way to mend that.
select format('%s in database "%s" %s', what, current_database(), problem) from (
    select 'unlogged table ' || oid::regclass, 'has data; run ALTER TABLE ... SET LOGGED, or TRUNCATE it'
    from pg_class where relkind = 'r' and relpersistence = 'u' and pg_relation_size(oid) > 0
    union all
    -- One that belongs to an unlogged table starts again with that.
    select 'unlogged sequence ' || s.oid::regclass, 'would start again; run ALTER SEQUENCE ... SET LOGGED'
    from pg_class s
    where relkind = 'S' and relpersistence = 'u' and not exists (
        select from pg_depend join pg_class t on t.oid = refobjid
        where classid = 'pg_class'::regclass and refclassid = classid and objid = s.oid and t.relpersistence = 'u')
    union all
    select format('the setting %s of %s', setting, coalesce('role ' || nullif(setrole, 0)::regrole, 'all roles')),
           'would let sessions commit after the cutover; RESET it'
    from pg_db_role_setting, unnest(setconfig) as setting, pg_database d
    where datname = current_database() and setdatabase in (0, d.oid)
      and setting ~* '^synchronous_commit=(off|local|false|no|0)$'
    union all
    -- A worker would go on taking the publisher's changes, which then never reach Flint.
    select format('subscription "%s"', subname), 'is enabled; disable it, and enable it on Flint afterwards'
    from pg_subscription s join pg_database d on d.oid = s.subdbid
    where subenabled and datname = current_database()
    union all
    -- CREATE DATABASE does not log the range map of a BRIN index. A copied file has an older number
    -- than its database.
    select 'BRIN index ' || c.oid::regclass, 'was copied from a template, which WAL does not cover; REINDEX it'
    from pg_class c join pg_am a on a.oid = c.relam, pg_database d
    where amname = 'brin' and relkind = 'i' and datname = current_database() and c.relfilenode < d.oid
      and extract(epoch from (pg_stat_file(
              regexp_replace(pg_relation_filepath('pg_class'), '\d+$', 'PG_VERSION'))).modification) >= :copied_at
) as found (what, problem) limit 20
