/*
 * commit_order.c
 *	  Making commits visible in the order of their records in the WAL.
 *
 * A replica shows commits in that order.  A stock primary shows each one when
 * its backend gets round to leaving the proc array, so the two can disagree.
 * Here a committer stays in the proc array until another process, usually the
 * pusher, takes it out together with all durable commits before it.  Every
 * snapshot then has a prefix of the WAL's synchronous commits.
 *
 * A backend announces a lower bound of its commit's LSN before it inserts the
 * record, and the LSN itself once the commit can be shown.  So a process that
 * first reads the quorum LSN, and then the announcements, finds every commit
 * before that LSN that is not yet visible.
 */
#include "postgres.h"

#include "access/commit_order.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "replication/walsender.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "commit_order.h"
#include "quorum.h"
#include "shared.h"

/* Records are aligned, so this bit is free to mark an LSN as a lower bound. */
#define BOUND 1

typedef struct Commit
{
	pg_atomic_uint64 lsn;		/* 0, a bound, or the record's end */
	PGPROC	   *proc;			/* the backend's, or the prepared transaction's */
	TransactionId latest_xid;
} Commit;

static bool is_ordered = true;

/* By ProcNumber */
static Commit *commits;

/* Room for MaxBackends, because nothing may fail once a commit is in the WAL */
static ProcNumber *shown;

/* Returns the LSN up to which every commit is durable and can be shown. */
static XLogRecPtr
ready_lsn(void)
{
	XLogRecPtr	ready = quorum_lsn();

	pg_read_barrier();
	for (ProcNumber backend = 0; backend < MaxBackends; backend++)
	{
		XLogRecPtr	lsn = pg_atomic_read_u64(&commits[backend].lsn);

		if (lsn & BOUND)
			ready = Min(ready, lsn - BOUND);
	}
	return ready;
}

/* Shows the commits that are ready, in one step, and wakes their backends. */
void
commit_order_show(void)
{
	XLogRecPtr	ready = ready_lsn();
	int			count = 0;

	LWLockAcquire(ProcArrayLock, LW_EXCLUSIVE);
	for (ProcNumber backend = 0; backend < MaxBackends; backend++)
	{
		Commit	   *commit = &commits[backend];
		XLogRecPtr	lsn = pg_atomic_read_u64(&commit->lsn);

		if (lsn == InvalidXLogRecPtr || (lsn & BOUND) || lsn > ready)
			continue;
		pg_read_barrier();
		ProcArrayShowCommit(commit->proc, commit->latest_xid);
		pg_atomic_write_membarrier_u64(&commit->lsn, InvalidXLogRecPtr);
		shown[count++] = backend;
	}
	LWLockRelease(ProcArrayLock);

	for (int i = 0; i < count; i++)
		SetLatch(&GetPGProcByNumber(shown[i])->procLatch);
}

/* Will the next snapshot have every synchronous commit up to this LSN? */
bool
commit_order_has_shown(XLogRecPtr lsn)
{
	if (quorum_lsn() < lsn)
		return false;
	pg_read_barrier();
	for (ProcNumber backend = 0; backend < MaxBackends; backend++)
	{
		XLogRecPtr	announced = pg_atomic_read_u64(&commits[backend].lsn);

		if (announced != InvalidXLogRecPtr && announced <= lsn)
			return false;
	}
	return true;
}

/*
 * A commit that a synchronous subscriber must confirm stays hidden until then,
 * as on stock.  In the queue it would hold up all that need no confirmation.
 */
static bool
announce_commit(void)
{
	if (!is_ordered || (SyncRepRequested() && SyncRepStandbyNames[0] != '\0'))
		return false;
	pg_atomic_write_membarrier_u64(&commits[MyProcNumber].lsn, GetXLogInsertRecPtr() | BOUND);
	return true;
}

static void
wait_until_shown(PGPROC *proc, TransactionId latest_xid, XLogRecPtr lsn)
{
	Commit	   *commit = &commits[MyProcNumber];
	XLogRecPtr	bound = pg_atomic_read_u64(&commit->lsn) - BOUND;

	commit->proc = proc;
	commit->latest_xid = latest_xid;
	pg_atomic_write_membarrier_u64(&commit->lsn, lsn);

	/*
	 * The pusher may have stopped at our bound.  It writes its LSN and then
	 * reads ours, and we do the reverse, so one of us sees the other.
	 */
	if (quorum_lsn() > bound)
		commit_order_show();
	if (quorum_lsn() < lsn)
		quorum_wake_pusher();
	while (pg_atomic_read_membarrier_u64(&commit->lsn) != InvalidXLogRecPtr)
		quorum_sleep();
}

void
commit_order_request_memory(void)
{
	shared_request("flint commits", MaxBackends * sizeof(Commit), &commits);
	shown = MemoryContextAlloc(TopMemoryContext, MaxBackends * sizeof(ProcNumber));
}

void
commit_order_install(void)
{
	DefineCustomBoolVariable("flint.ordered_commits", "Makes commits visible in the order of the WAL.",
							 NULL, &is_ordered, true, PGC_SUSET, 0, NULL, NULL, NULL);
	commit_begin_hook = announce_commit;
	commit_show_hook = wait_until_shown;
}
