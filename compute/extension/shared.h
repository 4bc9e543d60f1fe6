/*
 * shared.h
 *	  What the processes of a compute share: memory and folders.
 */
#ifndef FLINT_SHARED_H
#define FLINT_SHARED_H

/*
 * Asks for shared memory, all zeros, whose address shared_attach() will store
 * in *pointer.  Pages that are never touched cost nothing.
 */
extern void shared_request(const char *name, Size size, void *pointer);
extern void shared_attach(void);
extern void shared_make_directory(const char *path);
extern void shared_check_writeback(int fd, off_t offset, const char *path);

#endif
