/*
 * flint.c
 *	  Turns a Postgres server into a Flint compute: settings, the checks that
 *	  it may start, and the installation of every hook.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/startlabel.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "common/controldata_utils.h"
#include "common/string.h"
#include "fmgr.h"
#include "libpq/auth.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/pg_lsn.h"

#include "activity.h"
#include "branch_end.h"
#include "commit_order.h"
#include "counters.h"
#include "disk_share.h"
#include "epoch.h"
#include "feedback.h"
#include "flint.h"
#include "full_disk.h"
#include "held.h"
#include "index_hints.h"
#include "kept.h"
#include "local_cache.h"
#include "login_check.h"
#include "lsn_wait.h"
#include "node_map.h"
#include "oldest_snapshot.h"
#include "page_client.h"
#include "page_servers.h"
#include "pusher.h"
#include "quorum.h"
#include "relations.h"
#include "report.h"
#include "routed.h"
#include "shared.h"
#include "standbys.h"
#include "subscriptions.h"
#include "tenant_limits.h"
#include "throttle.h"
#include "tls.h"
#include "unlogged.h"
#include "versions.h"

PG_MODULE_MAGIC_EXT(.name = "flint", .version = "1.0");

uint8		flint_tenant[FLINT_ID_BYTES];
uint8		flint_branch[FLINT_ID_BYTES];
XLogRecPtr	flint_start_lsn;

static char *tenant_setting;
static char *branch_setting;
static char *epoch_setting;
static char *epoch_start_setting;

static shmem_request_hook_type next_shmem_request_hook;
static shmem_startup_hook_type next_shmem_startup_hook;
static ProcessUtility_hook_type next_utility_hook;
static ClientAuthentication_hook_type next_authentication_hook;

#define refuse(...) \
	ereport(FATAL, errcode(ERRCODE_INVALID_PARAMETER_VALUE), __VA_ARGS__)

static void
define_string(const char *name, const char *description, char **value)
{
	DefineCustomStringVariable(name, description, NULL, value, "", PGC_POSTMASTER, 0,
							   NULL, NULL, NULL);
}

static void
define_settings(void)
{
	define_string("flint.tenant", "The tenant's id.", &tenant_setting);
	define_string("flint.branch", "The branch's id.", &branch_setting);
	define_string("flint.epoch", "The epoch in which this primary writes.", &epoch_setting);
	define_string("flint.epoch_start", "The LSN at which that epoch begins.",
				  &epoch_start_setting);

	/* A compute cannot recover from its own data directory, so the agent restarts it. */
	SetConfigOption("restart_after_crash", "off", PGC_POSTMASTER, PGC_S_OVERRIDE);
}

static void
parse_id(const char *name, const char *text, uint8 *id)
{
	if (strlen(text) != 2 * FLINT_ID_BYTES)
		refuse(errmsg("\"%s\" must be 32 hexadecimal digits", name));
	hex_decode(text, 2 * FLINT_ID_BYTES, (char *) id);
}

static void
begin_first_epoch(void)
{
	uint64		epoch = strtou64(epoch_setting, NULL, 10);
	bool		is_replica = access(STANDBY_SIGNAL_FILE, F_OK) == 0;
	bool		bad_lsn;

	if (is_replica != (epoch == 0))
		refuse(errmsg("\"flint.epoch\" must be set on a primary, and only there"));
	if (is_replica)
		return;

	/* Writing from any other point would fork the branch's history. */
	if (pg_lsn_in_internal(epoch_start_setting, &bad_lsn) != flint_start_lsn)
		refuse(errmsg("the start bundle is for %X/%X, but the epoch begins at \"%s\"",
					  LSN_FORMAT_ARGS(flint_start_lsn), epoch_start_setting));
	epoch_begin(epoch, flint_start_lsn);
}

static void
check_start_bundle(void)
{
	bool		crc_ok;

	if (access(START_LABEL_FILE, F_OK) != 0)
		refuse(errmsg("this data directory is not a fresh start bundle"),
			   errhint("A compute never restarts from its own files.  Start the endpoint with the flint command."));

	parse_id("flint.tenant", tenant_setting, flint_tenant);
	parse_id("flint.branch", branch_setting, flint_branch);
	flint_start_lsn = get_controlfile(DataDir, &crc_ok)->checkPointCopy.redo;

	if (max_worker_processes < FLINT_WORKERS_NEEDED)
		refuse(errmsg("\"max_worker_processes\" must be at least %d on Flint", FLINT_WORKERS_NEEDED));
	if (wal_level == WAL_LEVEL_MINIMAL)
		refuse(errmsg("\"wal_level\" cannot be \"minimal\" on Flint"),
			   errdetail("Storage is built from WAL, and that level leaves new tables out of it."));
	if (XLogArchivingActive())
		refuse(errmsg("\"archive_mode\" must be \"off\" on Flint"),
			   errdetail("A compute's WAL files begin where it started, and can end with WAL that is taken back."),
			   errhint("Run pg_receivewal on the branch's WAL URL."));

	for (int id = RM_MIN_CUSTOM_ID; id <= RM_MAX_CUSTOM_ID; id++)
		if (RmgrIdExists(id))
			refuse(errmsg("an extension's own WAL resource manager, \"%s\", is not supported on Flint",
						  GetRmgr(id).rm_name),
				   errdetail("The page server could not rebuild pages from its records."));

	/* Without checksums, setting a page all-visible would not advance its LSN. */
	if (!DataChecksumsEnabled())
		refuse(errmsg("Flint needs data checksums"));
}

static void
request_shared_memory(void)
{
	if (next_shmem_request_hook)
		next_shmem_request_hook();

	/* These sizes depend on MaxBackends or on the last stop, which _PG_init does not know. */
	handover_read_clean_stop();
	activity_request_memory();
	commit_order_request_memory();
	counters_request_memory();
	quorum_request_memory();
	unlogged_request_memory();
	shared_reserve();
}

/* Unlike _PG_init, this is not reached by "postgres -C". */
static void
start_compute(void)
{
	if (next_shmem_startup_hook)
		next_shmem_startup_hook();

	check_start_bundle();
	shared_attach();
	shared_make_directory(FLINT_DIR);
	tenant_limits_reload();
	branch_end_start();
	fresh_reads_start();
	held_start();
	local_cache_start();
	node_map_start();
	page_client_start();
	page_servers_start();
	quorum_start();
	relations_start();
	report_start();
	throttle_start();
	tls_start();
	versions_start();
	begin_first_epoch();
}

/* Could this statement copy a database's files without going through the storage manager? */
static bool
copies_a_folder(Node *statement)
{
	List	   *options = IsA(statement, CreatedbStmt) ? ((CreatedbStmt *) statement)->options :
		IsA(statement, AlterDatabaseStmt) ? ((AlterDatabaseStmt *) statement)->options : NIL;

	foreach_node(DefElem, option, options)
		if (strcmp(option->defname, IsA(statement, CreatedbStmt) ? "strategy" : "tablespace") == 0)
			return true;
	return false;
}

static void
check_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
			  ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
			  DestReceiver *destination, QueryCompletion *completion)
{
	if (IsA(statement->utilityStmt, DropSubscriptionStmt))
		subscriptions_check_drop(castNode(DropSubscriptionStmt, statement->utilityStmt));

	if (copies_a_folder(statement->utilityStmt))
		unlogged_fetch_all();

	/* The tablespace's path would be in WAL, and every replica would try to use it. */
	if (IsA(statement->utilityStmt, CreateTableSpaceStmt) &&
		is_absolute_path(castNode(CreateTableSpaceStmt, statement->utilityStmt)->location))
		ereport(ERROR,
				errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("tablespaces outside the data directory are not supported on Flint"),
				errdetail("Relations are stored by the page server, not on this host."),
				errhint("Set \"allow_in_place_tablespaces\" and give an empty location."));

	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)
		(statement, text, read_only_tree, context, params, environment,
		 destination, completion);
}

static void
begin_session(Port *port, int status)
{
	if (next_authentication_hook)
		next_authentication_hook(port, status);
	if (status != STATUS_OK)
		return;
	activity_note_login();
	if (routed_is_pooled)
		pooled_begin();
	else if (routed_is_trial)
		pooled_report_login();
}

void
_PG_init(void)
{
	/* If we are not preloaded, this is no compute, and the SQL functions will say so. */
	if (!process_shared_preload_libraries_in_progress)
		return;

	define_settings();
	DataDirIsCache = true;

	next_shmem_request_hook = shmem_request_hook;
	shmem_request_hook = request_shared_memory;
	next_shmem_startup_hook = shmem_startup_hook;
	shmem_startup_hook = start_compute;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = check_utility;
	next_authentication_hook = ClientAuthentication_hook;
	ClientAuthentication_hook = begin_session;

	/* This can lower "shared_buffers", by which other modules size their memory. */
	tenant_limits_install();
	storage_install();
	local_cache_install();
	admission_install();
	held_install();
	relations_install();
	versions_install();
	node_map_install();
	page_servers_install();
	slru_install();
	replay_install();
	epoch_install();
	quorum_install();
	commit_order_install();
	throttle_install();
	full_disk_install();
	disk_share_install();
	port_guard_install();
	routed_install();
	activity_install();
	signer_install();
	subscriptions_install();
	alter_system_install();
	oldest_snapshot_install();
	index_hints_install();
	handover_install();
	slots_install();
	statistics_install();
	old_wal_install();
	standbys_install();
	lsn_wait_install();
	branch_end_install();
	fresh_reads_install();
	pusher_install();
	feedback_install();
	janitor_install();
	login_check_install();
	report_install();
	counters_install();
	MarkGUCPrefixReserved("flint");
}
