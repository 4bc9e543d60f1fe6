/*
 * tenant_limits.c
 *	  The tenant's limits on this host, and keeping within its memory.
 *
 * Nothing here binds a superuser.  The kernel and the agent enforce the limits,
 * and they do so by killing.  The purpose of this file is that one greedy query
 * fails alone, with an error that names the limit, and that a server can start
 * under any limit.
 */
#include "postgres.h"

#include <sys/resource.h>

#include "executor/executor.h"
#include "miscadmin.h"
#include "parser/analyze.h"
#include "storage/fd.h"
#include "utils/guc.h"

#include "shared.h"
#include "tenant_limits.h"

#define LIMITS_FILE "flint_limits"
#define BLOCKS_PER_MB (1024 * 1024 / BLCKSZ)

/* Besides shared buffers, an idle server needs about this much. */
#define SERVER_MB 32
#define PROCESS_MB_MIN 32

/* Shared memory may take this part of the tenant's memory.  The agent's check has the same rule. */
#define SHARED_MB_MAX(memory_mb) ((memory_mb) / 4 * 3)

typedef struct Shared
{
	slock_t		lock;
	TenantLimits limits;
} Shared;

static Shared *shared;

/* The limit for which this process has bounded its own memory, or 0 */
static int64 bounded_for_mb;

static post_parse_analyze_hook_type next_analyze_hook;
static ExecutorStart_hook_type next_executor_start_hook;
static emit_log_hook_type next_log_hook;

/* This can run inside a write to a file, whose descriptor AllocateFile() might close. */
static bool
read_file(TenantLimits *limits)
{
	FILE	   *file = fopen(LIMITS_FILE, "r");
	int			count;

	if (file == NULL)
		return false;
	count = fscanf(file, "%" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64 " %" SCNd64,
				   &limits->memory_mb, &limits->host_memory_mb, &limits->disk_mb,
				   &limits->disk_reserve_mb, &limits->disk_elsewhere_mb, &limits->computes);
	fclose(file);
	return count == 6;
}

void
tenant_limits_reload(void)
{
	TenantLimits limits;

	if (!read_file(&limits))
		return;
	SpinLockAcquire(&shared->lock);
	shared->limits = limits;
	SpinLockRelease(&shared->lock);
}

TenantLimits
tenant_limits(void)
{
	TenantLimits limits;

	SpinLockAcquire(&shared->lock);
	limits = shared->limits;
	SpinLockRelease(&shared->lock);
	return limits;
}

static int64
ceiling_mb(TenantLimits limits)
{
	return limits.memory_mb > 0 ? Min(limits.memory_mb, limits.host_memory_mb) : limits.host_memory_mb;
}

static char *
name_of_ceiling(TenantLimits limits)
{
	if (ceiling_mb(limits) == limits.memory_mb)
		return psprintf("the tenant's memory limit of " INT64_FORMAT " MB", limits.memory_mb);
	return psprintf("the host's " INT64_FORMAT " MB of memory", limits.host_memory_mb);
}

/* Returns why a server cannot have that much shared memory, or NULL if it can. */
char *
tenant_limits_refusal(int64 shared_memory_mb)
{
	TenantLimits limits;

	if (!read_file(&limits) || shared_memory_mb <= SHARED_MB_MAX(ceiling_mb(limits)))
		return NULL;
	return psprintf("The settings need " INT64_FORMAT " MB of shared memory, which is more than three quarters of %s.",
					shared_memory_mb, name_of_ceiling(limits));
}

/*
 * Under a low limit, "shared_buffers" gets a lower default.  A value that no
 * longer fits, because the limit was lowered or the endpoint has moved, is
 * overridden, so that the tenant can still get in.
 */
static void
fit_shared_buffers(TenantLimits limits)
{
	int64		fitting_mb = Max(ceiling_mb(limits) / 4, 1);
	char	   *value = psprintf(INT64_FORMAT "MB", fitting_mb);

	if (NBuffers / BLOCKS_PER_MB > fitting_mb)
		SetConfigOption("shared_buffers", value, PGC_POSTMASTER, PGC_S_DYNAMIC_DEFAULT);
	if (NBuffers / BLOCKS_PER_MB <= SHARED_MB_MAX(ceiling_mb(limits)))
		return;
	ereport(LOG,
			errmsg("starting with \"shared_buffers\" at %s, because %dMB does not fit in %s",
				   value, NBuffers / BLOCKS_PER_MB, name_of_ceiling(limits)));
	SetConfigOption("shared_buffers", value, PGC_POSTMASTER, PGC_S_OVERRIDE);
}

/* The private memory that one process may have.  An eighth of the limit is left for the others. */
static int64
process_mb(int64 limit_mb)
{
	int64		left = limit_mb - limit_mb / 8 - NBuffers / BLOCKS_PER_MB - SERVER_MB;

	return Max(left, Max(limit_mb / 8, PROCESS_MB_MIN));
}

/* Makes malloc() fail before this process alone could take the tenant to its limit. */
static void
bound_own_memory(void)
{
	/* This runs for every statement, and an aligned word needs no lock. */
	int64		limit_mb = *(volatile int64 *) &shared->limits.memory_mb;
	struct rlimit bound;

	if (likely(limit_mb == bounded_for_mb) || getrlimit(RLIMIT_DATA, &bound) != 0)
		return;
	bound.rlim_cur = limit_mb > 0 ? Min((rlim_t) process_mb(limit_mb) << 20, bound.rlim_max) : bound.rlim_max;
	(void) setrlimit(RLIMIT_DATA, &bound);
	bounded_for_mb = limit_mb;
}

static void
after_analysis(ParseState *state, Query *query, JumbleState *jumble)
{
	bound_own_memory();
	if (next_analyze_hook)
		next_analyze_hook(state, query, jumble);
}

/* Prepared statements and parallel workers do not come through the parser. */
static void
start_executor(QueryDesc *query, int flags)
{
	bound_own_memory();
	(next_executor_start_hook ? next_executor_start_hook : standard_ExecutorStart) (query, flags);
}

/* This is the only hook that sees every error before the client does. */
static void
name_the_limit(ErrorData *error)
{
	if (bounded_for_mb > 0 && error->sqlerrcode == ERRCODE_OUT_OF_MEMORY && error->hint == NULL &&
		error->message_id != NULL && strcmp(error->message_id, "out of memory") == 0)
		errhint("The tenant's memory limit is " INT64_FORMAT " MB, of which one session may use " INT64_FORMAT " MB.  A lower \"work_mem\" may help.",
				bounded_for_mb, process_mb(bounded_for_mb));
	if (next_log_hook)
		next_log_hook(error);
}

void
tenant_limits_install(void)
{
	TenantLimits limits;

	/* A trial start has no such file, so it reports what the settings ask for. */
	if (read_file(&limits))
		fit_shared_buffers(limits);

	shared_request("flint limits", sizeof(Shared), &shared);
	next_analyze_hook = post_parse_analyze_hook;
	post_parse_analyze_hook = after_analysis;
	next_executor_start_hook = ExecutorStart_hook;
	ExecutorStart_hook = start_executor;
	next_log_hook = emit_log_hook;
	emit_log_hook = name_the_limit;
}
