/*
 * password.c
 *	  Setting a role's password for the agent.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "commands/user.h"
#include "nodes/makefuncs.h"

#include "orders.h"

/* The role in every URL that Flint prints */
#define URL_ROLE "postgres"

static List *
with_option(List *options, char *name, void *value)
{
	return lappend(options, makeDefElem(name, value, -1));
}

/*
 * The arguments are the role and its verifier.  The result is an LSN just
 * before the commit.
 */
void
password_set(List *arguments, StringInfo result)
{
	AlterRoleStmt *statement = makeNode(AlterRoleStmt);
	XLogRecPtr	lsn;

	if (list_length(arguments) != 2)
		elog(ERROR, "the order for a password has %d lines", list_length(arguments));

	statement->action = 1;
	statement->role = makeNode(RoleSpec);
	statement->role->roletype = ROLESPEC_CSTRING;
	statement->role->rolename = linitial(arguments);
	statement->options = with_option(NIL, "password", makeString(lsecond(arguments)));

	/* An operator recovers access through this role.  Any other stays locked out if it was. */
	if (strcmp(linitial(arguments), URL_ROLE) == 0)
	{
		statement->options = with_option(statement->options, "canlogin", makeBoolean(true));
		statement->options = with_option(statement->options, "validUntil", makeString("infinity"));
	}
	AlterRole(make_parsestate(NULL), statement);

	lsn = GetXLogInsertRecPtr();
	appendStringInfo(result, "%X/%X", LSN_FORMAT_ARGS(lsn));
}
