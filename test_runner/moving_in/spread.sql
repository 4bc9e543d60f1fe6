-- Objects of many kinds, as a service would have them. This runs on PostgreSQL 14 to 17.
create extension hstore; create extension pg_trgm; create extension citext; create extension btree_gist;
create extension pg_stat_statements; create extension ltree;
create schema sales authorization app;
create type sales.state as enum ('new', 'paid');
alter type sales.state add value 'held' before 'paid';
create type sales.money as (amount numeric(12, 2), currency char(3));
create type sales.span as range (subtype = float8);
create domain sales.mail as citext check (value like '%@%');
create table sales.customers (
    id bigint generated always as identity primary key, mail sales.mail unique not null, name text collate "POSIX",
    tags text[], facts jsonb, extra hstore, path ltree, gone int, letters int generated always as (length(name)) stored);
alter table sales.customers drop column gone;
insert into sales.customers (mail, name, tags, facts, extra, path)
select k || '@example.com', 'Zoë ' || md5(k::text), array['t' || k % 7], jsonb_build_object('k', k), hstore('k', k::text),
       ('top.n' || k % 9)::ltree
from generate_series(1, 3000) k;
alter table sales.customers add column level int not null default 3;
create index on sales.customers using gin (name gin_trgm_ops) tablespace outside;
create index on sales.customers using gin (facts);
create index on sales.customers using gist (path);
create index on sales.customers using spgist (name);
create index on sales.customers using hash (letters);
create index on sales.customers (lower(name)) include (level) where level > 1;
create statistics sales.related on letters, level from sales.customers;

create table sales.orders (
    id serial, customer bigint references sales.customers, day date not null, state sales.state default 'new',
    price sales.money, primary key (id, day)) partition by range (day);
create table sales.orders_old partition of sales.orders for values from (minvalue) to ('2024-01-01') tablespace outside;
create table sales.orders_new partition of sales.orders default with (fillfactor = 70);
insert into sales.orders (customer, day, price)
select 1 + k % 3000, date '2023-01-01' + k % 700, (k / 7.0, 'EUR')::sales.money from generate_series(1, 20000) k;
create index on sales.orders using brin (day);
update sales.orders set state = 'paid' where id % 3 = 0;
delete from sales.orders where id % 11 = 0;

create table rooms (room int, during tsrange, exclude using gist (room with =, during with &&));
insert into rooms values (1, '[2024-01-01, 2024-01-02)');
create table documents (id int primary key, body text, words tsvector);
create table drafts (due date) inherits (documents);
insert into documents select k, string_agg(md5((k * n)::text), ' '), to_tsvector('english', 'cats ' || k)
from generate_series(1, 20) k, generate_series(1, 2000) n group by k;
create unlogged table sessions (id serial primary key, spot point, note text) tablespace outside;
create index on sessions using gist (spot);
create index on sessions (lower(note));
insert into sessions (spot, note) select point(k % 173, k % 211), 'n' || k from generate_series(1, 30000) k;
select lo_from_bytea(4242, 'a large object');

create function sales.touch() returns trigger language plpgsql as $$ begin new.level := old.level + 1; return new; end $$;
create trigger touch before update on sales.customers for each row execute function sales.touch();
create function sales.twice(n int) returns int language sql immutable return n * 2;
create procedure sales.settle() language sql as $$ update sales.orders set state = 'paid' $$;
create aggregate sales.product(numeric) (sfunc = numeric_mul, stype = numeric);
create view sales.busy as select customer, count(*) from sales.orders group by 1 having count(*) > 5;
create materialized view sales.days as select day, count(*) from sales.orders group by 1 order by 1;
create unique index on sales.days (day);
alter table sales.customers enable row level security;
create policy own on sales.customers to app using (level < 9);
grant select, update (name) on sales.customers to app;
alter default privileges in schema sales grant select on tables to app;
comment on table sales.orders is 'it''s partitioned';
create publication news for table documents;
analyze;
