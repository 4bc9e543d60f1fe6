/*
 * Preloaded into a service, this records what each sync makes durable under
 * POWER_ROOT, and kills the service at a chosen sync.  power_loss.py then puts
 * back only what was recorded.
 *
 * POWER_SHADOW/INODE has a file's synced contents, or a folder's synced names.
 * POWER_SHADOW/point has "before|after COUNT PATTERN": the power fails at the
 * COUNT-th sync of a path that matches, from when that file appears.
 * With POWER_QUICK nothing is recorded, so a sync takes no time.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static char *
shadow(char *path, const char *prefix, unsigned long inode)
{
	snprintf(path, PATH_MAX, "%s/%s%lu", getenv("POWER_SHADOW"), prefix, inode);
	return path;
}

/* Keeps an inode's number from being used again.  Returns false if it is gone. */
static bool
pin(int folder, const char *name, struct stat *status)
{
	char		path[PATH_MAX];
	int			fd = openat(folder, name, O_PATH | O_CLOEXEC);

	if (fd < 0 || fstat(fd, status) != 0)
		return false;
	if (mknod(shadow(path, "pin-", status->st_ino), S_IFREG | 0600, 0) != 0)
		close(fd);
	return true;
}

static void
record(const char *source)
{
	char		draft[PATH_MAX];
	char		path[PATH_MAX];
	struct stat own;
	struct stat child;
	int			in = open(source, O_RDONLY | O_CLOEXEC);
	int			out = open(shadow(draft, "draft-", 0), O_WRONLY | O_CREAT | O_TRUNC, 0600);

	if (in < 0 || out < 0 || !pin(AT_FDCWD, source, &own))
		abort();
	if (S_ISDIR(own.st_mode))
	{
		DIR		   *folder = fdopendir(dup(in));

		for (struct dirent *entry; (entry = readdir(folder)) != NULL;)
			if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..") &&
				pin(in, entry->d_name, &child))
				dprintf(out, "%d %lu %s\n", S_ISDIR(child.st_mode), child.st_ino, entry->d_name);
		closedir(folder);
	}
	else
		while (sendfile(out, in, NULL, 1 << 30) > 0)
			;
	close(in);
	close(out);
	if (rename(draft, shadow(path, "", own.st_ino)) != 0)
		abort();
}

/* The pause lets any acknowledgement get out that did not wait for this sync. */
static void
fail_if_due(const char *now, const char *path)
{
	static int	matches;
	char		point[PATH_MAX];
	char		when[16];
	char		pattern[256];
	int			count;
	FILE	   *file;

	snprintf(point, sizeof(point), "%s/point", getenv("POWER_SHADOW"));
	if ((file = fopen(point, "re")) == NULL)
		return;
	if (fscanf(file, "%15s %d %255s", when, &count, pattern) == 3 && strcmp(when, now) == 0 &&
		fnmatch(pattern, path, 0) == 0 && ++matches == count)
	{
		usleep(200 * 1000);
		raise(SIGKILL);
	}
	fclose(file);
}

int
fsync(int fd)
{
	const char *root = getenv("POWER_ROOT");
	char		source[64];
	char		path[PATH_MAX] = "";

	snprintf(source, sizeof(source), "/proc/self/fd/%d", fd);
	if (root == NULL || readlink(source, path, sizeof(path) - 1) < 0 ||
		strncmp(path, root, strlen(root)) != 0)
		return syscall(SYS_fsync, fd);

	pthread_mutex_lock(&turn);
	fail_if_due("before", path);
	if (getenv("POWER_QUICK") == NULL)
		record(source);
	fail_if_due("after", path);
	pthread_mutex_unlock(&turn);
	return 0;
}

int
fdatasync(int fd)
{
	return fsync(fd);
}
