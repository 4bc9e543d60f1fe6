/*
 * held.c
 *	  Pages that stay on the primary's disk while storage cannot rebuild them.
 *
 * A transaction can touch any number of pages, so the index of held pages is
 * not in memory.  Each fork that has any gets a sparse file, with each page at
 * its usual offset; a page is absent if its header is zero.  A table of
 * counters spares the other forks the look-up.
 *
 * A held copy is always the last version that was written: a later write
 * replaces or releases it.  Most reasons to hold a page end without a write,
 * though, so the janitor goes over the files and asks hold_rules.c again.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "postmaster/interrupt.h"
#include "storage/fd.h"

#include "counters.h"
#include "disk_share.h"
#include "flint.h"
#include "held.h"
#include "shared.h"

#define HELD_DIR FLINT_DIR "/held"
#define HELD_NAME "%u.%u.%u.%d"
#define BUCKETS 8192
#define LOCKS 32

/* Counters for the forks that hash to one bucket.  They change only under the bucket's lock. */
typedef struct Bucket
{
	pg_atomic_uint32 files;
	uint64		writes;
} Bucket;

typedef struct HeldFile
{
	Bucket	   *bucket;
	LWLock	   *lock;
	RelFileLocator locator;
	ForkNumber	fork;
	int			fd;				/* -1 while closed */
	char		path[64];
} HeldFile;

static Bucket *buckets;
static LWLockPadded *locks;

void
held_install(void)
{
	shared_request("flint held pages", BUCKETS * sizeof(Bucket), &buckets);
	shared_request_locks("FlintHeldPages", LOCKS, &locks);
}

void
held_start(void)
{
	shared_make_directory(HELD_DIR);
}

static HeldFile
file_of(RelFileLocator locator, ForkNumber fork)
{
	uint32		hash = hash_relation(locator) + fork;

	return (HeldFile) {&buckets[hash % BUCKETS], &locks[hash % LOCKS].lock, locator, fork, -1};
}

static HeldFile
file_of_page(const BufferTag *tag)
{
	return file_of(BufTagGetRelFileLocator(tag), BufTagGetForkNum(tag));
}

pg_noreturn static void
fail(HeldFile *file, const char *action)
{
	int			error = errno;

	if (file->fd >= 0)
		close(file->fd);
	errno = error;
	shared_fail_on_file(ERROR, action, file->path);
}

/* Locks and opens the file.  Returns false, unlocked, if it does not exist. */
static bool
acquire(HeldFile *file, LWLockMode mode, bool create)
{
	if (!create && pg_atomic_read_u32(&file->bucket->files) == 0)
		return false;

	snprintf(file->path, sizeof(file->path), HELD_DIR "/" HELD_NAME,
			 file->locator.spcOid, file->locator.dbOid, file->locator.relNumber, file->fork);
	LWLockAcquire(file->lock, mode);
	file->fd = BasicOpenFile(file->path, O_RDWR);
	if (file->fd < 0 && errno == ENOENT)
	{
		if (!create)
		{
			LWLockRelease(file->lock);
			return false;
		}
		file->fd = BasicOpenFile(file->path, O_RDWR | O_CREAT);
		if (file->fd >= 0)
			pg_atomic_fetch_add_u32(&file->bucket->files, 1);
	}
	if (file->fd < 0)
		fail(file, "open");
	return true;
}

static void
release(HeldFile *file)
{
	close(file->fd);
	file->fd = -1;
	LWLockRelease(file->lock);
}

static void
remove_file(HeldFile *file)
{
	if (unlink(file->path) != 0)
		fail(file, "remove");
	pg_atomic_fetch_sub_u32(&file->bucket->files, 1);
}

/* Reads the first bytes of a page, at least its header.  Returns false if the page is not held. */
static bool
read_page(HeldFile *file, BlockNumber block, void *page, Size bytes)
{
	ssize_t		got = pg_pread(file->fd, page, bytes, (off_t) block * BLCKSZ);

	if (got >= 0)
		shared_check_writeback(file->fd, (off_t) block * BLCKSZ, file->path);
	if (got == 0 || (got >= (ssize_t) SizeOfPageHeaderData && PageIsNew(page)))
		return false;
	if (got != bytes)
	{
		if (got > 0)
			errno = EIO;
		fail(file, "read");
	}
	return true;
}

static void
write_page(HeldFile *file, BlockNumber block, const void *page, Size bytes)
{
	errno = ENOSPC;				/* for a short write */
	if (pg_pwrite(file->fd, page, bytes, (off_t) block * BLCKSZ) != bytes)
		fail(file, "write");
}

static void
erase_page(HeldFile *file, BlockNumber block)
{
	static const char zeros[SizeOfPageHeaderData];

	write_page(file, block, zeros, sizeof(zeros));
}

void
held_write(const BufferTag *tag, const void *page)
{
	HeldFile	file = file_of_page(tag);

	acquire(&file, LW_EXCLUSIVE, true);
	file.bucket->writes++;
	write_page(&file, tag->blockNum, page, BLCKSZ);
	release(&file);
	counter_add(COUNTER_HELD_PAGES_WRITTEN, 1);
	disk_share_note_growth(BLCKSZ);
}

bool
held_read(const BufferTag *tag, void *page)
{
	HeldFile	file = file_of_page(tag);
	bool		found;

	if (!acquire(&file, LW_SHARED, false))
		return false;
	found = read_page(&file, tag->blockNum, page, BLCKSZ);
	release(&file);
	if (found)
		counter_add(COUNTER_HELD_PAGES_READ, 1);
	return found;
}

void
held_release(const BufferTag *tag)
{
	HeldFile	file = file_of_page(tag);
	PageHeaderData header;

	if (!acquire(&file, LW_EXCLUSIVE, false))
		return;
	if (read_page(&file, tag->blockNum, &header, SizeOfPageHeaderData))
		erase_page(&file, tag->blockNum);
	release(&file);
}

/* Releases the pages from "size" on.  Does not allocate. */
void
held_truncate(RelFileLocator locator, ForkNumber fork, BlockNumber size)
{
	HeldFile	file = file_of(locator, fork);

	if (!acquire(&file, LW_EXCLUSIVE, false))
		return;
	if (size == 0)
		remove_file(&file);
	else if (ftruncate(file.fd, (off_t) size * BLCKSZ) != 0)
		fail(&file, "truncate");
	release(&file);
}

/* Returns false at the end of the directory. */
static bool
next_file(DIR *directory, HeldFile *file)
{
	struct dirent *entry;
	RelFileLocator locator;
	int			fork;

	while ((entry = ReadDir(directory, HELD_DIR)) != NULL)
	{
		if (sscanf(entry->d_name, HELD_NAME,
				   &locator.spcOid, &locator.dbOid, &locator.relNumber, &fork) == 4)
		{
			*file = file_of(locator, fork);
			return true;
		}
	}
	return false;
}

void
held_forget_database(Oid database)
{
	DIR		   *directory = AllocateDir(HELD_DIR);
	HeldFile	file;

	while (next_file(directory, &file))
		if (file.locator.dbOid == database)
			held_truncate(file.locator, file.fork, 0);
	FreeDir(directory);
}

/* Calls "visit" with a copy of each held page that is the first of a main fork. */
void
held_visit_first_pages(void (*visit) (RelFileLocator locator, Page page))
{
	DIR		   *directory = AllocateDir(HELD_DIR);
	HeldFile	file;

	while (next_file(directory, &file))
	{
		PGAlignedBlock page;
		BufferTag	tag;

		InitBufferTag(&tag, &file.locator, MAIN_FORKNUM, 0);
		if (file.fork == MAIN_FORKNUM && held_read(&tag, page.data))
			visit(file.locator, page.data);
	}
	FreeDir(directory);
}

/*
 * Releases the pages of a file that need holding no longer, and returns
 * whether any are left.  The lock is taken for one page at a time.
 */
static bool
sweep_pages(HeldFile *file, bool punch_holes, void (*between_pages) (void))
{
	bool		any_left = false;
	off_t		offset = 0;

	while (!ShutdownRequestPending && acquire(file, LW_EXCLUSIVE, false))
	{
		PGAlignedBlock page;
		BlockNumber block;

		offset = lseek(file->fd, offset, SEEK_DATA);
		if (offset < 0)
		{
			if (errno != ENXIO)
				fail(file, "seek in");
			release(file);
			return any_left;
		}
		block = offset / BLCKSZ;
		offset = (off_t) block * BLCKSZ;

		if (!read_page(file, block, page.data, BLCKSZ))
		{
			/* If holes are not supported, the space stays in use until the file is removed. */
			if (punch_holes)
				(void) fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
								 offset, BLCKSZ);
		}
		else if (page_must_be_held(file->fork, page.data))
			any_left = true;
		else
			erase_page(file, block);

		offset += BLCKSZ;
		release(file);
		between_pages();
	}
	return true;
}

/* Removing a file is far cheaper than punching out its pages, so that is tried first. */
static void
sweep_file(HeldFile *file, void (*between_pages) (void))
{
	uint64		writes;
	bool		removed = false;

	if (!acquire(file, LW_SHARED, false))
		return;
	writes = file->bucket->writes;
	release(file);

	if (!sweep_pages(file, false, between_pages) && acquire(file, LW_EXCLUSIVE, false))
	{
		removed = (file->bucket->writes == writes);
		if (removed)
			remove_file(file);
		release(file);
	}
	if (!removed)
		sweep_pages(file, true, between_pages);
}

void
held_sweep(void (*between_pages) (void))
{
	DIR		   *directory = AllocateDir(HELD_DIR);
	HeldFile	file;

	while (!ShutdownRequestPending && next_file(directory, &file))
		sweep_file(&file, between_pages);
	FreeDir(directory);
}
