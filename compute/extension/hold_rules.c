/*
 * hold_rules.c
 *	  Which pages have state that storage cannot rebuild from WAL.
 *
 * WAL leaves out what does not matter after a crash or on a standby.  But a
 * primary reads its own evicted pages back while that state is still in use.
 *
 * The rules see only the page, and any access method may have written it.
 * They never trust its contents further than to read it safely, and when in
 * doubt they say yes, which costs nothing but disk space.
 */
#include "postgres.h"

#include "access/clog.h"
#include "access/gist.h"
#include "access/htup_details.h"
#include "access/multixact.h"
#include "access/nbtree.h"
#include "storage/procarray.h"

#include "held.h"

/* SEQ_MAGIC, which is private to sequence.c */
#define SEQUENCE_MAGIC 0x1717

/* The range of transactions that may be running.  It is looked up lazily, once for a page. */
typedef struct Activity
{
	TransactionId oldest_xid;
	TransactionId next_xid;
	MultiXactId oldest_multi;
} Activity;

static bool
xid_is_running(TransactionId xid, Activity *activity)
{
	XLogRecPtr	ignored;
	XidStatus	status;

	if (!TransactionIdIsNormal(xid))
		return false;
	if (!TransactionIdIsValid(activity->oldest_xid))
	{
		activity->oldest_xid = GetOldestActiveTransactionId();
		activity->next_xid = ReadNextTransactionId();
	}
	if (TransactionIdPrecedes(xid, activity->oldest_xid) ||
		TransactionIdFollowsOrEquals(xid, activity->next_xid))
		return false;

	/* Check each xid, or one long transaction would make us hold what all the others write. */
	status = TransactionIdGetStatus(xid, &ignored);
	return status != TRANSACTION_STATUS_COMMITTED && status != TRANSACTION_STATUS_ABORTED;
}

static bool
multi_may_be_running(MultiXactId multi, Activity *activity)
{
	if (!MultiXactIdIsValid(activity->oldest_multi))
		activity->oldest_multi = GetOldestMultiXactId();
	return !MultiXactIdPrecedes(multi, activity->oldest_multi);
}

/*
 * Redo gives every tuple that it touches the first command id, and replaces a
 * speculative token.  The transaction that inserted or deleted the tuple needs
 * the real ones to tell what each of its own commands may see.
 */
static bool
tuple_must_be_held(const HeapTupleHeaderData *tuple, Activity *activity)
{
	uint16		mask = tuple->t_infomask;

	if (HeapTupleHeaderGetRawCommandId(tuple) == FirstCommandId &&
		!(mask & HEAP_COMBOCID) && !HeapTupleHeaderIsSpeculative(tuple))
		return false;

	if (!(mask & (HEAP_XMIN_COMMITTED | HEAP_XMIN_INVALID)) &&
		xid_is_running(HeapTupleHeaderGetRawXmin(tuple), activity))
		return true;

	if ((mask & (HEAP_XMAX_COMMITTED | HEAP_XMAX_INVALID)) || HEAP_XMAX_IS_LOCKED_ONLY(mask))
		return false;
	if (mask & HEAP_XMAX_IS_MULTI)
		return multi_may_be_running(HeapTupleHeaderGetRawXmax(tuple), activity);
	return xid_is_running(HeapTupleHeaderGetRawXmax(tuple), activity);
}

static bool
heap_page_must_be_held(const PageData *page)
{
	const PageHeaderData *header = (const PageHeaderData *) page;
	int			items = Min(PageGetMaxOffsetNumber(page), MaxHeapTuplesPerPage);
	Activity	activity = {0};

	for (int i = 0; i < items; i++)
	{
		const ItemIdData *item = &header->pd_linp[i];
		Size		offset = ItemIdGetOffset(item);

		if (ItemIdIsNormal(item) && offset == MAXALIGN(offset) &&
			offset + SizeofHeapTupleHeader <= BLCKSZ &&
			tuple_must_be_held((const HeapTupleHeaderData *) (page + offset), &activity))
			return true;
	}
	return false;
}

bool
page_is_sequence(const PageData *page)
{
	Size		special_at = ((const PageHeaderData *) page)->pd_special;

	return special_at == BLCKSZ - MAXALIGN(sizeof(uint32)) &&
		*(const uint32 *) (page + special_at) == SEQUENCE_MAGIC && PageGetMaxOffsetNumber(page) == 1;
}

/* Call this only on a primary, and only for a page that is not all zeros. */
bool
page_must_be_held(ForkNumber fork, const PageData *page)
{
	Size		special_at = ((const PageHeaderData *) page)->pd_special;

	/* Such a page belongs to an index that is built first and logged afterwards. */
	if (PageGetLSN(page) <= GistBuildLSN)
		return true;
	if (fork != MAIN_FORKNUM)
		return false;

	if (special_at == BLCKSZ)
		return heap_page_must_be_held(page);

	/* A sequence's value in WAL is ahead of the real one, so every eviction would leave a gap. */
	if (page_is_sequence(page))
		return true;

	/* If a split page lost its cycle id, the vacuum would miss the entries that were moved. */
	if (special_at == BLCKSZ - MAXALIGN(sizeof(BTPageOpaqueData)))
	{
		BTCycleId	cycle = ((const BTPageOpaqueData *) (page + special_at))->btpo_cycleid;

		return cycle != 0 && cycle <= MAX_BT_CYCLE_ID && _bt_vacuum_cycle_is_active(cycle);
	}
	return false;
}
