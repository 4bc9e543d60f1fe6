/*
 * subscriptions.c
 *	  Keeping a branch away from its parent's replication slots.
 *
 * A branch has its parent's subscriptions, which name the same slots on their
 * publishers.  Whatever the branch confirmed there, the parent would never get.
 * So the agent orders a branch's first primary to disable them, and no apply
 * worker starts until that has committed.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/heapam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_subscription.h"
#include "commands/dbcommands.h"
#include "miscadmin.h"
#include "replication/logicallauncher.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/wait_event.h"

#include "orders.h"
#include "subscriptions.h"

#define POLL_MS 10

static bool has_parent;

/* Disables every subscription.  The result has a line for each one that was enabled. */
void
subscriptions_disable(List *arguments, StringInfo result)
{
	Relation	catalog = table_open(SubscriptionRelationId, RowExclusiveLock);
	TableScanDesc scan = table_beginscan_catalog(catalog, 0, NULL);
	HeapTuple	row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		HeapTuple	changed = heap_copytuple(row);
		Form_pg_subscription subscription = (Form_pg_subscription) GETSTRUCT(changed);

		if (!subscription->subenabled)
			continue;
		subscription->subenabled = false;
		CatalogTupleUpdate(catalog, &changed->t_self, changed);
		appendStringInfo(result, "subscription \"%s\" in database \"%s\"\n",
						 NameStr(subscription->subname), get_database_name(subscription->subdbid));
	}
	table_endscan(scan);
	table_close(catalog, NoLock);
}

/*
 * The launcher has just read the catalog, and holds no lock.  It will act on
 * what it read, but each worker looks again as it starts.
 */
static void
hold_launcher(XactEvent event, void *argument)
{
	if (event != XACT_EVENT_PRE_COMMIT || !AmBackgroundWorkerProcess() || !IsLogicalLauncher())
		return;
	while (access(ORDER_SUBSCRIPTIONS, F_OK) == 0)
	{
		(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, POLL_MS, PG_WAIT_EXTENSION);
		CHECK_FOR_INTERRUPTS();
	}
}

/* Dropping a subscription drops its slot on the publisher too. */
void
subscriptions_check_drop(DropSubscriptionStmt *statement)
{
	Oid			oid = get_subscription_oid(statement->subname, true);
	Subscription *subscription = has_parent && OidIsValid(oid) ? GetSubscription(oid, true) : NULL;

	if (subscription != NULL && !subscription->enabled && subscription->slotname != NULL)
		ereport(ERROR,
				errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("cannot drop disabled subscription \"%s\" on a branch while it has a slot",
					   subscription->name),
				errdetail("The branch's parent may be using replication slot \"%s\", which would be dropped too.",
						  subscription->slotname),
				errhint("Use ALTER SUBSCRIPTION ... SET (slot_name = NONE) first, which leaves the slot on the publisher."));
}

void
subscriptions_install(void)
{
	DefineCustomBoolVariable("flint.has_parent", "Whether the branch was made from another.",
							 NULL, &has_parent, false, PGC_POSTMASTER, 0, NULL, NULL, NULL);
	RegisterXactCallback(hold_launcher, NULL);
}
