/*
 * buffers.c
 *	  The buffers that redo routines get, without shared memory or files.
 *
 * They are local buffers, whose arrays we fill in.  Slot 0 is the target: the
 * page being rebuilt.  Each other block of the record gets a scratch slot with
 * an empty page whose LSN is later than any record's.  Redo then sees what it
 * would in crash recovery if that block had already reached disk, which every
 * routine has to get right.  Having no buffer at all is different: some
 * routines insist on one, and BRIN takes a block number from it.
 */
#include "postgres.h"

#include "access/xlogutils.h"
#include "redo.h"
#include "storage/bufmgr.h"
#include "utils/resowner.h"

#define TARGET_SLOT 0
#define SLOTS		(1 + XLR_MAX_BLOCK_ID + 1)

/*
 * The forks in a decoded record are replaced by these two labels.  Redo uses a
 * block's fork only to ask for its buffer, and to flush it if it is an init
 * fork's, which must not happen here.
 */
#define TARGET_LABEL	MAIN_FORKNUM
#define SCRATCH_LABEL	FSM_FORKNUM

static BufferDesc descriptors[SLOTS];
static Block pages[SLOTS];
static int32 pins[SLOTS];
static PGAlignedBlock scratch[SLOTS];

static int	next_slot;
static ForkNumber target_fork;
static XLogRecPtr record_end;

/*
 * Returns whether redo can go on with the target page.  It fails if the page's
 * history is broken.
 */
static bool
prepare_target(ReadBufferMode mode)
{
	Page		page = pages[TARGET_SLOT];

	if (mode == RBM_ZERO_AND_LOCK || mode == RBM_ZERO_AND_CLEANUP_LOCK)
		memset(page, 0, BLCKSZ);
	else if (mode == RBM_NORMAL && PageIsNew(page))
	{
		/* A map page that does not exist has no bit to clear. */
		if (target_fork == VISIBILITYMAP_FORKNUM)
			return false;
		elog(ERROR, "record changes a page that is not initialized");
	}
	else if (PageGetLSN(page) > record_end)
		elog(ERROR, "page has the later LSN %X/%X",
			 LSN_FORMAT_ARGS(PageGetLSN(page)));
	return true;
}

static void
prepare_scratch(PageHeader header)
{
	memset(header, 0, SizeOfPageHeaderData);
	header->pd_lower = SizeOfPageHeaderData;
	header->pd_upper = header->pd_special = BLCKSZ;
	PageSetPageSizeAndVersion((Page) header, BLCKSZ, PG_PAGE_LAYOUT_VERSION);
	PageSetLSN((Page) header, PG_UINT64_MAX);
}

static Buffer
read_buffer(RelFileLocator rel, ForkNumber label, BlockNumber block,
			ReadBufferMode mode)
{
	int			slot = label == TARGET_LABEL ? TARGET_SLOT : next_slot++;

	if (slot >= SLOTS)
		elog(ERROR, "redo asks for too many buffers");
	if (slot != TARGET_SLOT)
		prepare_scratch(pages[slot]);
	else if (!prepare_target(mode))
		return InvalidBuffer;

	InitBufferTag(&descriptors[slot].tag, &rel, label, block);
	ResourceOwnerEnlarge(CurrentResourceOwner);
	PinLocalBuffer(&descriptors[slot], false);
	return BufferDescriptorGetBuffer(&descriptors[slot]);
}

void
BuffersInit(void)
{
	for (int slot = 0; slot < SLOTS; slot++)
	{
		/* Number the buffers as InitLocalBuffers() does. */
		descriptors[slot].buf_id = -slot - 2;
		pg_atomic_init_u32(&descriptors[slot].state, BM_VALID | BM_TAG_VALID);
		pages[slot] = scratch[slot].data;
	}
	LocalBufferDescriptors = descriptors;
	LocalBufferBlockPointers = pages;
	LocalRefCount = pins;
	NLocBuffer = SLOTS;

	CurrentResourceOwner = ResourceOwnerCreate(NULL, "redo");
	redo_read_buffer_hook = read_buffer;
	redo_registered_blocks_only = true;
}

/* Makes "page" the buffer of the block "tag", for the record in "reader". */
void
BuffersBegin(XLogReaderState *reader, const BufferTag *tag, Page page)
{
	bool		found = false;

	for (int id = 0; id <= XLogRecMaxBlockId(reader); id++)
	{
		DecodedBkpBlock *block = XLogRecGetBlock(reader, id);
		bool		is_target;

		if (!block->in_use)
			continue;
		is_target = BufTagMatchesRelFileLocator(tag, &block->rlocator) &&
			block->forknum == BufTagGetForkNum(tag) &&
			block->blkno == tag->blockNum;
		block->forknum = is_target ? TARGET_LABEL : SCRATCH_LABEL;
		found |= is_target;
	}
	if (!found)
		elog(ERROR, "record does not refer to this block");

	pages[TARGET_SLOT] = page;
	next_slot = TARGET_SLOT + 1;
	target_fork = BufTagGetForkNum(tag);
	record_end = reader->EndRecPtr;
}

bool
BlockIsTarget(XLogReaderState *reader, int block_id)
{
	return XLogRecHasBlockRef(reader, block_id) &&
		XLogRecGetBlock(reader, block_id)->forknum == TARGET_LABEL;
}

void
BuffersEnd(void)
{
	for (int slot = 0; slot < next_slot; slot++)
	{
		if (pins[slot] != 0)
			elog(ERROR, "redo left a buffer pinned");
	}
}
