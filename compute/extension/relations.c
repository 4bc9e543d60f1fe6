/*
 * relations.c
 *	  The sizes of relations, and which of them are on the local disk.
 *
 * Extending a relation writes no WAL, so storage can lag behind the real size
 * for any length of time.  Hence the rule here: once this compute has resized
 * a relation, it keeps the sizes itself until the relation is dropped, in the
 * cache or else in a small file.  Only sizes that have never changed are asked
 * of the page server, and so an answer can only be outdated by a drop.
 *
 * The cache is set-associative.  Nothing here allocates, because truncation
 * runs in a critical section.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "storage/fd.h"
#include "storage/lwlock.h"
#include "utils/guc.h"

#include "flint.h"
#include "page_client.h"
#include "relations.h"
#include "shared.h"
#include "versions.h"

#define SPILL_DIR FLINT_DIR "/sizes"
#define SPILL_NAME "%u.%u.%u"
#define WAYS 8
#define LOCKS 32

typedef struct Set
{
	uint32		next_victim;
	RelationState entries[WAYS];	/* free where relNumber is invalid */
} Set;

static int	cache_entries;
static Set *sets;
static int	set_count;
static LWLockPadded *locks;

void
relations_install(void)
{
	DefineCustomIntVariable("flint.relation_cache_entries",
							"Number of relations whose sizes are kept in memory.",
							NULL,
							&cache_entries, 1 << 15, 1, 1 << 24,
							PGC_POSTMASTER, 0, NULL, NULL, NULL);
	set_count = (cache_entries + WAYS - 1) / WAYS;
	shared_request("flint relations", set_count * sizeof(Set), &sets);
	shared_request_locks("FlintRelations", LOCKS, &locks);
}

void
relations_start(void)
{
	shared_make_directory(SPILL_DIR);
}

static Set *
set_of(RelFileLocator locator)
{
	return &sets[hash_relation(locator) % set_count];
}

static LWLock *
lock_of(Set *set)
{
	return &locks[(set - sets) % LOCKS].lock;
}

static RelationState *
find(Set *set, RelFileLocator locator)
{
	for (int i = 0; i < WAYS; i++)
		if (RelFileLocatorEquals(set->entries[i].locator, locator))
			return &set->entries[i];
	return NULL;
}

static bool
local_file_exists(RelFileLocator locator)
{
	return access(relpathperm(locator, MAIN_FORKNUM).str, F_OK) == 0;
}

static const char *
spill_path(RelFileLocator locator)
{
	static char path[MAXPGPATH];

	snprintf(path, sizeof(path), SPILL_DIR "/" SPILL_NAME,
			 locator.spcOid, locator.dbOid, locator.relNumber);
	return path;
}

/* Reads or writes a spill file.  Returns false if there is none to read. */
static bool
transfer_spill(RelationState *state, bool writing)
{
	const char *path = spill_path(state->locator);
	int			fd = BasicOpenFile(path, writing ? O_WRONLY | O_CREAT : O_RDONLY);
	ssize_t		bytes = -1;
	int			error = errno;

	if (fd < 0 && errno == ENOENT && !writing)
		return false;
	if (fd >= 0)
	{
		bytes = writing ? write(fd, state, sizeof(*state)) : read(fd, state, sizeof(*state));
		error = bytes < 0 ? errno : EIO;
		if (!writing)
			shared_check_writeback(fd, 0, path);
		close(fd);
	}
	errno = error;
	if (bytes != sizeof(*state))
		shared_fail_on_file(ERROR, "access", path);
	return true;
}

static RelationState *
insert(Set *set, const RelationState *state)
{
	RelationState *entry = find(set, (RelFileLocator) {0});

	if (entry == NULL)
	{
		entry = &set->entries[set->next_victim++ % WAYS];
		if (entry->changed)
			transfer_spill(entry, true);
	}
	*entry = *state;
	return entry;
}

/* Returns the relation's entry, with its set locked exclusively. */
static RelationState *
lock_entry(RelFileLocator locator)
{
	Set		   *set = set_of(locator);
	RelationState fetched = {.locator = locator};
	XLogRecPtr	fetched_since = InvalidXLogRecPtr;

	for (;;)
	{
		RelationState spilled = {.locator = locator};
		RelationState *entry;
		Version		version;

		LWLockAcquire(lock_of(set), LW_EXCLUSIVE);
		if ((entry = find(set, locator)) != NULL)
			return entry;
		if (transfer_spill(&spilled, false))
			return insert(set, &spilled);

		/* A drop moves this LSN while it holds the lock. */
		version = version_of_sizes(locator);
		if (version.unchanged_since == fetched_since)
		{
			fetched.has_local_file = local_file_exists(locator);
			return insert(set, &fetched);
		}

		LWLockRelease(lock_of(set));
		page_client_sizes(locator, version, fetched.sizes);
		fetched_since = version.unchanged_since;
	}
}

static void
unlock_entry(RelFileLocator locator)
{
	LWLockRelease(lock_of(set_of(locator)));
}

/* Copies a relation's state if it is in memory, and otherwise returns false. */
bool
relation_state_if_known(RelFileLocator locator, RelationState *copy)
{
	Set		   *set = set_of(locator);
	RelationState *entry;

	LWLockAcquire(lock_of(set), LW_SHARED);
	if ((entry = find(set, locator)) != NULL)
		*copy = *entry;
	LWLockRelease(lock_of(set));
	return entry != NULL;
}

RelationState
relation_state(RelFileLocator locator)
{
	RelationState state;

	if (!relation_state_if_known(locator, &state))
	{
		state = *lock_entry(locator);
		unlock_entry(locator);
	}
	return state;
}

/* This never asks the page server, so that buffers can be written without it. */
bool
relation_has_local_file(RelFileLocator locator)
{
	RelationState state;

	return relation_state_if_known(locator, &state) ?
		state.has_local_file : local_file_exists(locator);
}

void
relation_note_local_file(RelFileLocator locator)
{
	RelationState *entry = lock_entry(locator);

	entry->has_local_file = entry->changed = true;
	unlock_entry(locator);
}

/* Creates the fork if need be, and makes it at least this long. */
void
relation_grow(RelFileLocator locator, ForkNumber fork, BlockNumber size)
{
	RelationState *entry = lock_entry(locator);

	if (entry->sizes[fork] == NO_FORK || entry->sizes[fork] < size)
	{
		/* Reads of its blocks must not overtake the record that created it. */
		if (entry->sizes[fork] == NO_FORK || entry->sizes[fork] == 0)
			versions_relation_changed(locator);
		entry->sizes[fork] = size;
		entry->changed = true;
	}
	unlock_entry(locator);
}

void
relation_shrink(RelFileLocator locator, ForkNumber fork, BlockNumber size)
{
	RelationState *entry = lock_entry(locator);

	/* If it grows again, its old blocks must not come back. */
	versions_relation_changed(locator);
	if (entry->sizes[fork] != NO_FORK && entry->sizes[fork] > size)
	{
		entry->sizes[fork] = size;
		entry->changed = true;
	}
	unlock_entry(locator);
}

/* Call after the record that drops the relation. */
void
relation_forget(RelFileLocator locator)
{
	Set		   *set = set_of(locator);
	RelationState *entry;

	LWLockAcquire(lock_of(set), LW_EXCLUSIVE);
	versions_relation_changed(locator);
	if ((entry = find(set, locator)) != NULL)
		*entry = (RelationState) {0};
	if (unlink(spill_path(locator)) != 0 && errno != ENOENT)
		shared_fail_on_file(PANIC, "remove", spill_path(locator));
	LWLockRelease(lock_of(set));
}

/* Returns false at the end of the directory. */
static bool
next_spilled(DIR *directory, RelFileLocator *locator)
{
	struct dirent *file;

	while ((file = ReadDir(directory, SPILL_DIR)) != NULL)
		if (sscanf(file->d_name, SPILL_NAME,
				   &locator->spcOid, &locator->dbOid, &locator->relNumber) == 3)
			return true;
	return false;
}

/* Call after versions_everything_changed(). */
void
relations_forget_database(Oid database)
{
	DIR		   *directory;
	RelFileLocator locator;

	/* Clear the cache first, or an entry could be spilled after we have read the folder. */
	for (Set *set = sets; set < sets + set_count; set++)
	{
		LWLockAcquire(lock_of(set), LW_EXCLUSIVE);
		for (int i = 0; i < WAYS; i++)
			if (set->entries[i].locator.dbOid == database)
				set->entries[i] = (RelationState) {0};
		LWLockRelease(lock_of(set));
	}

	directory = AllocateDir(SPILL_DIR);
	while (next_spilled(directory, &locator))
		if (locator.dbOid == database)
			relation_forget(locator);
	FreeDir(directory);
}

static bool
is_in(RelFileLocator locator, Oid database, Oid tablespace)
{
	return locator.spcOid == tablespace && (!OidIsValid(database) || locator.dbOid == database);
}

/* Has this compute created or resized a relation there, and not dropped it? */
bool
relations_any_changed(Oid database, Oid tablespace)
{
	DIR		   *directory;
	RelFileLocator locator;
	bool		found = false;

	for (Set *set = sets; set < sets + set_count && !found; set++)
	{
		LWLockAcquire(lock_of(set), LW_SHARED);
		for (int i = 0; i < WAYS; i++)
			found |= set->entries[i].changed && is_in(set->entries[i].locator, database, tablespace);
		LWLockRelease(lock_of(set));
	}

	directory = AllocateDir(SPILL_DIR);
	while (!found && next_spilled(directory, &locator))
		found = is_in(locator, database, tablespace);
	FreeDir(directory);
	return found;
}
