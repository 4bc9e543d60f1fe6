/*
 * apply.c
 *	  Applies one record to one page, through Postgres's redo routines.
 */
#include "postgres.h"

#include "access/gist.h"
#include "access/heapam_xlog.h"
#include "access/standbyhints.h"
#include "access/xlog_internal.h"
#include "access/xlogutils.h"
#include "catalog/pg_control.h"
#include "redo.h"
#include "storage/bufmgr.h"
#include "storage/smgr.h"
#include "utils/memutils.h"

static XLogReaderState *reader;
static MemoryContext record_context;

void
ApplyInit(void)
{
	reader = XLogReaderAllocate(DEFAULT_XLOG_SEG_SIZE, NULL,
								XL_ROUTINE(.page_read = NULL), NULL);
	if (reader == NULL)
		elog(ERROR, "out of memory");

	/* The first block outlives a reset, so most records cost no malloc(). */
	record_context = AllocSetContextCreate(TopMemoryContext, "redo record",
										   64 * 1024, 64 * 1024,
										   ALLOCSET_DEFAULT_MAXSIZE);
	InRecovery = true;
	RmgrStartup();
}

static void
decode(XLogRecord *record, XLogRecPtr end)
{
	DecodedXLogRecord *decoded;
	pg_crc32c	crc;
	char	   *message;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, (char *) record + SizeOfXLogRecord,
				record->xl_tot_len - SizeOfXLogRecord);
	COMP_CRC32C(crc, record, offsetof(XLogRecord, xl_crc));
	FIN_CRC32C(crc);
	if (!EQ_CRC32C(crc, record->xl_crc))
		elog(ERROR, "record has a wrong checksum");

	/* No page depends on where a record starts, so we are not told. */
	decoded = palloc(DecodeXLogRecordRequiredSpace(record->xl_tot_len));
	if (!DecodeXLogRecord(reader, decoded, record, InvalidXLogRecPtr, &message))
		elog(ERROR, "%s", message);
	decoded->next_lsn = end;
	reader->EndRecPtr = end;
	reader->record = decoded;
}

/* xlog_redo() would decompress all of a record's images, up to 32 of them. */
static void
restore_target_image(void)
{
	for (int id = 0; id <= XLogRecMaxBlockId(reader); id++)
	{
		Buffer		buffer;

		if (!BlockIsTarget(reader, id))
			continue;
		/* With full_page_writes off, a hint's record has no image. */
		if (!XLogRecHasBlockImage(reader, id) &&
			(XLogRecGetInfo(reader) & XLR_RMGR_INFO_MASK) == XLOG_FPI_FOR_HINT)
			continue;
		if (XLogReadBufferForRedo(reader, id, &buffer) != BLK_RESTORED)
			elog(ERROR, "record has no image of this block");
		UnlockReleaseBuffer(buffer);
	}
}

/*
 * The table's half of heap_xlog_visible(), which looks in the control file to
 * see whether to set the LSN.  Checksums are always on, so it would.
 */
static void
set_all_visible(int block_id)
{
	Buffer		buffer;

	if (XLogReadBufferForRedo(reader, block_id, &buffer) == BLK_NEEDS_REDO)
	{
		PageSetAllVisible(BufferGetPage(buffer));
		PageSetLSN(BufferGetPage(buffer), reader->EndRecPtr);
	}
	if (BufferIsValid(buffer))
		UnlockReleaseBuffer(buffer);
}

/* Ingest stores a record without blocks only if it has index hints for this page. */
static void
add_index_hints(Page page)
{
	IndexPageHints hints = {0};

	memcpy(&hints, XLogRecGetData(reader), Min(XLogRecGetDataLen(reader), sizeof(hints)));
	(void) IndexPageAddHints(page, &hints, false);
}

static void
redo(void)
{
	RmgrId		rmid = XLogRecGetRmid(reader);
	uint8		info = XLogRecGetInfo(reader) & XLR_RMGR_INFO_MASK;
	uint8		heap_op = info & XLOG_HEAP_OPMASK;

	/* Invalidations are for a running standby's caches. */
	if (rmid == RM_HEAP_ID && heap_op == XLOG_HEAP_INPLACE &&
		XLogRecGetDataLen(reader) >= MinSizeOfHeapInplace)
		((xl_heap_inplace *) XLogRecGetData(reader))->nmsgs = 0;

	if (rmid == RM_XLOG_ID && (info == XLOG_FPI || info == XLOG_FPI_FOR_HINT))
		restore_target_image();
	else if (rmid == RM_HEAP2_ID && heap_op == XLOG_HEAP2_VISIBLE &&
			 BlockIsTarget(reader, 1))
		set_all_visible(1);
	/* Exactly the resource managers that change pages can mask them. */
	else if (RmgrIdExists(rmid) && GetRmgr(rmid).rm_mask != NULL)
		GetRmgr(rmid).rm_redo(reader);
	else
		elog(ERROR, "resource manager %u has no redo for pages", rmid);
}

static void
mask(Page page, BlockNumber block)
{
	GetRmgr(XLogRecGetRmid(reader)).rm_mask(page, block);

	/*
	 * gistRedoDeleteRecord() sets this flag and gistprunepage() does not, yet
	 * gist_mask() leaves it.  Nothing reads it.
	 */
	if (XLogRecGetRmid(reader) == RM_GIST_ID)
		GistClearTuplesDeleted(page);
}

/*
 * With wal_consistency_checking on, a record carries the page as the primary
 * left it.  Compare ours, as verifyBackupPageConsistency() does.
 */
static void
check_consistency(Page page, BlockNumber block)
{
	if (GetRmgr(XLogRecGetRmid(reader)).rm_mask == NULL)
		return;

	for (int id = 0; id <= XLogRecMaxBlockId(reader); id++)
	{
		PGAlignedBlock ours;
		PGAlignedBlock theirs;

		if (!BlockIsTarget(reader, id) || !XLogRecHasBlockImage(reader, id) ||
			XLogRecBlockImageApply(reader, id))
			continue;

		if (!RestoreBlockImage(reader, id, theirs.data))
			elog(ERROR, "%s", reader->errormsg_buf);
		memcpy(ours.data, page, BLCKSZ);
		mask(ours.data, block);
		mask(theirs.data, block);
		if (memcmp(ours.data, theirs.data, BLCKSZ) != 0)
			elog(ERROR, "page is inconsistent with the primary's");
	}
}

void
ApplyRecord(const BufferTag *tag, Page page, XLogRecord *record, XLogRecPtr end)
{
	MemoryContext outer = MemoryContextSwitchTo(record_context);

	decode(record, end);
	if (record->xl_rmid == RM_XLOG_ID && (record->xl_info & XLR_RMGR_INFO_MASK) == XLOG_NOOP &&
		!XLogRecHasAnyBlockRefs(reader))
		add_index_hints(page);
	else
	{
		BuffersBegin(reader, tag, page);
		redo();
		BuffersEnd();
	}
	if (record->xl_info & XLR_CHECK_CONSISTENCY)
		check_consistency(page, tag->blockNum);

	/* Redo of a visibility map opens its relation, though no file of it. */
	smgrdestroyall();
	MemoryContextSwitchTo(outer);
	MemoryContextReset(record_context);
}
