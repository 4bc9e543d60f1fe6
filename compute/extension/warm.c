/*
 * warm.c
 *	  Warming one compute's caches from another's list of pages.
 *
 * The janitor writes its compute's list when the agent asks for it, and works
 * through a list that the agent has brought, with one worker for each database
 * in turn.  A worker reads as a query does, under the relation's lock and
 * through shared buffers.  So a list is only advice, and may be out of date.
 *
 * A replica's list also has the index hints that it has set itself, which hold
 * for its branch from the LSN that it had replayed.  A primary's list has none,
 * because a failover could take back the commits that they rest on.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/buf_internals.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "utils/rel.h"
#include "utils/relfilenumbermap.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "counters.h"
#include "index_hints.h"
#include "local_cache.h"
#include "oldest_snapshot.h"
#include "versions.h"
#include "warm.h"

#define REQUEST_FILE "flint_pages_wanted"
#define OWN_LIST_FILE "flint_pages"
#define OTHER_LIST_FILE "flint_warm"
#define LIST_VERSION 2

#define PAGES_MAX (2 * 1024 * 1024)

/* The lock is given up after each stretch, so that replay need not wait for it. */
#define STRETCH_BLOCKS_MAX 256

/* This is how long a worker waits for the snapshots that are too old for a list's hints. */
#define HINTS_WAIT_MS 1000
#define HINTS_POLL_MS 10

/* A list has this, then its hints, and then its stretches, sorted. */
typedef struct Header
{
	uint32		version;
	uint32		hint_count;
	uint8		branch[FLINT_ID_BYTES];
	FullTransactionId next_xid; /* before the hints were copied */
	XLogRecPtr	lsn;			/* after they were copied */
} Header;

/* A range of consecutive blocks */
typedef struct Stretch
{
	BufferTag	first;
	uint32		count;
} Stretch;

/* One worker's part of the list */
typedef struct Part
{
	long		offset;
	int			stretches;
} Part;

static int
compare_tags(const void *left, const void *right)
{
	const BufferTag *a = left;
	const BufferTag *b = right;
	const uint32 as[] = {a->dbOid, a->spcOid, a->relNumber, a->forkNum, a->blockNum};
	const uint32 bs[] = {b->dbOid, b->spcOid, b->relNumber, b->forkNum, b->blockNum};

	for (int i = 0; i < lengthof(as); i++)
		if (as[i] != bs[i])
			return as[i] < bs[i] ? -1 : 1;
	return 0;
}

static int
list_pages(BufferTag *tags, int count_max)
{
	int			count = 0;

	for (int i = 0; i < NBuffers && count < count_max; i++)
	{
		BufferDesc *buffer = GetBufferDescriptor(i);
		uint32		state = LockBufHdr(buffer);

		if ((state & BM_VALID) && (state & BM_PERMANENT))
			tags[count++] = buffer->tag;
		UnlockBufHdr(buffer, state);
	}
	return count + local_cache_list(tags + count, count_max - count);
}

static void
write_stretches(FILE *file, const BufferTag *tags, int count)
{
	for (int i = 0; i < count;)
	{
		Stretch		stretch = {tags[i], 0};

		/* A page can be in both caches. */
		for (BufferTag next = tags[i]; i < count && compare_tags(&tags[i], &next) <= 0; i++)
		{
			if (stretch.count == STRETCH_BLOCKS_MAX)
				break;
			stretch.count = tags[i].blockNum + 1 - stretch.first.blockNum;
			next.blockNum = tags[i].blockNum + 1;
		}
		if (OidIsValid(stretch.first.dbOid))
			fwrite(&stretch, sizeof(stretch), 1, file);
	}
}

static void
write_header_and_hints(FILE *file)
{
	Header		header = {LIST_VERSION, .next_xid = ReadNextFullTransactionId()};
	IndexPageHints *hints = palloc_array(IndexPageHints, UNLOGGED_PAGES_MAX);
	int			count = RecoveryInProgress() ? index_hints_list_unlogged(hints) : 0;

	/* After a promotion in the meantime, some hints could be newer than replay. */
	header.hint_count = RecoveryInProgress() ? count : 0;
	header.lsn = GetCurrentReplayRecPtr(NULL);
	header.lsn = Max(header.lsn, flint_start_lsn);
	memcpy(header.branch, flint_branch, FLINT_ID_BYTES);
	fwrite(&header, sizeof(header), 1, file);
	fwrite(hints, sizeof(*hints), header.hint_count, file);
	pfree(hints);
}

/* Removing the request file tells the agent that we are done.  After a failure there is no list. */
void
warm_write_list_if_asked(void)
{
	int			count;
	BufferTag  *tags;
	FILE	   *file;

	if (access(REQUEST_FILE, F_OK) != 0)
		return;
	count = Min(PAGES_MAX, (int64) NBuffers + local_cache_capacity());
	tags = palloc_array(BufferTag, count);
	count = list_pages(tags, count);
	qsort(tags, count, sizeof(BufferTag), compare_tags);

	if ((file = AllocateFile(OWN_LIST_FILE, PG_BINARY_W)) != NULL)
	{
		write_header_and_hints(file);
		write_stretches(file, tags, count);
		if (ferror(file) | FreeFile(file))
			unlink(OWN_LIST_FILE);
	}
	pfree(tags);
	unlink(REQUEST_FILE);
}

/* Reads the next database's stretches, or as many as the caches have room for. */
static Oid
next_part(FILE *list, int64 *room, Part *part)
{
	Oid			database = InvalidOid;
	Stretch		stretch;

	*part = (Part) {ftell(list), 0};
	while (*room > 0 && fread(&stretch, sizeof(stretch), 1, list) == 1 &&
		   (part->stretches == 0 || stretch.first.dbOid == database))
	{
		database = stretch.first.dbOid;
		part->stretches++;
		*room -= stretch.count;
	}
	fseek(list, part->offset + part->stretches * sizeof(Stretch), SEEK_SET);
	return database;
}

static bool
start_worker(Oid database, Part part, BackgroundWorkerHandle **handle)
{
	BackgroundWorker worker = {
		.bgw_name = "flint warmer",
		.bgw_library_name = "flint",
		.bgw_function_name = "flint_warmer_main",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_main_arg = ObjectIdGetDatum(database),
		.bgw_notify_pid = MyProcPid,
	};

	memcpy(worker.bgw_extra, &part, sizeof(part));
	if (RegisterDynamicBackgroundWorker(&worker, handle))
		return true;
	ereport(LOG, errmsg("not warming the caches, because \"max_worker_processes\" are in use"));
	return false;
}

/* Starts the next warming worker if the last has ended.  Returns whether there is more to do. */
bool
warm_continue(void)
{
	static BackgroundWorkerHandle *worker;
	static FILE *list;
	static int64 room;
	Header		header;
	Oid			database;
	Part		part;
	pid_t		pid;

	if (list == NULL)
	{
		if ((list = AllocateFile(OTHER_LIST_FILE, PG_BINARY_R)) == NULL)
			return false;
		room = (int64) NBuffers + local_cache_capacity();
		if (fread(&header, sizeof(header), 1, list) != 1 || header.version != LIST_VERSION ||
			fseek(list, header.hint_count * sizeof(IndexPageHints), SEEK_CUR) != 0)
		{
			ereport(LOG, errmsg("not warming the caches, because the list has an unknown version"));
			room = 0;
		}
	}
	if (worker != NULL)
	{
		if (GetBackgroundWorkerPid(worker, &pid) != BGWH_STOPPED)
			return true;
		pfree(worker);
		worker = NULL;
	}

	database = next_part(list, &room, &part);
	if (OidIsValid(database) && start_worker(database, part, &worker))
		return true;
	FreeFile(list);
	list = NULL;
	unlink(OTHER_LIST_FILE);
	return false;
}

/* With hints, the stretch is their page. */
static void
read_stretch(const Stretch *stretch, const IndexPageHints *hints)
{
	const BufferTag *first = &stretch->first;
	Oid			id = RelidByRelfilenumber(first->spcOid, first->relNumber);
	Relation	relation;

	if (!OidIsValid(id) || first->forkNum < 0 || first->forkNum > MAX_FORKNUM ||
		!ConditionalLockRelationOid(id, AccessShareLock) ||
		(relation = try_relation_open(id, NoLock)) == NULL)
		return;

	if (RelationIsPermanent(relation) && BufTagMatchesRelFileLocator(first, &relation->rd_locator) &&
		smgrexists(RelationGetSmgr(relation), first->forkNum))
	{
		BlockNumber size = RelationGetNumberOfBlocksInFork(relation, first->forkNum);

		for (BlockNumber block = first->blockNum;
			 block < size && block - first->blockNum < stretch->count; block++)
		{
			Buffer		buffer;

			CHECK_FOR_INTERRUPTS();
			buffer = ReadBufferExtended(relation, first->forkNum, block, RBM_NORMAL, NULL);
			if (hints != NULL)
				index_hints_add(buffer, hints, false);
			else
				counter_add(COUNTER_PAGES_WARMED, 1);
			ReleaseBuffer(buffer);
		}
	}
	relation_close(relation, NoLock);
}

/* Without a snapshot, the page server would set no hint bits on the heap pages. */
static void
read_in_transaction(const Stretch *stretch, const IndexPageHints *hints)
{
	StartTransactionCommand();
	XactIsoLevel = XACT_READ_COMMITTED;
	PushActiveSnapshot(GetTransactionSnapshot());
	read_stretch(stretch, hints);
	PopActiveSnapshot();
	CommitTransactionCommand();
}

/* A database that is dropped and copied again under its OID has the same pages, with live rows. */
static bool
database_is_newer(const Header *header)
{
	uint64		xids_since = ReadNextFullTransactionId().value - header->next_xid.value;
	HeapTuple	row;
	bool		is_newer = true;

	StartTransactionCommand();
	row = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	if (HeapTupleIsValid(row))
		is_newer = HeapTupleHeaderGetRawXmin(row->t_data) - XidFromFullTransactionId(header->next_xid) < xids_since;
	CommitTransactionCommand();
	return is_newer;
}

static bool
hints_hold_here(const Header *header)
{
	if (memcmp(header->branch, flint_branch, FLINT_ID_BYTES) != 0)
		return false;
	for (int waited_ms = 0; oldest_snapshot_lsn() < header->lsn; waited_ms += HINTS_POLL_MS)
	{
		if (waited_ms >= HINTS_WAIT_MS || !RecoveryInProgress())
			return false;
		CHECK_FOR_INTERRUPTS();
		pg_usleep(HINTS_POLL_MS * 1000L);
		oldest_snapshot_advance(versions_replayed_lsn());
	}
	return !database_is_newer(header);
}

static void
read_hints(FILE *list)
{
	Header		header;
	IndexPageHints hints;
	bool		are_checked = false;

	if (fread(&header, sizeof(header), 1, list) != 1)
		return;
	while (header.hint_count-- > 0 && fread(&hints, sizeof(hints), 1, list) == 1)
	{
		Stretch		page = {.count = 1};

		if (hints.locator.dbOid != MyDatabaseId)
			continue;
		if (!are_checked && !hints_hold_here(&header))
			return;
		are_checked = true;
		InitBufferTag(&page.first, &hints.locator, MAIN_FORKNUM, hints.blkno);
		read_in_transaction(&page, &hints);
	}
}

/* The database may be gone, or take no connections as template0 does, and then needs no warming. */
static void
exit_if_database_is_closed(ErrorData *error)
{
	if (error->elevel == FATAL && (error->sqlerrcode == ERRCODE_UNDEFINED_DATABASE ||
								   error->sqlerrcode == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE))
		proc_exit(0);
}

void
flint_warmer_main(Datum argument)
{
	Part		part;
	Stretch		stretch;
	FILE	   *list;
	emit_log_hook_type log_hook = emit_log_hook;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();

	emit_log_hook = exit_if_database_is_closed;
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(argument), InvalidOid, 0);
	emit_log_hook = log_hook;

	/* Use fopen(), because AllocateFile()'s files are closed when a transaction ends. */
	memcpy(&part, MyBgworkerEntry->bgw_extra, sizeof(part));
	if ((list = fopen(OTHER_LIST_FILE, PG_BINARY_R)) == NULL)
		return;
	read_hints(list);
	if (fseek(list, part.offset, SEEK_SET) != 0)
		return;
	while (part.stretches-- > 0 && fread(&stretch, sizeof(stretch), 1, list) == 1)
		read_in_transaction(&stretch, NULL);
}
