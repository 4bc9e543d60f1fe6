/*
 * slru.c
 *	  Commit log, CSN log, multixact and commit timestamp pages on demand.
 *
 * A compute makes every change to these SLRUs itself, as a primary or in
 * replay, and writes the changed pages to the usual files.  So a page that it
 * has never written is what it was at the start LSN, and comes from the page
 * server.  One bit for each page tells the two apart.
 */
#include "postgres.h"

#include "access/slru.h"
#include "port/atomics.h"

#include "flint.h"
#include "page_client.h"
#include "shared.h"

/* The largest is pg_commit_ts, with 819 xids to a page. */
#define PAGES_MAX (6 * 1024 * 1024)

static const char *const directories[] = {
	[SLRU_XACT] = "pg_xact",
	[SLRU_MULTIXACT_OFFSETS] = "pg_multixact/offsets",
	[SLRU_MULTIXACT_MEMBERS] = "pg_multixact/members",
	[SLRU_COMMIT_TS] = "pg_commit_ts",
	[SLRU_CSN] = "pg_csn",
};

static pg_atomic_uint32 (*written)[PAGES_MAX / 32];

/* Returns false for an SLRU that starts empty, such as pg_subtrans. */
static bool
stored_kind(SlruCtl slru, int64 number, SlruKind *kind)
{
	for (*kind = 0; *kind < lengthof(directories); (*kind)++)
		if (strcmp(slru->Dir, directories[*kind]) == 0)
			return number >= 0 && number < PAGES_MAX;
	return false;
}

static bool
fetch_page(SlruCtl slru, int64 number, char *page)
{
	SlruKind	kind;

	return stored_kind(slru, number, &kind) &&
		(pg_atomic_read_u32(&written[kind][number / 32]) & 1U << number % 32) == 0 &&
		page_client_slru(kind, number, version_since_start(), page);
}

static void
note_written(SlruCtl slru, int64 number)
{
	SlruKind	kind;

	if (stored_kind(slru, number, &kind))
		pg_atomic_fetch_or_u32(&written[kind][number / 32], 1U << number % 32);
}

void
slru_install(void)
{
	shared_request("flint slru", lengthof(directories) * sizeof(*written), &written);
	slru_fetch_hook = fetch_page;
	slru_written_hook = note_written;
}
