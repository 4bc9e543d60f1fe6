/*
 * tls.h
 *	  TLS on the connections to storage.
 */
#ifndef FLINT_TLS_H
#define FLINT_TLS_H

typedef struct ssl_st Tls;

extern void tls_start(void);
extern bool tls_is_on(void);
extern void tls_follow_authorities(void);

/* These fail as system calls do.  After EPROTO, tls_error() has the reason. */
extern Tls *tls_open(int socket);
extern int	tls_handshake(Tls *tls);
extern ssize_t tls_send(Tls *tls, const void *from, Size bytes);
extern ssize_t tls_receive(Tls *tls, void *into, Size bytes);
extern const char *tls_error(void);

extern bool tls_has_input(Tls *tls);
extern void tls_close(Tls *tls);

#endif
