/*
 * routed.c
 *	  A router's introduction, which comes before a session's startup packet.
 *
 * First we prove that this is the router's branch, because its address may be
 * out of date and another tenant may have the port now.  Then the router says
 * who the client is, and signs that.  We hold only the public key, so nothing
 * that a superuser can read here lets anyone pose as a router.
 * docs/protocols.md has the packets.
 */
#include "postgres.h"

#include <netdb.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include "access/xlog.h"
#include "common/ip.h"
#include "libpq/libpq.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "postmaster/postmaster.h"
#include "storage/fd.h"
#include "tcop/backend_startup.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "epoch.h"
#include "routed.h"
#include "shared.h"

#define KEYS_FILE "flint_router_keys"
#define CHALLENGE_CODE PG_PROTOCOL(1234, 7400)
#define CLIENT_CODE PG_PROTOCOL(1234, 7401)
#define EXPORT_LABEL "EXPORTER-flint-router"
#define KEY_BYTES 32
#define KEYS_MAX 8
#define SIGNATURE_BYTES 64
#define FLAG_POOLED 1
#define FLAG_READER 2
#define FLAG_TRIAL 4

bool		routed_is_verified;
bool		routed_is_pooled;
bool		routed_is_reader;
bool		routed_is_trial;

static startup_request_hook_type next_request_hook;
static bool is_challenged;
static unsigned char proof[KEY_BYTES];

/* There are several while the storage token is being replaced. */
static struct
{
	unsigned char secret[KEY_BYTES];
	unsigned char router[KEY_BYTES];
}			keys[KEYS_MAX];
static int	key_count;

static void
require(bool condition, const char *fault)
{
	if (!condition)
		ereport(FATAL, errcode(ERRCODE_PROTOCOL_VIOLATION),
				errmsg("invalid introduction by a router: %s", fault));
}

static void
read_keys(void)
{
	FILE	   *file = AllocateFile(KEYS_FILE, "r");
	char		digits[KEYS_MAX][2 * sizeof(keys[0])];

	if (file == NULL || (key_count = fread(digits, sizeof(digits[0]), KEYS_MAX, file)) == 0)
		shared_fail_on_file(FATAL, "read", KEYS_FILE);
	FreeFile(file);
	hex_decode((char *) digits, key_count * sizeof(digits[0]), (char *) keys);
}

/* The proof covers our port and the TLS connection, so it cannot be relayed from elsewhere. */
static void
answer_challenge(const char *challenge, int length)
{
	uint64		epoch = RecoveryInProgress() ? 0 : epoch_current();
	unsigned char nonce[KEY_BYTES];
	unsigned char binding[KEY_BYTES] = {0};
	StringInfoData covered;
	StringInfoData answer;

	require(!is_challenged && length == KEY_BYTES, "the challenge is malformed");
	read_keys();
	require(pg_strong_random(nonce, KEY_BYTES), "there are no random numbers");
	if (MyProcPort->ssl_in_use)
		require(SSL_export_keying_material(MyProcPort->ssl, binding, KEY_BYTES, EXPORT_LABEL,
										   strlen(EXPORT_LABEL), NULL, 0, false) == 1,
				"TLS exports no key");

	initStringInfo(&covered);
	pq_sendbytes(&covered, challenge, KEY_BYTES);
	pq_sendbytes(&covered, binding, KEY_BYTES);
	pq_sendint16(&covered, PostPortNumber);
	pq_sendbytes(&covered, nonce, KEY_BYTES);
	pq_sendint64(&covered, epoch);
	require(HMAC(EVP_sha256(), keys[0].secret, KEY_BYTES, (unsigned char *) covered.data, covered.len,
				 proof, NULL) != NULL, "there is no HMAC");

	pq_beginmessage(&answer, 'F');
	pq_sendbytes(&answer, nonce, KEY_BYTES);
	pq_sendint64(&answer, epoch);
	pq_sendbytes(&answer, proof, KEY_BYTES);
	pq_endmessage(&answer);
	pq_flush();
	is_challenged = true;
}

static bool
is_signed(const unsigned char *router, const char *signature, StringInfo message)
{
	EVP_PKEY   *key = EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, NULL, router, KEY_BYTES);
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	bool		is_right = key && context &&
		EVP_DigestVerifyInit(context, NULL, NULL, NULL, key) == 1 &&
		EVP_DigestVerify(context, (const unsigned char *) signature, SIGNATURE_BYTES,
						 (unsigned char *) message->data, message->len) == 1;

	EVP_MD_CTX_free(context);
	EVP_PKEY_free(key);
	return is_right;
}

static void
set_client_address(Port *port, const char *host, const char *service)
{
	struct addrinfo hint = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,.ai_socktype = SOCK_STREAM};
	struct addrinfo *found = NULL;

	require(pg_getaddrinfo_all(host, service, &hint, &found) == 0, "the address is malformed");
	memcpy(&port->raddr.addr, found->ai_addr, found->ai_addrlen);
	port->raddr.salen = found->ai_addrlen;
	pg_freeaddrinfo_all(hint.ai_family, found);
	port->remote_host = MemoryContextStrdup(TopMemoryContext, host);
	port->remote_port = MemoryContextStrdup(TopMemoryContext, service);
	port->remote_hostname = NULL;
}

/*
 * The client binds its SCRAM exchange to the certificate that it was shown,
 * which is the router's.  Our handshake is over, so that can replace ours.
 */
static void
bind_to_certificate(Port *port, const char *bytes, int length)
{
	require(port->ssl_in_use &&
			SSL_use_certificate_ASN1(port->ssl, (const unsigned char *) bytes, length) == 1,
			"the certificate is not usable");
}

static void
take_client(const char *body, int length)
{
	Port	   *port = MyProcPort;
	StringInfoData message;
	const char *host;
	int			flags;
	int			key = 0;

	require(is_challenged && !routed_is_verified && length > SIGNATURE_BYTES, "it is out of order");
	initStringInfo(&message);
	pq_sendbytes(&message, proof, KEY_BYTES);
	pq_sendbytes(&message, body + SIGNATURE_BYTES, length - SIGNATURE_BYTES);
	while (key < key_count && !is_signed(keys[key].router, body, &message))
		key++;
	require(key < key_count, "the signature is wrong");

	message.cursor = KEY_BYTES;
	flags = pq_getmsgbyte(&message);
	host = pq_getmsgrawstring(&message);
	set_client_address(port, host, pq_getmsgrawstring(&message));
	if (message.cursor < message.len)
		bind_to_certificate(port, message.data + message.cursor, message.len - message.cursor);

	routed_is_verified = true;
	routed_is_pooled = (flags & FLAG_POOLED) != 0;
	routed_is_reader = (flags & FLAG_READER) != 0;
	routed_is_trial = (flags & FLAG_TRIAL) != 0;

	/*
	 * Each client of a pool has logged in by itself, with its own address.  The
	 * pool's sessions have no one client, so they count as local ones, which
	 * need no password.
	 */
	if (routed_is_pooled)
	{
		port->raddr = (SockAddr) {.addr.ss_family = AF_UNIX,.salen = sizeof(sa_family_t)};
		port->remote_host = "[pool]";
		port->remote_port = "";
	}
}

static bool
take_request(uint32 code, const char *body, int length)
{
	if (code == CHALLENGE_CODE)
		answer_challenge(body, length);
	else if (code == CLIENT_CODE)
		take_client(body, length);
	else
		return next_request_hook && next_request_hook(code, body, length);
	return true;
}

void
routed_install(void)
{
	next_request_hook = startup_request_hook;
	startup_request_hook = take_request;
}
