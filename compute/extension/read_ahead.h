/*
 * read_ahead.h
 *	  Reads from the page server, with requests sent ahead of need.
 */
#ifndef FLINT_READ_AHEAD_H
#define FLINT_READ_AHEAD_H

#include "storage/buf_internals.h"

extern void read_ahead_hint(const BufferTag *first, int count);
extern void read_ahead_note_read(const BufferTag *first, int count, BlockNumber fork_size);
extern void read_stored_pages(const BufferTag *first, int count, void **pages);

#endif
