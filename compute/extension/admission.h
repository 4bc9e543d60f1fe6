/*
 * admission.h
 *	  Which fetched pages go into the local cache.
 */
#ifndef FLINT_ADMISSION_H
#define FLINT_ADMISSION_H

#include "storage/buf_internals.h"

extern void admission_install(void);
extern bool admission_note_fetch(const BufferTag *first, int count, BlockNumber fork_size);

#endif
