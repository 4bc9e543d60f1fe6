/*
 * throttle.c
 *	  Holding writers back when storage is behind or full.
 *
 * A process counts the WAL that it writes beyond the allowed lag as its "debt".
 * At its next check for interrupts, where it holds no lightweight lock and can
 * be cancelled, it waits until ingest has caught up, or until that much WAL is
 * covered by a low rate that all writers share, the "trickle".  So if feedback
 * is lost, the primary becomes slow but never freezes.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/objectaccess.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/pmsignal.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/backend_status.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "full_disk.h"
#include "shared.h"
#include "throttle.h"

#define MB (INT64CONST(1) << 20)
#define TRICKLE_BYTES_PER_S (128 * 1024)
#define DEBT_BYTES_MAX BLCKSZ
#define POLL_US 2000

typedef struct Throttle
{
	pg_atomic_uint64 ingested;	/* only rises */
	pg_atomic_uint64 next_turn; /* a TimestampTz */
} Throttle;

static int	lag_mb_max;

static Throttle *throttle;
static uint32 wait_event;
static object_access_hook_type next_object_access_hook;

static uint64 debt;
static XLogRecPtr last_end;
static bool due;

/* This transaction emits logical messages, for which it needs no xid. */
static bool emits_messages;

void
throttle_start(void)
{
	wait_event = WaitEventExtensionNew("FlintIngestLag");
}

void
throttle_note_ingested(XLogRecPtr lsn)
{
	if (lsn > pg_atomic_read_u64(&throttle->ingested))
	{
		pg_atomic_write_u64(&throttle->ingested, lsn);
		pg_atomic_write_u64(&throttle->next_turn, 0);
	}
}

static XLogRecPtr
allowed_end(void)
{
	return pg_atomic_read_u64(&throttle->ingested) + lag_mb_max * MB;
}

static bool
is_behind(void)
{
	return last_end > allowed_end();
}

/* Can a primary write WAL that it could do without, and not be held back or refused for it? */
bool
throttle_has_room(void)
{
	return GetXLogInsertRecPtr() < allowed_end() && !full_disk_exists();
}

/* A query that only reads can write some WAL too, when it prunes a page. */
static bool
is_writer(void)
{
	return TransactionIdIsValid(GetTopTransactionIdIfAny()) || emits_messages ||
		(MyProc->statusFlags & PROC_IN_VACUUM) != 0 ||
		(MyBEEntry && MyBEEntry->st_progress_command == PROGRESS_COMMAND_CREATE_INDEX);
}

static void
note_record(XLogRecPtr end)
{
	last_end = end;
	if (likely(!is_behind() && !full_disk_exists()))
		debt = 0;
	else if (AmRegularBackendProcess() || AmBackgroundWorkerProcess() ||
			 AmAutoVacuumWorkerProcess())
	{
		debt += end - ProcLastRecPtr;
		if (debt >= DEBT_BYTES_MAX)
		{
			due = true;
			InterruptPending = true;
		}
	}
}

/* One message can have a gigabyte, so it is refused before it is written. */
static void
note_access(ObjectAccessType access, Oid class, Oid object, int part, void *argument)
{
	if (next_object_access_hook)
		next_object_access_hook(access, class, object, part, argument);
	if (access == OAT_FUNCTION_EXECUTE &&
		(object == F_PG_LOGICAL_EMIT_MESSAGE_BOOL_TEXT_TEXT_BOOL ||
		 object == F_PG_LOGICAL_EMIT_MESSAGE_BOOL_TEXT_BYTEA_BOOL))
	{
		emits_messages = true;
		full_disk_refuse();
	}
}

static TimestampTz
take_turn(void)
{
	uint64		before = pg_atomic_read_u64(&throttle->next_turn);
	TimestampTz turn;

	do
		turn = Max(before, GetCurrentTimestamp()) + debt * USECS_PER_SEC / TRICKLE_BYTES_PER_S;
	while (!pg_atomic_compare_exchange_u64(&throttle->next_turn, &before, turn));
	return turn;
}

static void
pay(void (*refuse_if_full) (void))
{
	TimestampTz turn = debt > 0 && is_behind() ? take_turn() : 0;

	debt = 0;
	due = false;
	for (;;)
	{
		if (is_writer())
			refuse_if_full();
		if (turn == 0 || !is_behind() || GetCurrentTimestamp() >= turn)
			break;

		/* Sleep without the latch, which the code that we have interrupted may be using. */
		pgstat_report_wait_start(wait_event);
		pg_usleep(POLL_US);
		pgstat_report_wait_end();
		if (!PostmasterIsAlive())
			proc_exit(1);
		CHECK_FOR_INTERRUPTS();
	}
}

static void
pay_if_due(void)
{
	/* A wait for the page server lets interrupts through, and may hold locks. */
	if (due && *my_wait_event_info == 0 && IsTransactionState())
		pay(full_disk_refuse);
}

static void
end_transaction(XactEvent event, void *argument)
{
	if ((event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE) &&
		TransactionIdIsValid(GetTopTransactionIdIfAny()))
		pay(full_disk_refuse_commit);
	due = emits_messages = false;
}

void
throttle_install(void)
{
	DefineCustomIntVariable("flint.max_ingest_lag",
							"WAL that no page server has yet, beyond which writers are slowed.",
							NULL, &lag_mb_max, 128, 1, INT_MAX,
							PGC_SIGHUP, GUC_UNIT_MB, NULL, NULL, NULL);
	shared_request("flint throttle", sizeof(Throttle), &throttle);
	wal_inserted_hook = note_record;
	query_interrupt_hook = pay_if_due;
	next_object_access_hook = object_access_hook;
	object_access_hook = note_access;
	RegisterXactCallback(end_transaction, NULL);
}
