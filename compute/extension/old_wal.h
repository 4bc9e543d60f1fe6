/*
 * old_wal.h
 *	  WAL that a compute lacks, for logical decoding.
 */
#ifndef FLINT_OLD_WAL_H
#define FLINT_OLD_WAL_H

extern void old_wal_install(void);

#endif
