/*
 * handover.c
 *	  What one primary leaves for the next, and when.
 *
 * Slots and statistics are logged as they change, and every new primary takes
 * them as it leaves recovery, from a start or by promotion.
 *
 * The rest is logged only just before the shutdown checkpoint, and ends with a
 * record that says that the stop was clean.  It is for the next start, and is
 * void once that primary has written anything.  So a crash loses what it loses
 * on stock, and so does a promotion.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "access/htup_details.h"
#include "access/xlog.h"
#include "access/xloginsert.h"
#include "commands/sequence.h"
#include "pgstat.h"
#include "utils/memutils.h"

#include "flint.h"
#include "held.h"
#include "kept.h"
#include "unlogged.h"

/* A start bundle has at most 256 MB. */
#define PACKED_FILE_BYTES_MAX (64 << 20)

/* What contrib's modules write as the server stops.  Only ever add to the list. */
static const char *const module_files[] = {
	PGSTAT_STAT_PERMANENT_DIRECTORY "/pg_stat_statements.stat",
	"autoprewarm.blocks",
};

static XLogRecPtr next_fake_lsn;
static xlog_phase_hook_type next_end_of_wal_hook;

/*
 * Logs a sequence's exact value as setval() would, since the value in WAL can
 * be up to 32 ahead.  The record's log_cnt is 0, so that even a promoted
 * standby logs before it hands out a value.
 */
static void
log_if_sequence(RelFileLocator locator, Page page)
{
	xl_seq_rec	record = {locator};
	ItemId		item = PageGetItemId(page, FirstOffsetNumber);
	HeapTupleHeader tuple;
	Form_pg_sequence_data state;

	if (!page_is_sequence(page))
		return;
	tuple = (HeapTupleHeader) PageGetItem(page, item);
	state = (Form_pg_sequence_data) ((char *) tuple + tuple->t_hoff);
	if (state->log_cnt == 0)
		return;
	state->log_cnt = 0;

	XLogBeginInsert();
	XLogRegisterBlock(0, &record.locator, MAIN_FORKNUM, 0, page, REGBUF_WILL_INIT);
	XLogRegisterData(&record, sizeof(record));
	XLogRegisterData(tuple, ItemIdGetLength(item));
	(void) XLogInsert(RM_SEQ_ID, XLOG_SEQ_LOG);
}

/* Appends a module's file, compressed, as one piece.  The piece is empty if there is no file. */
static void
append_module_file(StringInfo stop, const char *path)
{
	StringInfo	contents = makeStringInfo();
	StringInfo	packed = makeStringInfo();
	struct stat status;
	bool		is_too_large = stat(path, &status) == 0 && status.st_size > MaxAllocSize / 2;

	if (!is_too_large && kept_append_file(contents, path))
		kept_append_packed(packed, contents->data, contents->len);
	if (is_too_large || packed->len > PACKED_FILE_BYTES_MAX)
	{
		ereport(WARNING, errmsg("file \"%s\" is too large to keep for the next primary", path));
		resetStringInfo(packed);
	}
	kept_append_piece(stop, packed);
}

static void
leave(void)
{
	StringInfo	stop = makeStringInfo();
	XLogRecPtr	fake_lsn = GetFakeLSNForUnloggedRel();

	if (next_end_of_wal_hook)
		next_end_of_wal_hook();

	slots_stop_logging();
	held_visit_first_pages(log_if_sequence);
	statistics_log_at_stop();

	unlogged_log_all(stop);
	appendBinaryStringInfo(stop, &fake_lsn, sizeof(fake_lsn));
	for (int i = 0; i < lengthof(module_files); i++)
		append_module_file(stop, module_files[i]);
	(void) kept_log(KEPT_CLEAN_STOP, stop);
}

/* The postmaster calls this before it sizes shared memory and before modules read their files. */
void
handover_read_clean_stop(void)
{
	StringInfo	file = kept_read_file(KEPT_FILE "clean_stop");
	StringInfoData stop;
	StringInfoData packed;

	if (kept_next_piece(file, &stop))
	{
		unlogged_read_list(&stop);
		kept_take_into(&stop, &next_fake_lsn, sizeof(next_fake_lsn));
		for (int i = 0; i < lengthof(module_files) && kept_next_piece(&stop, &packed); i++)
			if (packed.len > 0)
				kept_write_file(module_files[i], kept_unpack(&packed));
	}
	destroyStringInfo(file);
}

static void
take_over(void)
{
	/* The pages of an unlogged GiST index have LSNs from this counter. */
	AdvanceFakeLSNForUnloggedRel(next_fake_lsn);
	slots_restore();
	statistics_restore();
}

void
handover_install(void)
{
	end_of_recovery_hook = take_over;
	next_end_of_wal_hook = end_of_wal_hook;
	end_of_wal_hook = leave;
}
