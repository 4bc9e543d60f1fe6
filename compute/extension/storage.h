/*
 * storage.h
 *	  The storage manager for relations that are not temporary.
 */
#ifndef FLINT_STORAGE_H
#define FLINT_STORAGE_H

extern void storage_install(void);

#endif
