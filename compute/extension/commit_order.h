/*
 * commit_order.h
 *	  Making commits visible in the order of their records in the WAL.
 */
#ifndef FLINT_COMMIT_ORDER_H
#define FLINT_COMMIT_ORDER_H

extern void commit_order_request_memory(void);
extern void commit_order_install(void);

extern void commit_order_show(void);

#endif
