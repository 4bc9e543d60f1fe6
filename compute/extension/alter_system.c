/*
 * alter_system.c
 *	  ALTER SYSTEM, which changes the settings of the branch.
 *
 * The branch's settings are in postgresql.auto.conf, and Postgres changes that
 * file as usual.  We then log what has changed, so that every later start has
 * it, and write it to a small file, a "note", from which the agent tells the
 * controller.
 *
 * The agent rewrites the file too, from the controller's settings and our
 * notes.  Both sides lock the folder of the notes meanwhile.
 */
#include "postgres.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "access/xlog.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/conffiles.h"
#include "utils/formatting.h"
#include "utils/guc.h"

#include "flint.h"
#include "kept.h"
#include "shared.h"
#include "trial_start.h"

/* A note has its setting's name as its file name.  It holds an LSN and, unless reset, "=value". */
#define NOTES_DIR "flint_settings"
#define DRAFT FLINT_DIR "/setting"

/* Each line has a name, which may end with "*", a tab, and why it cannot be set. */
#define RESERVED_FILE "flint_reserved"

#define SETTINGS_BYTES_MAX (64 << 10)
#define LOCK_POLL_US 2000

static ProcessUtility_hook_type next_utility_hook;

static const char *
why_reserved(const char *name)
{
	StringInfo	text = kept_read_file(RESERVED_FILE);
	char	   *line;

	for (char *rest = text->data; (line = strsep(&rest, "\n")) != NULL && line[0] != '\0';)
	{
		char	   *reserved = strsep(&line, "\t");
		Size		stem = strcspn(reserved, "*");

		if (strncmp(name, reserved, stem) == 0 && (reserved[stem] == '*' || name[stem] == '\0'))
			return line;
	}
	return NULL;
}

/* Returns why a value is refused, or NULL.  A trial start would not catch these cases. */
static const char *
why_refused(const char *name, const char *value)
{
	const char *dot = strchr(name, '.');
	bool		is_on = true;
	int			number;

	if (name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_.")] != '\0' || dot != strrchr(name, '.'))
		return "that is not the name of a setting";
	if (strcmp(name, "wal_level") == 0 && pg_strcasecmp(value, "minimal") == 0)
		return "storage is built from the WAL, and the level minimal leaves data out of it";
	if (strcmp(name, "archive_mode") == 0 && (!parse_bool(value, &is_on) || is_on))
		return "an endpoint has only part of the WAL";
	if (strcmp(name, "max_worker_processes") == 0 && parse_int(value, &number, 0, NULL) &&
		number < FLINT_WORKERS_NEEDED)
		return psprintf("Flint needs %d", FLINT_WORKERS_NEEDED);
	return why_reserved(name);
}

static char *
lower_case(const char *name)
{
	return asc_tolower(name, strlen(name));
}

static void
check(VariableSetStmt *change)
{
	char	   *value = change->kind == VAR_SET_VALUE ? ExtractSetVariableArgs(change) : NULL;
	const char *reason = value ? why_refused(lower_case(change->name), value) : NULL;
	struct stat file;

	if (RecoveryInProgress())
		ereport(ERROR,
				errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				errmsg("cannot execute ALTER SYSTEM on a replica"),
				errhint("Run it on the primary to change the branch, or use \"flint endpoint start -c\" for this endpoint alone."));
	if (reason != NULL)
		ereport(ERROR,
				errcode(ERRCODE_CANT_CHANGE_RUNTIME_PARAM),
				errmsg("cannot set \"%s\": %s", change->name, reason));
	if (value && stat(PG_AUTOCONF_FILENAME, &file) == 0 && file.st_size + strlen(value) > SETTINGS_BYTES_MAX)
		ereport(ERROR,
				errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("a branch's settings may have %d bytes in all", SETTINGS_BYTES_MAX));
}

/* Locks the folder of the notes.  An error closes the descriptor, which releases the lock. */
static int
lock_notes(void)
{
	int			fd = OpenTransientFile(NOTES_DIR, O_RDONLY);

	while (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) != 0)
	{
		if (errno != EWOULDBLOCK)
			ereport(ERROR, errcode_for_file_access(), errmsg("could not lock \"%s\": %m", NOTES_DIR));
		CHECK_FOR_INTERRUPTS();
		pg_usleep(LOCK_POLL_US);
	}
	return fd;
}

static void
replace_file(const char *path, const StringInfoData *contents)
{
	kept_write_file(DRAFT, contents);
	if (rename(DRAFT, path) != 0)
		shared_fail_on_file(ERROR, "rename", DRAFT);
}

static ConfigVariable *
read_settings(void)
{
	ConfigVariable *first = NULL;
	ConfigVariable *last = NULL;

	(void) ParseConfigFile(PG_AUTOCONF_FILENAME, false, NULL, 0, CONF_FILE_START_DEPTH, LOG, &first, &last);
	return first;
}

/* Unless a primary could start with the new file, this puts the old one back and fails. */
static void
try_new_file(const StringInfoData *old_file)
{
	PG_TRY();
	{
		char	   *failure = trial_start_failure(read_settings(), old_file);

		CHECK_FOR_INTERRUPTS();
		if (failure != NULL)
			ereport(ERROR,
					errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("the branch could not start with that change"),
					errdetail_internal("%s", failure));
	}
	PG_CATCH();
	{
		replace_file(PG_AUTOCONF_FILENAME, old_file);
		PG_RE_THROW();
	}
	PG_END_TRY();
}

/* Logs a change and writes its note.  This cannot be cancelled, since the file has changed. */
static void
publish(const char *name, const char *value)
{
	char	   *assignment = value ? psprintf("=%s", value) : "";
	StringInfoData text;
	XLogRecPtr	end;

	if (why_reserved(name = lower_case(name)) != NULL)
		return;
	initStringInfo(&text);
	appendStringInfo(&text, "%s%s", name, assignment);
	HOLD_INTERRUPTS();
	end = kept_log(KEPT_SETTING, &text);
	XLogWaitForRemoteFlush(end);

	resetStringInfo(&text);
	appendStringInfo(&text, "%X/%X%s", LSN_FORMAT_ARGS(end), assignment);
	replace_file(psprintf(NOTES_DIR "/%s", name), &text);
	RESUME_INTERRUPTS();
}

static void
run_utility(PlannedStmt *statement, const char *text, bool read_only_tree,
			ProcessUtilityContext context, ParamListInfo params, QueryEnvironment *environment,
			DestReceiver *destination, QueryCompletion *completion)
{
	VariableSetStmt *change = NULL;
	ConfigVariable *before = NULL;
	StringInfo	old_file = NULL;
	int			lock = -1;

	if (IsA(statement->utilityStmt, AlterSystemStmt))
	{
		change = castNode(AlterSystemStmt, statement->utilityStmt)->setstmt;
		check(change);
		lock = lock_notes();
		before = read_settings();
		old_file = kept_read_file(PG_AUTOCONF_FILENAME);
	}
	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)
		(statement, text, read_only_tree, context, params, environment,
		 destination, completion);
	if (change == NULL)
		return;

	try_new_file(old_file);
	if (change->kind == VAR_SET_VALUE)
		publish(change->name, ExtractSetVariableArgs(change));
	else
		for (; before != NULL; before = before->next)
			if (change->kind == VAR_RESET_ALL || pg_strcasecmp(before->name, change->name) == 0)
				publish(before->name, NULL);
	CloseTransientFile(lock);
}

void
alter_system_install(void)
{
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = run_utility;
}
