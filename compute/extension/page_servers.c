/*
 * page_servers.c
 *	  Which page server a process reads from.
 *
 * Processes are dealt out to the servers in turn, and each has one connection.
 * That spreads a compute's reads and leaves a scan's requests in one pipeline.
 *
 * A server that fails one process, or keeps it waiting, is avoided by all from
 * their next request on.  No session is used to find out when it is well
 * again.  The janitor starts a worker for that, which asks it for something as
 * of the newest WAL, so a server that still lags stays out of use.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "utils/timestamp.h"

#include "node_map.h"
#include "page_client.h"
#include "page_servers.h"
#include "shared.h"

/* A connection to a sound server is kept for this long after the process has been dealt another. */
#define STAY_MS 3000

/* A server rests before each probe.  The time doubles if it fails again soon after a recovery. */
#define REST_MS_MIN 1000
#define REST_MS_MAX 60000

typedef struct Failure
{
	uint32		server;			/* the hash of its address */
	bool		is_avoided;
	int			rest_ms;
	TimestampTz changed_at;		/* of is_avoided */
} Failure;

typedef struct Shared
{
	pg_atomic_uint32 next_ticket;

	/* Changes need the lock.  A reader without it can at worst choose a server badly. */
	slock_t		lock;
	Failure		failures[NODES_MAX];
} Shared;

PGDLLEXPORT void flint_probe_main(Datum argument);

static Shared *shared;

static uint32
hash_address(const char *address)
{
	return hash_bytes((const unsigned char *) address, strlen(address));
}

/* Returns the server's entry, or else the one that is best reused. */
static Failure *
find(uint32 server)
{
	Failure    *oldest = shared->failures;

	for (Failure *entry = shared->failures; entry < shared->failures + NODES_MAX; entry++)
	{
		if (entry->server == server)
			return entry;
		if (entry->changed_at < oldest->changed_at)
			oldest = entry;
		if (entry->changed_at == 0)
			break;
	}
	return oldest;
}

/* Returns the server's entry if it is avoided, or else NULL. */
static Failure *
avoided(const char *address)
{
	uint32		server = hash_address(address);
	Failure    *entry = find(server);

	return entry->server == server && entry->is_avoided ? entry : NULL;
}

/* Picks this process's server among those whose bits are not in "tried".  Returns -1 if none is left. */
int
page_servers_choose(uint32 tried)
{
	static uint32 ticket;
	int			sound[NODES_MAX];
	int			sound_count = 0;
	int			other = -1;

	while (ticket == 0)
		ticket = pg_atomic_add_fetch_u32(&shared->next_ticket, 1);
	for (int i = node_map_count(PORT_PAGES) - 1; i >= 0; i--)
	{
		if (tried & (1U << i))
			continue;
		if (avoided(node_map_address(PORT_PAGES, i)))
			other = i;
		else
			sound[sound_count++] = i;
	}
	return sound_count > 0 ? sound[ticket % sound_count] : other;
}

/* Should a process that is connected to this server, which is in the map, go to another? */
bool
page_servers_should_leave(const char *address)
{
	static TimestampTz displaced_at;
	const char *own = node_map_count(PORT_PAGES) > 1 ?
		node_map_address(PORT_PAGES, page_servers_choose(0)) : address;

	if (strcmp(own, address) == 0 || avoided(own))
	{
		displaced_at = 0;
		return false;
	}
	if (displaced_at == 0)
		displaced_at = GetCurrentTimestamp();
	if (!avoided(address) && !TimestampDifferenceExceeds(displaced_at, GetCurrentTimestamp(), STAY_MS))
		return false;
	displaced_at = 0;
	return true;
}

void
page_servers_note_failure(const char *address)
{
	uint32		server = hash_address(address);
	TimestampTz now = GetCurrentTimestamp();
	Failure    *entry;

	if (node_map_find(PORT_PAGES, address) < 0)
		return;
	SpinLockAcquire(&shared->lock);
	entry = find(server);
	if (entry->server != server || !entry->is_avoided)
	{
		bool		is_relapse = entry->server == server && now - entry->changed_at < REST_MS_MAX * 1000L;

		*entry = (Failure) {server, true, is_relapse ? Min(2 * entry->rest_ms, REST_MS_MAX) : REST_MS_MIN, now};
	}
	SpinLockRelease(&shared->lock);
}

/* A server that lags still answers, so it stays in use if no other is sound. */
void
page_servers_note_lag(const char *address)
{
	int			own = node_map_find(PORT_PAGES, address);
	int			other = own < 0 ? -1 : page_servers_choose(1U << own);

	if (other >= 0 && !avoided(node_map_address(PORT_PAGES, other)))
		page_servers_note_failure(address);
}

void
page_servers_note_recovery(const char *address)
{
	TimestampTz now = GetCurrentTimestamp();
	Failure    *entry;

	SpinLockAcquire(&shared->lock);
	if ((entry = avoided(address)) != NULL)
	{
		entry->is_avoided = false;
		entry->changed_at = now;
	}
	SpinLockRelease(&shared->lock);
}

/* Copies the address at this position in the map, and says whether that server has rested enough. */
static bool
is_due(int position, char *address, int rest_ms_min)
{
	Failure    *entry;

	strlcpy(address, node_map_address(PORT_PAGES, position), NODE_ADDRESS_BYTES);
	return (entry = avoided(address)) != NULL &&
		TimestampDifferenceExceeds(entry->changed_at, GetCurrentTimestamp(), Max(entry->rest_ms, rest_ms_min));
}

void
flint_probe_main(Datum argument)
{
	char		address[NODE_ADDRESS_BYTES];

	BackgroundWorkerUnblockSignals();
	for (int i = 0; i < node_map_count(PORT_PAGES); i++)
		if (is_due(i, address, 0) && page_client_probe(i))
		{
			ereport(LOG, errmsg("reading from page server %s again", address));
			page_servers_note_recovery(address);
		}
}

/* The janitor cannot probe by itself, because looking up a name can take longer than it may be silent. */
void
page_servers_probe_if_due(void)
{
	static BackgroundWorkerHandle *worker;
	static TimestampTz probed_at;
	char		address[NODE_ADDRESS_BYTES];
	pid_t		pid;
	BackgroundWorker order = {
		.bgw_name = "flint page server probe",
		.bgw_library_name = "flint",
		.bgw_function_name = "flint_probe_main",
		.bgw_flags = BGWORKER_SHMEM_ACCESS,
		.bgw_start_time = BgWorkerStart_ConsistentState,
		.bgw_restart_time = BGW_NEVER_RESTART,
	};

	if (worker != NULL)
	{
		if (GetBackgroundWorkerPid(worker, &pid) != BGWH_STOPPED)
			return;
		pfree(worker);
		worker = NULL;
		probed_at = GetCurrentTimestamp();
	}
	if (node_map_count(PORT_PAGES) == 1 || !TimestampDifferenceExceeds(probed_at, GetCurrentTimestamp(), REST_MS_MIN))
		return;

	/* If no worker slot is free, the sessions must find out, but seldom. */
	for (int i = 0; worker == NULL && i < node_map_count(PORT_PAGES); i++)
		if (is_due(i, address, 0) && !RegisterDynamicBackgroundWorker(&order, &worker) &&
			is_due(i, address, REST_MS_MAX))
			page_servers_note_recovery(address);
}

void
page_servers_install(void)
{
	shared_request("flint page servers", sizeof(Shared), &shared);
}

void
page_servers_start(void)
{
	/* Computes that have a single session then spread over the servers too. */
	pg_atomic_init_u32(&shared->next_ticket, pg_prng_uint32(&pg_global_prng_state) / 2);
}
