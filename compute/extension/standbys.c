/*
 * standbys.c
 *	  The standbys of the branch, as rows of pg_stat_replication.
 *
 * They stream from the safekeepers, which tell the pusher about them.  The view
 * joins pg_stat_activity to the walsenders by process id, so each gets a row
 * in both, with an id that no process has.
 */
#include "postgres.h"

#include "catalog/pg_authid_d.h"
#include "common/string.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "replication/walsender.h"
#include "storage/lwlock.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"

#include "shared.h"
#include "standbys.h"

#define COLUMNS_MAX 32

typedef struct Standbys
{
	int			count;
	Standby		all[STANDBYS_MAX];
} Standbys;

typedef struct Row
{
	TupleDesc	columns;
	Datum		values[COLUMNS_MAX];
	bool		nulls[COLUMNS_MAX];
} Row;

static Standbys *shared;
static LWLockPadded *locks;

void
standbys_set(const Standby *all, int count)
{
	LWLockAcquire(&locks->lock, LW_EXCLUSIVE);
	for (shared->count = 0; shared->count < count; shared->count++)
		shared->all[shared->count] = all[shared->count];
	LWLockRelease(&locks->lock);
}

static void
put(Row *row, const char *column, Datum value)
{
	for (int i = 0; i < row->columns->natts; i++)
		if (namestrcmp(&TupleDescAttr(row->columns, i)->attname, column) == 0)
		{
			row->values[i] = value;
			row->nulls[i] = false;
		}
}

/* As for a walsender, most columns are shown only to roles that may read all statistics. */
static void
describe_session(Row *row, const Standby *standby, bool in_full)
{
	put(row, "application_name", CStringGetTextDatum(pg_clean_ascii(pnstrdup(standby->name, NAMEDATALEN - 1), 0)));
	if (FullTransactionIdIsValid(standby->xmin))
		put(row, "backend_xmin", TransactionIdGetDatum(XidFromFullTransactionId(standby->xmin)));
	put(row, "query", CStringGetTextDatum(in_full ? "START_REPLICATION" : "<insufficient privilege>"));
	if (!in_full)
		return;
	put(row, "backend_type", CStringGetTextDatum("walsender"));
	put(row, "state", CStringGetTextDatum("active"));
	put(row, "wait_event_type", CStringGetTextDatum("Activity"));
	put(row, "wait_event", CStringGetTextDatum("WalSenderMain"));
	put(row, "backend_start", TimestampTzGetDatum(standby->started_at));
	put(row, "client_port", Int32GetDatum(standby->port));
	put(row, "client_addr",
		DirectFunctionCall1(inet_in, CStringGetDatum(pnstrdup(standby->address, sizeof(standby->address)))));
}

static void
describe_stream(Row *row, const Standby *standby, bool in_full)
{
	const char *const lsns[] = {"sent_lsn", "write_lsn", "flush_lsn", "replay_lsn"};
	const char *const lags[] = {"write_lag", "flush_lag", "replay_lag"};

	if (!in_full)
		return;
	put(row, "state", CStringGetTextDatum(standby->is_catching_up ? "catchup" : "streaming"));
	for (int i = 0; i < lengthof(lsns); i++)
		if (standby->lsns[i] != InvalidXLogRecPtr)
			put(row, lsns[i], LSNGetDatum(standby->lsns[i]));
	for (int i = 0; i < lengthof(lags); i++)
		if (standby->lags[i] >= 0)
		{
			Interval   *lag = palloc0_object(Interval);

			lag->time = standby->lags[i];
			put(row, lags[i], IntervalPGetDatum(lag));
		}
	put(row, "sync_priority", Int32GetDatum(0));
	put(row, "sync_state", CStringGetTextDatum("async"));
	put(row, "reply_time", TimestampTzGetDatum(standby->replied_at));
}

static void
add_rows(ReturnSetInfo *result, int pid, void (*describe) (Row *, const Standby *, bool))
{
	Standbys   *now = palloc_object(Standbys);

	LWLockAcquire(&locks->lock, LW_SHARED);
	memcpy(now, shared, offsetof(Standbys, all) + shared->count * sizeof(Standby));
	LWLockRelease(&locks->lock);

	Assert(result->setDesc->natts <= COLUMNS_MAX);
	for (const Standby *standby = now->all; standby < now->all + now->count; standby++)
	{
		Row			row = {result->setDesc};

		if (pid != -1 && pid != standby->id)
			continue;
		memset(row.nulls, true, sizeof(row.nulls));
		put(&row, "pid", Int32GetDatum(standby->id));
		describe(&row, standby, has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS));
		tuplestore_putvalues(result->setResult, result->setDesc, row.values, row.nulls);
	}
	pfree(now);
}

static void
add_sessions(ReturnSetInfo *result, int pid)
{
	add_rows(result, pid, describe_session);
}

static void
add_streams(ReturnSetInfo *result, int pid)
{
	add_rows(result, pid, describe_stream);
}

void
standbys_install(void)
{
	shared_request("flint standbys", sizeof(Standbys), &shared);
	shared_request_locks("FlintStandbys", 1, &locks);
	standby_activity_hook = add_sessions;
	standby_wal_senders_hook = add_streams;
}
