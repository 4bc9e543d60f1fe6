-- Each line of pg_hba.conf, with the databases and roles that it matches today. Null stands for any.
with recursive member_of (login, role) as (
    select rolname, oid from pg_authid where rolcanlogin
    union select login, roleid from member_of join pg_auth_members on member = role
), logins (login, role) as (
    select login, rolname from member_of join pg_authid on oid = role
)
select json_build_object(
    'number', line_number, 'kind', type, 'address', address, 'netmask', netmask, 'error', error,
    'method', auth_method,
    'needs_certificate', exists (select from unnest(options) as it where it ^@ 'clientcert='),
    'is_for_replication', 'replication' = any (database) is true,
    'is_expanded', exists (select from unnest(database) as it where it ~ '^(/|same(user|role|group)$)')
                   or exists (select from unnest(user_name) as it where it ~ '^[+/]'),
    'logins', array(
        select json_build_array(a_database, a_user)
        from unnest(database) as d, unnest(user_name) as u,
        lateral (select d in ('sameuser', 'samerole', 'samegroup')) as kind (depends_on_user),
        lateral (
            select null where u = 'all' and not depends_on_user
            union select u where u <> 'all' and u !~ '^[+/]'
            union select login::text from logins
                  where case when u ^@ '/' then login ~ substr(u, 2)
                             else u = '+' || role or u = 'all' and depends_on_user end
        ) as users (a_user),
        lateral (
            select null where d = 'all'
            union select d where d not in ('all', 'replication') and not depends_on_user and not d ^@ '/'
            union select datname::text from pg_database
                  where case when d ^@ '/' then datname ~ substr(d, 2)
                             when d = 'sameuser' then datname = a_user
                             else depends_on_user and (a_user, datname) in (table logins) end
        ) as databases (a_database)
        group by a_database, a_user order by a_database, a_user))
from pg_hba_file_rules order by line_number
