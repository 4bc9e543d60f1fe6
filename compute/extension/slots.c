/*
 * slots.c
 *	  Replication slots that outlive their primary.
 *
 * Whenever Postgres saves a slot, we log its file.  The record comes before any
 * that removes a row which the slot's earlier state needed, so at every LSN the
 * logged slots can be decoded.
 *
 * Of all the files in pg_logical/snapshots, decoding can only start from the
 * one at restart_lsn.  That one goes into the same record, and the others are
 * made again as decoding passes them.  The files in pg_logical/mappings are in
 * WAL already, and are rebuilt from it by the first decoder that needs them.
 * So a start's time depends on the number of neither.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "access/heapam_xlog.h"
#include "access/rewriteheap.h"
#include "access/xlog.h"
#include "access/xlogutils.h"
#include "miscadmin.h"
#include "replication/logical.h"
#include "replication/slot.h"
#include "storage/fd.h"

#include "kept.h"
#include "shared.h"

/* The start of a slot's record.  The state file follows as a piece, then any snapshot file. */
typedef struct pg_attribute_packed() SlotHead
{
	NameData	name;
	XLogRecPtr	restart_lsn;	/* invalid if it needs no WAL */
	uint32		is_persistent;
} SlotHead;

typedef struct Rewrite
{
	XLogRecPtr	start;
	XLogRecPtr	end;
} Rewrite;

typedef struct Shared
{
	bool		are_restored;
	bool		wal_is_closed;	/* under our lock */

	/* The mappings of every rewrite from here on have been rebuilt, or 0 */
	pg_atomic_uint64 mapped_from;
} Shared;

static Shared *shared;
static LWLockPadded *locks;

static char *
snapshot_path(XLogRecPtr lsn)
{
	return psprintf(PG_LOGICAL_SNAPSHOTS_DIR "/%X-%X.snap", LSN_FORMAT_ARGS(lsn));
}

static void
describe(StringInfo body, const ReplicationSlotPersistentData *slot, const void *file, Size bytes)
{
	SlotHead	head = {slot->name, slot->restart_lsn, slot->persistency == RS_PERSISTENT};
	StringInfoData state;
	char	   *path;

	if (slot->invalidated != RS_INVAL_NONE)
		head.restart_lsn = InvalidXLogRecPtr;
	initReadOnlyStringInfo(&state, unconstify(char *, (const char *) file), bytes);
	appendBinaryStringInfo(body, &head, sizeof(head));
	kept_append_piece(body, &state);

	/* A new slot has no snapshot file, and builds its snapshot from WAL. */
	path = snapshot_path(head.restart_lsn);
	if (OidIsValid(slot->database))
		(void) kept_append_file(body, path);
	pfree(path);
}

/* Temporary slots are logged too, so that storage keeps their WAL. */
static XLogRecPtr
log_slot(const ReplicationSlotPersistentData *slot, const void *file, Size bytes)
{
	XLogRecPtr	end = InvalidXLogRecPtr;
	StringInfoData body;

	if (RecoveryInProgress() && slot->persistency == RS_TEMPORARY)
		return InvalidXLogRecPtr;
	if (RecoveryInProgress() && !shared->are_restored)
		ereport(ERROR,
				errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("a replica can have only temporary replication slots"),
				errdetail("Slots belong to the branch, and only its primary can change them."),
				errhint("Create the slot on the primary.  It survives a promotion."));

	/* The promotion is nearly complete, so this wait is short. */
	while (RecoveryInProgress())
	{
		shared_exit_if_postmaster_died();
		pg_usleep(1000);
	}

	initStringInfo(&body);
	if (file != NULL)
		describe(&body, slot, file, bytes);
	else
		appendBinaryStringInfo(&body, &slot->name, sizeof(slot->name));
	LWLockAcquire(&locks->lock, LW_SHARED);
	if (!shared->wal_is_closed)
		end = kept_log(file != NULL ? KEPT_SLOT_SAVED : KEPT_SLOT_DROPPED, &body);
	LWLockRelease(&locks->lock);
	pfree(body.data);

	/* The checkpointer has no client to answer, and must not hang when the safekeepers are away. */
	return slot->persistency == RS_PERSISTENT && !AmCheckpointerProcess() ? end : InvalidXLogRecPtr;
}

/* A walsender can drop its temporary slot during the shutdown checkpoint. */
void
slots_stop_logging(void)
{
	LWLockAcquire(&locks->lock, LW_EXCLUSIVE);
	shared->wal_is_closed = true;
	LWLockRelease(&locks->lock);
}

void
slots_restore(void)
{
	StringInfo	slots = kept_read_file(KEPT_FILE "slots");
	StringInfoData body;

	LWLockAcquire(ReplicationSlotAllocationLock, LW_EXCLUSIVE);
	shared->are_restored = true;
	while (kept_next_piece(slots, &body))
	{
		SlotHead	head;
		StringInfoData file;
		char	   *name;

		kept_take_into(&body, &head, sizeof(head));
		name = pnstrdup(NameStr(head.name), NAMEDATALEN);
		(void) ReplicationSlotValidateName(name, ERROR);
		shared_make_directory(psprintf(PG_REPLSLOT_DIR "/%s", name));
		if (kept_next_piece(&body, &file))
			kept_write_file(psprintf(PG_REPLSLOT_DIR "/%s/state", name), &file);
		file = kept_take(&body, body.len - body.cursor);
		if (file.len > 0)
			kept_write_file(snapshot_path(head.restart_lsn), &file);
		RestoreReplicationSlot(name);
	}
	LWLockRelease(ReplicationSlotAllocationLock);
}

/*
 * Unlike redo, this never truncates.  It writes the same bytes every time, so
 * any number of decoders can do it while others read the file.
 */
static void
write_mappings(XLogReaderState *record)
{
	xl_heap_rewrite_mapping *part = (xl_heap_rewrite_mapping *) XLogRecGetData(record);
	Size		bytes = XLogRecGetDataLen(record) - sizeof(*part);
	char		path[MAXPGPATH];
	int			fd;

	snprintf(path, sizeof(path), PG_LOGICAL_MAPPINGS_DIR "/" LOGICAL_REWRITE_FORMAT,
			 part->mapped_db, part->mapped_rel, LSN_FORMAT_ARGS(part->start_lsn),
			 part->mapped_xid, XLogRecGetXid(record));
	fd = OpenTransientFile(path, O_WRONLY | O_CREAT);
	if (fd >= 0)
		errno = ENOSPC;			/* for a short write */
	if (fd < 0 || pg_pwrite(fd, part + 1, bytes, part->offset) != bytes ||
		CloseTransientFile(fd) != 0)
		shared_fail_on_file(ERROR, "write", path);
}

static void
rebuild_rewrite(Rewrite rewrite)
{
	XLogReaderState *reader = XLogReaderAllocate(wal_segment_size, NULL,
												 XL_ROUTINE(.page_read = read_local_xlog_page),
												 NULL);
	char	   *cause = NULL;

	if (reader == NULL)
		ereport(ERROR, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));
	XLogBeginRead(reader, rewrite.start);
	while (reader->EndRecPtr < rewrite.end)
	{
		CHECK_FOR_INTERRUPTS();
		if (XLogReadRecord(reader, &cause) == NULL)
			ereport(ERROR,
					errcode(ERRCODE_DATA_CORRUPTED),
					errmsg("could not read the WAL of a catalog rewrite: %s", cause ? cause : "it ends"));
		if (XLogRecGetRmid(reader) == RM_HEAP2_ID &&
			(XLogRecGetInfo(reader) & XLOG_HEAP_OPMASK) == XLOG_HEAP2_REWRITE)
			write_mappings(reader);
	}
	XLogReaderFree(reader);
}

static void
rebuild_mappings(void)
{
	XLogRecPtr	from = MyReplicationSlot->data.restart_lsn;
	XLogRecPtr	done = pg_atomic_read_u64(&shared->mapped_from);
	StringInfo	rewrites;
	StringInfoData piece;

	if (!shared->are_restored || (done != InvalidXLogRecPtr && done <= from))
		return;
	rewrites = kept_read_file(KEPT_FILE "rewrites");
	while (kept_next_piece(rewrites, &piece))
	{
		Rewrite		rewrite;

		kept_take_into(&piece, &rewrite, sizeof(rewrite));
		if (rewrite.start >= from)
			rebuild_rewrite(rewrite);
	}
	destroyStringInfo(rewrites);
	pg_atomic_write_u64(&shared->mapped_from, from);
}

void
slots_install(void)
{
	shared_request("flint slots", sizeof(Shared), &shared);
	shared_request_locks("FlintSlots", 1, &locks);
	slot_saved_hook = log_slot;
	decoding_start_hook = rebuild_mappings;
}
