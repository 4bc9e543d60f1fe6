/*
 * commit_order.h
 *	  Making commits visible in the order of their records in the WAL.
 */
#ifndef FLINT_COMMIT_ORDER_H
#define FLINT_COMMIT_ORDER_H

#include "access/xlogdefs.h"

extern void commit_order_request_memory(void);
extern void commit_order_install(void);

extern void commit_order_show(void);
extern bool commit_order_has_shown(XLogRecPtr lsn);

#endif
