/*
 * counters.h
 *	  What a compute has done since it started.
 */
#ifndef FLINT_COUNTERS_H
#define FLINT_COUNTERS_H

typedef enum Counter
{
	COUNTER_PAGE_REQUESTS,
	COUNTER_PAGES_FETCHED,
	COUNTER_READ_AHEAD_PAGES_USED,
	COUNTER_SIZE_REQUESTS,
	COUNTER_SLRU_PAGES_FETCHED,
	COUNTER_CSN_PAGES_FETCHED,
	COUNTER_LOCAL_CACHE_HITS,
	COUNTER_LOCAL_CACHE_WRITES,
	COUNTER_LOCAL_CACHE_FAILURES,
	COUNTER_HELD_PAGES_WRITTEN,
	COUNTER_HELD_PAGES_READ,
	COUNTER_INDEX_HINTS_SET,
	COUNTER_INDEX_ENTRIES_SKIPPED,
	COUNTER_INDEX_HINT_RECORDS,
	COUNTER_STANDBY_SAFE_FLAGS_CLEARED,
	COUNTER_PAGES_WARMED,
	COUNTER_REPLAY_BLOCKS_SKIPPED,
} Counter;

#define COUNTERS (COUNTER_REPLAY_BLOCKS_SKIPPED + 1)

extern const char *const counter_names[COUNTERS];

extern void counters_request_memory(void);
extern void counters_install(void);
extern void counter_add(Counter counter, int amount);
extern uint64 counter_value(Counter counter);

#endif
