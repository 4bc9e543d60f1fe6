/*
 * orders.c
 *	  Orders that need a transaction, from the agent or in the start bundle.
 *
 * An order is a request to change the catalogs, left as a file in the data
 * directory.  It has an id, and then an argument on each line.  The janitor
 * carries it out, so it needs no free connection or worker slot, no role that
 * may log in, and no database of a given name.  A process can enter a database
 * only once, so the janitor then exits, and the postmaster starts another.
 *
 * The answer is a file of the same name with ".answer" added.  It has the id,
 * since the agent may have given up and left another order meanwhile.  The next
 * line is "done" or an SQLSTATE, and the rest is the result or the error.  The
 * agent removes both files of its own orders.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid_d.h"
#include "catalog/pg_database_d.h"
#include "common/string.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "full_disk.h"
#include "orders.h"
#include "shared.h"
#include "subscriptions.h"

typedef struct Order
{
	const char *file;
	const char *answer_file;
	void		(*run) (List *arguments, StringInfo result);
} Order;

static const Order orders[] = {
	{ORDER_SUBSCRIPTIONS, ORDER_SUBSCRIPTIONS ".answer", subscriptions_disable},
	{ORDER_PASSWORD, ORDER_PASSWORD ".answer", password_set},
	{ORDER_CREATE, ORDER_CREATE ".answer", creation_run},
	{ORDER_ORPHANS, ORDER_ORPHANS ".answer", orphans_drop},
};

/* These override whatever the server, a role or a database has. */
static const char *const settings[][2] = {
	{"default_transaction_isolation", "read committed"},
	{"lock_timeout", "3s"},
	{"log_min_messages", "warning"},
	{"synchronous_commit", "on"},
	{"transaction_timeout", "0"},
};

static const Order *current;
static const char *current_id = "";

static const Order *
next_order(void)
{
	for (int i = 0; i < lengthof(orders); i++)
		if (access(orders[i].file, F_OK) == 0 && access(orders[i].answer_file, F_OK) != 0)
			return &orders[i];
	return NULL;
}

bool
orders_are_waiting(void)
{
	return next_order() != NULL;
}

/* This can run during error reporting, so it ignores failures.  The agent's wait will time out. */
static void
answer(const char *outcome, const char *text)
{
	const char *draft = "flint_answer.draft";
	FILE	   *file = fopen(draft, "w");

	if (file != NULL)
	{
		fprintf(file, "%s\n%s\n%s", current_id, outcome, text);
		if (fclose(file) == 0)
			(void) rename(draft, current->answer_file);
	}
}

static void
answer_with_error(ErrorData *error)
{
	if (error->elevel >= ERROR)
		answer(unpack_sql_state(error->sqlerrcode), error->message);
	error->output_to_server = error->elevel >= PANIC;
}

static List *
read_arguments(void)
{
	FILE	   *file = AllocateFile(current->file, "r");
	List	   *lines = NIL;
	char	   *line;

	if (file == NULL)
		shared_fail_on_file(ERROR, "open", current->file);
	while ((line = pg_get_line(file, NULL)) != NULL)
	{
		pg_strip_crlf(line);
		lines = lappend(lines, line);
	}
	FreeFile(file);
	if (lines != NIL)
		current_id = linitial(lines);
	return list_copy_tail(lines, 1);
}

/* Any database will do for shared catalogs.  Prefer template0, which nobody changes or locks. */
static Oid
choose_database(void)
{
	List	   *databases = shared_oids_in("base");

	if (list_member_oid(databases, Template0DbOid))
		return Template0DbOid;
	return databases != NIL ? llast_oid(databases) : InvalidOid;
}

/* Carries out the next order and exits the process.  It returns only if there is no order. */
void
orders_carry_out(void)
{
	StringInfoData result;
	List	   *arguments;

	if (RecoveryInProgress() || (current = next_order()) == NULL)
		return;

	emit_log_hook = answer_with_error;
	pqsignal(SIGTERM, die);
	for (int i = 0; i < lengthof(settings); i++)
		SetConfigOption(settings[i][0], settings[i][1], PGC_SUSET, PGC_S_OVERRIDE);
	if (current->run != creation_run)
		full_disk_exempt_process();
	initStringInfo(&result);
	arguments = read_arguments();

	BackgroundWorkerInitializeConnectionByOid(choose_database(), InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, 0);
	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	current->run(arguments, &result);
	PopActiveSnapshot();
	CommitTransactionCommand();

	answer("done", result.data);

	/* After an exit with 0, the postmaster would not start another. */
	proc_exit(1);
}
