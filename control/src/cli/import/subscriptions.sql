-- A notice for each subscription that the import disables.
select format(
    E'subscription "%s" in database "%s" is disabled, because the source may still use its slot.\n'
     '  To take over, run ALTER SUBSCRIPTION %3$I ENABLE; the source''s must have stayed disabled\n'
     '  since before the import. To drop it and leave the slot, first SET (slot_name = NONE).',
    subname, datname, subname)
from pg_subscription join pg_database on pg_database.oid = subdbid
where subenabled order by datname, subname
