/*
 * orders.h
 *	  Orders that need a transaction.
 */
#ifndef FLINT_ORDERS_H
#define FLINT_ORDERS_H

#define ORDER_ORPHANS "flint_kept_orphans"
#define ORDER_PASSWORD "flint_password"
#define ORDER_SUBSCRIPTIONS "flint_subscriptions"

extern bool orders_are_waiting(void);
extern void orders_carry_out(void);

#endif
