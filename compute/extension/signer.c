/*
 * signer.c
 *	  TLS for clients, with a private key that this server never sees.
 *
 * A superuser can read all our files and memory, and the key is the
 * operator's.  So the agent keeps it in a process outside the sandbox, the
 * signer, and we give OpenSSL a key that has only the certificate's public
 * half.  That key belongs to a small OpenSSL provider, whose one operation
 * sends the message to be signed through a socket in the data directory.
 * Each certificate has a signer and a socket of its own, because a session
 * keeps the certificate that it was forked with.
 * compute/agent/src/access/signer.rs describes the protocol.
 *
 * The provider is in a library context of its own, so that nothing else in
 * the server is offered its algorithms.  Nothing here is a safeguard: the
 * signer decides what is signed.
 */
#include "postgres.h"

#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/provider.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "libpq/libpq.h"
#include "miscadmin.h"
#include "utils/builtins.h"

#include "flint.h"
#include "tls.h"

#define SOCKET_PREFIX "flint_signer_"
#define FINGERPRINT_BYTES 8
#define WAIT_SECONDS 10
#define REPLY_BYTES_MAX 2048
#define REPLY_SIGNED 0

#define PROVIDER "flint"
#define SIGNATURE_NAME "flint-signer"

/* A signature scheme of TLS is a hash and a kind, or else one of these (RFC 8446, 4.2.3). */
#define SCHEME_RSA_PSS 0x0800
#define SCHEME_ED25519 0x0807
#define KIND_RSA_PKCS1 1
#define KIND_ECDSA 3
#define HASH_SHA256 4
#define HASH_SHA384 5
#define HASH_SHA512 6

typedef struct Signature
{
	EVP_PKEY   *public_key;
	uint16		scheme;
} Signature;

static openssl_tls_init_hook_typ next_tls_init_hook;
static OSSL_LIB_CTX *library;

/* The public key of the certificate that was loaded last */
static EVP_PKEY *certified_key;

/* Returns the length of the reply, or -1 with errno set. */
static ssize_t
exchange(int fd, uint16 scheme, const uint8 *message, size_t bytes, char *reply)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX,.sun_path = SOCKET_PREFIX};
	struct timeval wait = {.tv_sec = WAIT_SECONDS};
	uint8		header[] = {scheme >> 8, scheme & 0xFF};
	struct iovec request[] = {{header, sizeof(header)}, {unconstify(uint8 *, message), bytes}};
	uint8		fingerprint[EVP_MAX_MD_SIZE];
	ssize_t		length;

	errno = ENOMEM;
	if (!X509_digest(SSL_get_certificate(MyProcPort->ssl), EVP_sha256(), fingerprint, NULL))
		return -1;
	hex_encode((char *) fingerprint, FINGERPRINT_BYTES, address.sun_path + strlen(SOCKET_PREFIX));

	if (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &wait, sizeof(wait)) != 0 ||
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &wait, sizeof(wait)) != 0)
		return -1;
	while (connect(fd, (struct sockaddr *) &address, sizeof(address)) != 0)
		if (errno != EINTR)
			return -1;

	/* The request and the reply are each far smaller than the socket's buffer. */
	if (writev(fd, request, lengthof(request)) < 0 || shutdown(fd, SHUT_WR) != 0)
		return -1;
	do
		length = recv(fd, reply, REPLY_BYTES_MAX, MSG_WAITALL);
	while (length < 0 && errno == EINTR);
	if (length == 0 || (length < 0 && errno == EAGAIN))
		errno = length == 0 ? ECONNRESET : ETIMEDOUT;
	return length > 0 ? length : -1;
}

/* This runs inside OpenSSL, so it logs a failure and does not throw. */
static int
signature_sign(Signature *signature, uint8 *result, size_t *result_bytes, size_t room,
			   const uint8 *message, size_t bytes)
{
	char		reply[REPLY_BYTES_MAX];
	ssize_t		length;
	int			fd;

	if (result == NULL)
	{
		*result_bytes = EVP_PKEY_get_size(signature->public_key);
		return true;
	}

	fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	length = fd < 0 ? -1 : exchange(fd, signature->scheme, message, bytes, reply);
	if (length < 0)
		ereport(COMMERROR, errmsg("could not reach the process that has the TLS key: %m"));
	else if (reply[0] != REPLY_SIGNED)
		ereport(COMMERROR, errmsg("the process that has the TLS key refuses to sign: %.*s",
								  (int) length - 1, reply + 1));
	if (fd >= 0)
		close(fd);
	if (length < 0 || reply[0] != REPLY_SIGNED || length - 1 > room)
		return false;
	*result_bytes = length - 1;
	memcpy(result, reply + 1, *result_bytes);
	return true;
}

/* OpenSSL also calls this to learn which hashes the key can be used with. */
static int
signature_begin(Signature *signature, const char *digest_name, EVP_PKEY *key, const OSSL_PARAM *params)
{
	const EVP_MD *digest = digest_name ? EVP_get_digestbyname(digest_name) : NULL;
	int			type = digest ? EVP_MD_get_type(digest) : NID_undef;
	int			hash = type == NID_sha256 ? HASH_SHA256 : type == NID_sha384 ? HASH_SHA384 :
		type == NID_sha512 ? HASH_SHA512 : 0;

	signature->public_key = key;
	if (EVP_PKEY_is_a(key, "RSA"))
	{
		signature->scheme = hash << 8 | KIND_RSA_PKCS1;
		return hash != 0;
	}
	if (EVP_PKEY_is_a(key, "EC"))
	{
		/* The signer uses each curve with the hash of its own size, as TLS 1.3 does. */
		signature->scheme = hash << 8 | KIND_ECDSA;
		return hash != 0 && EVP_MD_get_size(digest) * 8 == Min(EVP_PKEY_get_bits(key), 512);
	}
	signature->scheme = SCHEME_ED25519;
	return true;
}

/* TLS sets a salt length if, and only if, it wants PSS padding. */
static int
signature_set(Signature *signature, const OSSL_PARAM *params)
{
	if (OSSL_PARAM_locate_const(params, OSSL_SIGNATURE_PARAM_PSS_SALTLEN) != NULL &&
		(signature->scheme & 0xFF) == KIND_RSA_PKCS1)
		signature->scheme = SCHEME_RSA_PSS | signature->scheme >> 8;
	return true;
}

static const OSSL_PARAM *
signature_settable(Signature *signature, void *provider)
{
	static const OSSL_PARAM params[] = {
		OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_PAD_MODE, NULL, 0),
		OSSL_PARAM_utf8_string(OSSL_SIGNATURE_PARAM_PSS_SALTLEN, NULL, 0),
		OSSL_PARAM_END
	};

	return params;
}

static Signature *
signature_new(void *provider, const char *properties)
{
	return calloc(1, sizeof(Signature));
}

/* A key of this provider is the certificate's public key, which answers all questions about it. */
static EVP_PKEY *
key_new(void *provider)
{
	return EVP_PKEY_up_ref(certified_key) ? certified_key : NULL;
}

static int
key_has(const EVP_PKEY *key, int selection)
{
	return true;
}

static int
key_import(EVP_PKEY *key, int selection, const OSSL_PARAM *params)
{
	return true;
}

static int
key_match(const EVP_PKEY *one, const EVP_PKEY *other, int selection)
{
	return EVP_PKEY_eq(one, other) == 1;
}

static const OSSL_PARAM *
key_importable(int selection)
{
	static const OSSL_PARAM none[] = {OSSL_PARAM_END};

	return none;
}

static const OSSL_PARAM *
key_gettable(void *provider)
{
	return EVP_PKEY_gettable_params(certified_key);
}

/* No other provider has this name, so OpenSSL cannot sign with the key in any other way. */
static const char *
key_operation(int operation)
{
	return SIGNATURE_NAME;
}

#define FUNCTION(id, function) {OSSL_FUNC_##id, (void (*) (void)) function}

static const OSSL_ALGORITHM *
provider_algorithms(void *provider, int operation, int *no_cache)
{
	static const OSSL_DISPATCH key[] = {
		FUNCTION(KEYMGMT_NEW, key_new),
		FUNCTION(KEYMGMT_FREE, EVP_PKEY_free),
		FUNCTION(KEYMGMT_HAS, key_has),
		FUNCTION(KEYMGMT_MATCH, key_match),
		FUNCTION(KEYMGMT_IMPORT, key_import),
		FUNCTION(KEYMGMT_IMPORT_TYPES, key_importable),
		FUNCTION(KEYMGMT_GET_PARAMS, EVP_PKEY_get_params),
		FUNCTION(KEYMGMT_GETTABLE_PARAMS, key_gettable),
		FUNCTION(KEYMGMT_QUERY_OPERATION_NAME, key_operation),
		{0}
	};
	static const OSSL_DISPATCH signature[] = {
		FUNCTION(SIGNATURE_NEWCTX, signature_new),
		FUNCTION(SIGNATURE_FREECTX, free),
		FUNCTION(SIGNATURE_DIGEST_SIGN_INIT, signature_begin),
		FUNCTION(SIGNATURE_DIGEST_SIGN, signature_sign),
		FUNCTION(SIGNATURE_SET_CTX_PARAMS, signature_set),
		FUNCTION(SIGNATURE_SETTABLE_CTX_PARAMS, signature_settable),
		{0}
	};
	static const OSSL_ALGORITHM keys[] = {
		{"RSA", "provider=" PROVIDER, key},
		{"EC", "provider=" PROVIDER, key},
		{"ED25519", "provider=" PROVIDER, key},
		{0}
	};
	static const OSSL_ALGORITHM signatures[] = {{SIGNATURE_NAME, "provider=" PROVIDER, signature}, {0}};

	*no_cache = false;
	return operation == OSSL_OP_KEYMGMT ? keys : operation == OSSL_OP_SIGNATURE ? signatures : NULL;
}

static int
provider_start(const OSSL_CORE_HANDLE *core, const OSSL_DISPATCH *in, const OSSL_DISPATCH **out, void **provider)
{
	static const OSSL_DISPATCH functions[] = {FUNCTION(PROVIDER_QUERY_OPERATION, provider_algorithms), {0}};

	*out = functions;
	return true;
}

/* This runs at the start and at each reload.  If it gives no key, Postgres fails to load one. */
static void
give_key(SSL_CTX *context, bool is_server_start)
{
	OSSL_PARAM	none[] = {OSSL_PARAM_END};
	EVP_PKEY_CTX *maker;
	EVP_PKEY   *key = NULL;

	next_tls_init_hook(context, is_server_start);
	tls_follow_authorities();

	/* Postgres loads the certificate again, and reports what is wrong with it. */
	if (SSL_CTX_use_certificate_chain_file(context, ssl_cert_file) != 1)
		return;
	EVP_PKEY_free(certified_key);
	certified_key = X509_get_pubkey(SSL_CTX_get0_certificate(context));

	if (library == NULL &&
		((library = OSSL_LIB_CTX_new()) == NULL ||
		 !OSSL_PROVIDER_add_builtin(library, PROVIDER, provider_start) ||
		 OSSL_PROVIDER_load(library, PROVIDER) == NULL))
		elog(FATAL, "could not load the provider for the TLS key");

	maker = EVP_PKEY_CTX_new_from_name(library, EVP_PKEY_get0_type_name(certified_key), NULL);
	if (maker == NULL || EVP_PKEY_fromdata_init(maker) != 1 ||
		EVP_PKEY_fromdata(maker, &key, EVP_PKEY_KEYPAIR, none) != 1 ||
		SSL_CTX_use_PrivateKey(context, key) != 1)
		ereport(is_server_start ? FATAL : LOG,
				errcode(ERRCODE_CONFIG_FILE_ERROR),
				errmsg("could not use the key of certificate \"%s\": %s",
					   ssl_cert_file, ERR_error_string(ERR_get_error(), NULL)));
	EVP_PKEY_free(key);
	EVP_PKEY_CTX_free(maker);
}

void
signer_install(void)
{
	next_tls_init_hook = openssl_tls_init_hook;
	openssl_tls_init_hook = give_key;
}
