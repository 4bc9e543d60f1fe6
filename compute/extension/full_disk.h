/*
 * full_disk.h
 *	  Refusing writes while a disk is full.
 */
#ifndef FLINT_FULL_DISK_H
#define FLINT_FULL_DISK_H

/* The storage node whose disk is full, laid out as in the push protocol */
typedef struct FullDisk
{
	uint32		role;			/* 0 for none, 1 safekeeper, 2 page server, 3 storage limit */
	uint32		id;
} FullDisk;

extern int	flint_disk_reserve_mb;

extern void full_disk_install(void);
extern void full_disk_note_storage(FullDisk full);
extern void full_disk_note_storage_user(const char *user);
extern void full_disk_check_own(void);
extern bool full_disk_is_own(void);
extern bool full_disk_exists(void);
extern char *full_disk_describe(void);
extern void full_disk_refuse(void);
extern void full_disk_refuse_commit(void);
extern void full_disk_exempt_process(void);

#endif
