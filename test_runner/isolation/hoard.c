/*
 * hoard.c
 *	  "hoard WAY" slowly takes a gigabyte of disk in deleted files that it hides, and exits.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define PIECE_BYTES (8 << 20)

static char piece[PIECE_BYTES];

static int
nameless_file(void)
{
	int			fd = open("hoarded", O_RDWR | O_CREAT, 0600);

	assert(fd >= 0 && unlink("hoarded") == 0);
	return fd;
}

static void
leave_in_socket(int socket, int fd)
{
	struct
	{
		struct cmsghdr head;
		int			fd;
	}			control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}, fd};
	struct iovec byte = {piece, 1};
	struct msghdr message = {NULL, 0, &byte, 1, &control, sizeof(control), 0};

	assert(sendmsg(socket, &message, 0) == 1);
}

/* Keeps one file, whose descriptor has another number whenever somebody looks. */
static int
shuffle(void)
{
	int			fd = nameless_file();

	/* These put time between listing the descriptors and looking at the one that matters. */
	for (int i = 0; i < 800; i++)
		assert(open("PG_VERSION", O_RDONLY) >= 0);
	for (long step = 0; step < 50 * 250000; step++)
	{
		int			next = 820 + step % 200;

		assert(dup2(fd, next) == next && close(fd) == 0);
		fd = next;
		if (step % 50 == 0)
			assert(write(fd, piece, 4096) == 4096);
	}
	return 0;
}

static void
resumed(int number)
{
	(void) number;
}

/* A timer whose signal is discarded by a stop does not fire again, so there are many. */
static void
keep_resuming(void)
{
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGCONT};
	timer_t		timer;

	assert(signal(SIGCONT, resumed) != SIG_ERR);
	for (long i = 1; i <= 1000; i++)
	{
		struct itimerspec times = {{0, 50000000}, {0, i * 50000}};

		assert(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
		assert(timer_settime(timer, 0, &times, NULL) == 0);
	}
}

int
main(int count, char **words)
{
	int			pair[2];

#define IS(way) (count == 2 && strcmp(words[1], way) == 0)
	if (IS("restless"))
		keep_resuming();
	if (IS("shuffled") || IS("restless"))
		return shuffle();
	assert(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
	for (int i = 0; i < 128; i++)
	{
		int			fd = nameless_file();

		assert(write(fd, piece, PIECE_BYTES) == PIECE_BYTES);
		if (IS("mapped"))
			assert(mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0) != MAP_FAILED);
		if (IS("in a socket"))
			leave_in_socket(pair[0], fd);
		if (!IS("open"))
			close(fd);
		usleep(40000);
	}
}
