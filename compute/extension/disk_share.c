/*
 * disk_share.c
 *	  Keeping a tenant within what it may take of this host's disk.
 *
 * A tenant's allowance is its disk limit, or its share of the disk if that is
 * less.  The agent's disk_rules.rs explains the share, and the agent kills a
 * compute that goes well past its allowance.  We keep SQL from getting there.
 *
 * The local cache, and WAL that a checkpoint would free, get only what the rest
 * leaves of the allowance.  The rest is called "firm".  Temporary and unlogged
 * files stop growing when firm space reaches the allowance.  Other writes stop
 * a little later, so that a full temporary table does not stop them.
 *
 * Growth is added to an estimate, and nothing is subtracted.  The directory is
 * measured before anything is refused, so freed space counts at once, and that
 * does not depend on the agent.
 */
#include "postgres.h"

#include <fcntl.h>
#include <fts.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "postmaster/bgwriter.h"
#include "replication/walreceiver.h"
#include "storage/fd.h"
#include "utils/timestamp.h"

#include "disk_share.h"
#include "local_cache.h"
#include "shared.h"
#include "tenant_limits.h"

#define MB (INT64CONST(1) << 20)

/* These two are as in the agent. */
#define LEFT_FOR_OTHERS_MAX (4096 * MB)
#define SHARE_MIN (32 * MB)

#define WRITE_SLACK (32 * MB)
#define WAL_MIN (48 * MB)
#define FORCED_CHECKPOINT_INTERVAL_MS 5000

/* After a walk, the janitor rests this many times as long as it took. */
#define WALK_REST_FACTOR 10

/* The sizes are in bytes. */
typedef struct Usage
{
	pg_atomic_uint64 firm;		/* as last measured, with the growth since */
	pg_atomic_uint64 loose_wal; /* the WAL that is not firm */
	pg_atomic_uint64 cache;
	pg_atomic_uint32 stops_writes;
} Usage;

typedef struct Allowance
{
	int64		bytes;
	int64		room;			/* what firm space leaves of it; may be negative */
	bool		is_limit;		/* or else it is the tenant's share */
	bool		is_near;		/* it could soon matter */
} Allowance;

static Usage *usage;

void
disk_share_install(void)
{
	shared_request("flint disk share", sizeof(Usage), &usage);
}

static Allowance
allowance(void)
{
	TenantLimits limits = tenant_limits();
	int64		firm = pg_atomic_read_u64(&usage->firm) + limits.disk_elsewhere_mb * MB;
	int64		loose = pg_atomic_read_u64(&usage->loose_wal) + pg_atomic_read_u64(&usage->cache);
	int64		spare = PG_INT64_MAX / 2;
	int64		left;
	struct statvfs disk;
	Allowance	result;

	if (statvfs(".", &disk) == 0)
		spare = (int64) disk.f_bavail * disk.f_frsize - limits.disk_reserve_mb * MB;
	left = firm + loose + spare;
	result.bytes = Max(left - Min(left / 4, LEFT_FOR_OTHERS_MAX), SHARE_MIN);
	result.is_limit = limits.disk_mb > 0 && limits.disk_mb <= result.bytes / MB;
	if (result.is_limit)
		result.bytes = limits.disk_mb * MB;
	result.room = result.bytes - firm;
	result.is_near = limits.disk_mb > 0 || spare < 2 * LEFT_FOR_OTHERS_MAX;
	return result;
}

/* Walks the data directory.  Files that go meanwhile are left out. */
static Allowance
measure(void)
{
	char	   *roots[] = {".", NULL};
	FTS		   *walk = fts_open(roots, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
	FTSENT	   *entry;
	int64		firm = 0;
	int64		wal = 0;
	int64		cache = 0;
	int64		pinned;
	Allowance	result;

	if (walk == NULL)
		return allowance();
	while ((entry = fts_read(walk)) != NULL)
	{
		bool		is_wal = strncmp(entry->fts_path, "./" XLOGDIR "/", sizeof("./" XLOGDIR)) == 0;
		bool		is_cache = strcmp(entry->fts_path, "./" LOCAL_CACHE_FILE) == 0;

		if (entry->fts_info == FTS_F || entry->fts_info == FTS_D)
			*(is_wal ? &wal : is_cache ? &cache : &firm) += (int64) entry->fts_statp->st_blocks * 512;
	}
	fts_close(walk);

	/* A checkpoint frees all other WAL.  Slots read theirs from the safekeepers. */
	pinned = Min(wal_keep_size_mb * MB, wal);
	pg_atomic_write_u64(&usage->firm, firm + pinned);
	pg_atomic_write_u64(&usage->loose_wal, wal - pinned);
	pg_atomic_write_u64(&usage->cache, cache);
	result = allowance();
	pg_atomic_write_u32(&usage->stops_writes, result.room < -WRITE_SLACK);
	return result;
}

static char *
name_of(Allowance allowed)
{
	return psprintf(allowed.is_limit ? "the tenant is at its disk limit of " INT64_FORMAT " MB" :
					"the tenant is at its share of this host's disk, " INT64_FORMAT " MB",
					allowed.bytes / MB);
}

static void
refuse(Allowance allowed)
{
	ereport(ERROR,
			errcode(ERRCODE_DISK_FULL),
			errmsg("cannot write because %s", name_of(allowed)),
			errdetail("Its temporary files and tables, unlogged tables, open transactions, kept WAL and logs take " INT64_FORMAT " MB on this host.",
					  (allowed.bytes - allowed.room) / MB),
			errhint("Free some of that space.  DROP and TRUNCATE still work."));
}

/* Counts growth that cannot be refused.  Its writer is stopped at its next check for interrupts. */
void
disk_share_note_growth(uint64 bytes)
{
	static uint64 unchecked;

	if ((unchecked += bytes) < MB)
		return;
	pg_atomic_fetch_add_u64(&usage->firm, unchecked);
	unchecked = 0;
	if (allowance().room < -WRITE_SLACK)
		pg_atomic_write_u32(&usage->stops_writes, true);
}

/* Fails unless a temporary or unlogged file may grow by this much. */
void
disk_share_refuse_growth(uint64 bytes)
{
	Allowance	allowed;

	/* The tenant's other computes can grow by much between two of the janitor's rounds. */
	if (tenant_limits().computes > 1)
		tenant_limits_reload();
	pg_atomic_fetch_add_u64(&usage->firm, bytes);
	if (allowance().room < 0 && (allowed = measure()).room < 0)
		refuse(allowed);
}

bool
disk_share_may_be_exceeded(void)
{
	return pg_atomic_read_u32(&usage->stops_writes);
}

void
disk_share_refuse_write(void)
{
	Allowance	allowed;

	if (disk_share_may_be_exceeded() && (allowed = measure()).room < -WRITE_SLACK)
		refuse(allowed);
}

/* Says why writes are refused, or returns NULL if they are not. */
char *
disk_share_describe(void)
{
	return disk_share_may_be_exceeded() ? name_of(allowance()) : NULL;
}

/* Measures the directory if the allowance is near, and the disk's free space has changed. */
void
disk_share_check(void)
{
	static TimestampTz next_walk;
	static fsblkcnt_t free_before;
	TimestampTz began = GetCurrentTimestamp();
	Allowance	allowed = allowance();
	struct statvfs disk;

	if (began < next_walk || statvfs(".", &disk) != 0)
		return;
	if (disk_share_may_be_exceeded() || allowed.room < 0 || (allowed.is_near && disk.f_bavail != free_before))
	{
		free_before = disk.f_bavail;
		(void) measure();
		next_walk = began + WALK_REST_FACTOR * (GetCurrentTimestamp() - began);
	}
}

/* What this compute may use for its cache and its loose WAL together */
static int64
loose_budget(void)
{
	return Max(allowance().room, 0) / Max(tenant_limits().computes, 1);
}

/* The WAL gets half, unless it needs less. */
static int64
wal_budget(void)
{
	return Max(loose_budget() / 2, WAL_MIN);
}

int64
disk_share_for_cache(void)
{
	int64		wal = Max(Min(wal_budget(), max_wal_size_mb * MB), pg_atomic_read_u64(&usage->loose_wal));

	return Max(loose_budget() - wal, 0);
}

/*
 * Removes the segments that checkpoints have kept for reuse, and returns their
 * size.  Postgres makes a segment that is missing when it needs it.
 *
 * With WALWriteLock held, nobody can begin to write one.  A WAL receiver takes
 * no such lock, but it would have to fill two whole segments
 * between our look and the removal.
 */
static int64
remove_spare_segments(void)
{
	DIR		   *folder = AllocateDir(XLOGDIR);
	struct dirent *entry;
	int64		removed = 0;

	while ((entry = ReadDirExtended(folder, XLOGDIR, LOG)) != NULL)
	{
		char		path[MAXPGPATH];
		XLogSegNo	segment;
		TimeLineID	timeline;
		XLogRecPtr	end;

		if (!IsXLogFileName(entry->d_name))
			continue;
		XLogFromFileName(entry->d_name, &timeline, &segment, wal_segment_size);
		XLogFilePath(path, timeline, segment, wal_segment_size);

		LWLockAcquire(WALWriteLock, LW_SHARED);
		end = RecoveryInProgress() ? Max(GetWalRcvWriteRecPtr(), GetWalRcvFlushRecPtr(NULL, NULL)) :
			GetXLogInsertRecPtr();

		/* An idle session may have the file open from its last use, so it is emptied first. */
		if (end != InvalidXLogRecPtr && segment > end / wal_segment_size + 2 &&
			truncate(path, 0) == 0 && unlink(path) == 0)
			removed += wal_segment_size;
		LWLockRelease(WALWriteLock);
	}
	FreeDir(folder);
	return removed;
}

/* Keeps pg_wal within its budget, whatever "max_wal_size" says. */
void
disk_share_trim_wal(void)
{
	static TimestampTz forced_at;
	TimestampTz now = GetCurrentTimestamp();
	int64		excess = (int64) pg_atomic_read_u64(&usage->loose_wal) - wal_budget();
	int			flags = CHECKPOINT_IMMEDIATE;

	if (excess <= 0 || excess <= remove_spare_segments())
		return;

	/* An idle server skips a checkpoint, and then frees no WAL after "wal_keep_size" was lowered. */
	if (TimestampDifferenceExceeds(forced_at, now, FORCED_CHECKPOINT_INTERVAL_MS))
	{
		flags |= CHECKPOINT_FORCE;
		forced_at = now;
	}
	RequestCheckpoint(flags);
}
