/*
 * disk_share.h
 *	  Keeping a tenant within what it may take of this host's disk.
 */
#ifndef FLINT_DISK_SHARE_H
#define FLINT_DISK_SHARE_H

extern void disk_share_install(void);
extern void disk_share_note_growth(uint64 bytes);
extern void disk_share_refuse_growth(uint64 bytes);
extern bool disk_share_may_be_exceeded(void);
extern void disk_share_refuse_write(void);
extern char *disk_share_describe(void);

/* Only for the janitor, and for the postmaster before it starts the janitor */
extern void disk_share_check(void);
extern int64 disk_share_for_cache(void);
extern void disk_share_trim_wal(void);

#endif
