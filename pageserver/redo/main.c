/*
 * main.c
 *	  The main loop of "postgres --library=flint_redo VERSION".
 *
 * It reads a request from stdin and writes the pages of its jobs to stdout.
 * Any failure ends the process, with the reason on stderr and no page sent.
 * pageserver/src/redo/wire.rs writes the requests.
 */
#include "postgres.h"

#include <unistd.h>

#include "fmgr.h"
#include "redo.h"

PG_MODULE_MAGIC;

#define PROTOCOL_VERSION	"1"
#define REQUEST_JOBS_MAX	256
#define REQUEST_BYTES_MAX	(64 << 20)
/* A larger request gets a buffer of its own. */
#define BUFFER_BYTES		(4 << 20)

/* Integers are in the machine's byte order, and every part is padded to 8. */
typedef struct RequestHeader
{
	uint32		size;			/* with this header */
	uint32		njobs;
} RequestHeader;

/* A job's header is followed by the base image, if there is one, and then by the records. */
typedef struct JobHeader
{
	RelFileLocator rel;
	uint32		fork;
	BlockNumber block;
	uint32		has_base;
	uint32		nrecords;
	uint32		unused;
} JobHeader;

typedef struct RecordHeader
{
	XLogRecPtr	end;
	uint32		size;
	uint32		unused;
} RecordHeader;

/* The part of the request that is still to be done. */
static char *unread;
static size_t unread_size;

/* The job and the record in progress, which error messages name. */
static const JobHeader *current_job;
static const RecordHeader *current_record;

pg_noreturn PGDLLEXPORT void _PG_main(int argc, char *argv[]);

/*
 * Redo routines are not written to go on after an error, and a warning means
 * that the page might be wrong.  Leave before the usual reporting and cleanup,
 * which want files.
 */
static void
report_and_exit(ErrorData *edata)
{
	edata->output_to_server = false;
	if (edata->elevel < WARNING)
		return;

	if (current_record != NULL)
		fprintf(stderr, "rel %u/%u/%u fork %s blk %u, record ending at %X/%X: ",
				current_job->rel.spcOid, current_job->rel.dbOid,
				current_job->rel.relNumber, forkNames[current_job->fork],
				current_job->block, LSN_FORMAT_ARGS(current_record->end));
	fprintf(stderr, "%s\n", edata->message ? edata->message : "unknown error");
	_exit(1);
}

static size_t
read_some(char *buffer, size_t size)
{
	ssize_t		got;

	do
		got = read(STDIN_FILENO, buffer, size);
	while (got < 0 && errno == EINTR);

	/* The page server has gone, or no longer wants this process. */
	if (got <= 0)
		_exit(0);
	return got;
}

/*
 * Reads a request into "buffer" or, if it is too large, into new memory.  No
 * request is sent before the last is answered, so a read cannot take too much.
 */
static RequestHeader *
read_request(char *buffer)
{
	size_t		got = 0;
	size_t		size;

	while (got < sizeof(RequestHeader))
		got += read_some(buffer + got, BUFFER_BYTES - got);

	size = ((RequestHeader *) buffer)->size;
	if (size < got || size > REQUEST_BYTES_MAX ||
		((RequestHeader *) buffer)->njobs > REQUEST_JOBS_MAX)
		elog(ERROR, "request has an invalid header");
	if (size > BUFFER_BYTES)
		buffer = memcpy(palloc_extended(size, MCXT_ALLOC_HUGE), buffer, got);
	while (got < size)
		got += read_some(buffer + got, size - got);
	return (RequestHeader *) buffer;
}

static void
write_all(const char *buffer, size_t size)
{
	while (size > 0)
	{
		ssize_t		sent = write(STDOUT_FILENO, buffer, size);

		if (sent < 0 && errno == EINTR)
			continue;
		if (sent <= 0)
			_exit(0);
		buffer += sent;
		size -= sent;
	}
}

static void *
take(size_t size)
{
	void	   *taken = unread;

	size = TYPEALIGN(8, size);
	if (size > unread_size)
		elog(ERROR, "request is cut short");
	unread += size;
	unread_size -= size;
	return taken;
}

static void
run_job(Page page)
{
	BufferTag	tag;

	current_job = take(sizeof(JobHeader));
	if (current_job->fork > MAX_FORKNUM)
		elog(ERROR, "request names fork %u", current_job->fork);
	InitBufferTag(&tag, &current_job->rel, current_job->fork,
				  current_job->block);

	if (current_job->has_base)
		memcpy(page, take(BLCKSZ), BLCKSZ);
	else
		memset(page, 0, BLCKSZ);

	for (uint32 i = 0; i < current_job->nrecords; i++)
	{
		XLogRecord *record;

		current_record = take(sizeof(RecordHeader));
		record = take(current_record->size);
		if (current_record->size < SizeOfXLogRecord ||
			current_record->size != record->xl_tot_len)
			elog(ERROR, "record has a wrong length");
		ApplyRecord(&tag, page, record, current_record->end);
		SandboxNoteProgress();
	}
	current_record = NULL;
}

void
_PG_main(int argc, char *argv[])
{
	char	   *buffer = palloc(BUFFER_BYTES);
	char	   *pages = palloc_aligned(REQUEST_JOBS_MAX * BLCKSZ,
									   PG_IO_ALIGN_SIZE, 0);

	emit_log_hook = report_and_exit;
	if (argc != 3 || strcmp(argv[2], PROTOCOL_VERSION) != 0)
		elog(ERROR, "flint_redo speaks protocol version %s, not %s",
			 PROTOCOL_VERSION, argc > 2 ? argv[2] : "none");

	BuffersInit();
	ApplyInit();
	SandboxEnter();

	for (;;)
	{
		RequestHeader *request = read_request(buffer);

		unread = (char *) (request + 1);
		unread_size = request->size - sizeof(RequestHeader);
		for (uint32 i = 0; i < request->njobs; i++)
			run_job(pages + i * BLCKSZ);
		if (unread_size != 0)
			elog(ERROR, "request has bytes after its last job");

		write_all(pages, request->njobs * BLCKSZ);
		if ((char *) request != buffer)
			pfree(request);
	}
}
