/*
 * kept.c
 *	  Logging state for later primaries, and reading it back.
 *
 * What stock Postgres keeps only in its data directory goes into WAL as
 * logical messages, so it is as durable as a commit and in order with it.  The
 * page server stores them, and puts them in the next primary's start bundle.
 *
 * Our messages belong to no database.  pg_logical_emit_message() always names
 * the session's, so SQL cannot forge one, and no slot decodes one.
 */
#include "postgres.h"

#include <zstd.h>

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "replication/message.h"
#include "storage/fd.h"
#include "utils/memutils.h"

#include "kept.h"
#include "shared.h"

#define PREFIX "flint"
#define VERSION 1
#define ZSTD_LEVEL 1

/* Logs one message, and returns the end of its record.  The WAL writer will flush it. */
XLogRecPtr
kept_log(KeptKind kind, const StringInfoData *body)
{
	const char	head[] = {VERSION, kind};
	xl_logical_message message;
	XLogRecPtr	end;

	memset(&message, 0, sizeof(message));
	message.prefix_size = sizeof(PREFIX);
	message.message_size = sizeof(head) + body->len;

	XLogBeginInsert();
	XLogRegisterData(&message, SizeOfLogicalMessage);
	XLogRegisterData(PREFIX, sizeof(PREFIX));
	XLogRegisterData(head, sizeof(head));
	XLogRegisterData(body->data, body->len);

	/*
	 * An "important" record would cause a running-xacts record, which would
	 * move a slot, which would be logged, and so on for ever.
	 */
	XLogSetRecordFlags(XLOG_MARK_UNIMPORTANT);
	end = XLogInsert(RM_LOGICALMSG_ID, XLOG_LOGICAL_MESSAGE);
	XLogSetAsyncXactLSN(end);
	return end;
}

static Size
check_zstd(Size result)
{
	if (ZSTD_isError(result))
		ereport(ERROR,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("Zstandard failed on a primary's state: %s", ZSTD_getErrorName(result)));
	return result;
}

void
kept_append_packed(StringInfo body, const char *data, Size bytes)
{
	Size		room = ZSTD_compressBound(bytes);

	enlargeStringInfo(body, room);
	body->len += check_zstd(ZSTD_compress(body->data + body->len, room, data, bytes, ZSTD_LEVEL));
}

StringInfo
kept_unpack(const StringInfoData *packed)
{
	Size		bytes = check_zstd(ZSTD_getFrameContentSize(packed->data, packed->len));
	StringInfo	plain = makeStringInfo();

	enlargeStringInfo(plain, Min(bytes, MaxAllocSize));
	plain->len = check_zstd(ZSTD_decompress(plain->data, bytes, packed->data, packed->len));
	return plain;
}

/* Appends a file's contents to "body".  Returns false if there is no such file. */
bool
kept_append_file(StringInfo body, const char *path)
{
	FILE	   *file = AllocateFile(path, PG_BINARY_R);
	char		buffer[BLCKSZ];
	Size		bytes;

	if (file == NULL && errno == ENOENT)
		return false;
	while (file != NULL && (bytes = fread(buffer, 1, sizeof(buffer), file)) > 0)
		appendBinaryStringInfo(body, buffer, bytes);
	if (file == NULL || ferror(file))
		shared_fail_on_file(ERROR, "read", path);
	FreeFile(file);
	return true;
}

void
kept_write_file(const char *path, const StringInfoData *contents)
{
	FILE	   *file = AllocateFile(path, PG_BINARY_W);

	if (file == NULL || fwrite(contents->data, 1, contents->len, file) != contents->len ||
		FreeFile(file) != 0)
		shared_fail_on_file(ERROR, "write", path);
}

/* Returns a file's contents.  A missing file, such as one that the bundle leaves out, is empty. */
StringInfo
kept_read_file(const char *path)
{
	StringInfo	contents = makeStringInfo();

	(void) kept_append_file(contents, path);
	return contents;
}

/* Moves the cursor over some bytes, and returns them without a copy. */
StringInfoData
kept_take(StringInfo rest, Size bytes)
{
	StringInfoData taken;

	if (bytes > rest->len - rest->cursor)
		ereport(ERROR,
				errcode(ERRCODE_DATA_CORRUPTED),
				errmsg("the state that an earlier primary has kept is cut short"));
	initReadOnlyStringInfo(&taken, rest->data + rest->cursor, bytes);
	rest->cursor += bytes;
	return taken;
}

void
kept_take_into(StringInfo rest, void *into, Size bytes)
{
	memcpy(into, kept_take(rest, bytes).data, bytes);
}

/* A piece is a length and that many bytes. */
void
kept_append_piece(StringInfo body, const StringInfoData *piece)
{
	uint32		bytes = piece->len;

	appendBinaryStringInfo(body, &bytes, sizeof(bytes));
	appendBinaryStringInfo(body, piece->data, bytes);
}

/* Takes the next piece from "rest", or returns false if there is none. */
bool
kept_next_piece(StringInfo rest, StringInfo piece)
{
	uint32		bytes;

	if (rest->cursor == rest->len)
		return false;
	kept_take_into(rest, &bytes, sizeof(bytes));
	*piece = kept_take(rest, bytes);
	return true;
}
