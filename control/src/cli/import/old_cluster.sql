-- What the new cluster has to match: the bootstrap superuser, the encoding, and whether there is a database "postgres".
select unnest(array[
    (select rolname from pg_authid where oid = 10)::text,
    pg_encoding_to_char(encoding)::text,
    exists (select from pg_database where datname = 'postgres')::text])
from pg_database where datname = 'template1'
