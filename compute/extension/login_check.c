/*
 * login_check.c
 *	  Finding out whether a new client could log in.
 *
 * Every few seconds the janitor has the postmaster start a worker, which reads
 * the shared catalogs as a login does, and looks for each database's locale.
 * It takes no client's connection slot and is in no database, so it never
 * blocks DROP DATABASE.  While no worker slot is free, the last result stands.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/pg_locale.h"
#include "utils/timestamp.h"

#include "login_check.h"
#include "shared.h"

#define INTERVAL_MS 5000
#define HANG_MS 10000

typedef struct Verdict
{
	bool		is_done;		/* once since the server started */
	bool		has_run;		/* the last worker got as far as our code */
	SharedText	error;
} Verdict;

static Verdict *result;

/* Only the janitor uses these. */
static BackgroundWorkerHandle *worker;
static TimestampTz started_at;

void
login_check_install(void)
{
	shared_request("flint login check", sizeof(Verdict), &result);
}

void
login_check_continue(void)
{
	BackgroundWorker order = {
		.bgw_name = "flint login check",
		.bgw_library_name = "flint",
		.bgw_function_name = "flint_login_check_main",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = BGW_NEVER_RESTART,
		/* Readiness waits for the first result. */
		.bgw_notify_pid = result->is_done ? 0 : MyProcPid,
	};
	pid_t		pid;

	if (worker != NULL)
	{
		if (GetBackgroundWorkerPid(worker, &pid) != BGWH_STOPPED)
			return;
		pfree(worker);
		worker = NULL;
		if (!result->has_run)
			shared_text_set(&result->error, "the server cannot start a process; see its log");
		result->is_done = true;
	}
	if (TimestampDifferenceExceeds(started_at, GetCurrentTimestamp(), INTERVAL_MS))
	{
		started_at = GetCurrentTimestamp();
		result->has_run = false;
		if (!RegisterDynamicBackgroundWorker(&order, &worker))
			result->is_done = true;
	}
}

bool
login_check_is_done(void)
{
	return result->is_done;
}

bool
login_check_hangs(void)
{
	return worker != NULL && TimestampDifferenceExceeds(started_at, GetCurrentTimestamp(), HANG_MS);
}

/* Returns the error of the last trial login, or "" if it succeeded. */
char *
login_check_error(void)
{
	return shared_text_get(&result->error);
}

/* Records an error for the agent to report, and keeps it from filling the log. */
static void
note_error(ErrorData *error)
{
	int			category = ERRCODE_TO_CATEGORY(error->sqlerrcode);

	/* A conflict with recovery, or a shutdown, says nothing of other logins. */
	if (error->elevel >= ERROR && category != ERRCODE_TRANSACTION_ROLLBACK &&
		category != ERRCODE_OPERATOR_INTERVENTION)
		shared_text_set(&result->error, error->message);
	error->output_to_server = error->elevel >= PANIC;
}

/* Returns the error of a login to this database, or NULL. */
static char *
check_locales(HeapTuple row, TupleDesc columns)
{
	const int	kinds[][2] = {
		{LC_COLLATE, Anum_pg_database_datcollate},
		{LC_CTYPE, Anum_pg_database_datctype},
	};
	Form_pg_database database = (Form_pg_database) GETSTRUCT(row);

	if (!database->datallowconn || database_is_invalid_form(database))
		return NULL;
	for (int i = 0; i < lengthof(kinds); i++)
	{
		bool		is_null;
		char	   *locale = TextDatumGetCString(heap_getattr(row, kinds[i][1], columns, &is_null));

		if (!check_locale(kinds[i][0], locale, NULL))
			return psprintf("this host lacks the locale \"%s\" of database \"%s\"",
							locale, NameStr(database->datname));
	}
	return NULL;
}

void
flint_login_check_main(Datum argument)
{
	Relation	databases;
	TableScanDesc scan;
	HeapTuple	row;
	char	   *error = NULL;

	result->has_run = true;
	emit_log_hook = note_error;
	SetConfigOption("log_min_messages", "warning", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("transaction_timeout", "0", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("lock_timeout", "0", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("default_transaction_isolation", "read committed", PGC_SUSET, PGC_S_OVERRIDE);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);

	StartTransactionCommand();
	databases = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(databases, 0, NULL);
	while (error == NULL && (row = heap_getnext(scan, ForwardScanDirection)) != NULL)
		error = check_locales(row, RelationGetDescr(databases));
	shared_text_set(&result->error, error ? error : "");
	table_endscan(scan);
	table_close(databases, AccessShareLock);
	CommitTransactionCommand();
}
