/*
 * shared.c
 *	  What the processes of a compute share: memory, folders and a postmaster.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "common/string.h"
#include "port/atomics.h"
#include "storage/fd.h"
#include "storage/pmsignal.h"
#include "storage/shmem.h"

#include "shared.h"

#if defined(EXEC_BACKEND) || defined(PG_HAVE_ATOMIC_U64_SIMULATION)
#error "Flint needs fork(), and 64-bit atomics for which zeroed memory is valid"
#endif

typedef struct Region
{
	const char *name;
	Size		size;			/* in bytes, or the number of locks */
	void	   *pointer;
	bool		is_locks;
} Region;

static Region regions[48];
static int	region_count;

void
shared_request(const char *name, Size size, void *pointer)
{
	if (region_count == lengthof(regions))
		elog(FATAL, "too many regions of shared memory");
	regions[region_count++] = (Region) {name, size, pointer};
}

void
shared_request_locks(const char *name, int count, LWLockPadded **locks)
{
	shared_request(name, count, locks);
	regions[region_count - 1].is_locks = true;
}

/* Passes the requests on to Postgres, which takes them only from shmem_request_hook. */
void
shared_reserve(void)
{
	for (Region *region = regions; region < regions + region_count; region++)
		if (region->is_locks)
			RequestNamedLWLockTranche(region->name, region->size);
		else
			RequestAddinShmemSpace(region->size);
}

/* The segment is a new mapping, so its memory is zero without our help. */
void
shared_attach(void)
{
	for (Region *region = regions; region < regions + region_count; region++)
	{
		bool		found;
		void	   *address = region->is_locks ? GetNamedLWLockTranche(region->name) :
			ShmemInitStruct(region->name, region->size, &found);

		memcpy(region->pointer, &address, sizeof(address));
	}
}

void
shared_text_set(SharedText *shared, const char *text)
{
	SpinLockAcquire(&shared->lock);
	strlcpy(shared->text, text, SHARED_TEXT_BYTES);
	SpinLockRelease(&shared->lock);
}

/* Returns a copy that is valid in every encoding. */
char *
shared_text_get(SharedText *shared)
{
	char		text[SHARED_TEXT_BYTES];

	SpinLockAcquire(&shared->lock);
	memcpy(text, shared->text, SHARED_TEXT_BYTES);
	SpinLockRelease(&shared->lock);
	return pg_clean_ascii(text, 0);
}

/* Reports errno.  The level must be ERROR or above. */
void
shared_fail_on_file(int level, const char *action, const char *path)
{
	ereport(level, errcode_for_file_access(), errmsg("could not %s file \"%s\": %m", action, path));
	pg_unreachable();
}

void
shared_make_directory(const char *path)
{
	if (MakePGDirectory(path) != 0)
		ereport(FATAL,
				errcode_for_file_access(),
				errmsg("could not create directory \"%s\": %m", path));
}

/* The names in a folder that are OIDs */
List *
shared_oids_in(const char *folder)
{
	DIR		   *entries = AllocateDir(folder);
	struct dirent *entry;
	List	   *oids = NIL;

	while ((entry = ReadDir(entries, folder)) != NULL)
		if (OidIsValid(atooid(entry->d_name)))
			oids = lappend_oid(oids, atooid(entry->d_name));
	FreeDir(entries);
	return oids;
}

/*
 * Call this in waits that can come after a commit record. proc_exit() would try
 * to abort the transaction, and tell the client of its failure to.  Whether the
 * commit lasts is unknown, so only the connection closes.  Nothing is released
 * either, so no surviving session sees the commit.
 */
void
shared_exit_if_postmaster_died(void)
{
	if (!PostmasterIsAlive())
		_exit(2);
}

/*
 * Call after reading a file that we never sync.  If the kernel could not write
 * it back, it may have dropped the changes and given us older contents.  It
 * says so only once, so, as after a failed fsync, the whole server must stop.
 */
void
shared_check_writeback(int fd, off_t offset, const char *path)
{
	if (sync_file_range(fd, offset, 1, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 && errno != ENOSYS)
		shared_fail_on_file(PANIC, "write back", path);
}
