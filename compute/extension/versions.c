/*
 * versions.c
 *	  Which version of a page or a size to ask the page server for.
 *
 * A request names the LSN to read at and a lower one since which nothing has
 * changed; the page server waits only for the second.  To know the second, we
 * note an LSN whenever a change passes by shared buffers or leaves them.
 *
 * The notes go into hashed tables that have no keys.  An entry only rises, so
 * a collision makes a read wait for more WAL than it needs and is otherwise
 * harmless, and nothing is ever forgotten.
 *
 * A primary reads at the latest LSN.  A replica reads at the end of the last
 * record that it has replayed, except for the blocks that the record now being
 * replayed has already reached; see replay.c.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlogrecord.h"
#include "access/xlogrecovery.h"
#include "storage/spin.h"
#include "utils/guc.h"

#include "flint.h"
#include "shared.h"
#include "versions.h"

#define RELATION_ENTRIES 16384
#define LATEST_LSN PG_UINT64_MAX

typedef struct Versions
{
	/* The record being replayed, and the blocks that already have it */
	slock_t		record_lock;
	XLogRecPtr	record_end;
	int			reached_count;
	BufferTag	reached[XLR_MAX_BLOCK_ID + 1];

	pg_atomic_uint64 everything;
	pg_atomic_uint64 relations[RELATION_ENTRIES];
	pg_atomic_uint64 pages[FLEXIBLE_ARRAY_MEMBER];
} Versions;

static int	page_entries;
static Versions *versions;

void
versions_install(void)
{
	DefineCustomIntVariable("flint.last_written_entries",
							"Size of the table of LSNs at which pages last changed.",
							"A smaller table makes more reads wait for the page server.",
							&page_entries, 1 << 18, 1, 1 << 27,
							PGC_POSTMASTER, 0, NULL, NULL, NULL);
	shared_request("flint versions",
				   offsetof(Versions, pages) + page_entries * sizeof(pg_atomic_uint64),
				   &versions);
}

void
versions_start(void)
{
	SpinLockInit(&versions->record_lock);
	pg_atomic_init_u64(&versions->everything, flint_start_lsn);
}

static pg_atomic_uint64 *
relation_entry(RelFileLocator locator)
{
	return &versions->relations[hash_relation(locator) % RELATION_ENTRIES];
}

/* Neighbouring blocks get neighbouring entries, which suits a ranged read. */
static pg_atomic_uint64 *
page_entry(const BufferTag *tag, int offset)
{
	return &versions->pages[(hash_fork(tag) + tag->blockNum + offset) % page_entries];
}

static XLogRecPtr
relation_unchanged_since(RelFileLocator locator)
{
	XLogRecPtr	everything = pg_atomic_read_u64(&versions->everything);
	XLogRecPtr	relation = pg_atomic_read_u64(relation_entry(locator));

	return Max(everything, relation);
}

XLogRecPtr
versions_replayed_lsn(void)
{
	XLogRecPtr	replayed = GetXLogReplayRecPtr(NULL);

	return Max(replayed, flint_start_lsn);
}

static XLogRecPtr
read_lsn(void)
{
	return RecoveryInProgress() ? versions_replayed_lsn() : LATEST_LSN;
}

/* The end of the newest record that can have changed anything here. */
static XLogRecPtr
newest_change(void)
{
	return RecoveryInProgress() ? GetCurrentReplayRecPtr(NULL) : GetXLogInsertEndRecPtr();
}

/*
 * Returns the end of the record being replayed if it has reached the first
 * block, and lowers *count so that the answer holds for the whole range.
 */
static XLogRecPtr
record_that_reached(const BufferTag *first, int *count)
{
	RelFileLocator locator = BufTagGetRelFileLocator(first);
	XLogRecPtr	end = InvalidXLogRecPtr;

	SpinLockAcquire(&versions->record_lock);
	for (int i = 0; i < versions->reached_count; i++)
	{
		const BufferTag *tag = &versions->reached[i];
		BlockNumber offset = tag->blockNum - first->blockNum;

		if (offset >= *count || !BufTagMatchesRelFileLocator(tag, &locator) ||
			BufTagGetForkNum(tag) != BufTagGetForkNum(first))
			continue;
		if (offset == 0)
			end = versions->record_end;
		*count = Max(offset, 1);
	}
	SpinLockRelease(&versions->record_lock);
	return end;
}

/*
 * The version of *count blocks, or of fewer if one version cannot serve all.
 * It stays right for as long as the caller keeps the blocks' buffers busy.
 */
Version
version_of_pages(const BufferTag *first, int *count)
{
	XLogRecPtr	reached = InvalidXLogRecPtr;
	XLogRecPtr	lsn;
	XLogRecPtr	since;

	/*
	 * Look at the record before the replay position.  If the record ends in
	 * between, the position covers it; in the other order, neither would.
	 */
	if (RecoveryInProgress())
		reached = record_that_reached(first, count);
	lsn = read_lsn();
	lsn = Max(lsn, reached);

	pg_memory_barrier();
	since = relation_unchanged_since(BufTagGetRelFileLocator(first));
	for (int i = 0; i < *count; i++)
	{
		XLogRecPtr	changed = pg_atomic_read_u64(page_entry(first, i));

		since = Max(since, changed);
	}
	return (Version) {lsn, Min(since, lsn)};
}

/*
 * Use this only for a relation that this compute has not resized, or has
 * dropped since; relations.c keeps the others.  A drop counts as soon as its
 * replay begins.
 */
Version
version_of_sizes(RelFileLocator locator)
{
	XLogRecPtr	since = relation_unchanged_since(locator);
	XLogRecPtr	lsn = read_lsn();

	return (Version) {Max(lsn, since), since};
}

/* The version to request for data that this compute has never changed */
Version
version_since_start(void)
{
	return (Version) {read_lsn(), flint_start_lsn};
}

/* The version to request for data that may have changed at any time */
Version
version_of_everything(void)
{
	XLogRecPtr	lsn = read_lsn();

	return (Version) {lsn, lsn == LATEST_LSN ? GetXLogInsertEndRecPtr() : lsn};
}

void
versions_page_changed(const BufferTag *tag, XLogRecPtr lsn)
{
	pg_atomic_monotonic_advance_u64(page_entry(tag, 0), lsn);
}

/* Call this after a record that creates, truncates or drops the relation. */
void
versions_relation_changed(RelFileLocator locator)
{
	pg_atomic_monotonic_advance_u64(relation_entry(locator), newest_change());
}

/* Call this after a record that copies or drops a database. */
void
versions_everything_changed(void)
{
	pg_atomic_monotonic_advance_u64(&versions->everything, newest_change());
}

void
versions_begin_record(XLogRecPtr end)
{
	SpinLockAcquire(&versions->record_lock);
	versions->record_end = end;
	versions->reached_count = 0;
	SpinLockRelease(&versions->record_lock);
}

/*
 * From now on, a read of the block must include the record that ends at "end".
 * That needs no note if replay is already past the record.
 */
void
versions_record_reached(const BufferTag *tag, XLogRecPtr end)
{
	SpinLockAcquire(&versions->record_lock);
	if (end == versions->record_end)
	{
		int			i = 0;

		while (i < versions->reached_count && !BufferTagsEqual(&versions->reached[i], tag))
			i++;
		if (i == versions->reached_count && i < lengthof(versions->reached))
			versions->reached[versions->reached_count++] = *tag;
	}
	SpinLockRelease(&versions->record_lock);
}
