//! Encrypting passwords with keys that are not in the database, and so not in its backups.

use std::path::Path;

use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use flint_service::Token;
use sha2::{Digest, Sha256};

const KEY_FILE: &str = "password-key";

/// A password is encrypted once with each key, and any one of them opens it. So the key file or
/// the storage token can be lost or replaced, and no password is lost while the other stays.
#[derive(Clone)]
pub struct Keys(Vec<[u8; 32]>);

impl Keys {
    pub fn new(secrets: &[&Token]) -> Keys {
        let derive = |it: &&Token| Sha256::digest(format!("passwords {}", it.expose())).into();
        Keys(secrets.iter().map(derive).collect())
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
        let copies = self.0.iter().map(|key| {
            let mut bytes = password.as_bytes().to_vec();
            let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
            let nonce = key.seal_in_place_append_tag(Aad::from(branch), &mut bytes).ok()?;
            Some(hex::encode([&nonce.as_ref()[..], &bytes].concat()))
        });
        Ok(copies.collect::<Option<Vec<_>>>().context("cannot encrypt a password")?.join(" "))
    }

    /// Returns the password, and whether every key opens it.
    pub(super) fn open(&self, branch: &str, sealed: &str) -> Option<(String, bool)> {
        let open = |key: &[u8; 32], copy: &str| {
            let mut bytes = hex::decode(copy).ok()?;
            let (nonce, rest) = bytes.split_at_mut_checked(NONCE_LEN)?;
            let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
            let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
            String::from_utf8(key.open_in_place(nonce, Aad::from(branch), rest).ok()?.to_vec()).ok()
        };
        let opened = self.0.iter().filter_map(|key| sealed.split(' ').find_map(|it| open(key, it)));
        let mut opened: Vec<_> = opened.collect();
        let opens_with_all = opened.len() == self.0.len();
        Some((opened.pop()?, opens_with_all))
    }
}
