/*
 * full_disk.c
 *	  Refusing writes while a disk is full or the tenant is at a limit of space,
 *	  except for those that free space.
 *
 * A disk counts as full while it still has a reserve.  That leaves room for
 * the little WAL that dropping something takes.
 */
#include "postgres.h"

#include <sys/statvfs.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/proc.h"
#include "tcop/utility.h"
#include "utils/guc.h"

#include "disk_share.h"
#include "full_disk.h"
#include "shared.h"

#define MB (INT64CONST(1) << 20)
#define ROLE_SAFEKEEPER 1

/* No disk is full, but the tenant is at its limit of stored bytes. */
#define ROLE_LIMIT 3

/* While the disk is nearly full, the agent writes here how much of it this tenant takes. */
#define OWN_USER_FILE "flint_disk_user"

typedef struct Disks
{
	pg_atomic_uint64 full_storage;	/* role in the high half and id, or 0 */
	pg_atomic_uint32 own_is_full;
	SharedText	storage_user;
} Disks;

int			flint_disk_reserve_mb;

static Disks *disks;
static ExecutorStart_hook_type next_executor_start_hook;
static ProcessUtility_hook_type next_utility_hook;

/* A statement that frees space is running, perhaps with triggers below it. */
static bool is_freeing;

/* This transaction has run such a statement, so its commit frees the space. */
static bool has_freed;

void
full_disk_note_storage(FullDisk full)
{
	uint64		packed = full.role ? (uint64) full.role << 32 | full.id : 0;

	if (packed != pg_atomic_read_u64(&disks->full_storage))
		pg_atomic_write_u64(&disks->full_storage, packed);
}

void
full_disk_note_storage_user(const char *user)
{
	shared_text_set(&disks->storage_user, user);
}

static bool
own_has_less_than(int64 megabytes)
{
	struct statvfs disk;

	return statvfs("pg_wal", &disk) == 0 &&
		(int64) disk.f_bavail * disk.f_frsize < megabytes * MB;
}

/* Checks the free space of this host's disk.  Without room for its WAL, Postgres would panic. */
void
full_disk_check_own(void)
{
	pg_atomic_write_u32(&disks->own_is_full, own_has_less_than(flint_disk_reserve_mb));
}

bool
full_disk_is_own(void)
{
	return pg_atomic_read_u32(&disks->own_is_full);
}

bool
full_disk_exists(void)
{
	return pg_atomic_read_u64(&disks->full_storage) != 0 || full_disk_is_own() ||
		disk_share_may_be_exceeded();
}

static char *
cause_of(uint64 storage)
{
	if (storage == 0)
		return "the disk of this compute is full";
	if (storage >> 32 == ROLE_LIMIT)
		return "the tenant is at its storage limit";
	return psprintf("the disk of %s %u is full",
					storage >> 32 == ROLE_SAFEKEEPER ? "safekeeper" : "page server", (uint32) storage);
}

/* Returns a sentence that says what takes up the space, or "". */
static char *
user_of(uint64 storage)
{
	char	   *text;
	FILE	   *file;

	if (storage != 0)
		return shared_text_get(&disks->storage_user);

	text = palloc0(SHARED_TEXT_BYTES);
	if ((file = AllocateFile(OWN_USER_FILE, "r")) != NULL)
	{
		if (fgets(text, SHARED_TEXT_BYTES, file) == NULL)
			text[0] = '\0';
		FreeFile(file);
	}
	return text;
}

/* Says why writes are refused, or returns NULL if they are not. */
char *
full_disk_describe(void)
{
	uint64		storage = pg_atomic_read_u64(&disks->full_storage);

	if (storage == 0 && !full_disk_is_own())
		return disk_share_describe();
	return psprintf("%s. %s", cause_of(storage), user_of(storage));
}

static void
refuse(uint64 storage)
{
	char	   *user = user_of(storage);

	ereport(ERROR,
			errcode(ERRCODE_DISK_FULL),
			errmsg("cannot write because %s", cause_of(storage)),
			user[0] ? errdetail_internal("%s", user) : 0,
			storage >> 32 == ROLE_LIMIT ?
			errhint("Writes resume when the tenant stores less.  DROP and TRUNCATE still work.") :
			errhint("Writes resume when that disk has free space again.  DROP and TRUNCATE still work."));
}

/*
 * Is this process freeing space?  A session drops its temporary tables as it
 * exits, and an autovacuum worker that is not vacuuming drops those left
 * behind.
 */
static bool
is_exempt(void)
{
	return is_freeing || proc_exit_inprogress ||
		(AmAutoVacuumWorkerProcess() && (MyProc->statusFlags & PROC_IN_VACUUM) == 0);
}

void
full_disk_exempt_process(void)
{
	is_freeing = true;
}

void
full_disk_refuse(void)
{
	uint64		storage = pg_atomic_read_u64(&disks->full_storage);

	if (!full_disk_exists() || is_exempt() || RecoveryInProgress())
		return;
	if (storage != 0 || full_disk_is_own())
		refuse(storage);
	disk_share_refuse_write();
}

/* A commit that frees space is allowed.  Vacuum commits only if it has truncated a table. */
void
full_disk_refuse_commit(void)
{
	if (!has_freed && (MyProc->statusFlags & PROC_IN_VACUUM) == 0)
		full_disk_refuse();
}

/*
 * Temporary and unlogged tables write no WAL, and can grow faster than the
 * janitor checks the disk.  They are stopped short of the reserve, since
 * reaching it would stop every writer on the host.  Temporary files may use
 * half of the reserve, because read-only queries need them, and they are
 * removed when the query ends.  A tenant that takes much space reaches its own
 * allowance before either point.
 */
static void
check_growth(uint64 bytes, bool is_relation)
{
	static uint64 unchecked;
	uint64		grown;

	unchecked += bytes;
	if (unchecked < MB || CritSectionCount > 0 || !IsTransactionState() || is_exempt())
		return;
	grown = unchecked;
	unchecked = 0;
	if (own_has_less_than(flint_disk_reserve_mb * (is_relation ? 1.125 : 0.5)))
		refuse(0);
	disk_share_refuse_growth(grown);
}

/* Refuse a write before it starts, or clients that keep retrying would use up the reserve. */
static void
start_executor(QueryDesc *query, int flags)
{
	if (query->operation != CMD_SELECT && (flags & EXEC_FLAG_EXPLAIN_ONLY) == 0)
		full_disk_refuse();
	(next_executor_start_hook ? next_executor_start_hook : standard_ExecutorStart) (query, flags);
}

static void
run_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
			ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
			DestReceiver *destination, QueryCompletion *completion)
{
	Node	   *node = statement->utilityStmt;
	bool		frees = IsA(node, DropStmt) || IsA(node, DropdbStmt) || IsA(node, DropOwnedStmt) ||
		IsA(node, TruncateStmt) || IsA(node, DiscardStmt);
	bool		was_freeing = is_freeing;

	is_freeing |= frees;
	PG_TRY();
	{
		(next_utility_hook ? next_utility_hook : standard_ProcessUtility)
			(statement, text, read_only_tree, context, params, environment,
			 destination, completion);
	}
	PG_FINALLY();
	{
		is_freeing = was_freeing;
	}
	PG_END_TRY();
	has_freed |= frees;
}

static void
end_transaction(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		has_freed = false;
}

void
full_disk_install(void)
{
	DefineCustomIntVariable("flint.disk_reserve",
							"Free space on this host's disk below which writes are refused.",
							NULL, &flint_disk_reserve_mb, 256, 0, INT_MAX,
							PGC_SIGHUP, GUC_UNIT_MB, NULL, NULL, NULL);
	shared_request("flint full disk", sizeof(Disks), &disks);
	file_growth_hook = check_growth;
	next_executor_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = run_utility;
	RegisterXactCallback(end_transaction, NULL);
}
