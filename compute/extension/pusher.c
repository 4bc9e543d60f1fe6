/*
 * pusher.c
 *	  The background worker that sends a primary's WAL to the safekeepers.
 *
 * It finds the leader by trying each member, and continues from wherever the
 * leader says the branch ends.  It has no database connection, so it never
 * needs a page, which could be waiting for the WAL that it has yet to send.
 */
#include "postgres.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "access/transam.h"
#include "access/xlog.h"
#include "access/xlogreader.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "commit_order.h"
#include "feedback.h"
#include "full_disk.h"
#include "leader_search.h"
#include "pusher.h"
#include "quorum.h"
#include "shared.h"
#include "standbys.h"
#include "throttle.h"
#include "wire.h"

#define APPEND_BYTES_MAX (1 << 20)
#define UNACKNOWLEDGED_BYTES_MAX (16 << 20)

/*
 * While writes are refused, the leader may take only a trickle.  With no more
 * than this on its way, sending never blocks, so we go on hearing from it.
 */
#define UNACKNOWLEDGED_BYTES_WHILE_REFUSED (64 << 10)

/* With fewer transactions writing, a commit seldom finds another to share an append with. */
#define GATHER_WRITERS_MIN 5
#define GATHER_MS_MAX 2

/* A leader speaks at least this often, and a connection that is silent for much longer is closed. */
#define LEADER_INTERVAL_MS 500
#define SILENCE_MS_MAX 2500

#define RETRY_PAUSE_MS_MAX 50
#define COMPLAINT_INTERVAL_MS 10000

/* A stop gives up on the safekeepers when they have taken no WAL for this long. */
#define SHUTDOWN_WAIT_MS 10000

/* The agent waits for a stop for as long as this file keeps changing. */
#define PROGRESS_FILE "flint_stop_progress"
#define PROGRESS_INTERVAL_MS 200

/* WAL that waits this long, which is longer than an election, counts as an outage. */
#define OUTAGE_MS 3000

/*
 * The controller replaces a primary that the leader has not heard for about a
 * second.  This also bounds the wait for a flush that nothing announces.
 */
#define KEEPALIVE_INTERVAL_MS 200

#define TAG_APPEND 'A'
#define TAG_KEEPALIVE 'K'
#define TAG_GOODBYE 'G'
#define TAG_PROGRESS 'P'
#define TAG_NAMES 'N'
#define TAG_STANDBYS 'S'

typedef struct Progress
{
	XLogRecPtr	accepted;
	FullTransactionId xmin;
	FullTransactionId catalog_xmin;
	XLogRecPtr	ingested;
	FullDisk	full;
} Progress;

typedef struct Names
{
	char		standby[64];	/* the one with the oldest xmin */
	char		disk_user[256];
} Names;

typedef struct Shared
{
	pg_atomic_uint64 served_at; /* when WAL was last accepted, or none waited */
	SharedText	error;
} Shared;

static void while_waiting(void);

static Shared *shared;
static Wire wire = {"FLWP", 2, PORT_PUSH, SILENCE_MS_MAX, while_waiting};
static XLogReaderState *reader;
static char *wal;

/* Invariant: quorum_lsn() <= sent <= the local flush position */
static XLogRecPtr sent;
static TimestampTz heard_at;
static TimestampTz keepalive_due;
static uint64 window;

static unsigned next_member;

/* The last member that was tried will not take our WAL, however long we wait. */
static bool refused;

/* Returns why the primary's WAL does not reach the safekeepers, or NULL if it does. */
char *
pusher_outage(void)
{
	TimestampTz served_at = pg_atomic_read_u64(&shared->served_at);

	if (served_at == 0 || !TimestampDifferenceExceeds(served_at, GetCurrentTimestamp(), OUTAGE_MS))
		return NULL;
	return shared_text_get(&shared->error);
}

/* Tells the agent that a stop, if there is one, is getting on.  This needs no disk block. */
void
pusher_show_progress(void)
{
	static TimestampTz shown_at;
	TimestampTz now = GetCurrentTimestamp();
	int			fd;

	if (!TimestampDifferenceExceeds(shown_at, now, PROGRESS_INTERVAL_MS))
		return;
	shown_at = now;
	if ((fd = BasicOpenFile(PROGRESS_FILE, O_WRONLY | O_CREAT)) >= 0)
	{
		(void) futimens(fd, NULL);
		close(fd);
	}
}

/*
 * The safekeepers cannot store the record in progress, so no commit behind it
 * can ever finish.  The agent starts the server again in a new epoch, which
 * cuts that record off.
 */
static void
stop_for_new_epoch(void)
{
	ereport(LOG,
			errmsg("restarting because %s", wire.error),
			errdetail("The transaction that wrote the record is rolled back, as after a crash."));
	kill(PostmasterPid, SIGQUIT);
	_exit(2);
}

/* After the shutdown checkpoint there is no more WAL to come. */
static void
exit_if_done(void)
{
	static TimestampTz advanced_at;
	static XLogRecPtr reached;

	if (!ShutdownRequestPending)
		return;
	if (quorum_lsn() >= GetFlushRecPtr(NULL))
	{
		/* Sending can call us again.  Without the goodbye, a restore just has to ask the user. */
		ShutdownRequestPending = false;
		if (wire.connected)
			(void) wire_send(&wire, TAG_GOODBYE, NULL, 0, NULL, 0);
		proc_exit(0);
	}

	if (advanced_at == 0 || quorum_lsn() > reached)
	{
		advanced_at = GetCurrentTimestamp();
		reached = quorum_lsn();
	}
	if (TimestampDifferenceExceeds(advanced_at, GetCurrentTimestamp(), SHUTDOWN_WAIT_MS))
	{
		ereport(WARNING,
				errmsg("stopping although the safekeepers have WAL only up to %X/%X",
					   LSN_FORMAT_ARGS(quorum_lsn())),
				errdetail("Only unlogged tables, and commits made with \"synchronous_commit\" off, can be lost."));
		proc_exit(0);
	}
}

static void
while_waiting(void)
{
	exit_if_done();
	(void) leader_search_if_due(&wire, &next_member);
}

/* While writes are refused, WAL can wait for long without the leader's being silent. */
static void
expect_answer(void)
{
	bool		is_prompt = sent > quorum_lsn() && window == UNACKNOWLEDGED_BYTES_MAX;

	leader_search_expect_answer(is_prompt ? 0 : LEADER_INTERVAL_MS);
}

/* The names arrive before the progress message that they belong to. */
static bool
receive_names(void)
{
	Names		names;

	if (!wire_receive(&wire, &names, sizeof(names)))
		return false;
	names.standby[sizeof(names.standby) - 1] = names.disk_user[sizeof(names.disk_user) - 1] = '\0';
	full_disk_note_storage_user(names.disk_user);
	feedback_note_standby(names.standby);
	return true;
}

/* The list of standbys also arrives before its progress message. */
static bool
receive_standbys(int count)
{
	static Standby all[STANDBYS_MAX];

	if (!wire_receive(&wire, all, count * sizeof(Standby)))
		return false;
	standbys_set(all, count);
	return true;
}

static bool
receive_progress(void)
{
	XLogRecPtr	flushed;
	char		tag;
	uint32		bytes;
	Progress	progress;
	TimestampTz now;

	if (!wire_receive_header(&wire, &tag, &bytes))
		return false;
	if (tag == WIRE_TAG_ERROR)
	{
		WireErrorCode code = wire_receive_error(&wire, bytes);

		if (code == WIRE_FAILED)
			stop_for_new_epoch();
		refused = code != WIRE_RETRY;
		return false;
	}
	if (tag == TAG_NAMES && bytes == sizeof(Names))
		return receive_names() && receive_progress();
	if (tag == TAG_STANDBYS && bytes % sizeof(Standby) == 0 && bytes <= STANDBYS_MAX * sizeof(Standby))
		return receive_standbys(bytes / sizeof(Standby)) && receive_progress();
	if (tag != TAG_PROGRESS || bytes != sizeof(progress))
		return wire_fail(&wire, "unexpected message with tag %d and %u bytes", tag, bytes);
	if (!wire_receive(&wire, &progress, sizeof(progress)))
		return false;

	flushed = GetFlushRecPtr(NULL);
	if (progress.accepted < quorum_lsn() || progress.accepted > flushed)
		return wire_fail(&wire, "its WAL ends at %X/%X, outside the range from %X/%X to %X/%X",
						 LSN_FORMAT_ARGS(progress.accepted),
						 LSN_FORMAT_ARGS(quorum_lsn()), LSN_FORMAT_ARGS(flushed));

	now = GetCurrentTimestamp();
	if (progress.accepted > quorum_lsn() || progress.accepted == flushed)
		pg_atomic_write_u64(&shared->served_at, now);
	if (progress.accepted > quorum_lsn())
	{
		quorum_advance(progress.accepted);
		commit_order_show();
		if (XLogLogicalInfoActive())
			WalSndWakeup(false, true);

		/* Any step of a stop can be waiting for the trickle, long before we hear of that stop. */
		if (progress.full.role || ShutdownRequestPending)
			pusher_show_progress();
	}
	if (sent == InvalidXLogRecPtr)
		feedback_note_connection();
	feedback_apply(progress.xmin, progress.catalog_xmin);
	throttle_note_ingested(progress.ingested);
	full_disk_note_storage(progress.full);
	window = progress.full.role ? UNACKNOWLEDGED_BYTES_WHILE_REFUSED : UNACKNOWLEDGED_BYTES_MAX;

	/* An append from before a reconnection can still have got in. */
	sent = Max(sent, progress.accepted);
	heard_at = now;
	leader_search_note_answer();
	expect_answer();
	return true;
}

static bool
send_wal(Size bytes, TimeLineID timeline)
{
	Size		cached = WALReadFromBuffers(wal, sent, bytes, timeline);
	WALReadError error;

	if (cached < bytes &&
		!WALRead(reader, wal + cached, sent + cached, bytes - cached, timeline, &error))
		WALReadRaiseError(&error);
	if (!wire_send(&wire, TAG_APPEND, &sent, sizeof(sent), wal, bytes))
		return false;
	sent += bytes;
	expect_answer();
	return true;
}

/*
 * Waits a little for the answer to what has just been sent, without waking for
 * each commit.  Those that come meanwhile then share one append.
 */
static void
gather_commits(void)
{
	struct pollfd socket = {.fd = wire.socket, .events = POLLIN};

	ConditionVariableCancelSleep();
	(void) poll(&socket, 1, GATHER_MS_MAX);
}

/* Returns when the connection has failed. */
static void
push(WaitEventSet *events)
{
	for (;;)
	{
		TimeLineID	timeline;
		XLogRecPtr	end;
		WaitEvent	event;
		TimestampTz now;

		ResetLatch(MyLatch);
		exit_if_done();
		if (!wire_is_usable(&wire))
			return;

		/* Prepare before reading the flush position, so that no flush is missed. */
		ConditionVariablePrepareToSleep(&WalSndCtl->wal_flush_cv);
		end = GetFlushRecPtr(&timeline);
		end = Min(end, quorum_lsn() + window);
		if (sent < end)
		{
			if (!send_wal(Min(end - sent, APPEND_BYTES_MAX), timeline))
				return;
			if (sent == end && MinimumActiveBackends(GATHER_WRITERS_MIN))
				gather_commits();
		}
		else
		{
			long		wait_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), keepalive_due);

			wait_ms = Min(wait_ms, leader_search_due_in_ms());
			(void) WaitEventSetWait(events, Min(wait_ms, KEEPALIVE_INTERVAL_MS), &event, 1, PG_WAIT_EXTENSION);
		}

		/* A set latch hides a readable socket, so ask the socket itself. */
		while (wire_has_input(&wire))
			if (!receive_progress())
				return;
		now = GetCurrentTimestamp();
		if (leader_search_if_due(&wire, &next_member))
			return;
		if (TimestampDifferenceExceeds(heard_at, now, SILENCE_MS_MAX))
		{
			wire_fail(&wire, "no answer in %d ms", SILENCE_MS_MAX);
			return;
		}

		/* The second condition is for a clock that has been set back. */
		if (now >= keepalive_due || keepalive_due > TimestampTzPlusMilliseconds(now, KEEPALIVE_INTERVAL_MS))
		{
			if (!wire_send(&wire, TAG_KEEPALIVE, NULL, 0, NULL, 0))
				return;
			keepalive_due = TimestampTzPlusMilliseconds(now, KEEPALIVE_INTERVAL_MS);
		}
	}
}

/* Returns at once if this member is not the leader, or cannot be reached. */
static void
push_to_member(unsigned member)
{
	WaitEventSet *events;

	sent = InvalidXLogRecPtr;
	refused = false;
	next_member = member + 1;
	leader_search_note_answer();
	leader_search_expect_answer(0);
	if (!wire_connect(&wire, member) || !receive_progress())
		return;
	ereport(LOG,
			errmsg("pushing WAL to safekeeper %s from %X/%X in epoch " UINT64_FORMAT,
				   wire.address, LSN_FORMAT_ARGS(sent), wire.epoch));

	shared_text_set(&shared->error, "it is connected, and gets no acknowledgement");

	events = CreateWaitEventSet(NULL, 3);
	AddWaitEventToSet(events, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, NULL);
	AddWaitEventToSet(events, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, NULL, NULL);
	AddWaitEventToSet(events, WL_SOCKET_READABLE, wire.socket, NULL, NULL);
	push(events);
	FreeWaitEventSet(events);
	ConditionVariableCancelSleep();
}

void
flint_pusher_main(Datum argument)
{
	TimestampTz complained_at[2] = {0};
	int			pause_ms = 0;
	unsigned	explained_until = 0;

	pqsignal(SIGTERM, SIG_IGN);
	pqsignal(SIGUSR2, SignalHandlerForShutdownRequest);
	BackgroundWorkerUnblockSignals();

	feedback_join();
	quorum_register_pusher();
	if (pg_atomic_read_u64(&shared->served_at) == 0)
		pg_atomic_write_u64(&shared->served_at, GetCurrentTimestamp());

	MemoryContextSwitchTo(TopMemoryContext);
	wal = palloc(APPEND_BYTES_MAX);
	reader = XLogReaderAllocate(wal_segment_size, NULL,
								XL_ROUTINE(.segment_open = wal_segment_open,
										   .segment_close = wal_segment_close),
								NULL);
	if (reader == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));

	for (unsigned member = 0;; member = next_member)
	{
		XLogRecPtr	before = quorum_lsn();
		char		error[sizeof(wire.address) + sizeof(wire.error) + 16];

		push_to_member(member);
		wire_close(&wire);
		standbys_set(NULL, 0);
		snprintf(error, sizeof(error), "safekeeper %s: %s", wire.address, wire.error);

		/* The leader's refusal says more than the other members' answer that they do not lead. */
		if (refused)
			explained_until = member + node_map_count(PORT_PUSH);
		if (refused || member >= explained_until)
			shared_text_set(&shared->error, error);
		pause_ms = quorum_lsn() > before ? 0 : Min(2 * pause_ms + 1, RETRY_PAUSE_MS_MAX);

		if (TimestampDifferenceExceeds(complained_at[refused], GetCurrentTimestamp(),
									   COMPLAINT_INTERVAL_MS))
		{
			ereport(refused ? WARNING : LOG,
					errmsg("cannot push WAL to safekeeper %s: %s", wire.address, wire.error));
			complained_at[refused] = GetCurrentTimestamp();
		}
		(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, pause_ms, PG_WAIT_EXTENSION);
		exit_if_done();
	}
}

void
pusher_install(void)
{
	BackgroundWorker worker = {
		.bgw_name = "flint WAL pusher",
		.bgw_library_name = "flint",
		.bgw_function_name = "flint_pusher_main",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_SHIPS_WAL,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = 1,
	};

	shared_request("flint pusher", sizeof(Shared), &shared);
	RegisterBackgroundWorker(&worker);
}
