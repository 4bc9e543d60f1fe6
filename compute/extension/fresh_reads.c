/*
 * fresh_reads.c
 *	  With flint.fresh_reads, a statement first waits until this server has
 *	  every commit that has been acknowledged on the branch.
 *
 * It waits once, before it looks at the catalogs, and all of its snapshots are
 * taken later.  Waiting again for each snapshot of a function that it calls
 * would do so with pages pinned and tables locked, which replay may need.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "libpq/libpq.h"
#include "libpq/protocol.h"
#include "replication/walsender_private.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/inval.h"
#include "utils/portal.h"
#include "utils/snapmgr.h"
#include "utils/wait_event.h"

#include "branch_end.h"
#include "commit_order.h"
#include "epoch.h"
#include "flint.h"
#include "versions.h"

/* Replay wakes us after each record, unless it is stuck or max_wal_senders is 0.  A primary polls. */
#define RECHECK_MS 20

/* A look for a deadlock locks the whole lock table. */
#define STALLS_PER_CHECK 25

static bool fresh_reads;
static uint32 wait_event;
static statement_start_hook_type next_start_hook;

/* In a transaction block, the last statement of the extended protocol keeps its snapshot and pins. */
static void
drop_finished_portal(void)
{
	Portal		last = GetPortalByName("");

	if (last != NULL && last->status == PORTAL_READY && last->atEnd)
		PortalDrop(last, false);
}

/* Only replay can want an access exclusive lock on a replica's relation. */
static bool
holds_up_replay(void)
{
	LockData   *all = GetLockStatusData();
	bool		found = HoldingBufferPinThatDelaysRecovery();

	for (LockInstanceData *lock = all->locks; lock < all->locks + all->nelements; lock++)
		found |= lock->locktag.locktag_type == LOCKTAG_RELATION &&
			lock->waitLockMode == AccessExclusiveLock &&
			LockHeldByMe(&lock->locktag, AccessShareLock, true);
	pfree(all->locks);
	pfree(all);
	return found;
}

/*
 * A primary shows each commit before it acknowledges it, so it only has to be
 * the latest.  It still waits for what a replica may have shown already, or
 * else a client that moves between the two could see a commit disappear.
 */
static bool
has_reached(BranchEnd end)
{
	if (RecoveryInProgress())
		return versions_replayed_lsn() >= end.lsn;
	if (end.epoch > epoch_current())
		epoch_stop_fenced(psprintf("the branch is in epoch " UINT64_FORMAT, end.epoch));
	return commit_order_has_shown(end.lsn);
}

/*
 * Replay would end a deadlock with us only after max_standby_streaming_delay,
 * and every other fresh read would wait as long.
 */
static void
wait_to_reach(BranchEnd end)
{
	for (int stalls = 0; !has_reached(end);)
	{
		long		pause_ms = RecoveryInProgress() ? RECHECK_MS : 1;

		if (!ConditionVariableTimedSleep(&WalSndCtl->wal_replay_cv, pause_ms, wait_event) ||
			!RecoveryInProgress() || stalls++ % STALLS_PER_CHECK != 0)
			continue;
		drop_finished_portal();
		if (holds_up_replay() && !has_reached(end))
			ereport(ERROR,
					errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					errmsg("canceling statement due to conflict with recovery"),
					errdetail("A fresh read has to wait for replay, which is waiting for a lock or an open cursor of this transaction."),
					errhint("Repeat the transaction."));
	}
	ConditionVariableCancelSleep();
}

static void
catch_up(void)
{
	if (PrimaryConnInfo[0] == '\0')
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("a reader cannot give fresh reads, because it stays at one point in history"),
				errhint("Use a replica, or set \"flint.fresh_reads\" to off."));

	InvalidateCatalogSnapshotConditionally();
	wait_to_reach(branch_end());

	/* The transaction did this as it began, which was before the wait. */
	AcceptInvalidationMessages();
}

/* These statements read no table, so they work without a quorum.  One can turn fresh reads off. */
static bool
reads_nothing_new(char message, Node *statement)
{
	/* Some of them still take a snapshot, which may then serve the whole transaction. */
	bool		snapshot_is_brief = !IsolationUsesXactSnapshot();

	if (statement == NULL)
		return message == PqMsg_Bind;
	switch (nodeTag(statement))
	{
		case T_FetchStmt:
		case T_TransactionStmt:
		case T_VariableSetStmt:
		case T_VariableShowStmt:
			return true;
		case T_DiscardStmt:
			return snapshot_is_brief || castNode(DiscardStmt, statement)->target == DISCARD_ALL;
		case T_ClosePortalStmt:
		case T_DeallocateStmt:
			return snapshot_is_brief;
		default:
			return snapshot_is_brief && message == PqMsg_Describe;
	}
}

static bool
has_received_bind(void)
{
	bool		found;

	pq_startmsgread();
	found = pq_buffer_remaining_data() > 0 && pq_peekbyte() == PqMsg_Bind;
	pq_endmsgread();
	return found;
}

static void
start_statement(char message, Node *statement)
{
	/*
	 * A Parse's wait also serves a Bind that the client had sent by then.  If
	 * the Parse fails, a new transaction or a ROLLBACK comes next instead.
	 */
	static LocalTransactionId bind_is_fresh_in;
	bool		is_fresh = message == PqMsg_Bind && bind_is_fresh_in == MyProc->vxid.lxid;

	bind_is_fresh_in = InvalidLocalTransactionId;
	if (next_start_hook)
		next_start_hook(message, statement);
	if (!fresh_reads || is_fresh || reads_nothing_new(message, statement) ||
		(IsolationUsesXactSnapshot() && FirstSnapshotSet))
		return;

	catch_up();
	if (message == PqMsg_Parse && has_received_bind())
		bind_is_fresh_in = MyProc->vxid.lxid;
}

void
fresh_reads_install(void)
{
	DefineCustomBoolVariable("flint.fresh_reads",
							 "Makes each statement see every commit that was acknowledged before it began.",
							 NULL, &fresh_reads, false, PGC_USERSET, 0, NULL, NULL, NULL);
	next_start_hook = statement_start_hook;
	statement_start_hook = start_statement;
}

void
fresh_reads_start(void)
{
	wait_event = WaitEventExtensionNew("FlintReplay");
}
