/*
 * subscriptions.h
 *	  Keeping a branch away from its parent's replication slots.
 */
#ifndef FLINT_SUBSCRIPTIONS_H
#define FLINT_SUBSCRIPTIONS_H

#include "lib/stringinfo.h"
#include "nodes/parsenodes.h"

extern void subscriptions_install(void);
extern void subscriptions_disable(List *arguments, StringInfo result);
extern void subscriptions_check_drop(DropSubscriptionStmt *statement);

#endif
