/*
 * password.h
 *	  Setting a role's password for the agent.
 */
#ifndef FLINT_PASSWORD_H
#define FLINT_PASSWORD_H

#include "lib/stringinfo.h"
#include "nodes/pg_list.h"

extern void password_set(List *arguments, StringInfo result);

#endif
