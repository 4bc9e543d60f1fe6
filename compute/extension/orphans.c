/*
 * orphans.c
 *	  Dropping the relations whose transactions died with an earlier primary.
 *
 * No catalog names them, and stock Postgres leaves their files for ever.  The
 * page server knows them, and puts an order in a primary's start bundle.  We
 * drop them by the usual records, so that every standby and export agrees.
 * An order that fails is given again at the next start.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xact.h"
#include "access/xloginsert.h"
#include "catalog/pg_database.h"
#include "catalog/storage.h"
#include "commands/dbcommands_xlog.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "storage/smgr.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "orders.h"

/* Drops a database's folder, as remove_dbtablespaces() does when CREATE DATABASE fails. */
static void
drop_folder(RelFileLocator folder)
{
	xl_dbase_drop_rec record = {.db_id = folder.dbOid, .ntablespaces = 1};
	char	   *path = GetDatabasePath(folder.dbOid, folder.spcOid);

	/* The database may have been created again with that OID, in another tablespace. */
	if (SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(folder.dbOid)))
		return;
	DropDatabaseBuffers(folder.dbOid);
	XLogBeginInsert();
	XLogRegisterData(&record, MinSizeOfDbaseDropRec);
	XLogRegisterData(&folder.spcOid, sizeof(Oid));
	(void) XLogInsert(RM_DBASE_ID, XLOG_DBASE_DROP | XLR_SPECIAL_REL_UPDATE);
	smgr_database_changed_hook(folder.dbOid);
	if (access(path, F_OK) == 0)
		(void) rmtree(path, true);
}

/* Each argument is a tablespace, a database and a relfilenumber, which is 0 for a folder. */
void
orphans_drop(List *arguments, StringInfo result)
{
	RelFileLocator *orphans = palloc_array(RelFileLocator, list_length(arguments));
	int			count = 0;

	foreach_ptr(char, line, arguments)
	{
		RelFileLocator *orphan = &orphans[count++];

		if (sscanf(line, "%u %u %u", &orphan->spcOid, &orphan->dbOid, &orphan->relNumber) != 3)
			elog(ERROR, "invalid relation \"%s\"", line);
		LockSharedObject(DatabaseRelationId, orphan->dbOid, 0, RowExclusiveLock);
	}

	/*
	 * A relfilenumber is not reused while its relation exists, unless its whole
	 * database is replaced.  Doing that removes the order, and from here on has
	 * to wait for our locks.  Once the numbers are free, the order must never
	 * run again.
	 */
	if (unlink(ORDER_ORPHANS) != 0)
		return;
	(void) GetCurrentTransactionId();
	for (int i = 0; i < count; i++)
		if (RelFileNumberIsValid(orphans[i].relNumber))
		{
			RelationData relation = {.rd_locator = orphans[i], .rd_backend = INVALID_PROC_NUMBER};

			RelationDropStorage(&relation);
		}
		else
			drop_folder(orphans[i]);
}
