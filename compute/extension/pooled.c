/*
 * pooled.c
 *	  Telling a router what a client has left in a session of its pool.
 *
 * The router gives the session to another client after each transaction, and
 * reads no SQL.  So we report to it, in ParameterStatus messages that it keeps
 * to itself:
 *
 *	flint.login			at a client's own login, hashes of its password and its role's settings
 *	flint.session		SQL that makes another session's settings like ours
 *	flint.pinned		that we have state which cannot move to another session
 *	flint.deallocated	a prepared statement that is gone, or "" for all
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "commands/prepare.h"
#include "commands/sequence.h"
#include "common/hashfn.h"
#include "libpq/crypt.h"
#include "libpq/libpq-be.h"
#include "libpq/pqformat.h"
#include "libpq/protocol.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/guc_tables.h"
#include "utils/memutils.h"

#include "routed.h"

#define SESSION "flint.session"
#define SESSION_BYTES_MAX 32768
#define LOGIN "flint.login"

static bool settings_are_changing;
static const char *login_hash;
static ProcessUtility_hook_type next_utility_hook;
static object_access_hook_type next_access_hook;

static void
tell_router(const char *name, const char *value)
{
	StringInfoData message;

	pq_beginmessage(&message, PqMsg_ParameterStatus);
	pq_sendstring(&message, name);
	pq_sendstring(&message, value);
	pq_endmessage(&message);
}

/* The literal is ASCII, so it means the same under any client_encoding. */
static void
append_literal(StringInfo sql, const char *text)
{
	appendStringInfoString(sql, "E'");
	for (; *text != '\0'; text++)
		appendStringInfo(sql, *text >= ' ' && *text <= '~' && *text != '\'' && *text != '\\' ? "%c" : "\\x%02x",
						 (unsigned char) *text);
	appendStringInfoChar(sql, '\'');
}

/*
 * The roles come late, because they can take away the right to set the others.
 * Fresh reads are off until the end, because a router cannot cancel their wait.
 */
static int
turn_of(const char *setting)
{
	return strcmp(setting, "flint.fresh_reads") == 0 ? 3 :
		strcmp(setting, "role") == 0 ? 2 : strcmp(setting, "session_authorization") == 0;
}

static const char *
show_session(void)
{
	int			count;
	struct config_generic **all = get_guc_variables(&count);
	StringInfo	sql = makeStringInfo();

	for (int turn = 0; turn <= 3; turn++)
		for (int i = 0; i < count; i++)
		{
			if (all[i]->source != PGC_S_SESSION || (all[i]->flags & GUC_NO_RESET) ||
				all[i]->context == PGC_INTERNAL || turn_of(all[i]->name) != turn)
				continue;
			if (sql->len == 0)
				appendStringInfoString(sql, "SET LOCAL flint.fresh_reads=off;");
			appendStringInfoString(sql, "SELECT pg_catalog.set_config(");
			append_literal(sql, all[i]->name);
			appendStringInfoChar(sql, ',');
			append_literal(sql, ShowGUCOption(all[i], false));
			appendStringInfoString(sql, ",false);");
		}
	pfree(all);
	if (sql->len <= SESSION_BYTES_MAX)
		return sql->data;

	/* The router never runs this comment, but can tell by it that the settings differ. */
	if (!IsTransactionOrTransactionBlock())
		tell_router("flint.pinned", "on");
	return psprintf("--%08x", hash_bytes((unsigned char *) sql->data, sql->len));
}

/*
 * Postgres reports a setting before ReadyForQuery if its value has changed.
 * This one changes back as the transaction ends, so it is shown then, when
 * SET LOCAL and a rollback have had their effect.
 */
static void
note_setting(void)
{
	if (!IsInParallelMode())
		set_config_option(SESSION, "on", PGC_INTERNAL, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
}

static void
watch_functions(ObjectAccessType access, Oid class, Oid function, int part, void *argument)
{
	if (next_access_hook)
		next_access_hook(access, class, function, part, argument);
	if (access != OAT_FUNCTION_EXECUTE)
		return;

	switch (function)
	{
		case F_SET_CONFIG:
			note_setting();
			break;
		case F_PG_ADVISORY_LOCK_INT8:
		case F_PG_ADVISORY_LOCK_INT4_INT4:
		case F_PG_ADVISORY_LOCK_SHARED_INT8:
		case F_PG_ADVISORY_LOCK_SHARED_INT4_INT4:
		case F_PG_TRY_ADVISORY_LOCK_INT8:
		case F_PG_TRY_ADVISORY_LOCK_INT4_INT4:
		case F_PG_TRY_ADVISORY_LOCK_SHARED_INT8:
		case F_PG_TRY_ADVISORY_LOCK_SHARED_INT4_INT4:
			tell_router("flint.pinned", "on");
			break;
	}
}

/* Has the statement, which has run, made something that outlives its transaction in this session? */
static bool
has_left_state(Node *statement, ProcessUtilityContext context)
{
	bool		used_temp = (MyXactFlags & XACT_FLAGS_ACCESSEDTEMPNAMESPACE) != 0;

	switch (nodeTag(statement))
	{
		case T_ListenStmt:
		case T_LoadStmt:
		case T_PrepareStmt:
			return true;
		case T_DeclareCursorStmt:
			return (((DeclareCursorStmt *) statement)->options & CURSOR_OPT_HOLD) != 0;
		case T_CreateStmt:
			return used_temp && ((CreateStmt *) statement)->oncommit != ONCOMMIT_DROP;
		case T_CreateTableAsStmt:
			return used_temp && ((CreateTableAsStmt *) statement)->into->onCommit != ONCOMMIT_DROP;
		case T_ExplainStmt:
			statement = castNode(Query, ((ExplainStmt *) statement)->query)->utilityStmt;
			return statement != NULL && has_left_state(statement, context);
		case T_CompositeTypeStmt:
		case T_CreateDomainStmt:
		case T_CreateEnumStmt:
		case T_CreateForeignTableStmt:
		case T_CreateFunctionStmt:
		case T_CreateRangeStmt:
		case T_CreateSeqStmt:
		case T_DefineStmt:
		case T_ViewStmt:
			return used_temp && context != PROCESS_UTILITY_SUBCOMMAND;
		default:
			return false;
	}
}

static void
watch_utility(PlannedStmt *plan, const char *text, bool read_only_tree,
			  ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
			  DestReceiver *destination, QueryCompletion *completion)
{
	Node	   *statement = plan->utilityStmt;
	const char *name = IsA(statement, DeallocateStmt) ? ((DeallocateStmt *) statement)->name : NULL;
	bool		discards_all = IsA(statement, DiscardStmt) &&
		((DiscardStmt *) statement)->target == DISCARD_ALL;

	/* A statement that the client prepared through the protocol has another name here. */
	if (name == NULL || FetchPreparedStatement(name, false) != NULL)
		(next_utility_hook ? next_utility_hook : standard_ProcessUtility)
			(plan, text, read_only_tree, context, params, environment, destination, completion);

	if (IsA(statement, VariableSetStmt) || discards_all)
		note_setting();
	if (IsA(statement, DeallocateStmt) || discards_all)
		tell_router("flint.deallocated", name ? name : "");
	if (has_left_state(statement, context))
		tell_router("flint.pinned", "on");
}

/* Otherwise currval() and lastval() could give the next client our values. */
static void
forget_sequences(XactEvent event, void *argument)
{
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		ResetSequenceCaches();
}

static char *
hash_of_login(void)
{
	const char *role = MyProcPort->user_name;
	const char *ignored;
	char	   *secret = get_role_password(role, &ignored);
	char	   *text = psprintf("%u %s", get_role_oid(role, true), secret ? secret : "");

	return psprintf(UINT64_FORMAT "-", hash_bytes_extended((unsigned char *) text, strlen(text), 0));
}

/*
 * Clients share sessions only if this is the same for them.  So one that logs
 * in after ALTER ROLE or ALTER DATABASE ... SET gets none from before that.
 */
static const char *
show_login(void)
{
	int			count;
	struct config_generic **all = get_guc_variables(&count);
	uint64		hash = 0;

	for (int i = 0; i < count; i++)
		if (all[i]->source >= PGC_S_GLOBAL && all[i]->source <= PGC_S_DATABASE_USER)
		{
			char	   *text = psprintf("%s=%s", all[i]->name, ShowGUCOption(all[i], false));

			hash = hash_bytes_extended((unsigned char *) text, strlen(text), hash);
		}
	return psprintf("%s" UINT64_FORMAT, login_hash, hash);
}

/* Postgres reports the setting once it has applied those of the role and the database. */
void
pooled_report_login(void)
{
	static bool unused;

	login_hash = MemoryContextStrdup(TopMemoryContext, hash_of_login());
	DefineCustomBoolVariable(LOGIN, "What the router needs to open sessions for this client.",
							 NULL, &unused, false, PGC_INTERNAL,
							 GUC_REPORT | GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, NULL, NULL, show_login);
}

/*
 * A client with no session cannot be terminated, so a new password must keep it
 * from the next.  The router ends the startup packet with what it was told.
 */
static void
check_login(void)
{
	List	   *options = MyProcPort->guc_options;
	const char *hash = hash_of_login();

	if (options == NIL || strncmp(llast(options), hash, strlen(hash)) != 0)
		ereport(FATAL, errcode(ERRCODE_INVALID_AUTHORIZATION_SPECIFICATION),
				errmsg("the role or its password has changed since this pooled client logged in"));
	MyProcPort->guc_options = list_truncate(options, list_length(options) - 2);
}

void
pooled_begin(void)
{
	check_login();
	DefineCustomBoolVariable(SESSION, "What the router needs to move this client to another session.",
							 NULL, &settings_are_changing, false, PGC_INTERNAL,
							 GUC_REPORT | GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE, NULL, NULL, show_session);
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = watch_utility;
	next_access_hook = object_access_hook;
	object_access_hook = watch_functions;
	RegisterXactCallback(forget_sequences, NULL);
}
