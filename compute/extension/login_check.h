/*
 * login_check.h
 *	  Finding out whether a new client could log in.
 */
#ifndef FLINT_LOGIN_CHECK_H
#define FLINT_LOGIN_CHECK_H

extern void login_check_install(void);
extern void login_check_continue(void);
extern bool login_check_is_done(void);
extern bool login_check_hangs(void);
extern char *login_check_error(void);

extern PGDLLEXPORT void flint_login_check_main(Datum argument);

#endif
