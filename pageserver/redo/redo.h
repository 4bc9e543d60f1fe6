/*
 * redo.h
 *	  Declarations shared by the files of flint_redo.
 */
#ifndef FLINT_REDO_H
#define FLINT_REDO_H

#include "access/xlogreader.h"
#include "storage/buf_internals.h"

/* apply.c */
extern void ApplyInit(void);
extern void ApplyRecord(const BufferTag *tag, Page page, XLogRecord *record,
						XLogRecPtr end);

/* buffers.c */
extern void BuffersInit(void);
extern void BuffersBegin(XLogReaderState *reader, const BufferTag *tag,
						 Page page);
extern bool BlockIsTarget(XLogReaderState *reader, int block_id);
extern void BuffersEnd(void);

/* sandbox.c */
extern void SandboxEnter(void);
extern void SandboxNoteProgress(void);

#endif							/* FLINT_REDO_H */
