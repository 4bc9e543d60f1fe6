/*
 * lsn_wait.h
 *	  Waiting until an LSN is visible, with or without CREATE EXTENSION.
 */
#ifndef FLINT_LSN_WAIT_H
#define FLINT_LSN_WAIT_H

#include "access/xlogdefs.h"

extern void lsn_wait_install(void);
extern bool lsn_wait(XLogRecPtr lsn, Datum timeout);

#endif
