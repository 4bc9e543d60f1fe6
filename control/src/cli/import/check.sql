-- An empty line after a semicolon would end the statement in single-user mode.
do $check$
declare
    found text;
begin
    select min(rm_name) into found from pg_get_wal_resource_managers() where not rm_builtin;
    if found is not null then
        raise 'an extension''s own WAL resource manager, "%", is not supported on Flint', found;
    end if;
    select min(probin) into found
    from pg_proc, pg_config,
         regexp_replace(probin, '^(\$libdir/|(?!/))', setting || '/') as path
    where probin is not null and name = 'PKGLIBDIR'
      and (pg_stat_file(path || '.so', true)).size is null
      and (pg_stat_file(path, true)).size is null;
    if found is not null then
        raise 'it needs the library "%", which is missing from Flint''s Postgres', found;
    end if;
    for found in
        select distinct refobjid::regcollation from pg_depend
        where refclassid = 'pg_collation'::regclass
    loop
        execute format('select ''a'' < ''b'' collate %s', found);
    end loop;
end $check$;
