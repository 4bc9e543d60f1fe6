/*
 * report.c
 *	  What a compute tells its agent: its lag, its counters, whether sessions
 *	  are at work, and the oldest LSN at which it may still read.
 *
 * The janitor rewrites one file in place, so that a full disk does not stop
 * it.  The file has a CRC in hexadecimal and then JSON, padded with spaces.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "lib/stringinfo.h"
#include "port/pg_crc32c.h"
#include "replication/walreceiver.h"
#include "storage/fd.h"
#include "storage/proc.h"
#include "utils/timestamp.h"

#include "counters.h"
#include "flint.h"
#include "report.h"
#include "shared.h"

#define REPORT_FILE "flint_report"
#define REPORT_BYTES 2048
#define CRC_DIGITS 8

/* A safekeeper says something every second. */
#define STALE_AFTER_MS 3000

/*
 * A read that takes long says so several times a second.  A quick one is
 * covered by reporting the oldest LSN of this many rounds.
 */
#define ROUNDS_COVERED 4

typedef struct Shared
{
	slock_t		lock;
	XLogRecPtr	oldest_waiting; /* in this round */
	TimestampTz heard_at;		/* from a safekeeper */
	XLogRecPtr	heard_end;
	TimestampTz caught_up_at;	/* all that was heard of by then is replayed */
} Shared;

static Shared *shared;
static int	fd = -1;			/* inherited from the postmaster */

void
report_request_memory(void)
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
		ereport(FATAL,
				errcode_for_file_access(),
				errmsg("could not create file \"%s\": %m", REPORT_FILE));
}

void
report_waiting_read(XLogRecPtr lsn)
{
	SpinLockAcquire(&shared->lock);
	shared->oldest_waiting = Min(shared->oldest_waiting, lsn);
	SpinLockRelease(&shared->lock);
}

static XLogRecPtr
replayed_lsn(void)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	return Max(replayed, flint_start_lsn);
}

/* For a server in recovery. */
Lag
report_lag(void)
{
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz last_commit = GetLatestXTime();
	XLogRecPtr	replayed = replayed_lsn();
	TimestampTz heard_at;
	XLogRecPtr	end;
	Lag			lag = {0};

	/* A new WAL receiver sets both times to its start, before it has heard anything. */
	SpinLockAcquire(&WalRcv->mutex);
	heard_at = WalRcv->lastMsgReceiptTime != WalRcv->lastMsgSendTime ? WalRcv->lastMsgReceiptTime : 0;
	end = WalRcv->latestWalEnd;
	SpinLockRelease(&WalRcv->mutex);

	SpinLockAcquire(&shared->lock);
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
	XLogRecPtr	oldest = replayed_lsn();

	SpinLockAcquire(&shared->lock);
	rounds[round++ % ROUNDS_COVERED] = Min(oldest, shared->oldest_waiting);
	shared->oldest_waiting = PG_UINT64_MAX;
	SpinLockRelease(&shared->lock);

	for (int i = 0; i < ROUNDS_COVERED; i++)
		oldest = Min(oldest, rounds[i]);
	return Max(oldest, flint_start_lsn);
}

static int
count_busy_sessions(void)
{
	int			count = 0;

	for (int i = 0; i < ProcGlobal->allProcCount; i++)
	{
		volatile PGPROC *proc = GetPGProcByNumber(i);

		count += proc->pid != 0 && proc->isRegularBackend &&
			LocalTransactionIdIsValid(proc->vxid.lxid);
	}
	return count;
}

/* A failure shows as a report that grows old. */
void
report_write(bool is_warming)
{
	Lag			lag = RecoveryInProgress() ? report_lag() : (Lag) {.is_stale = true};
	XLogRecPtr	oldest = oldest_read();
	char		digits[CRC_DIGITS + 1];
	StringInfoData text;
	pg_crc32c	crc;

	initStringInfo(&text);
	appendStringInfoSpaces(&text, CRC_DIGITS);
	appendStringInfo(&text, "{\"oldest_read\":\"%X/%X\",\"busy_sessions\":%d,\"warming\":%s,",
					 LSN_FORMAT_ARGS(oldest), count_busy_sessions(), is_warming ? "true" : "false");
	if (!lag.is_stale)
		appendStringInfo(&text, "\"lag\":{\"bytes\":" UINT64_FORMAT ",\"seconds\":%.3f},",
						 lag.bytes, lag.seconds);
	appendStringInfoString(&text, "\"counters\":{");
	for (Counter counter = 0; counter < COUNTERS; counter++)
		appendStringInfo(&text, "%s\"%s\":" UINT64_FORMAT, counter > 0 ? "," : "",
						 counter_name(counter), counter_value(counter));
	appendStringInfoString(&text, "}}");
	appendStringInfoSpaces(&text, REPORT_BYTES - text.len);

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, text.data + CRC_DIGITS, text.len - CRC_DIGITS);
	FIN_CRC32C(crc);
	snprintf(digits, sizeof(digits), "%08x", crc);
	memcpy(text.data, digits, CRC_DIGITS);
	if (pg_pwrite(fd, text.data, text.len, 0) != text.len)
		elog(DEBUG1, "could not write file \"%s\": %m", REPORT_FILE);
	pfree(text.data);
}
