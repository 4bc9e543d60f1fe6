/*
 * warm.c
 *	  Warming one compute's caches from another's list of pages.
 *
 * The janitor writes its compute's list when the agent asks for it, and works
 * through a list that the agent has brought, with one worker for each database
 * in turn.  A worker reads as a query does, under the relation's lock and
 * through shared buffers.  So a list is only advice, and may be out of date.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/relation.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/buf_internals.h"
#include "storage/fd.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "utils/rel.h"
#include "utils/relfilenumbermap.h"

#include "counters.h"
#include "local_cache.h"
#include "warm.h"

#define REQUEST_FILE "flint_pages_wanted"
#define OWN_LIST_FILE "flint_pages"
#define OTHER_LIST_FILE "flint_warm"
#define LIST_VERSION 1

#define PAGES_MAX (2 * 1024 * 1024)

/* The lock is given up after each stretch, so that replay need not wait for it. */
#define STRETCH_BLOCKS_MAX 256

/* A range of consecutive blocks.  A list has its version and then these, sorted. */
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

/* Removing the request file tells the agent that we are done.  After a failure there is no list. */
void
warm_write_list_if_asked(void)
{
	const uint32 version = LIST_VERSION;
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
		fwrite(&version, sizeof(version), 1, file);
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
	uint32		version;
	Oid			database;
	Part		part;
	pid_t		pid;

	if (list == NULL)
	{
		if ((list = AllocateFile(OTHER_LIST_FILE, PG_BINARY_R)) == NULL)
			return false;
		room = (int64) NBuffers + local_cache_capacity();
		if (fread(&version, sizeof(version), 1, list) != 1 || version != LIST_VERSION)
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

static void
read_stretch(const Stretch *stretch)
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
			CHECK_FOR_INTERRUPTS();
			ReleaseBuffer(ReadBufferExtended(relation, first->forkNum, block, RBM_NORMAL, NULL));
			counter_add(COUNTER_PAGES_WARMED, 1);
		}
	}
	relation_close(relation, NoLock);
}

static void
keep_out_of_log(ErrorData *error)
{
	error->output_to_server = error->elevel >= PANIC;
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

	/* The database may be gone, or take no connections, and then needs no warming. */
	emit_log_hook = keep_out_of_log;
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(argument), InvalidOid, 0);
	emit_log_hook = log_hook;

	/* Use fopen(), because AllocateFile()'s files are closed when a transaction ends. */
	memcpy(&part, MyBgworkerEntry->bgw_extra, sizeof(part));
	if ((list = fopen(OTHER_LIST_FILE, PG_BINARY_R)) == NULL || fseek(list, part.offset, SEEK_SET) != 0)
		return;
	while (part.stretches-- > 0 && fread(&stretch, sizeof(stretch), 1, list) == 1)
	{
		StartTransactionCommand();
		read_stretch(&stretch);
		CommitTransactionCommand();
	}
}
