/*
 * orders.h
 *	  Orders that need a transaction.
 */
#ifndef FLINT_ORDERS_H
#define FLINT_ORDERS_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

#define ORDER_CREATE "flint_create"
#define ORDER_ORPHANS "flint_kept_orphans"
#define ORDER_PASSWORD "flint_password"
#define ORDER_SUBSCRIPTIONS "flint_subscriptions"

/* The role in every URL that Flint prints */
#define URL_ROLE "postgres"

extern bool orders_are_waiting(void);
extern void orders_carry_out(void);

/* The orders of creation.c, orphans.c and password.c */
extern void creation_run(List *arguments, StringInfo result);
extern void orphans_drop(List *arguments, StringInfo result);
extern void password_set(List *arguments, StringInfo result);

#endif
