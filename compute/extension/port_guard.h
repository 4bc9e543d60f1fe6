/*
 * port_guard.h
 *	  Refusing logins that were meant for another branch.
 */
#ifndef FLINT_PORT_GUARD_H
#define FLINT_PORT_GUARD_H

extern void port_guard_install(void);

#endif
