/*
 * alter_system.h
 *	  ALTER SYSTEM, which changes the settings of the branch.
 */
#ifndef FLINT_ALTER_SYSTEM_H
#define FLINT_ALTER_SYSTEM_H

extern void alter_system_install(void);

#endif
