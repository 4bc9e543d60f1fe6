/*
 * old_wal.c
 *	  WAL that a compute lacks, for logical decoding.
 *
 * pg_wal begins where the compute started, and a primary keeps none of it for
 * its slots.  The rest comes from a safekeeper, a segment at a time, over the
 * connection that a replica would use.
 */
#include "postgres.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "libpq-fe.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/fd.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "flint.h"
#include "node_map.h"
#include "shared.h"

/*
 * Each attempt picks a safekeeper at random.  We soon give up on those that
 * refuse the request, and wait longer for the branch to be served at all.
 */
#define REFUSALS_MAX 5
#define OUTAGE_MS_MAX 60000
#define RETRY_PAUSE_MS 200
#define SILENCE_MS_MAX 10000
#define WAIT_SLICE_MS 200

/* A message has its type, two LSNs and a time before its WAL. */
#define MESSAGE_HEAD_BYTES (1 + 3 * sizeof(uint64))

/* The part of one segment that was fetched last */
static char *fetched;
static XLogRecPtr fetched_start;
static XLogRecPtr fetched_end;

static bool
is_removed(XLogRecPtr lsn)
{
	return lsn / wal_segment_size <= XLogGetLastRemovedSegno();
}

/* Returns false if a checkpoint has removed the segment, also during the read. */
static bool
read_local(char *into, XLogRecPtr start, Size bytes)
{
	instr_time	began = pgstat_prepare_io_time(track_wal_io_timing);
	char		path[MAXPGPATH];
	ssize_t		got = -1;
	int			fd;
	int			error;

	XLogFilePath(path, 1, start / wal_segment_size, wal_segment_size);
	if ((fd = BasicOpenFile(path, O_RDONLY)) >= 0)
	{
		pgstat_report_wait_start(WAIT_EVENT_WAL_READ);
		got = pg_pread(fd, into, bytes, start % wal_segment_size);
		pgstat_report_wait_end();
	}
	error = got < 0 ? errno : ENODATA;
	if (fd >= 0)
		close(fd);
	if (is_removed(start))
		return false;

	errno = error;
	if (got != bytes)
		shared_fail_on_file(ERROR, "read", path);
	pgstat_count_io_op_time(IOOBJECT_WAL, IOCONTEXT_NORMAL, IOOP_READ, began, 1, bytes);
	return true;
}

/* Waits without the latch, which a walsender is using.  Returns false if the connection fails. */
static bool
await_input(PGconn *connection, TimestampTz progress_at)
{
	struct pollfd socket = {PQsocket(connection), POLLIN};

	CHECK_FOR_INTERRUPTS();
	(void) poll(&socket, 1, WAIT_SLICE_MS);
	return PQconsumeInput(connection) &&
		node_map_has_replication(PQhost(connection), atoi(PQport(connection))) &&
		!TimestampDifferenceExceeds(progress_at, GetCurrentTimestamp(), SILENCE_MS_MAX);
}

/* Takes the next result, which puts the safekeeper's error, if any, in the connection's message. */
static bool
is_refusal(PGconn *connection)
{
	PGresult   *result = PQgetResult(connection);
	const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
	bool		refuses = state != NULL && strncmp(state, "57", 2) != 0;

	PQclear(result);
	return refuses;
}

/* Extends what is fetched towards "end", until the connection fails.  Returns whether it was refused. */
static bool
stream(PGconn *connection, XLogRecPtr end)
{
	TimestampTz progress_at = GetCurrentTimestamp();
	char		command[64];

	snprintf(command, sizeof(command), "START_REPLICATION %X/%X", LSN_FORMAT_ARGS(fetched_end));
	if (!PQsendQuery(connection, command))
		return false;
	while (PQisBusy(connection))
		if (!await_input(connection, progress_at))
			return false;
	if (is_refusal(connection))
		return true;

	while (fetched_end < end)
	{
		char	   *message;
		int			length = PQgetCopyData(connection, &message, true);

		if (length < 0 || (length == 0 && !await_input(connection, progress_at)))
			break;
		if (length > MESSAGE_HEAD_BYTES && message[0] == 'w')
		{
			Size		bytes = Min(length - MESSAGE_HEAD_BYTES, end - fetched_end);

			memcpy(fetched + (fetched_end - fetched_start), message + MESSAGE_HEAD_BYTES, bytes);
			fetched_end += bytes;
			progress_at = GetCurrentTimestamp();
		}
		PQfreemem(message);
	}
	return fetched_end < end && !PQisBusy(connection) && is_refusal(connection);
}

static void
fetch_until(XLogRecPtr end)
{
	TimestampTz began = GetCurrentTimestamp();
	volatile int refusals = 0;

	while (fetched_end < end)
	{
		const char *const names[] = {"dbname", "replication", "connect_timeout", NULL};
		char	   *conninfo = node_map_conninfo();
		PGconn	   *connection = PQconnectdbParams(names, (const char *[]) {conninfo, "true", "2", NULL}, true);

		pfree(conninfo);
		PG_TRY();
		{
			if (PQstatus(connection) == CONNECTION_OK)
				refusals += stream(connection, end);
			if (fetched_end < end &&
				(refusals == REFUSALS_MAX || TimestampDifferenceExceeds(began, GetCurrentTimestamp(), OUTAGE_MS_MAX)))
				ereport(ERROR,
						errcode(ERRCODE_CONNECTION_FAILURE),
						errmsg("could not get the WAL at %X/%X from a safekeeper",
							   LSN_FORMAT_ARGS(fetched_end)),
						errdetail_internal("%s", pchomp(PQerrorMessage(connection))));
		}
		PG_FINALLY();
		{
			PQfinish(connection);
		}
		PG_END_TRY();
		if (fetched_end < end)
			pg_usleep(RETRY_PAUSE_MS * 1000L);
		CHECK_FOR_INTERRUPTS();
	}
}

static void
read_remote(char *into, XLogRecPtr start, Size bytes)
{
	XLogRecPtr	segment = start - start % wal_segment_size;
	XLogRecPtr	next = segment + wal_segment_size;

	if (fetched == NULL || fetched_start != segment)
	{
		if (fetched == NULL)
			fetched = MemoryContextAlloc(TopMemoryContext, wal_segment_size);
		fetched_start = fetched_end = segment;
	}
	if (start + bytes > fetched_end)
		fetch_until(is_removed(start) ? next : Min(next, flint_start_lsn));
	memcpy(into, fetched + (start - segment), bytes);
}

static void
read_wal(char *into, XLogRecPtr start, Size bytes, XLogRecPtr record)
{
	Size		old = 0;

	/* For a later record, the headers that came in the start bundle will do. */
	if (record < flint_start_lsn && start < flint_start_lsn)
		old = Min(bytes, flint_start_lsn - start);
	if (old < bytes && !read_local(into + old, start + old, bytes - old))
		old = bytes;

	if (old > 0)
		read_remote(into, start, old);
	else if (fetched != NULL)
	{
		pfree(fetched);
		fetched = NULL;
	}
}

void
old_wal_install(void)
{
	wal_read_hook = read_wal;
}
