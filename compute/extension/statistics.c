/*
 * statistics.c
 *	  Cumulative statistics that outlive their primary.
 *
 * A primary logs them all as it stops.  For a crash or a failover, the janitor
 * also logs the entries that have changed, or all of them once the changes add
 * up to as much.  It does so only after work on tables, so an idle primary
 * writes nothing, although autovacuum and logins keep reading its catalogs.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog_internal.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/pgstat_internal.h"
#include "utils/timestamp.h"

#include "full_disk.h"
#include "kept.h"
#include "shared.h"

/* Changes are logged at the first check that finds no newer ones, or when they are this old. */
#define LOOK_INTERVAL_MS 2000
#define AGE_MS_MAX 30000

/* The page server reads these records one by one when a primary starts, so they are limited. */
#define CHANGE_RECORDS_MAX 1000

/*
 * A record is compressed.  It has PGSTAT_FILE_FORMAT_ID, and then a key and a
 * piece for each entry.  The piece is empty for one that is gone, and begins
 * with the name of one that Postgres identifies by name.
 */
typedef struct Entry
{
	PgStat_HashKey key;
	uint64		checksum;		/* when writing: as it was last logged */
	bool		is_seen;
	StringInfoData contents;	/* when reading */
} Entry;

typedef void (*Visitor) (const PgStat_HashKey *key, const StringInfoData *contents, void *state);

/* A digest of the statistics as they were last logged or restored */
static uint64 *logged_digest;

/* What this process has logged since it last logged every entry */
static HTAB *logged;
static Size all_bytes;
static Size change_bytes;
static int	change_records;

void
statistics_install(void)
{
	shared_request("flint statistics", sizeof(*logged_digest), &logged_digest);
}

static HTAB *
make_entries(MemoryContext context)
{
	HASHCTL		shape = {.keysize = sizeof(PgStat_HashKey), .entrysize = sizeof(Entry), .hcxt = context};

	return hash_create("flint statistics", 1024, &shape, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

static uint64
checksum_of(const void *data, Size bytes, const PgStat_HashKey *key)
{
	return hash_bytes_extended(data, bytes, hash_bytes_extended((const void *) key, sizeof(*key), 0));
}

static void
visit_entries(Visitor visit, void *state)
{
	dshash_seq_status scan;
	PgStatShared_HashEntry *entry;
	StringInfoData contents;

	initStringInfo(&contents);
	dshash_seq_init(&scan, pgStatLocal.shared_hash, false);
	while ((entry = dshash_seq_next(&scan)) != NULL)
	{
		const PgStat_KindInfo *kind = pgstat_get_kind_info(entry->key.kind);
		PgStatShared_Common *header;
		NameData	name = {0};

		if (entry->dropped || kind == NULL || !kind->write_to_file)
			continue;

		/* While the server runs, a slot can vanish before we ask for its name. */
		if (kind->to_serialized_name && !AmCheckpointerProcess())
			continue;
		header = dsa_get_address(pgStatLocal.dsa, entry->body);
		resetStringInfo(&contents);
		if (kind->to_serialized_name)
		{
			kind->to_serialized_name(&entry->key, header, &name);
			appendBinaryStringInfo(&contents, &name, sizeof(name));
		}
		LWLockAcquire(&header->lock, LW_SHARED);
		appendBinaryStringInfo(&contents, pgstat_get_entry_data(entry->key.kind, header),
							   kind->shared_data_len);
		LWLockRelease(&header->lock);
		visit(&entry->key, &contents, state);
	}
	dshash_seq_term(&scan);
	pfree(contents.data);
}

static void
add_to_digest(const PgStat_HashKey *key, const StringInfoData *contents, void *digest)
{
	if (key->kind == PGSTAT_KIND_RELATION && key->objid < FirstNormalObjectId)
	{
		const PgStat_StatTabEntry *table = (const PgStat_StatTabEntry *) contents->data;
		PgStat_Counter changes[] = {table->dead_tuples, table->mod_since_analyze, table->ins_since_vacuum};

		if (!pg_memory_is_all_zeros(changes, sizeof(changes)))
			*(uint64 *) digest += checksum_of(changes, sizeof(changes), key);
	}
	else if (key->kind == PGSTAT_KIND_RELATION || key->kind == PGSTAT_KIND_FUNCTION)
		*(uint64 *) digest += checksum_of(contents->data, contents->len, key);
}

/* Returns a digest that changes whenever something has happened that is worth logging. */
static uint64
current_digest(void)
{
	uint64		digest = 0;

	visit_entries(add_to_digest, &digest);
	return digest;
}

static void
append_entry(const PgStat_HashKey *key, const StringInfoData *contents, void *record)
{
	appendBinaryStringInfo(record, key, sizeof(*key));
	kept_append_piece(record, contents);
}

static void
append_if_changed(const PgStat_HashKey *key, const StringInfoData *contents, void *record)
{
	uint64		checksum = checksum_of(contents->data, contents->len, key);
	bool		is_known;
	Entry	   *entry = hash_search(logged, key, HASH_ENTER, &is_known);

	if (!is_known || entry->checksum != checksum)
		append_entry(key, contents, record);
	entry->checksum = checksum;
	entry->is_seen = true;
}

static void
append_vanished(StringInfo record)
{
	HASH_SEQ_STATUS scan;
	Entry	   *entry;

	hash_seq_init(&scan, logged);
	while ((entry = hash_seq_search(&scan)) != NULL)
	{
		if (entry->is_seen)
			entry->is_seen = false;
		else
		{
			append_entry(&entry->key, &(StringInfoData) {.data = ""}, record);
			hash_search(logged, &entry->key, HASH_REMOVE, NULL);
		}
	}
}

static StringInfo
begin_record(void)
{
	StringInfo	record = makeStringInfo();
	uint32		format = PGSTAT_FILE_FORMAT_ID;

	appendBinaryStringInfo(record, &format, sizeof(format));
	return record;
}

/* Frees the record, and returns its size in WAL. */
static Size
log_record(KeptKind kind, StringInfo record)
{
	StringInfoData body;

	initStringInfo(&body);
	kept_append_packed(&body, record->data, record->len);
	(void) kept_log(kind, &body);
	destroyStringInfo(record);
	pfree(body.data);
	return body.len;
}

static void
log_changes(void)
{
	StringInfo	record = begin_record();
	bool		is_all = logged == NULL || change_bytes > all_bytes ||
		change_records == CHANGE_RECORDS_MAX;

	if (is_all)
	{
		hash_destroy(logged);
		logged = make_entries(TopMemoryContext);
	}
	visit_entries(append_if_changed, record);
	append_vanished(record);
	if (is_all)
	{
		all_bytes = log_record(KEPT_STATISTICS, record);
		change_bytes = change_records = 0;
	}
	else
	{
		change_bytes += log_record(KEPT_STATISTICS_CHANGED, record);
		change_records++;
	}
}

/* A primary's janitor calls this in every round. */
void
statistics_log_if_due(void)
{
	static TimestampTz looked_at;
	static TimestampTz unchanged_at;
	static uint64 seen;
	TimestampTz now = GetCurrentTimestamp();
	uint64		before = seen;

	if (!TimestampDifferenceExceeds(looked_at, now, LOOK_INTERVAL_MS) || full_disk_exists())
		return;
	looked_at = now;
	seen = current_digest();
	if (seen != *logged_digest && unchanged_at != 0)
	{
		if (seen != before && !TimestampDifferenceExceeds(unchanged_at, now, AGE_MS_MAX))
			return;
		log_changes();
		*logged_digest = seen;
	}
	unchanged_at = now;
}

/* Only this record has the server-wide counters, which a crash resets on stock too. */
void
statistics_log_at_stop(void)
{
	StringInfo	record = begin_record();

	pgstat_report_checkpointer();
	pgstat_report_wal(true);
	pgstat_clear_snapshot();
	for (PgStat_Kind number = PGSTAT_KIND_MIN; number <= PGSTAT_KIND_MAX; number++)
	{
		const PgStat_KindInfo *kind = pgstat_get_kind_info(number);
		StringInfoData contents;

		if (kind == NULL || !kind->fixed_amount || !kind->write_to_file)
			continue;
		pgstat_snapshot_fixed(number);
		initReadOnlyStringInfo(&contents,
							   pgstat_is_kind_builtin(number) ?
							   (char *) &pgStatLocal.snapshot + kind->snapshot_ctl_off :
							   pgstat_get_custom_snapshot_data(number),
							   kind->shared_data_len);
		append_entry(&(PgStat_HashKey) {number}, &contents, record);
	}
	visit_entries(append_entry, record);
	(void) log_record(KEPT_STATISTICS, record);
}

/* Restores one entry, unless it was dropped or its extension is no longer loaded. */
static void
restore_entry(PgStat_HashKey key, StringInfo contents)
{
	const PgStat_KindInfo *kind = pgstat_get_kind_info(key.kind);
	PgStat_EntryRef *entry;
	NameData	name;

	if (kind == NULL ||
		contents->len != (kind->from_serialized_name ? sizeof(name) : 0) + kind->shared_data_len)
		return;
	if (kind->fixed_amount)
	{
		char	   *area = pgstat_is_kind_builtin(key.kind) ?
			(char *) pgStatLocal.shmem + kind->shared_ctl_off : pgstat_get_custom_shmem_data(key.kind);

		/* A promoted replica keeps its own counters, since its processes are adding to them. */
		if (!ArchiveRecoveryRequested)
			kept_take_into(contents, area + kind->shared_data_off, kind->shared_data_len);
		return;
	}
	if (kind->from_serialized_name)
	{
		kept_take_into(contents, &name, sizeof(name));
		if (!kind->from_serialized_name(&name, &key))
			return;
	}
	entry = pgstat_get_entry_ref_locked(key.kind, key.dboid, key.objid, false);
	kept_take_into(contents, pgstat_get_entry_data(key.kind, entry->shared_stats),
				   kind->shared_data_len);
	pgstat_unlock_entry(entry);
}

/* Call it after the slots are restored.  It replaces what a promoted replica has counted. */
void
statistics_restore(void)
{
	StringInfo	records = kept_read_file(KEPT_FILE "statistics");
	HTAB	   *latest = make_entries(CurrentMemoryContext);
	StringInfoData packed;
	HASH_SEQ_STATUS scan;
	Entry	   *entry;

	while (kept_next_piece(records, &packed))
	{
		StringInfo	record = kept_unpack(&packed);
		PgStat_HashKey key;
		uint32		format;

		kept_take_into(record, &format, sizeof(format));
		while (format == PGSTAT_FILE_FORMAT_ID && record->cursor < record->len)
		{
			kept_take_into(record, &key, sizeof(key));
			entry = hash_search(latest, &key, HASH_ENTER, NULL);
			if (!kept_next_piece(record, &entry->contents))
				entry->contents.len = 0;
		}
	}

	hash_seq_init(&scan, latest);
	while ((entry = hash_seq_search(&scan)) != NULL)
		restore_entry(entry->key, &entry->contents);
	*logged_digest = current_digest();
}
