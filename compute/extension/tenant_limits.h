/*
 * tenant_limits.h
 *	  The tenant's limits on this host, and keeping within its memory.
 */
#ifndef FLINT_TENANT_LIMITS_H
#define FLINT_TENANT_LIMITS_H

/* The numbers in the agent's file, in its order.  A limit of 0 means that there is none. */
typedef struct TenantLimits
{
	int64		memory_mb;
	int64		host_memory_mb;
	int64		disk_mb;
	int64		disk_reserve_mb;	/* what the agent keeps free on the host's disk */
	int64		disk_elsewhere_mb;	/* what the tenant takes outside this data directory */
	int64		computes;		/* how many the tenant has on this host */
} TenantLimits;

extern void tenant_limits_install(void);
extern void tenant_limits_reload(void);
extern TenantLimits tenant_limits(void);
extern char *tenant_limits_refusal(int64 shared_memory_mb);

#endif
