/*
 * report.c
 *	  What a compute tells its agent: its lag, its counters, whether sessions
 *	  are at work, the oldest LSN at which it may still read, and whatever
 *	  keeps it from serving.
 *
 * The janitor rewrites one file in place, so that a full disk does not stop
 * it.  The file has a CRC in hexadecimal and then JSON, padded with spaces.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "catalog/catalog.h"
#include "lib/stringinfo.h"
#include "port/pg_crc32c.h"
#include "postmaster/postmaster.h"
#include "replication/walreceiver.h"
#include "storage/fd.h"
#include "storage/proc.h"
#include "utils/json.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "activity.h"
#include "counters.h"
#include "feedback.h"
#include "flint.h"
#include "full_disk.h"
#include "login_check.h"
#include "pusher.h"
#include "report.h"
#include "shared.h"
#include "versions.h"

#define REPORT_FILE "flint_report"
#define REPORT_BYTES 4096
#define CRC_DIGITS 8

/* A safekeeper sends a message every second, so after this much silence the lag is unknown. */
#define STALE_AFTER_MS 3000

/*
 * A slow read reports its LSN several times a second.  A quick one is covered
 * by reporting the oldest LSN of this many rounds.
 */
#define ROUNDS_COVERED 4

typedef struct Shared
{
	slock_t		lock;
	XLogRecPtr	oldest_waiting; /* in this round */
	bool		has_streamed;
	TimestampTz heard_at;		/* from a safekeeper */
	XLogRecPtr	heard_end;
	TimestampTz caught_up_at;	/* all that was heard of by then is replayed */
} Shared;

static Shared *shared;
static int	fd = -1;			/* inherited from the postmaster */

void
report_install(void)
{
	shared_request("flint report", sizeof(Shared), &shared);
}

void
report_start(void)
{
	SpinLockInit(&shared->lock);
	shared->oldest_waiting = PG_UINT64_MAX;

	/* The start bundle is for the end of the branch. */
	shared->heard_at = shared->caught_up_at = GetCurrentTimestamp();
	shared->heard_end = flint_start_lsn;

	if ((fd = BasicOpenFile(REPORT_FILE, O_WRONLY | O_CREAT | O_CLOEXEC)) < 0)
		shared_fail_on_file(FATAL, "create", REPORT_FILE);
}

void
report_waiting_read(XLogRecPtr lsn)
{
	SpinLockAcquire(&shared->lock);
	shared->oldest_waiting = Min(shared->oldest_waiting, lsn);
	SpinLockRelease(&shared->lock);
}

/* Returns how far replay is behind the safekeepers.  The server must be in recovery. */
Lag
report_lag(void)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz last_commit = GetLatestXTime();
	XLogRecPtr	replayed = versions_replayed_lsn();
	TimestampTz heard_at;
	XLogRecPtr	end;
	Lag			lag = {0};

	/* A new WAL receiver sets both times to its start, before it has heard anything. */
	SpinLockAcquire(&WalRcv->mutex);
	heard_at = WalRcv->lastMsgReceiptTime != WalRcv->lastMsgSendTime ? WalRcv->lastMsgReceiptTime : 0;
	end = WalRcv->latestWalEnd;
	SpinLockRelease(&WalRcv->mutex);

	SpinLockAcquire(&shared->lock);
	shared->has_streamed |= heard_at != 0 || replayed > flint_start_lsn;
	shared->heard_at = heard_at = Max(shared->heard_at, heard_at);
	shared->heard_end = end = Max(shared->heard_end, end);
	if (replayed >= end)
		shared->caught_up_at = heard_at;
	else
	{
		lag.bytes = end - replayed;
		lag.seconds = Max(now - Max(shared->caught_up_at, last_commit), 0) / (double) USECS_PER_SEC;
	}
	SpinLockRelease(&shared->lock);

	lag.is_stale = TimestampDifferenceExceeds(heard_at, now, STALE_AFTER_MS);
	return lag;
}

static XLogRecPtr
oldest_read(void)
{
	static XLogRecPtr rounds[ROUNDS_COVERED];
	static unsigned round;
	XLogRecPtr	oldest = versions_replayed_lsn();

	SpinLockAcquire(&shared->lock);
	rounds[round++ % ROUNDS_COVERED] = Min(oldest, shared->oldest_waiting);
	shared->oldest_waiting = PG_UINT64_MAX;
	SpinLockRelease(&shared->lock);

	for (int i = 0; i < ROUNDS_COVERED; i++)
		oldest = Min(oldest, rounds[i]);
	return Max(oldest, flint_start_lsn);
}

static void
append_sessions(StringInfo json)
{
	int			all = 0;
	int			busy = 0;

	for (int i = 0; i < ProcGlobal->allProcCount; i++)
	{
		volatile PGPROC *proc = GetPGProcByNumber(i);

		if (proc->pid == 0 || !proc->isRegularBackend)
			continue;
		all++;
		busy += LocalTransactionIdIsValid(proc->vxid.lxid);
	}
	appendStringInfo(json, "\"connections\":%d,\"busy_sessions\":%d,", all, busy);
}

static void
append_flag(StringInfo json, const char *name, bool value)
{
	appendStringInfo(json, "\"%s\":%s,", name, value ? "true" : "false");
}

static void
append_text(StringInfo json, const char *name, const char *value)
{
	if (value == NULL)
		return;
	appendStringInfo(json, "\"%s\":", name);
	escape_json(json, psprintf("%.*s", SHARED_TEXT_BYTES, value));
	appendStringInfoChar(json, ',');
}

/*
 * Is replay delayed or paused?  Such a replica asks for WAL only once it has
 * replayed all it has.
 */
static bool
is_held_back(void)
{
	return (recovery_min_apply_delay > 0 || GetRecoveryPauseState() != RECOVERY_NOT_PAUSED) &&
		GetWalRcvFlushRecPtr(NULL, NULL) > versions_replayed_lsn();
}

/* Does replay hold an exclusive lock on a catalog?  New sessions would then wait. */
static bool
has_locked_catalog(void)
{
	LockData   *all = GetLockStatusData();

	for (LockInstanceData *lock = all->locks; lock < all->locks + all->nelements; lock++)
		if (lock->locktag.locktag_type == LOCKTAG_RELATION &&
			(lock->holdMask & LOCKBIT_ON(AccessExclusiveLock)) != 0 &&
			IsCatalogRelationOid(lock->locktag.locktag_field2))
			return true;
	return false;
}

static void
append_health(StringInfo json, Lag lag)
{
	char	   *login_error = login_check_error();
	XLogRecPtr	starved_at = versions_replayed_lsn();
	int			free_slots;

	appendStringInfoString(json, "\"health\":{");
	append_flag(json, "login_is_checked", login_check_is_done());
	append_flag(json, "login_hangs", login_check_hangs());
	append_text(json, "login_error", login_error[0] ? login_error : NULL);
	append_flag(json, "has_free_connection",
				HaveNFreeProcs(SuperuserReservedConnections + ReservedConnections + 1, &free_slots));
	append_flag(json, "own_disk_is_full", full_disk_is_own());
	append_text(json, "full_disk", full_disk_describe());
	append_text(json, "push_error", pusher_outage());
	if (RecoveryInProgress() && lag.is_stale && !is_held_back())
	{
		appendStringInfo(json, "\"starved_at\":\"%X/%X\",", LSN_FORMAT_ARGS(starved_at));
		append_flag(json, "has_locked_catalog", has_locked_catalog());
	}
	appendStringInfo(json, "\"has_streamed\":%s},", shared->has_streamed ? "true" : "false");
}

static void
append_oldest_standby(StringInfo json)
{
	uint64		age;
	char	   *name = feedback_oldest_standby(&age);

	if (name == NULL)
		return;
	appendStringInfoString(json, "\"vacuum_held_by\":{");
	append_text(json, "standby", name);
	appendStringInfo(json, "\"transactions\":" UINT64_FORMAT "},", age);
}

/* Rewrites the report.  If that fails, the agent sees a report that is growing old. */
void
report_write(bool is_warming)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "flint report",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext outer = MemoryContextSwitchTo(scratch);
	Lag			lag = RecoveryInProgress() ? report_lag() : (Lag) {.is_stale = true};
	XLogRecPtr	oldest = oldest_read();
	char		digits[CRC_DIGITS + 1];
	StringInfoData text;
	pg_crc32c	crc;

	initStringInfo(&text);
	appendStringInfoSpaces(&text, CRC_DIGITS);
	appendStringInfo(&text, "{\"oldest_read\":\"%X/%X\",", LSN_FORMAT_ARGS(oldest));
	append_sessions(&text);
	activity_report(&text);
	append_flag(&text, "warming", is_warming);
	if (!lag.is_stale)
		appendStringInfo(&text, "\"lag\":{\"bytes\":" UINT64_FORMAT ",\"seconds\":%.3f},",
						 lag.bytes, lag.seconds);
	append_health(&text, lag);
	append_oldest_standby(&text);
	appendStringInfoString(&text, "\"counters\":{");
	for (Counter counter = 0; counter < COUNTERS; counter++)
		appendStringInfo(&text, "%s\"%s\":" UINT64_FORMAT, counter > 0 ? "," : "",
						 counter_names[counter], counter_value(counter));
	appendStringInfoString(&text, "}}");
	appendStringInfoSpaces(&text, REPORT_BYTES - text.len);

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, text.data + CRC_DIGITS, text.len - CRC_DIGITS);
	FIN_CRC32C(crc);
	snprintf(digits, sizeof(digits), "%08x", crc);
	memcpy(text.data, digits, CRC_DIGITS);
	if (pg_pwrite(fd, text.data, text.len, 0) != text.len)
		elog(DEBUG1, "could not write file \"%s\": %m", REPORT_FILE);
	MemoryContextSwitchTo(outer);
	MemoryContextDelete(scratch);
}
