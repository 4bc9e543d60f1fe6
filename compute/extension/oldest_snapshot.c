/*
 * oldest_snapshot.c
 *	  An LSN before which a replica has no snapshot, and will have none.
 *
 * Another server's index hints hold from some LSN on, so this one says which
 * of them the replica may use.  It covers all sessions, because they share the
 * pages, and it only rises, so a page that was accepted once stays right.
 *
 * A session publishes its oldest snapshot's xmin, but not its LSN.  So we note
 * an LSN with the first xid after those that had ended by then.  A snapshot
 * whose xmin has reached that xid sees every commit up to the LSN.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "storage/proc.h"
#include "storage/procarray.h"

#include "flint.h"
#include "oldest_snapshot.h"
#include "shared.h"

typedef struct Shared
{
	pg_atomic_uint64 lsn;

	/* The next LSN, once no xmin is before next_xmin.  ProcArrayLock protects both. */
	XLogRecPtr	next_lsn;
	TransactionId next_xmin;
} Shared;

static Shared *shared;

void
oldest_snapshot_install(void)
{
	shared_request("flint oldest snapshot", sizeof(Shared), &shared);
}

/* Returns 0 on a primary, which has no use for the standby-safe flag. */
XLogRecPtr
oldest_snapshot_lsn(void)
{
	XLogRecPtr	lsn = pg_atomic_read_u64(&shared->lsn);

	return RecoveryInProgress() ? Max(lsn, flint_start_lsn) : InvalidXLogRecPtr;
}

/* Every commit up to "replayed" must be visible to new snapshots. */
void
oldest_snapshot_advance(XLogRecPtr replayed)
{
	static uint64 caught_up_at;
	TransactionId oldest;
	TransactionId catalog_xmin;
	TransactionId xmax;

	if (replayed <= oldest_snapshot_lsn())
		return;

	/* A scan logs many hint records in a row.  If no transaction has ended, no snapshot has aged. */
	pg_read_barrier();
	if (caught_up_at == *(volatile uint64 *) &TransamVariables->xactCompletionCount)
	{
		pg_atomic_monotonic_advance_u64(&shared->lsn, replayed);
		return;
	}

	/* Logical decoding reads catalogs as of the past.  A slot that is made from now on starts later. */
	ProcArrayGetReplicationSlotXmin(&oldest, &catalog_xmin);
	oldest = TransactionIdOlder(oldest, catalog_xmin);

	/* Under a shared lock, an import could move a snapshot to a session that we have passed. */
	LWLockAcquire(ProcArrayLock, LW_EXCLUSIVE);
	xmax = XidFromFullTransactionId(TransamVariables->latestCompletedXid);
	TransactionIdAdvance(xmax);
	oldest = TransactionIdOlder(oldest, xmax);
	for (int i = 0; i < ProcGlobal->allProcCount; i++)
		oldest = TransactionIdOlder(oldest, *(volatile TransactionId *) &GetPGProcByNumber(i)->xmin);

	if (TransactionIdFollowsOrEquals(oldest, shared->next_xmin))
	{
		pg_atomic_monotonic_advance_u64(&shared->lsn, oldest == xmax ? replayed : shared->next_lsn);
		shared->next_lsn = replayed;
		shared->next_xmin = xmax;
		if (oldest == xmax)
			caught_up_at = TransamVariables->xactCompletionCount;
	}
	LWLockRelease(ProcArrayLock);
}
