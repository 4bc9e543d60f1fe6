/*
 * slru.h
 *	  Commit log, CSN log, multixact and commit timestamp pages on demand.
 */
#ifndef FLINT_SLRU_H
#define FLINT_SLRU_H

extern void slru_install(void);

#endif
