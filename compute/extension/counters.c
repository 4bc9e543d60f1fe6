/*
 * counters.c
 *	  What a compute has done since it started.
 *
 * Index scans add to a counter for every page that they read, so each process
 * has a row of its own and no cache line is contended.  When a process exits,
 * the next one with its ProcNumber keeps adding to that row.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/standbyhints.h"
#include "access/xact.h"
#include "executor/instrument.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/proc.h"

#include "counters.h"
#include "shared.h"

#define ROWS (MaxBackends + NUM_AUXILIARY_PROCS)

typedef union Row
{
	pg_atomic_uint64 values[COUNTERS];
	char		padding[CACHELINEALIGN(COUNTERS * sizeof(pg_atomic_uint64))];
} Row;

static Row *rows;

const char *const counter_names[COUNTERS] = {
	[COUNTER_TRANSACTIONS] = "transactions",
	[COUNTER_BUFFER_HITS] = "buffer_hits",
	[COUNTER_BUFFER_READS] = "buffer_reads",
	[COUNTER_PAGE_REQUESTS] = "page_requests",
	[COUNTER_PAGES_FETCHED] = "pages_fetched",
	[COUNTER_READ_AHEAD_PAGES_USED] = "read_ahead_pages_used",
	[COUNTER_SIZE_REQUESTS] = "size_requests",
	[COUNTER_SLRU_PAGES_FETCHED] = "slru_pages_fetched",
	[COUNTER_CSN_PAGES_FETCHED] = "csn_pages_fetched",
	[COUNTER_LOCAL_CACHE_HITS] = "local_cache_hits",
	[COUNTER_LOCAL_CACHE_WRITES] = "local_cache_writes",
	[COUNTER_LOCAL_CACHE_FAILURES] = "local_cache_failures",
	[COUNTER_HELD_PAGES_WRITTEN] = "held_pages_written",
	[COUNTER_HELD_PAGES_READ] = "held_pages_read",
	[COUNTER_INDEX_HINTS_SET] = "index_hints_set",
	[COUNTER_INDEX_ENTRIES_SKIPPED] = "index_entries_skipped",
	[COUNTER_INDEX_HINT_RECORDS] = "index_hint_records",
	[COUNTER_STANDBY_SAFE_FLAGS_CLEARED] = "standby_safe_flags_cleared",
	[COUNTER_PAGES_WARMED] = "pages_warmed",
	[COUNTER_FRESH_READ_REQUESTS] = "fresh_read_requests",
	[COUNTER_REPLAY_BLOCKS_SKIPPED] = "replay_blocks_skipped",
};

void
counters_request_memory(void)
{
	shared_request("flint counters", ROWS * sizeof(Row), &rows);
}

static void
count_hints(StandbyHintEvent event, int count)
{
	static const Counter counters[] = {
		[STANDBY_HINT_SET] = COUNTER_INDEX_HINTS_SET,
		[STANDBY_HINT_USED] = COUNTER_INDEX_ENTRIES_SKIPPED,
		[STANDBY_HINT_FLAG_CLEARED] = COUNTER_STANDBY_SAFE_FLAGS_CLEARED,
	};

	counter_add(counters[event], count);
}

/*
 * Passes on what Postgres has counted in this process since the last call.  A
 * parallel worker's counts go to its leader, and replay's are no query's.
 */
void
counters_note_buffers(void)
{
	static int64 hits;
	static int64 reads;

	if (IsParallelWorker() || AmStartupProcess())
		return;
	counter_add(COUNTER_BUFFER_HITS, pgBufferUsage.shared_blks_hit - hits);
	counter_add(COUNTER_BUFFER_READS, pgBufferUsage.shared_blks_read - reads);
	hits = pgBufferUsage.shared_blks_hit;
	reads = pgBufferUsage.shared_blks_read;
}

static void
count_transaction(XactEvent event, void *argument)
{
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT && event != XACT_EVENT_PREPARE)
		return;
	if (AmRegularBackendProcess())
		counter_add(COUNTER_TRANSACTIONS, 1);
	counters_note_buffers();
}

void
counters_install(void)
{
	RegisterXactCallback(count_transaction, NULL);
	standby_hint_count_hook = count_hints;
}

void
counter_add(Counter counter, int64 amount)
{
	pg_atomic_uint64 *value;

	if (MyProcNumber == INVALID_PROC_NUMBER)
		return;
	value = &rows[MyProcNumber].values[counter];
	pg_atomic_write_u64(value, pg_atomic_read_u64(value) + amount);
}

uint64
counter_value(Counter counter)
{
	uint64		sum = 0;

	for (int i = 0; i < ROWS; i++)
		sum += pg_atomic_read_u64(&rows[i].values[counter]);
	return sum;
}
