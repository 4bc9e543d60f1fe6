/*
 * activity.c
 *	  How busy the compute is, and for how long it has been idle.
 *
 * A suspension must cut no work, and work can begin at any moment.  So the
 * janitor first closes a gate, at which new statements wait, and only then
 * looks for work.  A session first notes its use, and only then looks at the
 * gate.  One of the two always sees the other.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/proc.h"
#include "tcop/utility.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "activity.h"
#include "routed.h"
#include "shared.h"

/* The order has a number of seconds.  It is renamed if we have been idle that long, or else removed. */
#define ORDER_FILE "flint_suspend"
#define CONSENT_FILE "flint_suspended"

/* The gate opens again if the agent has died before it could stop us. */
#define CLOSED_MS 10000
#define GATE_POLL_US 1000

typedef struct Session
{
	bool		is_reader;
	bool		listens;
} Session;

typedef struct Shared
{
	pg_atomic_uint32 is_used;	/* since the janitor last looked */
	pg_atomic_uint64 closed_until;
	TimestampTz used_at;
	Session		sessions[FLEXIBLE_ARRAY_MEMBER];
} Shared;

static Shared *shared;
static bool will_stop_listening;
static ExecutorStart_hook_type next_executor_hook;
static ProcessUtility_hook_type next_utility_hook;

/* The janitor's samples since its last report */
static int	samples;
static int	running_sum;

static void
pass_gate(void)
{
	TimestampTz closed_until;

	if (!AmRegularBackendProcess() && !AmWalSenderProcess())
		return;

	/* Our transaction has begun, which the janitor sees if it has just cleared the flag. */
	if (pg_atomic_read_u32(&shared->is_used) == 0)
		pg_atomic_write_u32(&shared->is_used, 1);
	pg_memory_barrier();
	while ((closed_until = pg_atomic_read_u64(&shared->closed_until)) != 0 &&
		   GetCurrentTimestamp() < closed_until)
	{
		CHECK_FOR_INTERRUPTS();
		pg_usleep(GATE_POLL_US);
	}
}

void
activity_note_login(void)
{
	shared->sessions[MyProcNumber] = (Session) {.is_reader = routed_is_reader};
	pass_gate();
}

static void
start_executor(QueryDesc *query, int flags)
{
	pass_gate();
	(next_executor_hook ? next_executor_hook : standard_ExecutorStart) (query, flags);
}

static void
run_utility(PlannedStmt *plan, const char *text, bool read_only_tree,
			ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
			DestReceiver *destination, QueryCompletion *completion)
{
	Node	   *statement = plan->utilityStmt;

	pass_gate();
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)
		(plan, text, read_only_tree, context, params, environment, destination, completion);

	if (IsA(statement, ListenStmt))
	{
		shared->sessions[MyProcNumber].listens = true;
		will_stop_listening = false;
	}
	else if ((IsA(statement, UnlistenStmt) && ((UnlistenStmt *) statement)->conditionname == NULL) ||
			 (IsA(statement, DiscardStmt) && ((DiscardStmt *) statement)->target == DISCARD_ALL))
		will_stop_listening = true;
}

static void
end_transaction(XactEvent event, void *argument)
{
	if (will_stop_listening && event == XACT_EVENT_COMMIT)
		shared->sessions[MyProcNumber].listens = false;
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT)
		will_stop_listening = false;
}

static bool
is_in_transaction(volatile PGPROC *proc)
{
	return proc->pid != 0 && proc->isRegularBackend && LocalTransactionIdIsValid(proc->vxid.lxid);
}

static void
note_use(void)
{
	bool		is_used = pg_atomic_exchange_u32(&shared->is_used, 0) || shared->used_at == 0;

	for (int i = 0; i < MaxBackends && !is_used; i++)
		is_used = is_in_transaction(GetPGProcByNumber(i));

	/* A short transaction can have begun and ended during the loop. */
	pg_memory_barrier();
	if (is_used || pg_atomic_read_u32(&shared->is_used))
		shared->used_at = GetCurrentTimestamp();
}

/*
 * Is there a vacuum, a logical sender, a subscription's worker, a listener or
 * an advisory lock?  These do not count as use, or autovacuum's visits would
 * keep every compute awake.
 */
static bool
has_other_work(void)
{
	LockData   *all;

	for (int i = 0; i < MaxBackends; i++)
	{
		volatile PGPROC *proc = GetPGProcByNumber(i);

		if (proc->pid != 0 &&
			(proc->isRegularBackend ? shared->sessions[i].listens : OidIsValid(proc->databaseId)))
			return true;
	}
	all = GetLockStatusData();
	for (int i = 0; i < all->nelements; i++)
		if (all->locks[i].locktag.locktag_type == LOCKTAG_ADVISORY)
			return true;
	return false;
}

static int
idle_seconds(void)
{
	int			seconds;

	note_use();
	seconds = (GetCurrentTimestamp() - shared->used_at) / USECS_PER_SEC;
	return seconds > 0 && !has_other_work() ? seconds : 0;
}

/*
 * Counts the sessions that are at work, if a replica could do that work.
 * Returns whether it is worth taking the next sample soon.
 */
bool
activity_sample(void)
{
	bool		is_replica = RecoveryInProgress();
	bool		has_readers = false;

	for (int i = 0; i < MaxConnections; i++)
	{
		volatile PGPROC *proc = GetPGProcByNumber(i);

		if (proc->pid == 0 || !(is_replica || shared->sessions[i].is_reader))
			continue;
		has_readers = true;
		running_sum += proc->wait_event_info != WAIT_EVENT_CLIENT_READ;
	}
	samples++;
	return has_readers && !TimestampDifferenceExceeds(shared->used_at, GetCurrentTimestamp(), 1000);
}

void
activity_report(StringInfo json)
{
	activity_sample();
	appendStringInfo(json, "\"read_load\":%.2f,\"idle_seconds\":%d,",
					 (double) running_sum / samples, idle_seconds());
	samples = running_sum = 0;
}

void
activity_close_if_asked(void)
{
	FILE	   *order = AllocateFile(ORDER_FILE, "r");
	int			seconds = 0;
	bool		is_read;

	if (order == NULL)
		return;
	is_read = fscanf(order, "%d", &seconds) == 1;
	FreeFile(order);

	pg_atomic_write_membarrier_u64(&shared->closed_until,
								   TimestampTzPlusMilliseconds(GetCurrentTimestamp(), CLOSED_MS));
	if (!is_read || idle_seconds() < Max(seconds, 1) || rename(ORDER_FILE, CONSENT_FILE) != 0)
	{
		pg_atomic_write_u64(&shared->closed_until, 0);
		unlink(ORDER_FILE);
	}
}

void
activity_request_memory(void)
{
	shared_request("flint activity", sizeof(Shared) + MaxBackends * sizeof(Session), &shared);
}

void
activity_install(void)
{
	next_executor_hook = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = run_utility;
	RegisterXactCallback(end_transaction, NULL);
}
