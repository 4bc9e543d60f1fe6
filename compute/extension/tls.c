/*
 * tls.c
 *	  TLS on the connections to storage.
 *
 * It is on if the data directory has the services' certificate authority.
 * OpenSSL allocates with malloc, so this too works in a critical section.
 */
#include "postgres.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tls.h"

#define AUTHORITY_FILE "flint_ca.crt"
#define SERVICE_NAME "flint"

static SSL_CTX *context;		/* inherited from the postmaster */
static struct stat loaded;		/* the file that its authorities are from */
static const char *last_error;

/* The agent replaces the file as a whole.  After a failure we keep what we had. */
static bool
load_authorities(void)
{
	struct stat now;
	X509_STORE *store;

	if (stat(AUTHORITY_FILE, &now) != 0)
		return false;
	if (now.st_ino == loaded.st_ino && now.st_mtim.tv_sec == loaded.st_mtim.tv_sec &&
		now.st_mtim.tv_nsec == loaded.st_mtim.tv_nsec)
		return true;

	store = X509_STORE_new();
	if (store == NULL || !X509_STORE_load_file(store, AUTHORITY_FILE))
	{
		X509_STORE_free(store);
		return false;
	}
	SSL_CTX_set_cert_store(context, store);
	loaded = now;
	return true;
}

void
tls_follow_authorities(void)
{
	if (context != NULL && !load_authorities())
		ERR_clear_error();
}

void
tls_start(void)
{
	if (access(AUTHORITY_FILE, F_OK) != 0)
		return;

	context = SSL_CTX_new(TLS_client_method());
	if (context == NULL ||
		!SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
		!load_authorities() ||
		!X509_VERIFY_PARAM_set1_host(SSL_CTX_get0_param(context), SERVICE_NAME, 0))
		ereport(FATAL,
				errcode(ERRCODE_CONFIG_FILE_ERROR),
				errmsg("could not set up TLS with file \"%s\": %s",
					   AUTHORITY_FILE, ERR_error_string(ERR_get_error(), NULL)));
	SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
	SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
	SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
}

bool
tls_is_on(void)
{
	return context != NULL;
}

Tls *
tls_open(int socket)
{
	Tls		   *tls;

	tls_follow_authorities();
	tls = SSL_new(context);
	if (tls != NULL && SSL_set_fd(tls, socket))
		return tls;
	SSL_free(tls);
	errno = ENOMEM;
	return NULL;
}

/* The error queue is shared with the client's connection, so it is left empty. */
static int
as_system_call(Tls *tls, int result)
{
	int			error = errno;
	long		verdict;

	if (result > 0)
		return result;
	switch (SSL_get_error(tls, result))
	{
		case SSL_ERROR_WANT_READ:
		case SSL_ERROR_WANT_WRITE:
			error = EAGAIN;
			break;
		case SSL_ERROR_ZERO_RETURN:
			error = ECONNRESET;
			break;
		case SSL_ERROR_SYSCALL:
			if (error == 0 || error == EAGAIN || error == EINTR)
				error = ECONNRESET;
			break;
		default:
			verdict = SSL_get_verify_result(tls);
			last_error = verdict != X509_V_OK ? X509_verify_cert_error_string(verdict) :
				ERR_reason_error_string(ERR_get_error());
			error = EPROTO;
	}
	ERR_clear_error();
	errno = error;
	return -1;
}

int
tls_handshake(Tls *tls)
{
	ERR_clear_error();
	return as_system_call(tls, SSL_connect(tls));
}

ssize_t
tls_send(Tls *tls, const void *from, Size bytes)
{
	ERR_clear_error();
	return as_system_call(tls, SSL_write(tls, from, bytes));
}

ssize_t
tls_receive(Tls *tls, void *into, Size bytes)
{
	ERR_clear_error();
	return as_system_call(tls, SSL_read(tls, into, bytes));
}

const char *
tls_error(void)
{
	return last_error ? last_error : "unknown error";
}

bool
tls_has_input(Tls *tls)
{
	return SSL_pending(tls) > 0;
}

void
tls_close(Tls *tls)
{
	SSL_free(tls);
}
