/*
 * index_hints.c
 *	  Passing the marks on dead index entries from one compute to others.
 *
 * A primary logs a page's LP_DEAD bits in a NOOP record, which stock ignores.
 * The record names the page's LSN and does not change it, so it applies to that
 * version or to none, and needs no lock to keep its place among the page's
 * other records.  Each row's deletion committed before its entry was marked, so
 * the bits hold for every snapshot from the record on.
 *
 * Hints may be lost, so nothing waits for them.  A read does not wait for their
 * ingest, a commit does not wait for their quorum, and none is logged while
 * writers are held back.
 *
 * A record for many rows is tiny beside the WAL that those rows took, and is
 * logged at once.  The others share a small part of the WAL.  Beyond that we
 * only note the page, and the janitor logs it later, with whatever bits it has
 * by then.  A replica notes its pages too, for a peer that warms from it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/catalog.h"
#include "catalog/pg_control.h"
#include "utils/rel.h"
#include "utils/resowner.h"
#include "utils/timestamp.h"

#include "counters.h"
#include "index_hints.h"
#include "local_cache.h"
#include "quorum.h"
#include "shared.h"
#include "throttle.h"

/* This includes the format's version.  A reader ignores any other NOOP record. */
#define MAGIC "LPD1"

#define MANY_ROWS 32

/* Each byte of a record for fewer rows is paid for with this many bytes of WAL. */
#define PRICE 256

/*
 * Credit is WAL that has not paid for a record yet.  Sessions leave half of it
 * to the janitor, whose records cover more rows each.
 */
#define CREDIT_BYTES_MAX (4 << 20)

/* With less WAL than this between two looks, the janitor needs no credit. */
#define QUIET_BYTES 8192
#define LOOK_INTERVAL_MS 400
#define PAGES_PER_LOOK_MAX 1024

/* libs/pg/src/index.rs reads these records. */
StaticAssertDecl(offsetof(IndexPageHints, dead) == 28 && sizeof(IndexPageHints) == 80,
				 "the format of index hints has changed");

typedef struct Shared
{
	slock_t		lock;			/* free in zeroed memory */
	XLogRecPtr	paid_until;
	int			unlogged_count;

	/* A page takes the place of any other with its hash.  A free place is all zeros. */
	BufferTag	unlogged[UNLOGGED_PAGES_MAX];
} Shared;

static Shared *shared;

/* This is held from copying the hints of a page that nobody has locked until they are logged. */
static LWLockPadded *copy_lock;

static xlog_phase_hook_type next_end_of_wal_hook;

/* The end of this process's last record, until it is flushed */
static XLogRecPtr unflushed;

static bool
is_used(const BufferTag *tag)
{
	return RelFileNumberIsValid(BufTagGetRelNumber(tag));
}

/* Puts a page, or zeros, into a place of the table, and returns what was there. */
static BufferTag
exchange_unlogged(uint32 place, BufferTag tag)
{
	BufferTag	old;

	SpinLockAcquire(&shared->lock);
	old = shared->unlogged[place];
	shared->unlogged[place] = tag;
	shared->unlogged_count += is_used(&tag) - is_used(&old);
	SpinLockRelease(&shared->lock);
	return old;
}

static void
note_unlogged(const BufferTag *tag)
{
	(void) exchange_unlogged((hash_fork(tag) + tag->blockNum) % UNLOGGED_PAGES_MAX, *tag);
}

/* Pays for a record of the largest size, if that leaves more credit than "spared". */
static bool
pay(uint64 spared)
{
	XLogRecPtr	now = GetXLogInsertRecPtr();
	XLogRecPtr	until;
	bool		can_pay;

	SpinLockAcquire(&shared->lock);
	until = Max(shared->paid_until, now - CREDIT_BYTES_MAX) +
		PRICE * MAXALIGN(SizeOfXLogRecord + SizeOfXLogRecordDataHeaderShort + sizeof(IndexPageHints));
	can_pay = until + spared <= now;
	if (can_pay)
		shared->paid_until = until;
	SpinLockRelease(&shared->lock);
	return can_pay;
}

/* Returns the size that a record needs, or 0 if the page has no marks. */
static Size
hints_of_page(const BufferTag *tag, Page page, IndexPageHints *hints)
{
	memcpy(hints->magic, MAGIC, sizeof(hints->magic));
	hints->locator = BufTagGetRelFileLocator(tag);
	hints->blkno = tag->blockNum;
	return IndexPageGetHints(page, hints);
}

/*
 * Does the same for a page in shared buffers or the local cache.  Its relation
 * may be gone, so this reads no page in.  Nor does it wait for a page's lock,
 * whose holder may be waiting for storage.
 */
static Size
hints_of_cached_page(const BufferTag *tag, IndexPageHints *hints)
{
	static ResourceOwner owner;
	ResourceOwner outer = CurrentResourceOwner;
	uint32		hash = BufTableHashCode(unconstify(BufferTag *, tag));
	PGAlignedBlock copy;
	void	   *page = copy.data;
	Size		size = 0;
	int			id;

	LWLockAcquire(BufMappingPartitionLock(hash), LW_SHARED);
	id = BufTableLookup(unconstify(BufferTag *, tag), hash);
	LWLockRelease(BufMappingPartitionLock(hash));

	CurrentResourceOwner = owner = owner ? owner : ResourceOwnerCreate(NULL, "index hints");
	if (id >= 0 && ReadRecentBuffer(BufTagGetRelFileLocator(tag), MAIN_FORKNUM, tag->blockNum, id + 1))
	{
		LWLock	   *lock = BufferDescriptorGetContentLock(GetBufferDescriptor(id));

		if (LWLockConditionalAcquire(lock, LW_SHARED))
		{
			size = hints_of_page(tag, BufferGetPage(id + 1), hints);
			LWLockRelease(lock);
		}
		else
			note_unlogged(tag);
		ReleaseBuffer(id + 1);
	}
	else if (local_cache_read(tag, &page, 1) == 1)
		size = hints_of_page(tag, page, hints);
	CurrentResourceOwner = outer;
	return size;
}

static void
log_hints(const IndexPageHints *hints, Size size)
{
	XLogRecPtr	last_of_transaction = XactLastRecEnd;

	if (size == 0)
		return;
	XLogBeginInsert();
	XLogRegisterData(hints, size);
	XLogSetRecordFlags(XLOG_MARK_UNIMPORTANT);
	unflushed = XLogInsert(RM_XLOG_ID, XLOG_NOOP);
	XLogSetAsyncXactLSN(unflushed);
	counter_add(COUNTER_INDEX_HINT_RECORDS, 1);

	/* A transaction that has written only temporary tables would now wait at its commit. */
	XactLastRecEnd = last_of_transaction;
}

/* The WAL writer takes longer than a new replica's start, which should include the hints. */
static void
send_logged(void)
{
	if (XLogRecPtrIsInvalid(unflushed))
		return;
	XLogFlush(unflushed);
	quorum_wake_pusher();
	unflushed = InvalidXLogRecPtr;
}

static void
end_transaction(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_PARALLEL_COMMIT)
		send_logged();
}

/* Catalogs are left out, because a replica's logical slots read them as of the past. */
static void
note_new_marks(Relation index, Relation table, Buffer buffer, int rows)
{
	const BufferTag *tag;
	IndexPageHints hints;

	if (!RelationNeedsWAL(index) || IsCatalogRelation(table) || RelationIsUsedAsCatalogTable(table))
		return;
	tag = &GetBufferDescriptor(buffer - 1)->tag;
	if (!RecoveryInProgress() && throttle_has_room() && (rows >= MANY_ROWS || pay(CREDIT_BYTES_MAX / 2)))
		log_hints(&hints, hints_of_page(tag, BufferGetPage(buffer), &hints));
	else
		note_unlogged(tag);
}

static void
log_noted_pages(int count_max, bool must_pay)
{
	static uint32 place;

	for (int i = 0; i < UNLOGGED_PAGES_MAX && count_max > 0 && shared->unlogged_count > 0; i++)
	{
		if (is_used(&shared->unlogged[place]))
		{
			IndexPageHints hints;
			BufferTag	tag;

			if (!throttle_has_room() || (must_pay && !pay(0)))
				break;
			tag = exchange_unlogged(place, (BufferTag) {0});
			LWLockAcquire(&copy_lock->lock, LW_EXCLUSIVE);
			log_hints(&hints, hints_of_cached_page(&tag, &hints));
			LWLockRelease(&copy_lock->lock);
			count_max--;
		}
		place = (place + 1) % UNLOGGED_PAGES_MAX;
	}
	send_logged();
}

/* The janitor of a primary calls this in each round. */
void
index_hints_log_if_due(void)
{
	static TimestampTz looked_at;
	static XLogRecPtr seen;

	if (!TimestampDifferenceExceeds(looked_at, GetCurrentTimestamp(), LOOK_INTERVAL_MS))
		return;
	log_noted_pages(PAGES_PER_LOOK_MAX, GetXLogInsertRecPtr() - seen >= QUIET_BYTES);
	looked_at = GetCurrentTimestamp();
	seen = GetXLogInsertRecPtr();
}

static void
log_at_stop(void)
{
	if (next_end_of_wal_hook)
		next_end_of_wal_hook();
	log_noted_pages(UNLOGGED_PAGES_MAX, false);
}

/*
 * Call this once no cache has a dropped database's pages.  A new copy of its
 * template under the same OID would have the same pages, with live rows.
 */
void
index_hints_wait_for_copies(void)
{
	LWLockAcquire(&copy_lock->lock, LW_EXCLUSIVE);
	LWLockRelease(&copy_lock->lock);
}

/* Returns false for any other record. */
bool
index_hints_decode(XLogReaderState *record, IndexPageHints *hints)
{
	Size		size = XLogRecGetDataLen(record);

	if (XLogRecGetRmid(record) != RM_XLOG_ID || (XLogRecGetInfo(record) & ~XLR_INFO_MASK) != XLOG_NOOP ||
		size < offsetof(IndexPageHints, dead) || size > sizeof(*hints))
		return false;
	memset(hints, 0, sizeof(*hints));
	memcpy(hints, XLogRecGetData(record), size);
	return memcmp(hints->magic, MAGIC, sizeof(hints->magic)) == 0;
}

/* Fills a list that has room for UNLOGGED_PAGES_MAX pages, and returns their number. */
int
index_hints_list_unlogged(IndexPageHints *list)
{
	int			count = 0;

	for (int place = 0; place < UNLOGGED_PAGES_MAX && shared->unlogged_count > 0; place++)
	{
		BufferTag	tag;

		SpinLockAcquire(&shared->lock);
		tag = shared->unlogged[place];
		SpinLockRelease(&shared->lock);
		count += is_used(&tag) && hints_of_cached_page(&tag, &list[count]) > 0;
	}
	return count;
}

/* Marks a pinned page.  The hints must hold from oldest_snapshot_lsn() on. */
void
index_hints_add(Buffer buffer, const IndexPageHints *hints, bool are_logged)
{
	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	if (IndexPageAddHints(BufferGetPage(buffer), hints, true))
	{
		MarkBufferDirtyHint(buffer, true);
		if (!are_logged)
			note_unlogged(&GetBufferDescriptor(buffer - 1)->tag);
	}
	LockBuffer(buffer, BUFFER_LOCK_UNLOCK);
}

/* Call this before handover_install(), whose record must be the last before a clean stop. */
void
index_hints_install(void)
{
	shared_request("flint index hints", sizeof(Shared), &shared);
	shared_request_locks("FlintIndexHints", 1, &copy_lock);
	index_hints_set_hook = note_new_marks;
	next_end_of_wal_hook = end_of_wal_hook;
	end_of_wal_hook = log_at_stop;
	RegisterXactCallback(end_transaction, NULL);
}
