-- What this database needs of its host, as rows of NAME=VALUE for Inventory::add.
select need from (
    with locales (provider, libc_names, icu_name, is_alike) as (
        select datlocprovider, array[datcollate, datctype], datlocale,
               datcollversion = pg_database_collation_actual_version(oid)
        from pg_database where datname = current_database()
        union all
        select collprovider, array[collcollate, collctype], colllocale,
               collversion = pg_collation_actual_version(oid)
        from pg_collation
        where oid in (select refobjid from pg_depend where refclassid = 'pg_collation'::regclass)
    ), settings (setting) as (
        select unnest(setconfig) from pg_db_role_setting
        -- Libraries are preloaded before any function runs.
        union select it from pg_proc, unnest(proconfig) as it where it ~ '^lc_'
    )
    select 'libc=' || unnest(libc_names) from locales
    union select case when is_alike then 'icu_alike=' else 'icu=' end || icu_name
          from locales where provider = 'i'
    -- The functions that initdb made are in every install.
    union select 'library=' || probin from pg_proc where oid >= 16384
    union select setting from settings where setting ~ '^(lc_|[a-z]+_preload_libraries=)'
) as needs (need) where need is not null
