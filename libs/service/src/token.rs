//! Credentials.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use flint_host::{files, random_hex};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

const TOKEN_BYTES_MAX: usize = 512;

/// What a token that is derived from the storage token may do with one tenant.
#[derive(Debug, Clone, Copy)]
pub enum Grant {
    /// Read pages and WAL, and push WAL.
    Compute,
    ReadWal,
}

/// A secret. It has no `Display`, and its `Debug` hides it, so that it stays out of logs.
#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    pub fn new(text: &str) -> anyhow::Result<Token> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            (1..=TOKEN_BYTES_MAX).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a token is 1 to {TOKEN_BYTES_MAX} printable ASCII characters without spaces"
        );
        Ok(Token(text.into()))
    }

    pub fn random() -> Token {
        Token(random_hex(24).into())
    }

    pub fn load(path: &Path) -> anyhow::Result<Token> {
        let read = || Token::new(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot read the token in {}", path.display()))
    }

    /// Generates the file, with mode 0600, if it is missing. Processes that race get the same token.
    pub fn load_or_create(path: &Path) -> anyhow::Result<Token> {
        if !path.exists() {
            let line = format!("{}\n", Token::random().expose());
            files::create_durably(path, line.as_bytes())
                .with_context(|| format!("cannot create the token file {}", path.display()))?;
        }
        Token::load(path)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn sign(&self, claim: &str) -> String {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("any length will do");
        hex::encode(&mac.chain_update(claim).finalize().into_bytes()[..24])
    }

    pub fn for_metrics(&self) -> Token {
        Token(self.sign("metrics").into())
    }

    /// Derives a tenant's token. It begins with the tenant, so a server can check it with no
    /// look-up.
    pub fn for_tenant(&self, tenant: impl std::fmt::Display, grant: Grant) -> Token {
        let purpose = match grant {
            Grant::Compute => "compute",
            Grant::ReadWal => "read-wal",
        };
        Token(format!("{tenant}.{}", self.sign(&format!("{purpose} {tenant}"))).into())
    }

    /// Whether `offered` is this token, or the one derived from it for the tenant's computes.
    pub fn admits_compute(&self, tenant: impl std::fmt::Display, offered: &[u8]) -> bool {
        self.matches(offered) || self.for_tenant(tenant, Grant::Compute).matches(offered)
    }

    /// Compares in constant time.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token(hidden)")
    }
}
