/*
 * page_servers.h
 *	  Which page server a process reads from.
 */
#ifndef FLINT_PAGE_SERVERS_H
#define FLINT_PAGE_SERVERS_H

extern void page_servers_install(void);
extern void page_servers_start(void);

/* These do not allocate.  A server is named by its position in the node map, or by its address. */
extern int	page_servers_choose(uint32 tried);
extern bool page_servers_should_leave(const char *address);
extern void page_servers_note_failure(const char *address);
extern void page_servers_note_lag(const char *address);
extern void page_servers_note_recovery(const char *address);

extern void page_servers_probe_if_due(void);

#endif
