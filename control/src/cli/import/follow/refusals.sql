-- Why this server cannot be followed. Flint can change nothing in a tenant that follows.
select 'it is a standby; give the URL of its primary' where pg_is_in_recovery()
union all
select 'it has no superuser "postgres" that may log in, as Flint''s URLs need; make one, with no password if you like'
where not exists (select from pg_roles where rolname = 'postgres' and rolsuper and rolcanlogin)
union all
select 'it has no database "postgres", as Flint''s URLs need; make one'
where not exists (select from pg_database where datname = 'postgres' and datallowconn)
union all
select format('an extension''s own WAL resource manager, "%s", is not supported on Flint', rm_name)
from pg_get_wal_resource_managers() where not rm_builtin
union all
select 'its WAL segments are not of 16 MB; import it without --follow'
where current_setting('wal_segment_size') != '16MB'
union all
select 'its synchronous_standby_names has "*", so Flint would stand in for its real standbys; name them there'
where current_setting('synchronous_standby_names') ~ '\*'
