/*
 * fresh_reads.c
 *	  With flint.fresh_reads, a statement first waits until this server has
 *	  every commit that has been acknowledged on the branch.
 *
 * It waits before it looks at the catalogs, and again whenever a volatile
 * function takes a snapshot.  Replay may need a lock or a page that the
 * transaction has by then, or its old snapshot to end.  Then the read fails,
 * because it can never have those commits.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_proc.h"
#include "libpq/libpq.h"
#include "libpq/protocol.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "replication/walsender_private.h"
#include "storage/bufmgr.h"
#include "storage/proc.h"
#include "storage/standby.h"
#include "tcop/tcopprot.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/portal.h"
#include "utils/snapmgr.h"
#include "utils/wait_event.h"

#include "branch_end.h"
#include "commit_order.h"
#include "epoch.h"
#include "flint.h"
#include "shared.h"
#include "versions.h"

/* Replay wakes us after each record, unless it is stuck or max_wal_senders is 0.  A primary polls. */
#define RECHECK_MS 20

/* A look for a deadlock locks the whole lock table. */
#define STALLS_PER_CHECK 25

static bool fresh_reads;
static bool follows_source;
static uint32 wait_event;
static statement_start_hook_type next_start_hook;
static function_snapshot_hook_type next_snapshot_hook;
static recovery_conflict_wait_hook_type next_conflict_hook;

/* False in background workers, and while a session logs in */
static bool serves_client;

/* The last transaction whose end replay has waited for */
static pg_atomic_uint64 *awaited_by_replay;

static uint64
transaction_key(ProcNumber backend, LocalTransactionId transaction)
{
	return (uint64) backend << 32 | transaction;
}

static void
note_conflict(VirtualTransactionId vxid)
{
	if (next_conflict_hook)
		next_conflict_hook(vxid);
	pg_atomic_write_u64(awaited_by_replay, transaction_key(vxid.procNumber, vxid.localTransactionId));
}

/* In a transaction block, the last statement of the extended protocol keeps its snapshot and pins. */
static void
drop_finished_portal(void)
{
	Portal		last = GetPortalByName("");

	if (last != NULL && last->status == PORTAL_READY && last->strategy != PORTAL_MULTI_QUERY && last->atEnd)
		PortalDrop(last, false);
}

/* Only replay can want an access exclusive lock on a replica's relation. */
static bool
holds_up_replay(void)
{
	LockData   *all = GetLockStatusData();
	bool		found = HoldingBufferPinThatDelaysRecovery() ||
		pg_atomic_read_u64(awaited_by_replay) == transaction_key(MyProcNumber, MyProc->vxid.lxid);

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
					errdetail("A fresh read has to wait for replay, which is waiting for a lock, a snapshot, a scan or an open cursor of this transaction."),
					errhint("Repeat the transaction, and declare functions that only read as STABLE."));
	}
	ConditionVariableCancelSleep();
}

static bool
must_catch_up(void)
{
	return fresh_reads && !(IsolationUsesXactSnapshot() && FirstSnapshotSet);
}

static void
catch_up(void)
{
	if (PrimaryConnInfo[0] == '\0')
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("a reader cannot give fresh reads, because it stays at one point in history"),
				errhint("Use a replica, or set \"flint.fresh_reads\" to off."));
	if (follows_source && RecoveryInProgress())
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("a branch that follows an outside primary cannot give fresh reads"),
				errdetail("That primary acknowledges commits before Flint has them."),
				errhint("Call flint_wait_for_lsn() with the primary's LSN, or set \"flint.fresh_reads\" to off."));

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
	serves_client = true;
	if (next_start_hook)
		next_start_hook(message, statement);
	if (!must_catch_up() || is_fresh || reads_nothing_new(message, statement))
		return;

	catch_up();
	if (message == PqMsg_Parse && has_received_bind())
		bind_is_fresh_in = MyProc->vxid.lxid;
}

/* No built-in function that queries a user's table is marked as parallel safe. */
static bool
may_run_query(Oid function, void *context)
{
	return function >= FirstUnpinnedObjectId || func_parallel(function) != PROPARALLEL_SAFE;
}

/* A domain's constraints can call any function. */
static bool
may_read_table(Node *node, void *context)
{
	return node != NULL &&
		(IsA(node, CoerceToDomain) || check_functions_in_node(node, may_run_query, NULL) ||
		 expression_tree_walker(node, may_read_table, NULL));
}

/*
 * Such a transaction is on a primary, and cannot commit if that has been
 * replaced.  So its triggers and foreign keys need not ask for each row.
 */
static bool
commit_needs_quorum(void)
{
	return TransactionIdIsValid(GetTopTransactionIdIfAny()) && XactLastRecEnd != InvalidXLogRecPtr &&
		synchronous_commit > SYNCHRONOUS_COMMIT_OFF;
}

/* An index's support function runs with a page locked, where no wait could be cancelled. */
static void
prepare_function_snapshot(Node *expression)
{
	if (next_snapshot_hook)
		next_snapshot_hook(expression);
	if (serves_client && must_catch_up() && INTERRUPTS_CAN_BE_PROCESSED() && !commit_needs_quorum() &&
		(expression == NULL || may_read_table(expression, NULL)))
		catch_up();
}

void
fresh_reads_install(void)
{
	shared_request("flint awaited transaction", sizeof(pg_atomic_uint64), &awaited_by_replay);
	DefineCustomBoolVariable("flint.fresh_reads",
							 "Makes each query see every commit that was acknowledged before it began.",
							 NULL, &fresh_reads, false, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomBoolVariable("flint.follows_source", "Whether the branch follows an outside primary.",
							 NULL, &follows_source, false, PGC_SIGHUP, 0, NULL, NULL, NULL);
	next_start_hook = statement_start_hook;
	statement_start_hook = start_statement;
	next_snapshot_hook = function_snapshot_hook;
	function_snapshot_hook = prepare_function_snapshot;
	next_conflict_hook = recovery_conflict_wait_hook;
	recovery_conflict_wait_hook = note_conflict;
}

void
fresh_reads_start(void)
{
	wait_event = WaitEventExtensionNew("FlintReplay");
}
