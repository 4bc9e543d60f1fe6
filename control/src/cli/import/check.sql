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
    from (select distinct probin from pg_proc where probin is not null) as libraries
    where not exists (
        select from pg_config,
            string_to_table(current_setting('dynamic_library_path'), ':') as folder,
            regexp_replace(probin, '^(\$libdir/|(?!/))', replace(folder, '$libdir', setting) || '/') as path,
            unnest(array[path, path || '.so']) as file
        where name = 'PKGLIBDIR' and (pg_stat_file(file, true)).size is not null);
    if found is not null then
        raise 'it needs the library "%", which is missing on this machine', found
            using hint = 'Install its package, or name its folder in FLINT_DYNAMIC_LIBRARY_PATH.';
    end if;
    for found in
        select distinct refobjid::regcollation from pg_depend
        where refclassid = 'pg_collation'::regclass
    loop
        execute format('select ''a'' < ''b'' collate %s', found);
    end loop;
end $check$;
