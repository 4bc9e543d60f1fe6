/*
 * password.c
 *	  Setting a role's password for the agent.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "commands/user.h"
#include "nodes/makefuncs.h"

#include "orders.h"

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
	statement->options = list_make1(makeDefElem("password", (Node *) makeString(lsecond(arguments)), -1));

	/* An operator recovers access through this role.  Any other stays locked out if it was. */
	if (strcmp(linitial(arguments), URL_ROLE) == 0)
		statement->options = list_make3(linitial(statement->options),
										makeDefElem("canlogin", (Node *) makeBoolean(true), -1),
										makeDefElem("validUntil", (Node *) makeString("infinity"), -1));
	AlterRole(make_parsestate(NULL), statement);

	lsn = GetXLogInsertRecPtr();
	appendStringInfo(result, "%X/%X", LSN_FORMAT_ARGS(lsn));
}
