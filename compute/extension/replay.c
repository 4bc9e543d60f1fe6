/*
 * replay.c
 *	  A replica replays only into the pages that it has.
 *
 * To skip a block is to tell readers that it already has the record, so that
 * they fetch that version.  It happens under the buffer mapping lock.  Either
 * a reader has already claimed a buffer, and redo waits for its read and
 * applies the record, or the reader comes later and sees our note.  A block
 * in the local cache counts as present, so the cache stays current and keeps
 * its hints.  It gets there only from a buffer, before that is given up.
 *
 * Redo keeps the pages of a split locked so that nobody sees half of it, and a
 * skipped block has no lock.  Making readers wait for the record instead can
 * deadlock, because a reader may own a buffer that redo needs next.  So a
 * record whose blocks depend on each other is skipped whole, in one step, or
 * else replayed whole, as on any standby.  No reader ever waits for replay.
 */
#include "postgres.h"

#include "access/gistxlog.h"
#include "access/hash_xlog.h"
#include "access/heapam_xlog.h"
#include "access/nbtxlog.h"
#include "access/spgxlog.h"
#include "access/xlogutils.h"
#include "catalog/pg_control.h"
#include "port/pg_bitutils.h"
#include "storage/smgr.h"

#include "counters.h"
#include "flint.h"
#include "index_hints.h"
#include "local_cache.h"
#include "oldest_snapshot.h"
#include "versions.h"

/* A record with neither of these flags is always replayed in full. */
#define MAY_SKIP_RECORD 0x1		/* it changes nothing but its blocks */
#define MAY_SKIP_BLOCKS 0x2		/* its blocks can change one at a time */

StaticAssertDecl(NUM_BUFFER_PARTITIONS <= 128, "partitions are kept as two words of bits");

/*
 * Records that resolve snapshot conflicts or send invalidations must run, and
 * their blocks are skipped only when redo asks for them, after it has done so.
 */
static int
what_may_be_skipped(XLogReaderState *record)
{
	uint8		info = XLogRecGetInfo(record) & ~XLR_INFO_MASK;

	switch (XLogRecGetRmid(record))
	{
		case RM_HEAP_ID:
			return (info & XLOG_HEAP_OPMASK) == XLOG_HEAP_INPLACE ?
				MAY_SKIP_BLOCKS : MAY_SKIP_RECORD | MAY_SKIP_BLOCKS;
		case RM_HEAP2_ID:
			return (info & XLOG_HEAP_OPMASK) == XLOG_HEAP2_MULTI_INSERT ?
				MAY_SKIP_RECORD | MAY_SKIP_BLOCKS : MAY_SKIP_BLOCKS;
		case RM_BTREE_ID:
			return info == XLOG_BTREE_DELETE ? MAY_SKIP_BLOCKS : MAY_SKIP_RECORD;
		case RM_GIST_ID:
			return info == XLOG_GIST_DELETE ? MAY_SKIP_BLOCKS : MAY_SKIP_RECORD;
		case RM_HASH_ID:
			return info == XLOG_HASH_VACUUM_ONE_PAGE ? MAY_SKIP_BLOCKS : MAY_SKIP_RECORD;
		case RM_SPGIST_ID:
			return info == XLOG_SPGIST_VACUUM_REDIRECT ? MAY_SKIP_BLOCKS : MAY_SKIP_RECORD;
		case RM_XLOG_ID:
		case RM_GIN_ID:
		case RM_BRIN_ID:
		case RM_SEQ_ID:
		case RM_GENERIC_ID:
			return MAY_SKIP_RECORD;
		default:
			return 0;
	}
}

/* Skips all of the blocks, if none of them has a buffer or is cached. */
static bool
skip_if_absent(BufferTag *tags, int count, XLogRecPtr end)
{
	uint32		hashes[XLR_MAX_BLOCK_ID + 1];
	uint64		partitions[2] = {0};
	LWLock	   *locks[XLR_MAX_BLOCK_ID + 1];
	int			lock_count = 0;
	bool		absent = true;

	for (int i = 0; i < count; i++)
	{
		uint32		partition;

		hashes[i] = BufTableHashCode(&tags[i]);
		partition = BufTableHashPartition(hashes[i]);
		partitions[partition / 64] |= UINT64CONST(1) << partition % 64;
	}

	/* Lock the partitions in the order of their numbers, as the buffer manager requires. */
	for (int word = 0; word < lengthof(partitions); word++)
	{
		for (uint64 bits = partitions[word]; bits != 0; bits &= bits - 1)
		{
			locks[lock_count] = BufMappingPartitionLockByIndex(64 * word + pg_rightmost_one_pos64(bits));
			LWLockAcquire(locks[lock_count++], LW_SHARED);
		}
	}

	for (int i = 0; i < count && absent; i++)
		absent = BufTableLookup(&tags[i], hashes[i]) < 0 && !local_cache_contains(&tags[i]);
	for (int i = 0; i < count && absent; i++)
		versions_record_reached(&tags[i], end);

	while (lock_count > 0)
		LWLockRelease(locks[--lock_count]);

	if (absent)
		counter_add(COUNTER_REPLAY_BLOCKS_SKIPPED, count);
	return absent;
}

/* Does what reading the block for redo would do to the size of its fork. */
static void
extend_to_block(SMgrRelation relation, const DecodedBkpBlock *block)
{
	BlockNumber size = smgrnblocks_cached(relation, block->forknum);

	if (size != InvalidBlockNumber && size > block->blkno)
		return;

	smgrcreate(relation, block->forknum, true);
	while ((size = smgrnblocks(relation, block->forknum)) <= block->blkno)
		smgrzeroextend(relation, block->forknum, size,
					   Min(block->blkno - size + 1, PG_INT32_MAX), true);
}

/*
 * A page that we have would never get the primary's hints from storage.  While
 * a snapshot is too old for them they are dropped, and our own scans set them.
 */
static void
take_hints(const IndexPageHints *hints, XLogRecPtr end)
{
	BufferTag	tag;
	Buffer		buffer;

	InitBufferTag(&tag, &hints->locator, MAIN_FORKNUM, hints->blkno);
	oldest_snapshot_advance(end);
	if (oldest_snapshot_lsn() < end || skip_if_absent(&tag, 1, end))
		return;
	buffer = XLogReadBufferExtended(hints->locator, MAIN_FORKNUM, hints->blkno,
									RBM_NORMAL_NO_LOG, InvalidBuffer);
	if (BufferIsValid(buffer))
	{
		index_hints_add(buffer, hints, true);
		ReleaseBuffer(buffer);
	}
}

static bool
skip_record(XLogReaderState *record)
{
	BufferTag	tags[XLR_MAX_BLOCK_ID + 1];
	int			count = 0;
	IndexPageHints hints;

	if (index_hints_decode(record, &hints))
		take_hints(&hints, record->EndRecPtr);
	if (!XLogRecHasAnyBlockRefs(record))
		return false;

	versions_begin_record(record->EndRecPtr);
	for (int id = 0; id <= XLogRecMaxBlockId(record); id++)
	{
		const DecodedBkpBlock *block = XLogRecGetBlock(record, id);
		SMgrRelation relation;

		if (!block->in_use)
			continue;
		relation = smgropen(block->rlocator, INVALID_PROC_NUMBER);

		/* The image that eviction logs can come after the relation's drop. */
		if (block->forknum == FSM_FORKNUM && !smgrexists(relation, MAIN_FORKNUM))
			return true;

		extend_to_block(relation, block);
		InitBufferTag(&tags[count], &block->rlocator, block->forknum, block->blkno);
		versions_page_changed(&tags[count++], record->EndRecPtr);
	}

	return (what_may_be_skipped(record) & MAY_SKIP_RECORD) &&
		skip_if_absent(tags, count, record->EndRecPtr);
}

static bool
skip_block(XLogReaderState *record, uint8 id)
{
	const DecodedBkpBlock *block = XLogRecGetBlock(record, id);
	BufferTag	tag;

	InitBufferTag(&tag, &block->rlocator, block->forknum, block->blkno);

	/* Redo insists on a buffer to initialise, which costs no read. */
	return (what_may_be_skipped(record) & MAY_SKIP_BLOCKS) &&
		!(block->flags & BKPBLOCK_WILL_INIT) &&
		skip_if_absent(&tag, 1, record->EndRecPtr);
}

void
replay_install(void)
{
	redo_skip_record_hook = skip_record;
	redo_skip_block_hook = skip_block;
	redo_registered_blocks_only = true;
}
