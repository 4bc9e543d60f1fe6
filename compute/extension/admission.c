/*
 * admission.c
 *	  Which fetched pages go into the local cache.
 *
 * One scan of a large table would push out the pages that are in use, and spend
 * half of its time writing pages that nobody may read again.  So its pages are
 * cached only when they are fetched for the second time.
 *
 * Fetches leave marks in a table with as many entries as the cache has slots.
 * A table much larger than the cache overwrites its own marks, so it is never
 * cached by scans.  The marks are only advice, and need no lock.
 */
#include "postgres.h"

#include "local_cache.h"
#include "shared.h"

/* Postgres likewise protects shared buffers from scans of tables above a quarter of their size. */
#define LARGE_FORKS_PER_CACHE 4

static volatile uint16 *marks;

void
admission_install(void)
{
	shared_request("flint admission", local_cache_capacity_max() * sizeof(uint16), &marks);
}

/* Records a fetch of these blocks, and returns whether they should be cached. */
bool
admission_note_fetch(const BufferTag *first, int count, BlockNumber fork_size)
{
	uint32		capacity = local_cache_capacity();
	uint64		position = (uint64) hash_fork(first) + first->blockNum;
	bool		seen = true;

	if (capacity == 0)
		return false;

	/* Only a scan reads several blocks at a time. */
	if (count == 1 || fork_size <= capacity / LARGE_FORKS_PER_CACHE)
		return true;

	for (int i = 0; i < count; i++, position++)
	{
		uint16		mark = 1 + position / capacity % PG_UINT16_MAX;

		seen &= marks[position % capacity] == mark;
		marks[position % capacity] = mark;
	}
	return seen;
}
