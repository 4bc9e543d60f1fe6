/*
 * read_ahead.c
 *	  Reads from the page server, with requests sent ahead of need.
 *
 * A page that was fetched early may have been changed and evicted by another
 * process since.  So a run remembers the LSN at which it was read, and is used
 * only if that LSN fits the version that is wanted at the time of the real
 * read, when we own the buffer's I/O and the page can no longer change.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "counters.h"
#include "local_cache.h"
#include "page_client.h"

#define RUN_BLOCKS 16

/* Within these limits, we read as far ahead of a scan as it has read so far. */
#define RUNS_AHEAD_MIN 6
#define RUNS_AHEAD_MAX 16

static PageRun runs[RUNS_IN_FLIGHT_MAX];
static unsigned next_victim;

/* The block after the last read, and how many consecutive blocks were read before it */
static BufferTag expected;
static BlockNumber streak;
static bool interrupted;

static BufferTag
tag_plus(const BufferTag *tag, int blocks)
{
	BufferTag	result = *tag;

	result.blockNum += blocks;
	return result;
}

static PageRun *
find_run(const BufferTag *tag)
{
	for (PageRun *run = runs; run < runs + lengthof(runs); run++)
	{
		BlockNumber offset = tag->blockNum - run->first.blockNum;

		if (run->state != RUN_EMPTY && offset < run->count)
		{
			BufferTag	candidate = tag_plus(&run->first, offset);

			if (BufferTagsEqual(&candidate, tag))
				return run;
		}
	}
	return NULL;
}

/* Returns a run to reuse, or NULL.  It prefers an empty one, and never waits for one in flight. */
static PageRun *
spare_run(void)
{
	PageRun    *victim = &runs[next_victim % lengthof(runs)];

	for (PageRun *run = runs; run < runs + lengthof(runs); run++)
		if (run->state == RUN_EMPTY)
			return run;
	next_victim++;
	return victim->state == RUN_READY ? victim : NULL;
}

/* Asks for those of the blocks that we neither have nor have asked for. */
void
read_ahead_hint(const BufferTag *first, int count)
{
	int			done = 0;

	while (done < count)
	{
		BufferTag	tag = tag_plus(first, done);
		PageRun    *run = find_run(&tag);

		if (run == NULL && local_cache_contains(&tag))
		{
			done++;
			continue;
		}
		if (run == NULL)
		{
			Version		version;

			if ((run = spare_run()) == NULL)
				return;
			if (run->pages == NULL)
				run->pages = MemoryContextAlloc(TopMemoryContext, RUN_BLOCKS * BLCKSZ);
			run->state = RUN_EMPTY;
			run->first = tag;
			run->count = Min(count - done, RUN_BLOCKS);
			version = version_of_pages(&tag, &run->count);
			page_client_send_run(run, version);
		}
		done = run->first.blockNum + run->count - first->blockNum;
	}
}

/*
 * Reads of one range right after another are a sequential scan.  Keep several
 * requests ahead of it, so that the page server and this process work at the
 * same time.  With few shared buffers, the ranges are only a block or two.
 */
void
read_ahead_note_read(const BufferTag *first, int count, BlockNumber fork_size)
{
	bool		follows = BufferTagsEqual(first, &expected);

	/* A look-up in the middle of a scan does not end it. */
	if (!follows && count == 1 && streak >= RUN_BLOCKS && !interrupted)
	{
		interrupted = true;
		return;
	}
	interrupted = false;
	streak = follows ? streak + count : count;
	if (follows && streak >= RUN_BLOCKS)
	{
		uint64		end = TYPEALIGN64(RUN_BLOCKS, (uint64) first->blockNum + count) +
			Min(Max(streak / RUN_BLOCKS, RUNS_AHEAD_MIN), RUNS_AHEAD_MAX) * RUN_BLOCKS;

		read_ahead_hint(first, Min(end, fork_size) - first->blockNum);
	}
	expected = tag_plus(first, count);
}

/* Copies pages out of the run that has the first of them, and returns how many. */
static int
take_from_run(const BufferTag *first, int count, Version version, void **pages)
{
	PageRun    *run = find_run(first);
	int			offset;

	if (run == NULL)
		return 0;
	page_client_await_run(run);
	if (run->state != RUN_READY ||
		run->lsn < version.unchanged_since || run->lsn > version.lsn)
	{
		run->state = RUN_EMPTY;
		return 0;
	}

	offset = first->blockNum - run->first.blockNum;
	count = Min(count, run->count - offset);
	for (int i = 0; i < count; i++)
		memcpy(pages[i], run->pages + (offset + i) * BLCKSZ, BLCKSZ);
	if (offset + count == run->count)
		run->state = RUN_EMPTY;
	counter_add(COUNTER_READ_AHEAD_PAGES_USED, count);
	return count;
}

void
read_stored_pages(const BufferTag *first, int count, void **pages)
{
	int			done = 0;

	while (done < count)
	{
		BufferTag	tag = tag_plus(first, done);
		int			wanted = Min(count - done, REQUEST_BLOCKS_MAX);
		Version		version = version_of_pages(&tag, &wanted);
		int			taken = take_from_run(&tag, wanted, version, pages + done);

		if (taken == 0)
			page_client_read(&tag, wanted, version, pages + done);
		done += taken ? taken : wanted;
	}
}
