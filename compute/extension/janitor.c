/*
 * janitor.c
 *	  The background worker that looks after a compute: it sizes
 *	  and warms the caches, releases the pages that need holding no longer,
 *	  logs statistics and index hints, watches the disk and the WAL receiver,
 *	  and deals with the agent.
 */
#include "postgres.h"

#include <fcntl.h>
#include <signal.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/bgwriter.h"
#include "postmaster/interrupt.h"
#include "replication/walreceiver.h"
#include "storage/fd.h"
#include "storage/latch.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "activity.h"
#include "disk_share.h"
#include "epoch.h"
#include "flint.h"
#include "full_disk.h"
#include "held.h"
#include "index_hints.h"
#include "kept.h"
#include "local_cache.h"
#include "login_check.h"
#include "node_map.h"
#include "oldest_snapshot.h"
#include "orders.h"
#include "page_servers.h"
#include "report.h"
#include "tenant_limits.h"
#include "versions.h"
#include "warm.h"

#define ROUND_MS 500
#define ORDER_POLL_MS 2
#define SAMPLE_MS 25
#define SWEEP_REST_MS_MIN 2000

/* A safekeeper sends a message every second, so this many silent rounds mean that it is gone. */
#define SILENT_ROUNDS_MAX 6

/* After a sweep of the held pages, rest this many times as long as it took. */
#define SWEEP_REST_FACTOR 20

pg_noreturn PGDLLEXPORT void flint_janitor_main(Datum argument);

static TimestampTz reported_at;
static volatile sig_atomic_t has_new_file;

/*
 * Restarts a WAL receiver that hears nothing; the next picks a safekeeper at
 * random.  The receiver has no connect timeout, and wal_receiver_timeout is
 * shared with subscriptions.
 */
static void
replace_silent_receiver(void)
{
	static TimestampTz heard_before;
	static TimestampTz looked_at;
	static int	silent_rounds;
	TimestampTz heard;
	pid_t		pid;

	/* A round that a signal has cut short does not count. */
	if (!TimestampDifferenceExceeds(looked_at, GetCurrentTimestamp(), ROUND_MS))
		return;
	looked_at = GetCurrentTimestamp();

	SpinLockAcquire(&WalRcv->mutex);
	pid = WalRcv->walRcvState == WALRCV_STREAMING ? WalRcv->pid : 0;
	heard = WalRcv->lastMsgReceiptTime;
	SpinLockRelease(&WalRcv->mutex);

	silent_rounds = pid != 0 && heard == heard_before ? silent_rounds + 1 : 0;
	heard_before = heard;
	if (silent_rounds == SILENT_ROUNDS_MAX)
	{
		ereport(LOG, errmsg("trying another safekeeper, because this one is silent"));
		kill(pid, SIGTERM);
	}
}

/* Restarts a WAL receiver whose safekeeper has left the map, or which may be connecting to one. */
static void
move_receiver(void)
{
	static uint32 map = 1;		/* the postmaster's */
	char		host[NI_MAXHOST];
	int			port;
	pid_t		pid;

	if (map == node_map_changes())
		return;
	map = node_map_changes();

	SpinLockAcquire(&WalRcv->mutex);
	pid = WalRcv->pid;
	strcpy(host, WalRcv->ready_to_display ? WalRcv->sender_host : "");
	port = WalRcv->sender_port;
	SpinLockRelease(&WalRcv->mutex);
	if (pid != 0 && !node_map_has_replication(host, port))
	{
		ereport(LOG, errmsg("trying another safekeeper, because the branch's have changed"));
		kill(pid, SIGTERM);
	}
}

/*
 * Requests a checkpoint when full_page_writes has been turned on.  A page that
 * has changed since the last checkpoint gets no image until the next, which
 * would leave a stock standby unprotected.  This runs a round after the reload,
 * when the checkpointer has the setting too.
 */
static void
checkpoint_if_images_began(void)
{
	static bool were_off;

	if (were_off && fullPageWrites && !RecoveryInProgress())
		RequestCheckpoint(CHECKPOINT_FORCE | CHECKPOINT_IMMEDIATE);
	were_off = !fullPageWrites;
}

static void
report(void)
{
	tenant_limits_reload();
	disk_share_check();
	full_disk_check_own();
	login_check_continue();
	page_servers_probe_if_due();
	report_write(warm_continue());
	reported_at = GetCurrentTimestamp();
}

/*
 * A sweep can take minutes.  The agent would take silence for being stuck, and
 * would kill a compute whose cache and WAL do not give way.
 */
static void
keep_reporting(void)
{
	if (!TimestampDifferenceExceeds(reported_at, GetCurrentTimestamp(), ROUND_MS))
		return;
	report();
	local_cache_resize();
	disk_share_trim_wal();
}

/* The first primary of a branch is given its password as soon as it has started. */
static bool
expects_order(void)
{
	return orders_are_waiting() ||
		(epoch_current() != 0 &&
		 !TimestampDifferenceExceeds(PgStartTime, GetCurrentTimestamp(), 2 * ROUND_MS));
}

static void
note_new_file(SIGNAL_ARGS)
{
	has_new_file = true;
	SetLatch(MyLatch);
}

/*
 * The agent renames its requests into the data directory, and rewrites the node
 * map.  If we are not told of that, it waits for the round's end.  Unlike
 * inotify, this way of being told has no limit for each user.
 */
static void
watch_for_requests(void)
{
	pqsignal(SIGIO, note_new_file);
	(void) fcntl(BasicOpenFile(".", O_RDONLY | O_CLOEXEC), F_NOTIFY, DN_RENAME | DN_MULTISHOT);
	(void) fcntl(BasicOpenFile(NODE_MAP_DIR, O_RDONLY | O_CLOEXEC), F_NOTIFY, DN_MODIFY | DN_MULTISHOT);
}

/*
 * Sleeps for one round.  It wakes to sample the load, and polls quickly for a
 * pending order, since a start waits for that.
 */
static void
rest(void)
{
	TimestampTz end = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), ROUND_MS);

	while (!ShutdownRequestPending && !ConfigReloadPending && GetCurrentTimestamp() < end)
	{
		long		pause = expects_order() ? ORDER_POLL_MS : activity_sample() ? SAMPLE_MS : ROUND_MS;
		int			events = WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
									   pause, PG_WAIT_EXTENSION);
		bool		was_request = has_new_file;

		has_new_file = false;
		ResetLatch(MyLatch);
		move_receiver();
		orders_carry_out();
		activity_close_if_asked();
		if (was_request)
		{
			warm_write_list_if_asked();
			warm_continue();
		}
		else if (events & WL_LATCH_SET)
			break;
	}
}

void
flint_janitor_main(Datum argument)
{
	TimestampTz next_sweep = 0;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
	watch_for_requests();
	BackgroundWorkerUnblockSignals();

	for (;;)
	{
		TimestampTz began;

		report();
		rest();
		checkpoint_if_images_began();
		ProcessMainLoopInterrupts();

		local_cache_resize();
		disk_share_trim_wal();
		replace_silent_receiver();
		warm_write_list_if_asked();
		if (RecoveryInProgress())
			oldest_snapshot_advance(versions_replayed_lsn());
		else
		{
			index_hints_log_if_due();
			statistics_log_if_due();
		}

		began = GetCurrentTimestamp();
		if ((began >= next_sweep || disk_share_may_be_exceeded()) && !RecoveryInProgress())
		{
			held_sweep(keep_reporting);
			next_sweep = began + Max(SWEEP_REST_FACTOR * (GetCurrentTimestamp() - began),
									 SWEEP_REST_MS_MIN * 1000);
		}
	}
}

void
janitor_install(void)
{
	BackgroundWorker worker = {
		.bgw_name = "flint janitor",
		.bgw_library_name = "flint",
		.bgw_function_name = "flint_janitor_main",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = 0,	/* it exits after each order */
	};

	RegisterBackgroundWorker(&worker);
}
