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

/* Reading this many consecutive blocks makes a scan. */
#define SCAN_BLOCKS 16

/* More scattered blocks in a request would leave too few of those announced in flight. */
#define GATHERED_BLOCKS_MAX 16

/* Within these limits, we read as far ahead of a scan as it has read so far. */
#define RUNS_AHEAD_MIN 2
#define RUNS_AHEAD_MAX 8

static PageRun runs[RUNS_IN_FLIGHT_MAX];
static unsigned next_victim;

/* The run that takes further blocks, if its state says so */
static PageRun *gathering = runs;
static PageRun *used_last;

/* Consecutive blocks that have been read, perhaps with other reads between them */
typedef struct Streak
{
	BufferTag	next;
	BlockNumber length;
	BlockNumber hinted_end;		/* of what we have asked for ahead of them */
} Streak;

/*
 * The latest comes first.  An index scan in the table's order has two, which
 * leaves one for look-ups.  More could push out each other's runs.
 */
static Streak streaks[RUNS_IN_FLIGHT_MAX / (RUNS_AHEAD_MAX + 2)];

static BufferTag
tag_plus(const BufferTag *tag, int blocks)
{
	BufferTag	result = *tag;

	result.blockNum += blocks;
	return result;
}

static bool
is_of_fork(const PageRun *run, const BufferTag *tag)
{
	BufferTag	first = *tag;

	first.blockNum = run->first.blockNum;
	return BufferTagsEqual(&first, &run->first);
}

/* Also gives the block's position in the run. */
static PageRun *
find_run(const BufferTag *tag, int *index)
{
	for (PageRun *run = runs; run < runs + lengthof(runs); run++)
	{
		if (run->state == RUN_EMPTY || tag->blockNum < run->blocks[0] ||
			tag->blockNum > run->blocks[run->count - 1] || !is_of_fork(run, tag))
			continue;
		for (*index = 0; *index < run->count; ++*index)
			if (run->blocks[*index] == tag->blockNum)
				return run;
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

/* Any version is safe to ask for, since take_from_run() checks it.  This one is likely to fit. */
static void
send_gathered(void)
{
	PageRun    *run = gathering;
	Version		version = {PG_UINT64_MAX, 0};

	if (run->state != RUN_GATHERING)
		return;
	for (int i = 0; i < run->count; i++)
	{
		BufferTag	tag = tag_plus(&run->first, run->blocks[i] - run->blocks[0]);
		int			count = 1;
		Version		own;

		while (i + count < run->count && run->blocks[i + count] == tag.blockNum + count)
			count++;
		own = version_of_pages(&tag, &count);
		version.lsn = Min(version.lsn, own.lsn);
		version.unchanged_since = Max(version.unchanged_since, own.unchanged_since);
		i += count - 1;
	}
	version.unchanged_since = Min(version.unchanged_since, version.lsn);
	page_client_send_run(run, version);
}

/* Adds the blocks that we neither have nor have asked for to runs, and returns how far it got. */
static int
gather(const BufferTag *first, int count)
{
	for (int done = 0, index; done < count; done++)
	{
		BufferTag	tag = tag_plus(first, done);

		if (find_run(&tag, &index) != NULL || local_cache_contains(&tag))
			continue;
		if (gathering->state == RUN_GATHERING &&
			(!is_of_fork(gathering, &tag) || tag.blockNum < gathering->blocks[gathering->count - 1]))
			send_gathered();
		if (gathering->state != RUN_GATHERING)
		{
			PageRun    *run = spare_run();

			if (run == NULL)
				return done;
			if (run->pages == NULL)
				run->pages = MemoryContextAlloc(TopMemoryContext, RUN_BLOCKS * BLCKSZ);
			run->state = RUN_GATHERING;
			run->first = tag;
			run->count = 0;
			gathering = run;
		}
		gathering->blocks[gathering->count++] = tag.blockNum;
		if (gathering->count == RUN_BLOCKS)
			send_gathered();
	}
	return count;
}

/*
 * Postgres announces scattered reads one by one.  They gather while earlier
 * requests are under way, so that most requests have many blocks.
 */
void
read_ahead_hint(const BufferTag *first, int count)
{
	int			in_flight = 0;

	gather(first, count);
	for (PageRun *run = runs; run < runs + lengthof(runs); run++)
		in_flight += run->state == RUN_IN_FLIGHT ? run->count : 0;
	if (gathering->count > in_flight || gathering->count >= GATHERED_BLOCKS_MAX)
		send_gathered();
}

/*
 * Reads of one range right after another are a scan.  Keep several requests
 * ahead of it, so that the page server and this process work at the same time.
 * In an index scan, or with few shared buffers, a range is only a block or two.
 */
void
read_ahead_note_read(const BufferTag *first, int count, BlockNumber fork_size)
{
	int			at = 0;
	Streak		streak;

	while (at < lengthof(streaks) - 1 && !BufferTagsEqual(first, &streaks[at].next))
		at++;
	streak = BufferTagsEqual(first, &streaks[at].next) ? streaks[at] : (Streak) {0};
	if (streak.length > 0 && streak.length + count >= SCAN_BLOCKS)
	{
		BlockNumber ahead = Min(Max(streak.length / RUN_BLOCKS, RUNS_AHEAD_MIN), RUNS_AHEAD_MAX);
		uint64		end = TYPEALIGN64(RUN_BLOCKS, (uint64) first->blockNum + count) + ahead * RUN_BLOCKS;
		BufferTag	from = *first;

		from.blockNum = Max(from.blockNum, streak.hinted_end);
		if (from.blockNum < Min(end, fork_size))
			streak.hinted_end = from.blockNum + gather(&from, Min(end, fork_size) - from.blockNum);
		send_gathered();
	}
	memmove(streaks + 1, streaks, at * sizeof(Streak));
	streaks[0] = (Streak) {tag_plus(first, count), streak.length + count, streak.hinted_end};
}

/* Copies pages out of the run that has the first of them, and returns how many. */
static int
take_from_run(const BufferTag *first, int count, Version version, void **pages)
{
	int			index;
	int			taken = 0;
	PageRun    *run = find_run(first, &index);

	if (run == NULL)
		return 0;
	if (run == gathering)
		send_gathered();

	/* The memory that was used last is still in the processor's cache. */
	if (run->state == RUN_IN_FLIGHT && used_last != NULL && used_last->state != RUN_READY)
	{
		char	   *own = run->pages;

		run->pages = used_last->pages;
		used_last->pages = own;
	}
	used_last = run;
	page_client_await_run(run);
	if (run->state != RUN_READY ||
		run->lsn < version.unchanged_since || run->lsn > version.lsn)
	{
		run->state = RUN_EMPTY;
		return 0;
	}

	while (taken < count && index < run->count && run->blocks[index] == first->blockNum + taken)
		memcpy(pages[taken++], run->pages + index++ * BLCKSZ, BLCKSZ);
	if (index == run->count)
		run->state = RUN_EMPTY;
	counter_add(COUNTER_READ_AHEAD_PAGES_USED, taken);
	return taken;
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
		{
			page_client_read(&tag, wanted, version, pages + done);
			streaks[0].hinted_end = 0;	/* what was asked for ahead may be lost too */
		}
		done += taken ? taken : wanted;
	}
}
