//! Telling whether a password is a role's. That the source let us in does not show it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// `stored` is `rolpassword`.
pub fn matches(stored: &str, role: &str, password: &str) -> bool {
    stored == postgres_protocol::password::md5(password.as_bytes(), role)
        || matches_scram(stored, password).unwrap_or(false)
}

/// RFC 5802. A password that SASLprep would change does not match, and is replaced.
fn matches_scram(stored: &str, password: &str) -> Option<bool> {
    let (iterations, rest) = stored.strip_prefix("SCRAM-SHA-256$")?.split_once(':')?;
    let (salt, keys) = rest.split_once('$')?;
    let (_, server_key) = keys.split_once(':')?;

    let first = [BASE64.decode(salt).ok()?, 1u32.to_be_bytes().into()].concat();
    let mut round = hmac(password.as_bytes(), &first);
    let mut salted = round;
    for _ in 1..iterations.parse::<u32>().ok()? {
        round = hmac(password.as_bytes(), &round);
        salted.iter_mut().zip(round).for_each(|(sum, byte)| *sum ^= byte);
    }
    Some(BASE64.decode(server_key).ok()? == hmac(&salted, b"Server Key"))
}

fn hmac(key: &[u8], message: &[u8]) -> [u8; 32] {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("any length will do");
    mac.chain_update(message).finalize().into_bytes().into()
}

#[cfg(test)]
mod tests {
    use postgres_protocol::password::{md5, scram_sha_256};

    use super::*;

    #[test]
    fn only_the_right_password_matches() {
        for stored in [scram_sha_256(b"right"), md5(b"right", "postgres")] {
            assert!(matches(&stored, "postgres", "right"));
            assert!(!matches(&stored, "postgres", "wrong"));
        }
        assert!(!matches("", "postgres", ""));
    }
}
