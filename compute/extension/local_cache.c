/*
 * local_cache.c
 *	  Pages kept on the compute's disk after they leave shared buffers.
 *
 * A cached page is the current one, unless a dirty buffer has a newer one.
 * That holds because every write of a page comes through here, replay never
 * skips a cached block, and a fetched page is added only by the process that
 * owns its buffer's I/O.  So one process at a time adds or replaces a page.
 *
 * The file is an array of slots, found through a chained hash table and reused
 * by a clock sweep.  No lock is held during I/O.  The disk is not trusted: a
 * page's CRC stays in memory, and any failure is a miss.  Nothing here
 * allocates or throws an error, because truncation runs in a critical section.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "access/xlog.h"
#include "port/pg_crc32c.h"
#include "port/pg_iovec.h"
#include "storage/fd.h"
#include "utils/guc.h"
#include "utils/timestamp.h"

#include "counters.h"
#include "disk_share.h"
#include "flint.h"
#include "full_disk.h"
#include "local_cache.h"
#include "shared.h"

#define BLOCKS_PER_MB (1024 * 1024 / BLCKSZ)
#define SIZE_MB_MAX (8 * 1024 * 1024)
#define SLOTS_PER_BUCKET 4
#define LOCKS 128
#define STRETCH_BLOCKS_MAX 16
#define CLAIM_STEPS_MAX 4096
#define COMPLAINT_INTERVAL_MS 60000

/* Slots are numbered from 1, so that zeroed memory is an empty table. */
typedef uint32 SlotNumber;
#define NO_SLOT 0

typedef enum SlotState
{
	SLOT_FREE,
	SLOT_OWNED,					/* by one process, and in no chain */
	SLOT_COLD,
	SLOT_WARM,					/* used since the clock last passed it */
} SlotState;

/* A slot joins or leaves a chain only under that chain's lock. */
typedef struct Slot
{
	pg_atomic_uint32 state;
	SlotNumber	next;
	pg_crc32c	crc;
	BufferTag	tag;
} Slot;

typedef struct Cache
{
	pg_atomic_uint32 limit;		/* the last slot that may be used */
	pg_atomic_uint32 high_water;	/* the last that may be in use */
	pg_atomic_uint64 clock;
	pg_atomic_uint64 complained_at;
	Slot		slots[FLEXIBLE_ARRAY_MEMBER];
} Cache;

static int	size_mb;
static int	size_max_mb;

static Cache *cache;
static SlotNumber *buckets;
static uint32 bucket_count;
static LWLockPadded *locks;
static int	fd = -1;			/* inherited from the postmaster */

static bool
check_size(int *mb, void **extra, GucSource source)
{
	if (cache == NULL || *mb <= bucket_count * SLOTS_PER_BUCKET / BLOCKS_PER_MB)
		return true;
	GUC_check_errdetail("Raise \"flint.local_cache_size_max\" too, which needs a restart.");
	return false;
}

/* The largest capacity in pages.  It is valid only at startup, since the size can change later. */
Size
local_cache_capacity_max(void)
{
	return (Size) Max(size_mb, size_max_mb) * BLOCKS_PER_MB;
}

void
local_cache_install(void)
{
	Size		slots;

	DefineCustomIntVariable("flint.local_cache_size",
							"Disk space for pages that have left shared buffers.",
							"Zero turns the cache off.",
							&size_mb, 1024, 0, SIZE_MB_MAX,
							PGC_SIGHUP, GUC_UNIT_MB, check_size, NULL, NULL);
	DefineCustomIntVariable("flint.local_cache_size_max",
							"Size to which the local cache can be raised without a restart.",
							NULL,
							&size_max_mb, 16 * 1024, 1, SIZE_MB_MAX,
							PGC_POSTMASTER, GUC_UNIT_MB, NULL, NULL, NULL);

	slots = local_cache_capacity_max();
	bucket_count = slots / SLOTS_PER_BUCKET;
	shared_request("flint cache", offsetof(Cache, slots) + (1 + slots) * sizeof(Slot), &cache);
	shared_request("flint cache buckets", bucket_count * sizeof(SlotNumber), &buckets);
	shared_request_locks("FlintLocalCache", LOCKS, &locks);
}

void
local_cache_start(void)
{
	if ((fd = BasicOpenFile(LOCAL_CACHE_FILE, O_RDWR | O_CREAT | O_CLOEXEC)) < 0)
		shared_fail_on_file(FATAL, "create", LOCAL_CACHE_FILE);
	local_cache_resize();
}

static void
note_failure(const char *action)
{
	int			error = errno;
	TimestampTz now = GetCurrentTimestamp();

	counter_add(COUNTER_LOCAL_CACHE_FAILURES, 1);
	if (!TimestampDifferenceExceeds(pg_atomic_read_u64(&cache->complained_at), now,
									COMPLAINT_INTERVAL_MS))
		return;
	pg_atomic_write_u64(&cache->complained_at, now);
	errno = error;
	ereport(LOG_SERVER_ONLY,
			errmsg("could not %s file \"%s\": %m", action, LOCAL_CACHE_FILE),
			errdetail("Pages come from the page server instead."),
			errhidestmt(true), errhidecontext(true));
}

static bool
is_off(void)
{
	return pg_atomic_read_u32(&cache->high_water) == NO_SLOT;
}

static off_t
offset_of(SlotNumber number)
{
	return (off_t) (number - 1) * BLCKSZ;
}

static pg_crc32c
crc_of(const void *page)
{
	pg_crc32c	crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, page, BLCKSZ);
	return crc;
}

/* Locks the page's chain, and returns the link to its slot or else to NO_SLOT. */
static SlotNumber *
lock_link(const BufferTag *tag, LWLockMode mode, LWLock **lock)
{
	uint32		bucket = (hash_fork(tag) + tag->blockNum) % bucket_count;
	SlotNumber *link = &buckets[bucket];

	*lock = &locks[bucket % LOCKS].lock;
	LWLockAcquire(*lock, mode);
	while (*link != NO_SLOT && !BufferTagsEqual(&cache->slots[*link].tag, tag))
		link = &cache->slots[*link].next;
	return link;
}

/* Takes a page out of the table, if it is in slot "only" or that is NO_SLOT. */
static SlotNumber
take(const BufferTag *tag, SlotNumber only)
{
	LWLock	   *lock;
	SlotNumber *link = lock_link(tag, LW_EXCLUSIVE, &lock);
	SlotNumber	number = (only == NO_SLOT || only == *link) ? *link : NO_SLOT;

	if (number != NO_SLOT)
	{
		*link = cache->slots[number].next;
		pg_atomic_write_u32(&cache->slots[number].state, SLOT_OWNED);
	}
	LWLockRelease(lock);
	return number;
}

/* The slot's tag can change as we copy it, and then we find nothing there. */
static bool
take_slot(SlotNumber number)
{
	BufferTag	tag = cache->slots[number].tag;

	return take(&tag, number) != NO_SLOT;
}

static void
free_slot(SlotNumber number)
{
	if (number != NO_SLOT)
		pg_atomic_write_membarrier_u32(&cache->slots[number].state, SLOT_FREE);
}

static SlotNumber
claim_slot(void)
{
	for (int step = 0; step < CLAIM_STEPS_MAX; step++)
	{
		uint32		limit = pg_atomic_read_u32(&cache->limit);
		SlotNumber	number;
		pg_atomic_uint32 *state;
		uint32		seen;

		if (limit == 0)
			break;
		number = 1 + pg_atomic_fetch_add_u64(&cache->clock, 1) % limit;
		state = &cache->slots[number].state;
		seen = pg_atomic_read_u32(state);

		if (seen == SLOT_WARM)
			pg_atomic_compare_exchange_u32(state, &seen, SLOT_COLD);
		else if (seen == SLOT_COLD ? take_slot(number) :
				 seen == SLOT_FREE && pg_atomic_compare_exchange_u32(state, &seen, SLOT_OWNED))
			return number;
	}
	return NO_SLOT;
}

bool
local_cache_contains(const BufferTag *tag)
{
	LWLock	   *lock;
	bool		found;

	if (is_off())
		return false;
	found = *lock_link(tag, LW_SHARED, &lock) != NO_SLOT;
	LWLockRelease(lock);
	return found;
}

/* Returns the page's slot or NO_SLOT, and gives its CRC. */
static SlotNumber
find(const BufferTag *tag, pg_crc32c *crc)
{
	LWLock	   *lock;
	SlotNumber	number = *lock_link(tag, LW_SHARED, &lock);

	*crc = cache->slots[number].crc;
	LWLockRelease(lock);
	return number;
}

/*
 * Has the kernel start to read a page, and returns false if it is not cached.
 * If its slot goes to another page meanwhile, that read is merely wasted.
 */
bool
local_cache_prefetch(const BufferTag *tag)
{
	pg_crc32c	crc;
	SlotNumber	number = is_off() ? NO_SLOT : find(tag, &crc);

	return number != NO_SLOT &&
		posix_fadvise(fd, offset_of(number), BLCKSZ, POSIX_FADV_WILLNEED) == 0;
}

/*
 * Reads the first of these consecutive blocks if it is cached, with those that
 * follow it in the file too.  Returns how many blocks it has read.
 */
int
local_cache_read(const BufferTag *first, void **pages, int count)
{
	struct iovec stretch[STRETCH_BLOCKS_MAX];
	pg_crc32c	crcs[STRETCH_BLOCKS_MAX];
	BufferTag	tag = *first;
	SlotNumber	start;
	int			length = 0;
	int			done;
	ssize_t		bytes;
	int			error;

	if (is_off() || (start = find(&tag, &crcs[0])) == NO_SLOT)
		return 0;
	do
	{
		stretch[length] = (struct iovec) {pages[length], BLCKSZ};
		tag.blockNum++;
	} while (++length < Min(count, lengthof(stretch)) && find(&tag, &crcs[length]) == start + length);

	errno = EIO;				/* for a short read, or other bytes than ours */
	bytes = pg_preadv(fd, stretch, length, offset_of(start));
	error = errno;

	for (done = 0, tag = *first; done < length; done++, tag.blockNum++)
	{
		Slot	   *slot = &cache->slots[start + done];
		uint32		cold = SLOT_COLD;
		bool		intact = bytes >= (done + 1) * BLCKSZ && crc_of(pages[done]) == crcs[done];
		LWLock	   *lock;
		bool		still_there;

		/* The slot may have been given to another page during the read. */
		still_there = *lock_link(&tag, LW_SHARED, &lock) == start + done && slot->crc == crcs[done];
		if (still_there)
			pg_atomic_compare_exchange_u32(&slot->state, &cold, SLOT_WARM);
		LWLockRelease(lock);

		if (still_there && !intact)
		{
			free_slot(take(&tag, start + done));
			errno = error;
			note_failure("read");
		}
		if (!still_there || !intact)
			break;
	}
	counter_add(COUNTER_LOCAL_CACHE_HITS, done);
	return done;
}

/* Claims a slot for a page, or returns NO_SLOT.  Either way, its earlier version is dropped. */
static SlotNumber
own_slot_for(const BufferTag *tag)
{
	SlotNumber	number = take(tag, NO_SLOT);

	if (number == NO_SLOT)
		number = claim_slot();

	/* Either we see a lower limit here, or local_cache_resize() waits for us. */
	if (number <= pg_atomic_read_membarrier_u32(&cache->limit))
		return number;
	free_slot(number);
	return NO_SLOT;
}

static void
publish(const BufferTag *tag, SlotNumber number, const void *page)
{
	Slot	   *slot = &cache->slots[number];
	SlotNumber *link;
	LWLock	   *lock;

	slot->tag = *tag;
	slot->crc = crc_of(page);
	slot->next = NO_SLOT;
	link = lock_link(tag, LW_EXCLUSIVE, &lock);
	Assert(*link == NO_SLOT);
	*link = number;
	pg_atomic_write_u32(&slot->state, SLOT_COLD);
	LWLockRelease(lock);
}

/* Stores consecutive blocks in consecutive slots that we own. */
static void
fill_slots(BufferTag tag, SlotNumber first, const struct iovec *pages, int count)
{
	bool		written;

	errno = ENOSPC;				/* for a short write */
	written = pg_pwritev(fd, pages, count, offset_of(first)) == count * BLCKSZ;
	if (written)
		counter_add(COUNTER_LOCAL_CACHE_WRITES, count);
	else
		note_failure("write");

	for (int i = 0; i < count; i++, tag.blockNum++)
	{
		if (written)
			publish(&tag, first + i, pages[i].iov_base);
		else
			free_slot(first + i);
	}
}

/* Caches consecutive pages.  Even if that fails, their earlier versions are dropped. */
void
local_cache_write(const BufferTag *first, const void *const *pages, int count)
{
	struct iovec stretch[STRETCH_BLOCKS_MAX];
	int			length = 0;
	SlotNumber	start = NO_SLOT;
	BufferTag	start_tag = *first;
	BufferTag	tag = *first;

	if (is_off())
		return;
	for (int i = 0; i <= count; i++, tag.blockNum++)
	{
		SlotNumber	number = i < count ? own_slot_for(&tag) : NO_SLOT;

		if (length > 0 && (number != start + length || length == lengthof(stretch)))
		{
			fill_slots(start_tag, start, stretch, length);
			length = 0;
		}
		if (length == 0)
		{
			start = number;
			start_tag = tag;
		}
		if (number != NO_SLOT)
			stretch[length++] = (struct iovec) {unconstify(void *, pages[i]), BLCKSZ};
	}
}

/* Goes down from *number to the next slot in use, and copies its tag. */
static bool
next_used(SlotNumber *number, BufferTag *tag)
{
	*number = Min(*number, pg_atomic_read_u32(&cache->high_water) + 1);
	while (--*number != NO_SLOT)
	{
		if (pg_atomic_read_u32(&cache->slots[*number].state) >= SLOT_COLD)
		{
			*tag = cache->slots[*number].tag;
			return true;
		}
	}
	return false;
}

/* Drops a range of blocks from the cache.  Nobody may be reading or writing them. */
void
local_cache_forget(RelFileLocator locator, ForkNumber fork, BlockNumber first, BlockNumber end)
{
	BufferTag	tag;

	if (end <= first)
		return;

	/* A look-up costs about as much as looking at this many slots. */
	if (end - first < pg_atomic_read_u32(&cache->high_water) / 16)
	{
		for (InitBufferTag(&tag, &locator, fork, first); tag.blockNum < end; tag.blockNum++)
			free_slot(take(&tag, NO_SLOT));
		return;
	}

	for (SlotNumber number = PG_UINT32_MAX; next_used(&number, &tag);)
		if (BufTagMatchesRelFileLocator(&tag, &locator) && tag.forkNum == fork &&
			tag.blockNum >= first)
			free_slot(take(&tag, number));
}

void
local_cache_forget_database(Oid database)
{
	BufferTag	tag;

	for (SlotNumber number = PG_UINT32_MAX; next_used(&number, &tag);)
		if (tag.dbOid == database)
			free_slot(take(&tag, number));
}

void
local_cache_clear(void)
{
	BufferTag	tag;

	for (SlotNumber number = PG_UINT32_MAX; next_used(&number, &tag);)
		free_slot(take(&tag, number));
}

/* Returns the configured number of slots, or fewer if the disk or the tenant lacks the room. */
static uint32
affordable_slots(void)
{
	int64		slots = Min((int64) size_mb * BLOCKS_PER_MB, disk_share_for_cache() / BLCKSZ);
	struct statvfs disk;
	struct stat file;

	if (fstatvfs(fd, &disk) == 0 && fstat(fd, &file) == 0)
	{
		int64		bytes = (int64) disk.f_bavail * disk.f_frsize + (int64) file.st_blocks * 512;
		int64		spared_mb = (int64) max_wal_size_mb + flint_disk_reserve_mb;

		slots = Min(slots, bytes / BLCKSZ - spared_mb * BLOCKS_PER_MB);
	}
	return Max(slots, 0);
}

/* Only one process may call this: the postmaster at start, and then the janitor. */
void
local_cache_resize(void)
{
	uint32		limit = affordable_slots();
	uint32		high_water = pg_atomic_read_u32(&cache->high_water);

	if (limit >= high_water)
	{
		pg_atomic_write_membarrier_u32(&cache->high_water, limit);
		pg_atomic_write_membarrier_u32(&cache->limit, limit);
		return;
	}

	pg_atomic_write_membarrier_u32(&cache->limit, limit);
	for (SlotNumber number = high_water; number > limit; number--)
	{
		while (pg_atomic_read_u32(&cache->slots[number].state) != SLOT_FREE)
		{
			if (take_slot(number))
				free_slot(number);
			else
				pg_usleep(1000);	/* its owner is writing to it */
		}
	}
	pg_atomic_write_membarrier_u32(&cache->high_water, limit);
	if (ftruncate(fd, (off_t) limit * BLCKSZ) != 0)
		note_failure("truncate");
}

/* Returns the current capacity in pages. */
uint32
local_cache_capacity(void)
{
	return pg_atomic_read_u32(&cache->limit);
}

/* Lists the cached pages.  The list is only advice, since a tag can be torn or out of date. */
int
local_cache_list(BufferTag *tags, int count_max)
{
	int			count = 0;

	for (SlotNumber number = PG_UINT32_MAX; count < count_max && next_used(&number, &tags[count]);)
		count++;
	return count;
}
