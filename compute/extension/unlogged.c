/*
 * unlogged.c
 *	  Unlogged relations across a clean restart.
 *
 * While a primary runs they are local files.  As it stops, it logs the files
 * that it has changed, in compressed chunks, and then a list of every unlogged
 * relation that has blocks.  The next primary gets that list only if nothing
 * has run since, and fetches a relation when it is first used.
 *
 * A fetched file gets the modification time 0.  If it still has that at the
 * next stop, the page server's chunks of it are current.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "access/xlog.h"
#include "catalog/pg_tablespace_d.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/lwlock.h"
#include "storage/reinit.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "flint.h"
#include "full_disk.h"
#include "kept.h"
#include "page_client.h"
#include "pusher.h"
#include "quorum.h"
#include "relations.h"
#include "shared.h"
#include "unlogged.h"

#define CHUNK_BLOCKS 128
#define CHUNK_BYTES (CHUNK_BLOCKS * BLCKSZ)
#define LOCKS 16

/* The agent creates this file when a replica is to be promoted, which has no use for the rows. */
#define SUCCESSOR_FILE "flint_has_successor"

/* How far a stop may get ahead of the safekeepers */
#define SLACK_BYTES (16 << 20)
#define SLACK_BYTES_WHILE_REFUSED (256 << 10)

StaticAssertDecl(RELSEG_SIZE % CHUNK_BLOCKS == 0, "no chunk spans two files");

typedef struct Listed
{
	RelFileLocator locator;
	BlockNumber sizes[INIT_FORKNUM];
} Listed;

/* The head of a chunk's record */
typedef struct ChunkId
{
	RelFileLocator locator;
	uint32		fork;
	uint32		number;
} ChunkId;

/* The last primary's list, sorted by compare().  The postmaster reads it, and it never changes. */
static Listed *listed;
static uint32 listed_count;

/*
 * Whether each listed relation has been fetched or dropped.  It is set under
 * the relation's lock.
 */
static pg_atomic_uint32 *is_settled;
static LWLockPadded *locks;

static int
compare(const void *one, const void *other)
{
	return memcmp(one, other, sizeof(RelFileLocator));
}

/* Reads the list that the last primary's unlogged_log_all() has written. */
void
unlogged_read_list(StringInfo stop)
{
	StringInfoData list;

	kept_take_into(stop, &listed_count, sizeof(listed_count));
	list = kept_take(stop, listed_count * sizeof(Listed));
	listed = memcpy(MemoryContextAlloc(TopMemoryContext, list.len), list.data, list.len);
	qsort(listed, listed_count, sizeof(Listed), compare);
}

void
unlogged_request_memory(void)
{
	shared_request("flint unlogged", (listed_count + 1) * sizeof(*is_settled), &is_settled);
	shared_request_locks("FlintUnlogged", LOCKS, &locks);
}

static bool
is_waiting(const Listed *relation)
{
	return relation != NULL && !pg_atomic_read_membarrier_u32(&is_settled[relation - listed]);
}

static const Listed *
find(RelFileLocator locator)
{
	return listed_count > 0 ? bsearch(&locator, listed, listed_count, sizeof(Listed), compare) : NULL;
}

static LWLock *
lock_of(const Listed *relation)
{
	return &locks[(relation - listed) % LOCKS].lock;
}

/* If the relation is yet to be fetched, says whether the fork exists, so a drop needs no fetch. */
bool
unlogged_awaits_fetch(RelFileLocator locator, ForkNumber fork, bool *fork_exists)
{
	const Listed *relation = find(locator);

	if (fork == INIT_FORKNUM || !is_waiting(relation))
		return false;
	*fork_exists = fork == MAIN_FORKNUM || relation->sizes[fork] > 0;
	return true;
}

/* A cancelled fetch leaves its partial files, and the next fetch continues them. */
static char *
draft_path(const Listed *relation, ForkNumber fork, unsigned segment)
{
	return psprintf(FLINT_DIR "/fetch.%d.%d.%u", (int) (relation - listed), fork, segment);
}

static void
fetch_file(const Listed *relation, ForkNumber fork, unsigned segment)
{
	const struct timespec never[2] = {0};
	char	   *path = draft_path(relation, fork, segment);
	BlockNumber first = segment * RELSEG_SIZE;
	BlockNumber blocks = Min(relation->sizes[fork] - first, RELSEG_SIZE);
	int			fd = OpenTransientFile(path, O_WRONLY | O_CREAT);
	struct stat draft;
	StringInfoData packed;

	if (fd < 0 || fstat(fd, &draft) != 0)
		shared_fail_on_file(ERROR, "create", path);
	initStringInfoExt(&packed, 2 * CHUNK_BYTES);
	for (BlockNumber block = draft.st_size / CHUNK_BYTES * CHUNK_BLOCKS; block < blocks; block += CHUNK_BLOCKS)
	{
		StringInfo	chunk;

		page_client_allow_cancel();
		file_growth_hook(CHUNK_BYTES, true);
		page_client_unlogged_chunk(relation->locator, fork, (first + block) / CHUNK_BLOCKS, &packed);
		chunk = kept_unpack(&packed);
		if (chunk->len != Min(blocks - block, CHUNK_BLOCKS) * BLCKSZ)
			ereport(ERROR,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("storage has %d bytes at block %u of unlogged relation \"%s\"",
						   chunk->len, first + block, relpathperm(relation->locator, fork).str));
		errno = ENOSPC;			/* for a short write */
		if (pg_pwrite(fd, chunk->data, chunk->len, (off_t) block * BLCKSZ) != chunk->len)
			shared_fail_on_file(ERROR, "write", path);
		destroyStringInfo(chunk);
	}
	if (futimens(fd, never) != 0 || CloseTransientFile(fd) != 0)
		shared_fail_on_file(ERROR, "write", path);
	pfree(packed.data);
}

static void
install_file(const Listed *relation, ForkNumber fork, unsigned segment)
{
	RelPathStr	first = relpathperm(relation->locator, fork);
	char	   *path = segment > 0 ? psprintf("%s.%u", first.str, segment) : first.str;

	if (rename(draft_path(relation, fork, segment), path) != 0)
		shared_fail_on_file(ERROR, "create", path);
}

static void
remove_draft(const Listed *relation, ForkNumber fork, unsigned segment)
{
	(void) unlink(draft_path(relation, fork, segment));
}

/* The main fork's first file comes last, because its presence means that all the others exist. */
static void
for_each_file(const Listed *relation, void (*act) (const Listed *, ForkNumber, unsigned))
{
	for (int fork = INIT_FORKNUM - 1; fork >= MAIN_FORKNUM; fork--)
		if (fork == MAIN_FORKNUM || relation->sizes[fork] > 0)
			for (int segment = (Max(relation->sizes[fork], 1) - 1) / RELSEG_SIZE; segment >= 0; segment--)
				act(relation, fork, segment);
}

/* Returns false if the last primary has left nothing of this relation to fetch. */
bool
unlogged_fetch(RelFileLocator locator)
{
	const Listed *relation = find(locator);

	if (!is_waiting(relation))
		return false;
	while (!LWLockConditionalAcquire(lock_of(relation), LW_EXCLUSIVE))
	{
		shared_exit_if_postmaster_died();
		page_client_allow_cancel();
		pg_usleep(1000);
	}
	if (is_waiting(relation))
	{
		for_each_file(relation, fetch_file);
		for_each_file(relation, install_file);
		pg_atomic_write_membarrier_u32(&is_settled[relation - listed], true);
		relation_note_local_file(locator);
	}
	LWLockRelease(lock_of(relation));
	return true;
}

/* Call this before a statement that copies a database's folder without the storage manager. */
void
unlogged_fetch_all(void)
{
	for (uint32 i = 0; i < listed_count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		(void) unlogged_fetch(listed[i].locator);
	}
}

void
unlogged_forget(RelFileLocator locator)
{
	const Listed *relation = find(locator);

	if (!is_waiting(relation))
		return;
	LWLockAcquire(lock_of(relation), LW_EXCLUSIVE);
	for_each_file(relation, remove_draft);
	pg_atomic_write_membarrier_u32(&is_settled[relation - listed], true);
	LWLockRelease(lock_of(relation));
}

void
unlogged_forget_database(Oid database)
{
	for (uint32 i = 0; i < listed_count; i++)
		if (listed[i].locator.dbOid == database)
			unlogged_forget(listed[i].locator);
}

/* Returns the size of what is yet to be fetched.  InvalidOid matches any database or tablespace. */
int64
unlogged_bytes_to_fetch(Oid database, Oid tablespace)
{
	int64		blocks = 0;

	for (const Listed *relation = listed; relation < listed + listed_count; relation++)
		if ((!OidIsValid(database) || relation->locator.dbOid == database) &&
			(!OidIsValid(tablespace) || relation->locator.spcOid == tablespace) &&
			is_waiting(relation))
			for (ForkNumber fork = MAIN_FORKNUM; fork < INIT_FORKNUM; fork++)
				blocks += relation->sizes[fork];
	return blocks * BLCKSZ;
}

/*
 * Waits for the safekeepers to keep up, so that WAL does not pile up on this
 * host's disk.  If the safekeepers stay away, the agent ends this wait with an
 * immediate shutdown.
 */
static void
keep_pace(XLogRecPtr end)
{
	XLogFlush(end);
	quorum_wake_pusher();
	while (end > quorum_lsn() + (full_disk_exists() ? SLACK_BYTES_WHILE_REFUSED : SLACK_BYTES))
	{
		shared_exit_if_postmaster_died();
		pg_usleep(1000);
	}
	pusher_show_progress();
}

static void
log_file(const char *path, ChunkId id, BlockNumber blocks)
{
	char	   *chunk = palloc(CHUNK_BYTES);
	int			fd = OpenTransientFile(path, O_RDWR);
	StringInfoData body;

	initStringInfo(&body);
	for (BlockNumber block = 0; block < blocks; block += CHUNK_BLOCKS, id.number++)
	{
		Size		bytes = Min(blocks - block, CHUNK_BLOCKS) * BLCKSZ;

		if (fd < 0 || pg_pread(fd, chunk, bytes, (off_t) block * BLCKSZ) != bytes)
			shared_fail_on_file(ERROR, "read", path);
		shared_check_writeback(fd, (off_t) block * BLCKSZ, path);

		/* Nothing reads it again, and its WAL needs the room. */
		(void) fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t) block * BLCKSZ, bytes);
		resetStringInfo(&body);
		appendBinaryStringInfo(&body, &id, sizeof(id));
		kept_append_packed(&body, chunk, bytes);
		keep_pace(kept_log(KEPT_UNLOGGED_CHUNK, &body));
	}
	CloseTransientFile(fd);
	pfree(body.data);
	pfree(chunk);
}

/* Logs one database's unlogged relations.  Only temporary relations have files here besides. */
static void
log_database(HTAB *list, const char *folder, RelFileLocator locator)
{
	DIR		   *files = AllocateDir(folder);
	struct dirent *file;

	while ((file = ReadDir(files, folder)) != NULL)
	{
		char		path[MAXPGPATH];
		struct stat status;
		ForkNumber	fork;
		unsigned	segment;
		BlockNumber blocks;
		Listed	   *relation;
		bool		is_known;

		if (!parse_filename_for_nontemp_relation(file->d_name, &locator.relNumber, &fork, &segment) ||
			fork == INIT_FORKNUM)
			continue;
		snprintf(path, sizeof(path), "%s/%s", folder, file->d_name);
		if (stat(path, &status) != 0)
			shared_fail_on_file(ERROR, "stat", path);
		if ((blocks = status.st_size / BLCKSZ) == 0)
			continue;

		relation = hash_search(list, &locator, HASH_ENTER, &is_known);
		if (!is_known)
			*relation = (Listed) {locator};
		relation->sizes[fork] = Max(relation->sizes[fork], segment * RELSEG_SIZE + blocks);
		if (status.st_mtime != 0)
			log_file(path, (ChunkId) {locator, fork, segment * (RELSEG_SIZE / CHUNK_BLOCKS)}, blocks);
	}
	FreeDir(files);
}

/* Logs the files, and appends the list.  Every buffer has been written out. */
void
unlogged_log_all(StringInfo stop)
{
	HASHCTL		shape = {.keysize = sizeof(RelFileLocator), .entrysize = sizeof(Listed)};
	HTAB	   *list = hash_create("flint unlogged", 64, &shape, HASH_ELEM | HASH_BLOBS);
	List	   *tablespaces = lappend_oid(shared_oids_in(PG_TBLSPC_DIR), DEFAULTTABLESPACE_OID);
	HASH_SEQ_STATUS scan;
	Listed	   *relation;
	uint32		count = 0;

	if (access(SUCCESSOR_FILE, F_OK) == 0)
	{
		appendBinaryStringInfo(stop, &count, sizeof(count));
		return;
	}
	for (relation = listed; relation < listed + listed_count; relation++)
		if (is_waiting(relation))
			*(Listed *) hash_search(list, &relation->locator, HASH_ENTER, NULL) = *relation;
	foreach_oid(tablespace, tablespaces)
	{
		char	   *folder = tablespace == DEFAULTTABLESPACE_OID ? "base" :
			psprintf(PG_TBLSPC_DIR "/%u/" TABLESPACE_VERSION_DIRECTORY, tablespace);
		List	   *databases = access(folder, F_OK) == 0 ? shared_oids_in(folder) : NIL;

		foreach_oid(database, databases)
			log_database(list, GetDatabasePath(database, tablespace), (RelFileLocator) {tablespace, database});
	}

	count = hash_get_num_entries(list);
	appendBinaryStringInfo(stop, &count, sizeof(count));
	hash_seq_init(&scan, list);
	while ((relation = hash_seq_search(&scan)) != NULL)
		appendBinaryStringInfo(stop, relation, sizeof(*relation));
}
