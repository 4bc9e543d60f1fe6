-- A replica cannot rebuild an index, so text must sort exactly as it does on the source.
select format('refusal=database "%s" sorts text by version %s of a collation, and Flint has version %s',
              current_database(), theirs, coalesce(ours, 'none'))
from (
    select datcollversion, pg_database_collation_actual_version(oid)
    from pg_database where datname = current_database()
    union
    select collversion, pg_collation_actual_version(oid) from pg_collation
    where oid in (select refobjid from pg_depend where refclassid = 'pg_collation'::regclass)
) as versions (theirs, ours) where theirs is not null and theirs is distinct from ours
union all
select format('notice=database "%s" has unlogged tables, whose rows are not followed', current_database())
where exists (select from pg_class where relpersistence = 'u')
