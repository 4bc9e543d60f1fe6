\echo Use "CREATE EXTENSION flint" to load this file. \quit

CREATE FUNCTION flint_commit_lsn(xid8) RETURNS pg_lsn
AS 'MODULE_PATHNAME' LANGUAGE C STRICT VOLATILE PARALLEL SAFE;

CREATE FUNCTION flint_wait_for_lsn(lsn pg_lsn, timeout interval DEFAULT '10 s') RETURNS boolean
AS 'MODULE_PATHNAME' LANGUAGE C STRICT VOLATILE;

CREATE FUNCTION flint_stat_counters(OUT name text, OUT value bigint) RETURNS SETOF record
AS 'MODULE_PATHNAME' LANGUAGE C STRICT VOLATILE PARALLEL SAFE;

CREATE VIEW flint_stat_counters AS SELECT * FROM flint_stat_counters();
GRANT SELECT ON flint_stat_counters TO PUBLIC;

CREATE FUNCTION flint_stat_lag(OUT stale boolean, OUT bytes bigint, OUT seconds float8)
RETURNS SETOF record AS 'MODULE_PATHNAME' LANGUAGE C STRICT VOLATILE PARALLEL SAFE;

CREATE VIEW flint_stat_lag AS SELECT * FROM flint_stat_lag();
GRANT SELECT ON flint_stat_lag TO PUBLIC;

CREATE FUNCTION flint_clear_local_cache() RETURNS void
AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE;
REVOKE EXECUTE ON FUNCTION flint_clear_local_cache() FROM PUBLIC;
