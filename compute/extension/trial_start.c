/*
 * trial_start.c
 *	  Whether a primary could start with the settings that are in its files.
 *
 * Stock Postgres finds that out at its next start.  Here that may be a failover
 * with nobody watching, and every new replica would fail before it.
 *
 * Asked for the size of shared memory, a postmaster checks the settings against
 * each other and loads the libraries, and then exits.  It locks its data
 * directory for that, so it gets a folder of its own.
 */
#include "postgres.h"

#include <ctype.h>
#include <unistd.h>

#include "access/xlog_internal.h"
#include "common/string.h"
#include "miscadmin.h"
#include "replication/slot.h"
#include "storage/fd.h"

#include "flint.h"
#include "kept.h"
#include "tenant_limits.h"
#include "trial_start.h"

#define TRIAL_DIR FLINT_DIR "/trial"
#define DEFAULT_SLOTS "10"

static void
copy_for_trial(const char *name)
{
	kept_write_file(psprintf(TRIAL_DIR "/%s", name), kept_read_file(name));
}

/* Tries a text of postgresql.auto.conf.  If it works, this gives the size of shared memory. */
static char *
postmaster_failure(const StringInfoData *users_file, int64 *shared_memory_mb)
{
	StringInfo	text = makeStringInfo();
	FILE	   *output;

	if (access(TRIAL_DIR, F_OK) == 0)
		(void) rmtree(TRIAL_DIR, true);
	if (MakePGDirectory(TRIAL_DIR) != 0 || MakePGDirectory(TRIAL_DIR "/global") != 0)
		ereport(ERROR, errcode_for_file_access(), errmsg("could not create directory \"%s\": %m", TRIAL_DIR));
	copy_for_trial("PG_VERSION");
	kept_write_file(TRIAL_DIR "/" PG_AUTOCONF_FILENAME, users_file);
	LWLockAcquire(ControlFileLock, LW_SHARED);
	copy_for_trial(XLOG_CONTROL_FILE);
	LWLockRelease(ControlFileLock);
	appendStringInfoString(text, "include '../../postgresql.conf'\n");
	kept_write_file(TRIAL_DIR "/postgresql.conf", text);

	output = OpenPipeStream(psprintf("\"%s\" -C shared_memory_size -D " TRIAL_DIR
									 " -c log_line_prefix= 2>&1", my_exec_path), "r");
	if (output == NULL)
		ereport(ERROR, errcode_for_file_access(), errmsg("could not run \"%s\": %m", my_exec_path));
	resetStringInfo(text);
	for (int line = 0; pg_get_line_append(output, text, NULL); line = text->len)
		if (isdigit((unsigned char) text->data[line]))
			*shared_memory_mb = strtoi64(text->data + line, NULL, 10);
	return ClosePipeStream(output) == 0 ? NULL : pchomp(text->data);
}

static const char *
value_of(const ConfigVariable *settings, const char *name, const char *value)
{
	for (; settings != NULL; settings = settings->next)
		if (pg_strcasecmp(settings->name, name) == 0)
			value = settings->value;
	return value;
}

static char *
slots_failure(const ConfigVariable *settings)
{
	bool		is_logical = pg_strcasecmp(value_of(settings, "wal_level", ""), "logical") == 0;
	char	   *failure = NULL;
	int			room = 0;

	(void) parse_int(value_of(settings, "max_replication_slots", DEFAULT_SLOTS), &room, 0, NULL);
	LWLockAcquire(ReplicationSlotControlLock, LW_SHARED);
	for (int i = 0; i < max_replication_slots; i++)
	{
		ReplicationSlot *slot = &ReplicationSlotCtl->replication_slots[i];

		if (!slot->in_use || slot->data.persistency == RS_TEMPORARY)
			continue;
		if (SlotIsLogical(slot) && !is_logical)
			failure = psprintf("Replication slot \"%s\" needs \"wal_level\" to be \"logical\".",
							   NameStr(slot->data.name));
		if (--room < 0)
			failure = "There are more replication slots than \"max_replication_slots\".";
	}
	LWLockRelease(ReplicationSlotControlLock);
	return failure;
}

/* Given the contents of postgresql.auto.conf, returns why a start would fail, or NULL. */
char *
trial_start_failure(const ConfigVariable *settings, const StringInfoData *old_file)
{
	char	   *failure = slots_failure(settings);
	int64		new_mb = 0;
	int64		old_mb = 0;

	if (failure == NULL)
		failure = postmaster_failure(kept_read_file(PG_AUTOCONF_FILENAME), &new_mb);
	if (failure != NULL || (failure = tenant_limits_refusal(new_mb)) == NULL)
		return failure;

	/* Once a limit has been lowered, a change is fine if it makes nothing worse. */
	return postmaster_failure(old_file, &old_mb) == NULL && new_mb <= old_mb ? NULL : failure;
}
