/*
 * feedback.c
 *	  Holding vacuum back for the standbys, as a walsender's feedback does.
 *
 * The safekeepers tell the pusher the oldest xids that any standby needs, and
 * the pusher makes those its own xmin.
 */
#include "postgres.h"

#include "storage/proc.h"
#include "utils/backend_status.h"
#include "utils/timestamp.h"

#include "feedback.h"
#include "shared.h"

/* A restarted safekeeper knows of no standby until that reconnects, so an old xmin lingers. */
#define GRACE_MS 10000

typedef struct Feedback
{
	pg_atomic_uint64 xmin;		/* a FullTransactionId, or 0 */
	SharedText	standby;
} Feedback;

static Feedback *feedback;

/* The standbys' xmin from before the pusher last connected, and when we stop honouring it */
static FullTransactionId kept_xmin;
static TimestampTz kept_until;

void
feedback_install(void)
{
	shared_request("flint feedback", sizeof(Feedback), &feedback);
}

/* Returns the standby that holds vacuum back most, or NULL, and sets *age to its xmin's age. */
char *
feedback_oldest_standby(uint64 *age)
{
	uint64		xmin = pg_atomic_read_u64(&feedback->xmin);

	*age = ReadNextFullTransactionId().value - xmin;
	return xmin != 0 ? shared_text_get(&feedback->standby) : NULL;
}

/* Joins the ProcArray, where vacuum sees our xmin, and pg_stat_activity, where users do. */
void
feedback_join(void)
{
	MyProc->statusFlags |= PROC_AFFECTS_ALL_HORIZONS;
	InitProcessPhase2();
	pgstat_beinit();
	pgstat_bestart_initial();
	pgstat_report_activity(STATE_IDLE, "keeping backend_xmin for the standby in application_name");
}

void
feedback_note_connection(void)
{
	kept_xmin = FullTransactionIdFromU64(pg_atomic_read_u64(&feedback->xmin));
	kept_until = TimestampTzPlusMilliseconds(GetCurrentTimestamp(), GRACE_MS);
}

/* An empty name leaves the previous one in place, since that standby's xmin may still apply. */
void
feedback_note_standby(const char *name)
{
	char	   *shown;

	if (name[0] == '\0')
		return;
	shared_text_set(&feedback->standby, name);
	shown = shared_text_get(&feedback->standby);
	pgstat_report_appname(shown);
	pfree(shown);
}

static FullTransactionId
xmin_in_grace(void)
{
	if (FullTransactionIdIsValid(kept_xmin) && GetCurrentTimestamp() > kept_until)
		kept_xmin = InvalidFullTransactionId;
	return kept_xmin;
}

void
feedback_apply(FullTransactionId xmin, FullTransactionId catalog_xmin)
{
	FullTransactionId next = ReadNextFullTransactionId();
	FullTransactionId needed[] = {xmin, catalog_xmin, xmin_in_grace()};
	FullTransactionId oldest = InvalidFullTransactionId;

	for (int i = 0; i < lengthof(needed); i++)
	{
		if (TransactionIdIsNormal(XidFromFullTransactionId(needed[i])) &&
			FullTransactionIdPrecedesOrEquals(needed[i], FullTransactionIdIsValid(oldest) ? oldest : next) &&
			next.value - needed[i].value < MaxTransactionId / 2)
			oldest = needed[i];
	}
	MyProc->xmin = XidFromFullTransactionId(oldest);
	pg_atomic_write_u64(&feedback->xmin, oldest.value);
}
