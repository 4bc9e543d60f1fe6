//! Encrypting passwords with keys that are not in the database, and so not in its backups.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use flint_service::Token;
use flint_service::metrics::Scrape;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

const KEY_FILE: &str = "password-key";

/// A password is encrypted once with each key, and any one of them opens it. So the key file or
/// the storage token can be lost or replaced, and no password is lost while the other stays.
#[derive(Clone)]
pub struct Keys {
    /// The storage token comes last.
    secrets: Vec<Token>,
    state: Arc<Mutex<State>>,
}

type Key = [u8; 32];

#[derive(Clone)]
struct State {
    /// One key for each line that the secrets had at the last look.
    present: Vec<Key>,
    /// The keys from before that, until no password has a copy for them.
    former: Vec<Key>,
}

fn derive(secrets: &[Token]) -> Vec<Key> {
    let lines = secrets.iter().flat_map(Token::lines);
    lines.map(|line| Sha256::digest(format!("passwords {line}")).into()).collect()
}

impl Keys {
    pub fn new(secrets: &[&Token]) -> Keys {
        let secrets = Vec::from_iter(secrets.iter().copied().cloned());
        let state = State { present: derive(&secrets), former: Vec::new() };
        Keys { secrets, state: Arc::new(state.into()) }
    }

    /// Takes the secrets as they are now. Returns whether passwords may have copies for other keys.
    pub(super) fn follow(&self) -> bool {
        let (now, mut state) = (derive(&self.secrets), self.state.lock());
        if now != state.present {
            let before = std::mem::replace(&mut state.present, now);
            state.former.extend(before);
        }
        !state.former.is_empty()
    }

    pub(super) fn forget_former(&self) {
        self.state.lock().former.clear();
    }

    pub(super) fn measure(&self, scrape: &mut Scrape) {
        if let [key, _] = &self.secrets[..] {
            key.measure(KEY_FILE, scrape);
        }
        let State { present, former } = self.state.lock().clone();
        if present != derive(&self.secrets) || !former.is_empty() {
            scrape.pending("the stored passwords");
        }
    }

    /// The default key file is beside the storage token's, where it outlives the controller's disk.
    pub fn load(key_file: Option<&Path>, storage_token_file: &Path) -> Result<Keys> {
        let storage_token = Token::load(storage_token_file)?;
        let default = storage_token_file.with_file_name(KEY_FILE);
        match Token::load_or_create(key_file.unwrap_or(&default)) {
            Ok(key) => Ok(Keys::new(&[&key, &storage_token])),
            // The folder may be read-only, as one with mounted secrets is.
            Err(error) if key_file.is_none() && !default.exists() => {
                tracing::info!("only the storage token opens the stored passwords: {error:#}");
                Ok(Keys::new(&[&storage_token]))
            }
            Err(error) => Err(error),
        }
    }

    /// The result opens only for the same `branch`.
    pub(super) fn seal(&self, branch: &str, password: &str) -> Result<String> {
        let keys = self.state.lock().present.clone();
        let copies = keys.iter().map(|key| {
            let mut bytes = password.as_bytes().to_vec();
            let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
            let nonce = key.seal_in_place_append_tag(Aad::from(branch), &mut bytes).ok()?;
            Some(hex::encode([&nonce.as_ref()[..], &bytes].concat()))
        });
        Ok(copies.collect::<Option<Vec<_>>>().context("cannot encrypt a password")?.join(" "))
    }

    /// Returns the password, and whether it is encrypted with just the present keys.
    pub(super) fn open(&self, branch: &str, sealed: &str) -> Option<(String, bool)> {
        let open = |key: &Key, copy: &str| {
            let mut bytes = hex::decode(copy).ok()?;
            let (nonce, rest) = bytes.split_at_mut_checked(NONCE_LEN)?;
            let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
            let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
            String::from_utf8(key.open_in_place(nonce, Aad::from(branch), rest).ok()?.to_vec()).ok()
        };
        let open = |key| sealed.split(' ').find_map(|copy| open(key, copy));
        let State { present, former } = &self.state.lock().clone();
        let mut opened = Vec::from_iter(present.iter().filter_map(open));
        let is_current = [opened.len(), sealed.split(' ').count()] == [present.len(); 2];
        Some((opened.pop().or_else(|| former.iter().find_map(open))?, is_current))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_for_a_key_that_has_gone_is_not_left_behind() {
        let keys = |text| Keys::new(&[&Token::new(text).unwrap()]);
        let sealed = keys("old\nnew").seal("branch", "secret").unwrap();
        let open = |text| keys(text).open("branch", &sealed).map(|it| it.1);
        assert_eq!(["new\nold", "new", "other"].map(open), [Some(true), Some(false), None]);
    }
}
