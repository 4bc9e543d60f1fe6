/*
 * versions.h
 *	  Which version of a page or a size to ask the page server for.
 */
#ifndef FLINT_VERSIONS_H
#define FLINT_VERSIONS_H

#include "access/xlogdefs.h"
#include "storage/buf_internals.h"

/* The state at any LSN from unchanged_since to lsn will do. */
typedef struct Version
{
	XLogRecPtr	lsn;
	XLogRecPtr	unchanged_since;
} Version;

extern void versions_install(void);
extern void versions_start(void);

extern XLogRecPtr versions_replayed_lsn(void);
extern Version version_of_pages(const BufferTag *first, int *count);
extern Version version_of_sizes(RelFileLocator locator);
extern Version version_since_start(void);
extern Version version_of_everything(void);

extern void versions_page_changed(const BufferTag *tag, XLogRecPtr lsn);
extern void versions_relation_changed(RelFileLocator locator);
extern void versions_everything_changed(void);

extern void versions_begin_record(XLogRecPtr end);
extern void versions_record_reached(const BufferTag *tag, XLogRecPtr end);

#endif
