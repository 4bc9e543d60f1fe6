/*
 * page_client.c
 *	  A process's connection to the page server.
 *
 * Replies come in the order of the requests.  Runs of pages that were requested
 * for read-ahead wait in a queue, and are received into their own memory when a
 * later reply is wanted.  A request is safe to repeat, so after any failure we
 * drop the connection, with the runs that are in flight, and try the next
 * server that page_servers.c chooses.
 *
 * SLRU reads and truncation reach this code in critical sections, so it does
 * not allocate.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"
#include "postmaster/startup.h"
#include "storage/aio.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "counters.h"
#include "epoch.h"
#include "oldest_snapshot.h"
#include "page_client.h"
#include "page_servers.h"
#include "quorum.h"
#include "report.h"
#include "shared.h"
#include "wire.h"

/* This must be longer than the page server's own wait for WAL. */
#define REPLY_TIMEOUT_MS_MAX 30000

/* The first timeout if there are several servers.  It doubles each time that all were tried. */
#define REPLY_TIMEOUT_MS_MIN 1000

/* A server is avoided while it is this far behind the WAL. */
#define LAG_MS_MAX 250

#define RETRY_PAUSE_MS_MAX 200
#define PAUSE_SLICE_MS 10
#define COMPLAINT_INTERVAL_MS 10000

#define TAG_WELCOME 'K'

typedef struct pg_attribute_packed() ReadRequest
{
	RelFileLocator locator;
	uint8		fork;
	uint64		oldest_running_xid;
	XLogRecPtr	oldest_snapshot;
	BlockNumber blocks[REQUEST_BLOCKS_MAX];
} ReadRequest;

typedef struct pg_attribute_packed() SlruRequest
{
	uint8		kind;
	int64		number;
} SlruRequest;

typedef struct pg_attribute_packed() ChunkRequest
{
	RelFileLocator locator;
	uint8		fork;
	uint32		number;
} ChunkRequest;

/* Where the body of a reply goes: a fixed part, and then pages. */
typedef struct Reply
{
	char		tag;
	void	   *head;
	Size		head_bytes;
	void	  **pages;
	int			page_count;
	bool		may_be_empty;
	bool		may_be_shorter; /* head_bytes then becomes its length */
	bool		was_empty;
} Reply;

typedef enum Outcome
{
	OUTCOME_DONE,
	OUTCOME_RETRY,
	OUTCOME_GIVE_UP,
} Outcome;

static void keep_waiting(void);

static Wire wire = {"FLPG", 3, PORT_PAGES, REPLY_TIMEOUT_MS_MAX, keep_waiting};
static uint32 wait_event;

/* How long the request in progress waits for a server, if there is another to try */
static int	patience_ms;

/* When that request was first seen to wait, or 0, and how far the safekeepers had the WAL then */
static TimestampTz slow_since;
static XLogRecPtr durable_then;

/* How many of our caller's holds on interrupts are safe to override */
static uint32 harmless_holds;

/* The LSN at which the request in progress reads */
static XLogRecPtr request_lsn = PG_UINT64_MAX;

/* True during a request.  It stays set if an error interrupts us, perhaps in mid-frame. */
static bool in_use;

static PageRun *runs[RUNS_IN_FLIGHT_MAX];
static int	run_count;

void
page_client_start(void)
{
	wait_event = WaitEventExtensionNew("FlintPageServer");
}

/* AIO's own exit callback comes first, and insists that no read is open. */
static void
abandon_read(int code, Datum argument)
{
	ReleaseAuxProcessResources(false);
}

static void
count_lock(LWLock *lock, LWLockMode mode, void *count)
{
	++*(uint32 *) count;
}

/*
 * smgr.c holds interrupts to protect its file descriptors, and so does every
 * lightweight lock.  A read can fail under all of those, so unless someone
 * else is holding interrupts too, let a cancel or a shutdown through.
 */
static void
handle_interrupts(void)
{
	uint32		held = InterruptHoldoffCount;
	uint32		harmless = harmless_holds;

	/* Replay may move on while we wait, and retention must not follow it. */
	report_waiting_read(request_lsn);

	ForEachLWLockHeldByMe(count_lock, &harmless);
	if (held > (AmStartupProcess() ? 1 : harmless) || CritSectionCount > 0)
		return;

	InterruptHoldoffCount = 0;
	if (AmStartupProcess())
	{
		before_shmem_exit(abandon_read, 0);
		ProcessStartupProcInterrupts();
		cancel_before_shmem_exit(abandon_read, 0);
	}
	else
		CHECK_FOR_INTERRUPTS();
	InterruptHoldoffCount = held;
}

static XLogRecPtr
durable_lsn(void)
{
	return RecoveryInProgress() ? versions_replayed_lsn() : quorum_lsn();
}

static void
keep_waiting(void)
{
	if (slow_since == 0)
	{
		slow_since = GetCurrentTimestamp();
		durable_then = durable_lsn();
	}

	/* A second server can join the map while we wait for the only one. */
	wire.timeout_ms = node_map_count(PORT_PAGES) > 1 ? patience_ms : REPLY_TIMEOUT_MS_MAX;
	handle_interrupts();
}

/* Lets a cancel through while the storage manager waits for a process or makes many requests. */
void
page_client_allow_cancel(void)
{
	harmless_holds = 1;
	handle_interrupts();
}

static void
disconnect(void)
{
	wire_close(&wire);
	while (run_count > 0)
		runs[--run_count]->state = RUN_EMPTY;
}

static void
begin_use(char tag)
{
	harmless_holds = (tag == 'R' || tag == 'S' || tag == 'U');
	patience_ms = REPLY_TIMEOUT_MS_MIN;
	slow_since = 0;

	/* After a promotion, requests must fail if the new epoch is fenced. */
	if (in_use || !wire_is_usable(&wire) || wire.epoch != epoch_current())
		disconnect();
	in_use = true;

	/* Others may be waiting for reads that we have staged. */
	if (CritSectionCount == 0)
		pgaio_submit_staged();
}

/* The page server waits for WAL, so see to it that the WAL is on its way. */
static void
release_wal(Version version)
{
	if (!RecoveryInProgress() && version.unchanged_since > quorum_lsn())
	{
		XLogFlush(version.unchanged_since);
		quorum_wake_pusher();
	}
}

static Outcome
receive(Reply *reply)
{
	char		tag;
	uint32		bytes;

	if (!wire_receive_header(&wire, &tag, &bytes))
		return OUTCOME_RETRY;
	if (tag == WIRE_TAG_ERROR)
		return wire_receive_error(&wire, bytes) == WIRE_RETRY ? OUTCOME_RETRY : OUTCOME_GIVE_UP;

	reply->was_empty = (bytes == 0);
	if (tag == reply->tag && reply->was_empty && reply->may_be_empty)
		return OUTCOME_DONE;
	if (tag == reply->tag && reply->may_be_shorter && bytes <= reply->head_bytes)
		reply->head_bytes = bytes;
	if (tag != reply->tag || bytes != reply->head_bytes + reply->page_count * BLCKSZ)
	{
		wire_fail(&wire, "unexpected reply with tag %d and %u bytes", tag, bytes);
		return OUTCOME_GIVE_UP;
	}

	if (!wire_receive(&wire, reply->head, reply->head_bytes))
		return OUTCOME_RETRY;
	for (int i = 0, adjacent; i < reply->page_count; i += adjacent)
	{
		char	   *first = reply->pages[i];

		for (adjacent = 1; i + adjacent < reply->page_count; adjacent++)
			if (reply->pages[i + adjacent] != first + adjacent * BLCKSZ)
				break;
		if (!wire_receive(&wire, first, adjacent * BLCKSZ))
			return OUTCOME_RETRY;
	}
	return OUTCOME_DONE;
}

static void
receive_oldest_run(void)
{
	PageRun    *run = runs[0];
	void	   *pages[REQUEST_BLOCKS_MAX];
	Reply		reply = {'r', &run->lsn, sizeof(run->lsn), pages, run->count};

	for (int i = 0; i < run->count; i++)
		pages[i] = run->pages + i * BLCKSZ;
	run->state = receive(&reply) == OUTCOME_DONE ? RUN_READY : RUN_EMPTY;
	memmove(runs, runs + 1, --run_count * sizeof(runs[0]));
	if (!wire.connected)
		disconnect();
}

static Outcome
try_request(int server, char tag, Version version, const void *body, Size bytes, Reply *reply)
{
	if (!wire.connected)
	{
		Reply		welcome = {TAG_WELCOME};
		Outcome		outcome = OUTCOME_RETRY;

		if (wire_connect(&wire, server))
			outcome = receive(&welcome);
		if (outcome != OUTCOME_DONE)
			return outcome;
	}

	if (!wire_send(&wire, tag, &version, sizeof(version), body, bytes))
		return OUTCOME_RETRY;
	while (run_count > 0)
		receive_oldest_run();
	return wire.connected ? receive(reply) : OUTCOME_RETRY;
}

/* Sleeps, but not past a change of the node map. */
static void
pause_for(int milliseconds, uint32 map)
{
	pgstat_report_wait_start(wait_event);
	for (; milliseconds > 0 && map == node_map_changes(); milliseconds -= PAUSE_SLICE_MS)
		pg_usleep(Min(milliseconds, PAUSE_SLICE_MS) * 1000L);
}

/* Goes round the servers until one answers.  A new node map begins a new round. */
static void
request(char tag, Version version, const void *body, Size bytes, Reply *reply)
{
	TimestampTz complained_at = 0;
	int			pause_ms = 0;
	bool		has_failed = false;
	char		verdict[sizeof(wire.address) + sizeof(wire.error) + 32];
	uint32		map = node_map_changes();

	/* These have a bit for each position in the map: tried in this round, and since a verdict. */
	uint32		tried = 0;
	uint32		tried_since = 0;

	request_lsn = version.lsn;
	release_wal(version);
	begin_use(tag);
	if (wire.connected && run_count == 0 && page_servers_should_leave(wire.address))
		disconnect();
	for (;;)
	{
		bool		is_old = wire.connected;
		int			server = is_old ? node_map_find(PORT_PAGES, wire.address) : page_servers_choose(tried);
		Outcome		outcome;

		pgstat_report_wait_start(wait_event);
		outcome = try_request(Max(server, 0), tag, version, body, bytes, reply);
		if (outcome == OUTCOME_DONE)
			break;
		disconnect();

		/* The loss of an old connection says little, because a server closes idle ones for room. */
		if (is_old && outcome == OUTCOME_RETRY && !wire.has_timed_out)
			continue;
		has_failed = true;
		page_servers_note_failure(wire.address);
		if (server >= 0 && map == node_map_changes())
		{
			tried |= 1U << server;

			/* Only this server may have the problem, so each of the others gets one try. */
			if (outcome == OUTCOME_GIVE_UP)
				snprintf(verdict, sizeof(verdict), "%s could not answer: %s", wire.address, wire.error);
			if (outcome == OUTCOME_GIVE_UP || tried_since != 0)
				tried_since |= 1U << server;
			if (page_servers_choose(tried_since) < 0)
				ereport(ERROR, errcode(ERRCODE_IO_ERROR), errmsg("page server %s", verdict));
		}

		if (TimestampDifferenceExceeds(complained_at, GetCurrentTimestamp(), COMPLAINT_INTERVAL_MS))
		{
			ereport(LOG_SERVER_ONLY,
					errmsg("waiting for page server %s: %s", wire.address, wire.error),
					errhidestmt(true), errhidecontext(true));
			complained_at = GetCurrentTimestamp();
		}
		if (page_servers_choose(tried) < 0)
		{
			tried = tried_since;
			patience_ms = Min(2 * patience_ms, REPLY_TIMEOUT_MS_MAX);
			pause_for(pause_ms, map);
			pause_ms = Min(2 * pause_ms + 1, RETRY_PAUSE_MS_MAX);
		}
		if (map != node_map_changes())
		{
			map = node_map_changes();
			tried = tried_since = pause_ms = 0;
			patience_ms = REPLY_TIMEOUT_MS_MIN;
		}
		shared_exit_if_postmaster_died();
		handle_interrupts();
	}
	pgstat_report_wait_end();
	in_use = false;
	request_lsn = PG_UINT64_MAX;
	if (has_failed)
		page_servers_note_recovery(wire.address);
}

/*
 * The page server sets hint bits only for transactions older than this.  It
 * can have a commit record before that backend has left the procarray, and a
 * hint so early would let another update the row, commit and be seen first.
 */
static uint64
oldest_running_xid(void)
{
	if (!TransactionIdIsNormal(MyProc->xmin))
		return 0;
	return FullTransactionIdFromAllowableAt(ReadNextFullTransactionId(), MyProc->xmin).value;
}

/* Fills in all but the blocks' numbers, and returns the request's length. */
static Size
begin_read_request(ReadRequest *body, const BufferTag *first, int count)
{
	Assert(count >= 1 && count <= REQUEST_BLOCKS_MAX);
	counter_add(COUNTER_PAGE_REQUESTS, 1);
	counter_add(COUNTER_PAGES_FETCHED, count);
	counters_note_buffers();	/* or a long query's fetches would show before its hits */
	body->locator = BufTagGetRelFileLocator(first);
	body->fork = BufTagGetForkNum(first);
	body->oldest_running_xid = oldest_running_xid();
	body->oldest_snapshot = oldest_snapshot_lsn();
	return offsetof(ReadRequest, blocks) + count * sizeof(BlockNumber);
}

void
page_client_read(const BufferTag *first, int count, Version version, void **pages)
{
	ReadRequest body;
	Size		bytes = begin_read_request(&body, first, count);
	XLogRecPtr	lsn;
	Reply		reply = {'r', &lsn, sizeof(lsn), pages, count};

	for (int i = 0; i < count; i++)
		body.blocks[i] = first->blockNum + i;
	request('R', version, &body, bytes, &reply);

	/* A reply that was slow for another reason, such as the object store, has newer WAL. */
	if (slow_since != 0 && lsn < Min(version.lsn, durable_then) &&
		TimestampDifferenceExceeds(slow_since, GetCurrentTimestamp(), LAG_MS_MAX))
		page_servers_note_lag(wire.address);
	if (lsn < version.unchanged_since || lsn > version.lsn)
		ereport(ERROR,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("page server %s read at %X/%X, outside the range from %X/%X to %X/%X",
					   wire.address, LSN_FORMAT_ARGS(lsn),
					   LSN_FORMAT_ARGS(version.unchanged_since), LSN_FORMAT_ARGS(version.lsn)));
}

/* A fork that does not exist has the size InvalidBlockNumber. */
void
page_client_sizes(RelFileLocator locator, Version version, BlockNumber *sizes)
{
	Reply		reply = {'s', sizes, (MAX_FORKNUM + 1) * sizeof(BlockNumber)};

	counter_add(COUNTER_SIZE_REQUESTS, 1);
	request('S', version, &locator, sizeof(locator), &reply);
}

/* Returns false if the page does not exist. */
bool
page_client_slru(SlruKind kind, int64 number, Version version, char *page)
{
	SlruRequest body = {kind, number};
	Reply		reply = {'l', page, BLCKSZ, .may_be_empty = true};

	counter_add(kind == SLRU_CSN ? COUNTER_CSN_PAGES_FETCHED : COUNTER_SLRU_PAGES_FETCHED, 1);
	request('L', version, &body, sizeof(body), &reply);
	return !reply.was_empty;
}

/* Fetches a chunk into a buffer that must have room.  Chunks change only when a primary stops. */
void
page_client_unlogged_chunk(RelFileLocator locator, ForkNumber fork, uint32 number, StringInfo chunk)
{
	ChunkRequest body = {locator, fork, number};
	Reply		reply = {'u', chunk->data, chunk->maxlen, .may_be_shorter = true};

	request('U', version_since_start(), &body, sizeof(body), &reply);
	chunk->len = reply.head_bytes;
}

/* Counts the stored blocks and relations.  InvalidOid stands for all databases or tablespaces. */
Usage
page_client_usage(Oid database, Oid tablespace)
{
	Oid			body[] = {database, tablespace};
	Usage		usage;
	Reply		reply = {'d', &usage, sizeof(usage)};

	request('D', version_of_everything(), body, sizeof(body), &reply);
	return usage;
}

void
page_client_send_run(PageRun *run, Version version)
{
	Assert(run->state != RUN_IN_FLIGHT);
	run->state = RUN_EMPTY;

	release_wal(version);
	begin_use('R');
	pgstat_report_wait_start(wait_event);
	if (wire.connected && run_count < RUNS_IN_FLIGHT_MAX)
	{
		ReadRequest body;
		Size		bytes = begin_read_request(&body, &run->first, run->count);

		for (int i = 0; i < run->count; i++)
			body.blocks[i] = run->blocks[i];
		run->state = RUN_IN_FLIGHT;
		runs[run_count++] = run;
		if (!wire_send(&wire, 'R', &version, sizeof(version), &body, bytes))
			disconnect();
	}
	pgstat_report_wait_end();
	in_use = false;
}

void
page_client_await_run(PageRun *run)
{
	if (run->state != RUN_IN_FLIGHT)
		return;

	begin_use('R');
	pgstat_report_wait_start(wait_event);
	while (run->state == RUN_IN_FLIGHT)
		receive_oldest_run();
	pgstat_report_wait_end();
	in_use = false;

	/* The read that follows should not wait for the same server again. */
	if (wire.has_timed_out)
		page_servers_note_failure(wire.address);
}

/* Does this server answer promptly, as of the newest WAL that it can have? */
bool
page_client_probe(int server)
{
	RelFileLocator nothing = {0};
	BlockNumber sizes[MAX_FORKNUM + 1];
	Reply		reply = {'s', sizes, sizeof(sizes)};
	Version		version = version_of_everything();

	version.unchanged_since = Min(version.lsn, durable_lsn());
	patience_ms = LAG_MS_MAX / 2;
	disconnect();
	return try_request(server, 'S', version, &nothing, sizeof(nothing), &reply) == OUTCOME_DONE;
}
