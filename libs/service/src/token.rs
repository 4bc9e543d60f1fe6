//! Secrets, and the credentials that are derived from them.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use flint_host::{files, random_hex};
use flint_proto::BranchId;
use flint_proto::credential::{self, Claims, Credential};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;

use crate::followed::follow;
use crate::metrics::Scrape;

const TOKEN_BYTES_MAX: usize = 512;
/// `compute/extension/routed.c` has the same limit.
const LINES_MAX: usize = 8;

/// Why a token or a credential is refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadToken {
    #[error("the token is wrong")]
    Wrong,
    #[error("the credential has expired, and only the controller can renew it")]
    Expired,
}

/// A secret, which has several lines while it is being replaced. The first line is sent and signs,
/// and all are accepted.
///
/// A token from a file follows that file, and a derived token follows its parent. So keep the token,
/// and not its text. It has no `Display`, and its `Debug` hides it, so that it stays out of logs.
#[derive(Clone)]
pub struct Token(Arc<dyn Fn() -> Vec<String> + Send + Sync>);

fn parse(text: &str) -> anyhow::Result<Vec<String>> {
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    let lines = Vec::from_iter(lines.filter(|line| !line.is_empty()).map(String::from));
    let is_token =
        |it: &String| it.len() <= TOKEN_BYTES_MAX && it.bytes().all(|it| it.is_ascii_graphic());
    ensure!(
        !lines.is_empty() && lines.iter().all(is_token),
        "a token is 1 to {TOKEN_BYTES_MAX} printable ASCII characters without spaces"
    );
    ensure!(lines.len() <= LINES_MAX, "there can be at most {LINES_MAX} tokens, one on a line");
    Ok(lines)
}

fn read(path: &Path) -> anyhow::Result<Vec<String>> {
    let read = || parse(&std::fs::read_to_string(path)?);
    read().with_context(|| format!("cannot read the token in {}", path.display()))
}

fn mac(line: &str, claim: &str) -> [u8; 32] {
    let mac = Hmac::<Sha256>::new_from_slice(line.as_bytes()).expect("any length will do");
    mac.chain_update(claim).finalize().into_bytes().into()
}

fn sign(line: &str, claim: &str) -> String {
    hex::encode(&mac(line, claim)[..24])
}

fn credential(line: &str, claims: Claims) -> String {
    format!("{claims}.{}", sign(line, &format!("credential {claims}")))
}

fn signing_key(line: &str) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&mac(line, "signing key")).expect("it has 32 bytes")
}

impl Token {
    fn fixed(lines: Vec<String>) -> Token {
        Token(Arc::new(move || lines.clone()))
    }

    pub fn new(text: &str) -> anyhow::Result<Token> {
        parse(text).map(Token::fixed)
    }

    pub fn random() -> Token {
        Token::fixed(vec![random_hex(24)])
    }

    pub fn load(path: &Path) -> anyhow::Result<Token> {
        let path = path.to_owned();
        let lines = follow(vec![path.clone()], move || read(&path))?;
        Ok(Token(Arc::new(move || lines.borrow().to_vec())))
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
        let lines = self.lines();
        if read(path).is_ok_and(|old| old == lines) {
            return Ok(());
        }
        files::write_durably(path, (lines.join("\n") + "\n").as_bytes())
            .with_context(|| format!("cannot write the token file {}", path.display()))
    }

    pub fn lines(&self) -> Vec<String> {
        self.0()
    }

    /// The first line, as it is now.
    pub fn expose(&self) -> String {
        self.lines().into_iter().next().unwrap_or_default()
    }

    /// A token that stays as this one is now.
    pub fn frozen(&self) -> Token {
        Token::fixed(self.lines())
    }

    fn derive(&self, line: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Token {
        let parent = self.clone();
        Token(Arc::new(move || parent.lines().iter().filter_map(|it| line(it)).collect()))
    }

    /// The result ends with the metrics token, which its holder could not derive.
    fn for_holder(&self, claim: String) -> Token {
        self.derive(move |line| Some(format!("{}.{}", sign(line, &claim), sign(line, "metrics"))))
    }

    pub fn for_metrics(&self) -> Token {
        self.derive(|line| Some(sign(line, "metrics")))
    }

    /// Derives the token that the controller shows to one agent.
    pub fn for_agent(&self, name: &str) -> Token {
        self.for_holder(format!("agent {name}"))
    }

    /// Derives the token that all routers share.
    pub fn for_routers(&self) -> Token {
        self.for_holder("routers".into())
    }

    /// The metrics token that is part of an agent's or a router's token.
    pub fn metrics_part(&self) -> Token {
        let part = |line: &str| Some(line.split_once('.')?.1.to_owned());
        self.derive(move |line| part(line).filter(|it| !it.is_empty()))
    }

    /// The key with which routers, whose token this is, introduce clients to computes.
    pub fn signing_key(&self) -> Ed25519KeyPair {
        signing_key(&self.expose())
    }

    /// The secrets with which a branch's computes may prove themselves to the routers.
    pub fn route_secrets(&self, branch: BranchId) -> Vec<[u8; 32]> {
        self.lines().iter().map(|line| mac(line, &format!("route {branch}"))).collect()
    }

    /// What a compute knows of the routers: for each line, a route secret and a public key, in hex.
    pub fn router_keys(&self, branch: BranchId) -> Credential {
        let token = self.frozen();
        let pairs = token.lines().into_iter().zip(token.route_secrets(branch));
        let digits =
            pairs.map(|(line, it)| hex::encode(it) + &hex::encode(signing_key(&line).public_key()));
        Credential(digits.collect())
    }

    /// Whether [`Token::router_keys`] would give these now. This is much quicker.
    pub fn gives_router_keys(&self, branch: BranchId, keys: &Credential) -> bool {
        let bytes = hex::decode(&keys.0).unwrap_or_default();
        bytes.chunks(64).map(|pair| pair.get(..32).unwrap_or(pair)).eq(&self.route_secrets(branch))
    }

    pub fn issue(&self, claims: Claims) -> Credential {
        Credential(credential(&self.expose(), claims))
    }

    /// Returns the claims of a credential that this token has issued, or `None` for the token
    /// itself, which allows everything.
    pub fn verify(&self, offered: &[u8]) -> Result<Option<Claims>, BadToken> {
        if self.matches(offered) {
            return Ok(None);
        }
        let claims = Credential(String::from_utf8_lossy(offered).into_owned()).claims();
        let is_issued = |&claims: &Claims| {
            self.derive(move |line| Some(credential(line, claims))).matches(offered)
        };
        match claims.filter(is_issued) {
            Some(claims) if claims.has_expired(credential::now()) => Err(BadToken::Expired),
            Some(claims) => Ok(Some(claims)),
            None => Err(BadToken::Wrong),
        }
    }

    /// Compares with each line in constant time.
    pub fn matches(&self, offered: &[u8]) -> bool {
        self.lines().iter().any(|line| line.as_bytes().ct_eq(offered).into())
    }

    /// A short name for each line, which gives nothing away.
    pub fn fingerprints(&self) -> String {
        let short = |line: &String| hex::encode(&mac(line, "fingerprint")[..4]);
        Vec::from_iter(self.lines().iter().map(short)).join(" ")
    }

    /// Shows which lines the service has of the `secret` that this token stands for.
    pub fn measure(&self, secret: &str, scrape: &mut Scrape) {
        let help = "The lines of a secret that the service has, in their order";
        let fingerprints = self.fingerprints();
        let labels: crate::metrics::Labels =
            &[("secret", &secret), ("fingerprints", &fingerprints)];
        scrape.flag("flint_secret_info", help, labels, true);
    }
}

impl From<&Credential> for Token {
    fn from(credential: &Credential) -> Token {
        Token::fixed(vec![credential.0.clone()])
    }
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Token(hidden)")
    }
}

#[cfg(test)]
mod tests {
    use flint_proto::credential::Grant;

    use super::*;

    #[test]
    fn neighbouring_steps_of_a_rotation_accept_each_other() {
        let steps = ["old", "\u{feff}old\r\n\r\n new\r\n", "new\nold", "new\n"];
        let steps = steps.map(|text| Token::new(text).unwrap());
        let (tenant, branch) = ("1".repeat(32).parse().unwrap(), "2".repeat(32).parse().unwrap());
        let claims = Claims { tenant, branch, grant: Grant::Wal, issued: 0, expires: 0 };
        for (from, to, is_accepted) in [
            (0, 1, true),
            (1, 0, true),
            (1, 2, true),
            (2, 1, true),
            (2, 3, true),
            (3, 2, true),
            (2, 0, false),
            (1, 3, false),
        ] {
            let (from, to) = (&steps[from], &steps[to]);
            let metrics = from.for_agent("a").metrics_part().expose();
            let verdicts = [
                to.verify(from.expose().as_bytes()) == Ok(None),
                to.verify(from.issue(claims).0.as_bytes()) == Ok(Some(claims)),
                to.for_routers().matches(from.for_routers().expose().as_bytes()),
                to.for_metrics().matches(metrics.as_bytes()),
            ];
            assert_eq!(verdicts, [is_accepted; 4]);
            let keys = from.router_keys(branch);
            assert!(from.gives_router_keys(branch, &keys) && !to.gives_router_keys(branch, &keys));
        }
        assert!(!steps[0].metrics_part().matches(b""));
        assert!(["", " \n", "a\nb c", &"a\n".repeat(9)].iter().all(|it| Token::new(it).is_err()));
    }
}
