/*
 * lsn_wait.c
 *	  Waiting until an LSN is visible, with or without CREATE EXTENSION.
 *
 * Where no function flint_wait_for_lsn() is in the search path, the parser
 * turns a call of it into
 *
 *		NULLIF(set_config('flint.wait_for_lsn', LSN || ' ' || TIMEOUT, true), '')::boolean
 *
 * Setting that parameter waits, and leaves the outcome as its value.  So the
 * catalogs stay stock, and a view with such a call can be restored on stock.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "catalog/namespace.h"
#include "nodes/makefuncs.h"
#include "parser/parse_expr.h"
#include "parser/parser.h"
#include "replication/walsender_private.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/pg_lsn.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "lsn_wait.h"

#define FUNCTION "flint_wait_for_lsn"
#define SETTING "flint.wait_for_lsn"
#define DEFAULT_TIMEOUT "10 s"

/* Replay wakes us after each record, unless max_wal_senders is 0.  A primary never does. */
#define RECHECK_MS 20

static func_call_hook_type next_func_call_hook;

/*
 * pg_current_wal_insert_lsn() can point just past a page's header, where no
 * record ends.  The same position in the stream is the start of that page.
 */
static XLogRecPtr
as_record_end(XLogRecPtr lsn)
{
	XLogRecPtr	page = lsn - lsn % XLOG_BLCKSZ;
	Size		header = XLogSegmentOffset(page, wal_segment_size) == 0 ?
		SizeOfXLogLongPHD : SizeOfXLogShortPHD;

	return lsn <= page + header ? page : lsn;
}

static XLogRecPtr
visible_lsn(void)
{
	return RecoveryInProgress() ? GetXLogReplayRecPtr(NULL) : GetXLogInsertEndRecPtr();
}

/* Waits until the LSN is visible.  Returns false if the timeout, an interval, passes first. */
bool
lsn_wait(XLogRecPtr lsn, Datum timeout)
{
	XLogRecPtr	wanted = as_record_end(lsn);
	TimestampTz deadline =
		DatumGetTimestampTz(DirectFunctionCall2(timestamptz_pl_interval,
												TimestampTzGetDatum(GetCurrentTimestamp()), timeout));
	bool		reached;

	ConditionVariablePrepareToSleep(&WalSndCtl->wal_replay_cv);
	while (!(reached = visible_lsn() >= wanted))
	{
		long		left_ms = TimestampDifferenceMilliseconds(GetCurrentTimestamp(), deadline);

		if (left_ms == 0)
			break;
		ConditionVariableTimedSleep(&WalSndCtl->wal_replay_cv, Min(left_ms, RECHECK_MS),
									PG_WAIT_EXTENSION);
	}
	ConditionVariableCancelSleep();
	return reached;
}

/* The setting's check hook.  A value without a space is an outcome, as in a parallel worker. */
static bool
wait_as_set(char **value, void **extra, GucSource source)
{
	char	   *timeout;
	char	   *lsn;
	bool		reached;

	if (strchr(*value, ' ') == NULL)
		return true;
	if (source != PGC_S_SESSION)
		return false;
	timeout = pstrdup(*value);
	lsn = strsep(&timeout, " ");
	reached = lsn_wait(DatumGetLSN(DirectFunctionCall1(pg_lsn_in, CStringGetDatum(lsn))),
					   DirectFunctionCall3(interval_in, CStringGetDatum(timeout),
										   ObjectIdGetDatum(InvalidOid), Int32GetDatum(-1)));

	/* The outcome fits, because the string held an LSN. */
	strcpy(*value, reached ? "t" : "f");
	return true;
}

static Node *
make_cast(Node *value, char *type)
{
	TypeCast   *cast = makeNode(TypeCast);

	cast->arg = value;
	cast->typeName = SystemTypeName(type);
	cast->location = -1;
	return (Node *) cast;
}

static Node *
make_call(char *function, List *arguments)
{
	return (Node *) makeFuncCall(SystemFuncName(function), arguments, COERCE_EXPLICIT_CALL, -1);
}

static Node *
make_wait(Node *lsn, Node *timeout)
{
	Node	   *text = make_cast(make_cast(lsn, "pg_lsn"), "text");
	Node	   *outcome;

	text = make_call("textcat", list_make2(text, makeStringConst(" ", -1)));
	text = make_call("textcat", list_make2(text, make_cast(make_cast(timeout, "interval"), "text")));
	outcome = make_call("set_config",
						list_make3(makeStringConst(SETTING, -1), text, makeStringConst("true", -1)));

	/* A null argument resets the parameter. */
	return make_cast((Node *) makeA_Expr(AEXPR_NULLIF, SystemFuncName("="), outcome, makeStringConst("", -1), -1),
					 "bool");
}

/* Finds the arguments of a plain call, by position or by name.  Returns false for any other use. */
static bool
find_arguments(FuncCall *call, Node *arguments[2])
{
	if (call->agg_order || call->agg_filter || call->agg_distinct || call->over || call->func_variadic)
		return false;
	foreach_ptr(Node, argument, call->args)
	{
		NamedArgExpr *named = IsA(argument, NamedArgExpr) ? (NamedArgExpr *) argument : NULL;
		int			place = foreach_current_index(argument);

		if (named != NULL)
			place = strcmp(named->name, "lsn") == 0 ? 0 : strcmp(named->name, "timeout") == 0 ? 1 : 2;
		if (place > 1 || arguments[place] != NULL)
			return false;
		arguments[place] = named ? (Node *) named->arg : argument;
	}
	return arguments[0] != NULL;
}

static Node *
replace_call(FuncCall *call)
{
	Node	   *arguments[2] = {0};

	if (list_length(call->funcname) == 1 && strcmp(strVal(linitial(call->funcname)), FUNCTION) == 0 &&
		find_arguments(call, arguments) &&
		FuncnameGetCandidates(call->funcname, -1, NIL, false, false, false, true) == NULL)
		return make_wait(arguments[0], arguments[1] ? arguments[1] : makeStringConst(DEFAULT_TIMEOUT, -1));
	return next_func_call_hook ? next_func_call_hook(call) : NULL;
}

void
lsn_wait_install(void)
{
	static char *outcome;

	DefineCustomStringVariable(SETTING, "Used by " FUNCTION "().", NULL, &outcome, "", PGC_USERSET,
							   GUC_NO_SHOW_ALL | GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE,
							   wait_as_set, NULL, NULL);
	next_func_call_hook = func_call_hook;
	func_call_hook = replace_call;
}
