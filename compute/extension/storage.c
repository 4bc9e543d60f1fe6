/*
 * storage.c
 *	  The storage manager for relations that are not temporary.
 *
 * A logged relation has no files here.  Writing one of its pages only puts it
 * in the local cache, since the page server gets the same change from WAL; we
 * note the page's LSN, so that a later read waits for it.  The exceptions are
 * held pages and the free space map.
 *
 * An unlogged relation belongs to md.c, apart from its init fork, which is
 * logged.  When it is first used, its other forks are fetched if a clean stop
 * has left them, and otherwise its main fork is made from the init fork.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "access/xlogprefetcher.h"
#include "catalog/pg_tablespace_d.h"
#include "commands/tablespace.h"
#include "miscadmin.h"
#include "storage/aio.h"
#include "storage/checksum.h"
#include "storage/fd.h"
#include "storage/md.h"
#include "storage/smgr.h"
#include "utils/memutils.h"

#include "flint.h"
#include "held.h"
#include "index_hints.h"
#include "local_cache.h"
#include "orders.h"
#include "page_client.h"
#include "relations.h"
#include "shared.h"
#include "unlogged.h"
#include "versions.h"

#define LOCATOR(relation) ((relation)->smgr_rlocator.locator)

static BufferTag
tag_of(SMgrRelation relation, ForkNumber fork, BlockNumber block)
{
	BufferTag	tag;

	InitBufferTag(&tag, &LOCATOR(relation), fork, block);
	return tag;
}

/* Verify pages before caching them.  The buffer manager would reject a damaged one only later. */
static void
cache_if_intact(const BufferTag *first, void **pages, int count)
{
	for (int i = 0; i < count; i++)
	{
		Page		page = pages[i];

		if (PageIsNew(page) ? !pg_memory_is_all_zeros(page, BLCKSZ) :
			pg_checksum_page(page, first->blockNum + i) != ((PageHeader) page)->pd_checksum)
			return;
	}
	local_cache_write(first, (const void *const *) pages, count);
}

/*
 * Without a buffer to own, a reader can be overtaken by a change to the page
 * and its eviction, so it must not add what it fetched to the local cache.
 */
static void
read_remote(SMgrRelation relation, ForkNumber fork, BlockNumber fork_size,
			BlockNumber first, void **pages, int count, bool owns_buffers)
{
	BufferTag	missing = tag_of(relation, fork, first);

	if (fork_size == NO_FORK || (uint64) first + count > fork_size)
		ereport(ERROR,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("could not read blocks %u..%u of relation \"%s\": it has %u blocks",
					   first, first + count - 1, relpath(relation->smgr_rlocator, fork).str,
					   fork_size == NO_FORK ? 0 : fork_size));

	/* Fetch each stretch of blocks that lies between two that we have. */
	for (int i = 0, found; i <= count; i += Max(found, 1))
	{
		BufferTag	tag = tag_of(relation, fork, first + i);
		int			stretch = tag.blockNum - missing.blockNum;

		found = i < count ? local_cache_read(&tag, pages + i, count - i) : 0;
		if (i < count && found == 0 && !held_read(&tag, pages[i]))
			continue;

		if (stretch > 0)
		{
			read_ahead_note_read(&missing, stretch, fork_size);
			read_stored_pages(&missing, stretch, pages + i - stretch);
			if (owns_buffers && admission_note_fetch(&missing, stretch, fork_size))
				cache_if_intact(&missing, pages + i - stretch, stretch);
		}
		missing.blockNum = tag.blockNum + Max(found, 1);
	}
}

static void
write_remote(SMgrRelation relation, ForkNumber fork, BlockNumber block, const void *page)
{
	BufferTag	tag = tag_of(relation, fork, block);
	XLogRecPtr	lsn = PageGetLSN(page);

	if (RecoveryInProgress())
		versions_record_reached(&tag, lsn);
	else if (PageIsNew(page))
		held_release(&tag);
	else if (fork == FSM_FORKNUM)
	{
		/* Nothing else logs the free space map, and losing it at a restart would bloat tables. */
		PGAlignedBlock copy;

		memcpy(copy.data, page, BLCKSZ);
		lsn = log_newpage(&LOCATOR(relation), fork, block, copy.data, false);
	}
	else if (page_must_be_held(fork, page))
		held_write(&tag, page);
	else
		held_release(&tag);

	versions_page_changed(&tag, lsn);
	local_cache_write(&tag, &page, 1);
}

/* Does what ResetUnloggedRelations() would have done after a crash. */
static void
reset_unlogged(SMgrRelation relation, BlockNumber init_size)
{
	char		draft[MAXPGPATH];
	int			fd;
	bool		ok;

	snprintf(draft, sizeof(draft), FLINT_DIR "/unlogged.%d", MyProcPid);
	fd = OpenTransientFile(draft, O_WRONLY | O_CREAT | O_TRUNC);
	ok = (fd >= 0);
	for (BlockNumber block = 0; ok && block < init_size; block++)
	{
		PGAlignedBlock page;
		void	   *into = page.data;

		read_remote(relation, INIT_FORKNUM, init_size, block, &into, 1, false);
		errno = ENOSPC;			/* for a short write */
		ok = (write(fd, page.data, BLCKSZ) == BLCKSZ);
	}

	/* If another process was quicker, its copy may be in use already. */
	if (!ok || CloseTransientFile(fd) != 0 ||
		(link(draft, relpath(relation->smgr_rlocator, MAIN_FORKNUM).str) != 0 && errno != EEXIST))
		shared_fail_on_file(ERROR, "create", relpath(relation->smgr_rlocator, MAIN_FORKNUM).str);
	unlink(draft);
	relation_note_local_file(LOCATOR(relation));
}

/* Returns true if the fork belongs to md.c, and otherwise gives its size. */
static bool
is_local(SMgrRelation relation, ForkNumber fork, BlockNumber *size)
{
	RelationState state = relation_state(LOCATOR(relation));
	BlockNumber init_size = state.sizes[INIT_FORKNUM];

	*size = state.sizes[fork];
	if (fork == INIT_FORKNUM)
		return false;
	if (init_size != NO_FORK && !state.has_local_file && !RecoveryInProgress() &&
		!unlogged_fetch(LOCATOR(relation)))
		reset_unlogged(relation, init_size);
	return init_size != NO_FORK || state.has_local_file;
}

/* Like is_local(), but for a fork that has been used before, so it never asks the page server. */
static bool
was_local(SMgrRelation relation, ForkNumber fork)
{
	return fork != INIT_FORKNUM && relation_has_local_file(LOCATOR(relation));
}

/*
 * Postgres finds a database's tablespaces by their folders, so make the folder
 * as md.c would.  DROP TABLESPACE holds the lock while it asks has_relations()
 * and removes the folders, so either it sees this relation or we fail.
 */
static void
create_remote(RelFileLocator locator, ForkNumber fork, bool is_redo)
{
	bool		can_be_dropped = locator.spcOid != DEFAULTTABLESPACE_OID &&
		locator.spcOid != GLOBALTABLESPACE_OID;

	TablespaceCreateDbspace(locator.spcOid, locator.dbOid, is_redo);
	if (can_be_dropped)
	{
		LWLockAcquire(TablespaceCreateLock, LW_SHARED);
		if (access(GetDatabasePath(locator.dbOid, locator.spcOid), F_OK) != 0)
			ereport(ERROR,
					errcode_for_file_access(),
					errmsg("could not create relation \"%s\": %m",
						   relpathperm(locator, fork).str));
	}
	relation_grow(locator, fork, 0);
	if (can_be_dropped)
		LWLockRelease(TablespaceCreateLock);
}

/* In redo this means "make sure that it exists", so it never empties a fork. */
static void
storage_create(SMgrRelation relation, ForkNumber fork, bool is_redo)
{
	BlockNumber size;

	/* Assign an xid, so that storage knows the relation's owner if the transaction dies with us. */
	if (!is_redo && fork == MAIN_FORKNUM && IsTransactionState())
		(void) GetCurrentTransactionId();

	if (fork == MAIN_FORKNUM && RelFileLocatorEquals(smgr_new_unlogged, LOCATOR(relation)))
	{
		mdcreate(relation, fork, is_redo);
		relation_note_local_file(LOCATOR(relation));
	}
	else if (is_local(relation, fork, &size))
		mdcreate(relation, fork, is_redo);
	else if (size == NO_FORK)
		create_remote(LOCATOR(relation), fork, is_redo);
	else if (!is_redo && size > 0)
		ereport(ERROR,
				errcode(ERRCODE_DUPLICATE_FILE),
				errmsg("could not create relation \"%s\": it exists in storage",
					   relpath(relation->smgr_rlocator, fork).str));
}

static bool
storage_exists(SMgrRelation relation, ForkNumber fork)
{
	BlockNumber size;
	bool		exists;

	if (unlogged_awaits_fetch(LOCATOR(relation), fork, &exists))
		return exists;
	return is_local(relation, fork, &size) ? mdexists(relation, fork) : size != NO_FORK;
}

/* Called for each fork in turn, but a relation is dropped as a whole. */
static void
storage_unlink(RelFileLocatorBackend relation, ForkNumber fork, bool is_redo)
{
	RelationState state;
	bool		sizes_known;

	if (fork != MAIN_FORKNUM)
		return;
	unlogged_forget(relation.locator);
	sizes_known = relation_state_if_known(relation.locator, &state);

	if (relation_has_local_file(relation.locator))
		mdunlink(relation, InvalidForkNumber, is_redo);
	relation_forget(relation.locator);

	/* The transaction is over, and a stale held page would be a wrong page. */
	START_CRIT_SECTION();
	for (fork = 0; fork <= MAX_FORKNUM; fork++)
	{
		held_truncate(relation.locator, fork, 0);
		if (!sizes_known || state.sizes[fork] != NO_FORK)
			local_cache_forget(relation.locator, fork, 0,
							   sizes_known ? state.sizes[fork] : InvalidBlockNumber);
	}
	END_CRIT_SECTION();
}

static void
grow_remote(SMgrRelation relation, ForkNumber fork, uint64 size)
{
	if (size >= InvalidBlockNumber)
		ereport(ERROR,
				errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("cannot extend relation \"%s\" beyond %u blocks",
					   relpath(relation->smgr_rlocator, fork).str, MaxBlockNumber));
	relation_grow(LOCATOR(relation), fork, size);
}

static void
storage_extend(SMgrRelation relation, ForkNumber fork, BlockNumber block,
			   const void *page, bool skip_fsync)
{
	BlockNumber size;

	if (is_local(relation, fork, &size))
		mdextend(relation, fork, block, page, skip_fsync);
	else
	{
		write_remote(relation, fork, block, page);
		grow_remote(relation, fork, (uint64) block + 1);
	}
}

static void
storage_zeroextend(SMgrRelation relation, ForkNumber fork, BlockNumber first,
				   int count, bool skip_fsync)
{
	BlockNumber size;

	if (is_local(relation, fork, &size))
		mdzeroextend(relation, fork, first, count, skip_fsync);
	else
		grow_remote(relation, fork, (uint64) first + count);
}

static bool
storage_prefetch(SMgrRelation relation, ForkNumber fork, BlockNumber first, int count)
{
	BufferTag	tag = tag_of(relation, fork, first);
	BlockNumber size;

	/*
	 * The WAL prefetcher names blocks of records that are yet to be replayed,
	 * so their relations may not exist.  Replay will read those that are in
	 * the local cache and skip nearly all others, so ask storage for nothing.
	 */
	if (AmStartupProcess())
		return local_cache_prefetch(&tag);

	if (is_local(relation, fork, &size))
		return mdprefetch(relation, fork, first, count);
	if (size == NO_FORK || (uint64) first + count > size)
		return false;
	read_ahead_hint(&tag, count);
	return true;
}

static void
storage_readv(SMgrRelation relation, ForkNumber fork, BlockNumber first,
			  void **pages, BlockNumber count)
{
	BlockNumber size;

	if (is_local(relation, fork, &size))
		mdreadv(relation, fork, first, pages, count);
	else
		read_remote(relation, fork, size, first, pages, count, false);
}

static void
storage_startreadv(PgAioHandle *io, SMgrRelation relation, ForkNumber fork,
				   BlockNumber first, void **pages, BlockNumber count)
{
	BlockNumber size;

	if (is_local(relation, fork, &size))
		mdstartreadv(io, relation, fork, first, pages, count);
	else
	{
		read_remote(relation, fork, size, first, pages, count, true);
		pgaio_io_set_target_smgr(io, relation, fork, first, count, false);
		pgaio_io_start_completed_readv(io, count);
	}
}

static void
storage_writev(SMgrRelation relation, ForkNumber fork, BlockNumber first,
			   const void **pages, BlockNumber count, bool skip_fsync)
{
	if (was_local(relation, fork))
		mdwritev(relation, fork, first, pages, count, skip_fsync);
	else
		for (BlockNumber i = 0; i < count; i++)
			write_remote(relation, fork, first + i, pages[i]);
}

static BlockNumber
storage_nblocks(SMgrRelation relation, ForkNumber fork)
{
	BlockNumber size;

	if (is_local(relation, fork, &size))
		return mdnblocks(relation, fork);
	if (size == NO_FORK)
		ereport(ERROR,
				errcode(ERRCODE_UNDEFINED_FILE),
				errmsg("relation \"%s\" does not exist in storage",
					   relpath(relation->smgr_rlocator, fork).str));
	return size;
}

static void
storage_truncate(SMgrRelation relation, ForkNumber fork,
				 BlockNumber old_size, BlockNumber size)
{
	if (was_local(relation, fork))
		mdtruncate(relation, fork, old_size, size);
	else
	{
		held_truncate(LOCATOR(relation), fork, size);
		local_cache_forget(LOCATOR(relation), fork, size, old_size);
		relation_shrink(LOCATOR(relation), fork, size);
	}
}

/* Local files do not outlive the server, so they need not reach the disk. */
static void
skip_sync(SMgrRelation relation, ForkNumber fork)
{
}

static void
skip_writeback(SMgrRelation relation, ForkNumber fork, BlockNumber first, BlockNumber count)
{
}

static void
database_changed(Oid database)
{
	(void) unlink(ORDER_ORPHANS);	/* see orphans_drop() */
	unlogged_forget_database(database);
	versions_everything_changed();
	relations_forget_database(database);
	held_forget_database(database);
	local_cache_forget_database(database);
	index_hints_wait_for_copies();
}

static int64
stored_bytes(Oid database, Oid tablespace)
{
	return page_client_usage(database, tablespace).blocks * BLCKSZ +
		unlogged_bytes_to_fetch(database, tablespace);
}

/* A relation is created here first, and in storage once that is logged. */
static bool
has_relations(Oid database, Oid tablespace)
{
	return relations_any_changed(database, tablespace) ||
		page_client_usage(database, tablespace).relations > 0;
}

void
storage_install(void)
{
	static const f_smgr manager = {
		.smgr_open = mdopen,
		.smgr_close = mdclose,
		.smgr_create = storage_create,
		.smgr_exists = storage_exists,
		.smgr_unlink = storage_unlink,
		.smgr_extend = storage_extend,
		.smgr_zeroextend = storage_zeroextend,
		.smgr_prefetch = storage_prefetch,
		.smgr_maxcombine = mdmaxcombine,
		.smgr_readv = storage_readv,
		.smgr_startreadv = storage_startreadv,
		.smgr_writev = storage_writev,
		.smgr_writeback = skip_writeback,
		.smgr_nblocks = storage_nblocks,
		.smgr_truncate = storage_truncate,
		.smgr_immedsync = skip_sync,
		.smgr_registersync = skip_sync,
		.smgr_fd = mdfd,
	};

	smgrregister(&manager);
	redo_prefetch_any_block = true;
	smgr_database_changed_hook = database_changed;
	smgr_stored_bytes_hook = stored_bytes;
	smgr_has_relations_hook = has_relations;
}
