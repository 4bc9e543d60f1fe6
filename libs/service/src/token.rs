//! Credentials.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use aws_lc_rs::signature::Ed25519KeyPair;
use flint_host::{files, random_hex};
use flint_proto::BranchId;
use flint_proto::credential::{self, Claims, Credential};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

const TOKEN_BYTES_MAX: usize = 512;

/// Why a token or a credential is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadToken {
    #[error("the token is wrong")]
    Wrong,
    #[error("the credential has expired, and only the controller can renew it")]
    Expired,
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

    /// Makes the file hold this token, with mode 0600.
    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        if Token::load(path).is_ok_and(|old| self.matches(old.0.as_bytes())) {
            return Ok(());
        }
        files::write_durably(path, format!("{}\n", self.0).as_bytes())
            .with_context(|| format!("cannot write the token file {}", path.display()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    fn mac(&self, claim: &str) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("any length will do");
        mac.chain_update(claim).finalize().into_bytes().into()
    }

    fn sign(&self, claim: &str) -> String {
        hex::encode(&self.mac(claim)[..24])
    }

    pub fn for_metrics(&self) -> Token {
        Token(self.sign("metrics").into())
    }

    /// Derives the token that the controller shows to one agent. It ends with the metrics token,
    /// which the agent could not derive.
    pub fn for_agent(&self, name: &str) -> Token {
        Token(format!("{}.{}", self.sign(&format!("agent {name}")), self.sign("metrics")).into())
    }

    /// Derives the token that all routers share. It ends with the metrics token too.
    pub fn for_routers(&self) -> Token {
        Token(format!("{}.{}", self.sign("routers"), self.sign("metrics")).into())
    }

    /// The key with which the holders of this token introduce clients to computes.
    pub fn signing_key(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&self.mac("signing key")).expect("it has 32 bytes")
    }

    /// Derives the secret with which a branch's computes prove themselves to routers, in hex.
    pub fn route_secret(&self, branch: BranchId) -> String {
        hex::encode(self.mac(&format!("route {branch}")))
    }

    /// The metrics token that is part of an agent's or a router's token.
    pub fn metrics_part(&self) -> Option<Token> {
        Token::new(self.0.split_once('.')?.1).ok()
    }

    pub fn issue(&self, claims: Claims) -> Credential {
        Credential(format!("{claims}.{}", self.sign(&format!("credential {claims}"))))
    }

    /// Returns the claims of a credential that this token has issued, or `None` for the token
    /// itself, which allows everything.
    pub fn verify(&self, offered: &[u8]) -> Result<Option<Claims>, BadToken> {
        if self.matches(offered) {
            return Ok(None);
        }
        let claims = Credential(String::from_utf8_lossy(offered).into_owned()).claims();
        match claims.filter(|it| self.issue(*it).0.as_bytes().ct_eq(offered).into()) {
            Some(claims) if claims.has_expired(credential::now()) => Err(BadToken::Expired),
            Some(claims) => Ok(Some(claims)),
            None => Err(BadToken::Wrong),
        }
    }

    /// Compares in constant time.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }
}

impl From<&Credential> for Token {
    fn from(credential: &Credential) -> Token {
        Token(credential.0.as_str().into())
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token(hidden)")
    }
}
