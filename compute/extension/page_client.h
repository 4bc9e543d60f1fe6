/*
 * page_client.h
 *	  A process's connection to the page server.
 */
#ifndef FLINT_PAGE_CLIENT_H
#define FLINT_PAGE_CLIENT_H

#include "lib/stringinfo.h"

#include "versions.h"

#define REQUEST_BLOCKS_MAX 128
#define RUNS_IN_FLIGHT_MAX 32
#define RUN_BLOCKS 64

typedef enum SlruKind
{
	SLRU_XACT,
	SLRU_MULTIXACT_OFFSETS,
	SLRU_MULTIXACT_MEMBERS,
	SLRU_COMMIT_TS,
	SLRU_CSN,
} SlruKind;

typedef struct Usage
{
	uint64		blocks;
	uint64		relations;
} Usage;

/* Blocks of one fork that are requested together for read-ahead */
typedef struct PageRun
{
	enum
	{
		RUN_EMPTY,				/* also after any failure */
		RUN_GATHERING,			/* not yet requested */
		RUN_IN_FLIGHT,
		RUN_READY,
	}			state;
	BufferTag	first;
	int			count;
	BlockNumber blocks[RUN_BLOCKS]; /* ascending */
	XLogRecPtr	lsn;			/* when ready: the pages are as of this LSN */
	char	   *pages;
} PageRun;

extern void page_client_start(void);
extern void page_client_allow_cancel(void);

/* These wait for as long as storage is away, but can be cancelled. */
extern void page_client_read(const BufferTag *first, int count, Version version, void **pages);
extern void page_client_sizes(RelFileLocator locator, Version version, BlockNumber *sizes);
extern bool page_client_slru(SlruKind kind, int64 number, Version version, char *page);
extern void page_client_unlogged_chunk(RelFileLocator locator, ForkNumber fork, uint32 number,
									   StringInfo chunk);
extern Usage page_client_usage(Oid database, Oid tablespace);

/* These make a single attempt, and leave the run empty if it fails. */
extern void page_client_send_run(PageRun *run, Version version);
extern void page_client_await_run(PageRun *run);

extern bool page_client_probe(int server);

/* read_ahead.c */
extern void read_ahead_hint(const BufferTag *first, int count);
extern void read_ahead_note_read(const BufferTag *first, int count, BlockNumber fork_size);
extern void read_stored_pages(const BufferTag *first, int count, void **pages);

#endif
