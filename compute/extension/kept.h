/*
 * kept.h
 *	  Logging state for later primaries, and reading it back.
 */
#ifndef FLINT_KEPT_H
#define FLINT_KEPT_H

#include "access/xlogdefs.h"
#include "lib/stringinfo.h"

/* In a primary's start bundle, the names of the files with this state have this prefix. */
#define KEPT_FILE "flint_kept_"

typedef enum KeptKind
{
	KEPT_SLOT_SAVED = 'S',
	KEPT_SLOT_DROPPED = 'D',
	KEPT_SETTING = 'C',
	KEPT_STATISTICS = 'T',
	KEPT_STATISTICS_CHANGED = 't',
	KEPT_UNLOGGED_CHUNK = 'U',
	KEPT_CLEAN_STOP = 'E',
} KeptKind;

extern XLogRecPtr kept_log(KeptKind kind, const StringInfoData *body);
extern void kept_append_packed(StringInfo body, const char *data, Size bytes);
extern StringInfo kept_unpack(const StringInfoData *packed);

extern bool kept_append_file(StringInfo body, const char *path);
extern void kept_write_file(const char *path, const StringInfoData *contents);
extern StringInfo kept_read_file(const char *path);

extern StringInfoData kept_take(StringInfo rest, Size bytes);
extern void kept_take_into(StringInfo rest, void *into, Size bytes);
extern void kept_append_piece(StringInfo body, const StringInfoData *piece);
extern bool kept_next_piece(StringInfo rest, StringInfo piece);

/* slots.c */
extern void slots_install(void);
extern void slots_restore(void);
extern void slots_stop_logging(void);

/* statistics.c */
extern void statistics_install(void);
extern void statistics_restore(void);
extern void statistics_log_if_due(void);
extern void statistics_log_at_stop(void);

#endif
