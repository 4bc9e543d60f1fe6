/*
 * functions.c
 *	  The SQL functions of CREATE EXTENSION flint.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "fmgr.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"
#include "utils/xid8.h"

#include "counters.h"
#include "flint.h"
#include "local_cache.h"
#include "lsn_wait.h"
#include "page_client.h"
#include "report.h"

#define CSNS_PER_PAGE (BLCKSZ / sizeof(XLogRecPtr))
#define CSN_OF_CRASHED PG_UINT64_MAX

PG_FUNCTION_INFO_V1(flint_commit_lsn);
PG_FUNCTION_INFO_V1(flint_wait_for_lsn);
PG_FUNCTION_INFO_V1(flint_stat_counters);
PG_FUNCTION_INFO_V1(flint_stat_lag);
PG_FUNCTION_INFO_V1(flint_clear_local_cache);

static void
require_compute(void)
{
	if (XLogRecPtrIsInvalid(flint_start_lsn))
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("this server is not a Flint compute"));
}

/*
 * Returns the end of a transaction's commit record, or null if it has not
 * committed, predates the tenant's first state, or is older than the commit
 * log.
 *
 * A compute's own CSN log covers only what its snapshots need, and a primary
 * keeps none, so this asks for the page server's.
 */
Datum
flint_commit_lsn(PG_FUNCTION_ARGS)
{
	FullTransactionId wanted = PG_GETARG_FULLTRANSACTIONID(0);
	TransactionId xid = XidFromFullTransactionId(wanted);
	FullTransactionId next;
	XLogRecPtr	page[CSNS_PER_PAGE];
	XLogRecPtr	csn;

	require_compute();
	next = ReadNextFullTransactionId();
	if (!TransactionIdIsNormal(xid) || FullTransactionIdFollowsOrEquals(wanted, next) ||
		next.value - wanted.value >= MaxTransactionId / 2 ||
		TransactionIdPrecedes(xid, TransamVariables->oldestClogXid))
		PG_RETURN_NULL();

	if (!page_client_slru(SLRU_CSN, xid / CSNS_PER_PAGE, version_of_everything(), (char *) page))
		PG_RETURN_NULL();
	csn = page[xid % CSNS_PER_PAGE];
	if (XLogRecPtrIsInvalid(csn) || csn == CSN_OF_CRASHED)
		PG_RETURN_NULL();
	PG_RETURN_LSN(csn);
}

Datum
flint_wait_for_lsn(PG_FUNCTION_ARGS)
{
	require_compute();
	PG_RETURN_BOOL(lsn_wait(PG_GETARG_LSN(0), PG_GETARG_DATUM(1)));
}

Datum
flint_stat_counters(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	require_compute();
	InitMaterializedSRF(fcinfo, 0);
	for (Counter counter = 0; counter < COUNTERS; counter++)
	{
		Datum		values[] = {
			CStringGetTextDatum(counter_names[counter]),
			Int64GetDatum(counter_value(counter)),
		};
		bool		nulls[lengthof(values)] = {0};

		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

/* Returns one row on a replica, and none on a primary. */
Datum
flint_stat_lag(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

	require_compute();
	InitMaterializedSRF(fcinfo, 0);
	if (RecoveryInProgress())
	{
		Lag			lag = report_lag();
		Datum		values[] = {
			BoolGetDatum(lag.is_stale), Int64GetDatum(lag.bytes), Float8GetDatum(lag.seconds),
		};
		bool		nulls[] = {false, lag.is_stale, lag.is_stale};

		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

Datum
flint_clear_local_cache(PG_FUNCTION_ARGS)
{
	require_compute();
	local_cache_clear();
	PG_RETURN_VOID();
}
