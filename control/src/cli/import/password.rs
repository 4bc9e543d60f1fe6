//! Telling whether a password is a role's. A login to the source does not prove that, because the
//! source may trust this host without a password.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// `stored` is the role's `rolpassword` in `pg_authid`.
pub fn matches(stored: &str, role: &str, password: &str) -> bool {
    stored == postgres_protocol::password::md5(password.as_bytes(), role)
        || matches_scram(stored, password).unwrap_or(false)
}

/// Checks the server key as RFC 5802 defines it. A password that SASLprep would change does not
/// match, and so the import replaces it.
fn matches_scram(stored: &str, password: &str) -> Option<bool> {
    let (iterations, rest) = stored.strip_prefix("SCRAM-SHA-256$")?.split_once(':')?;
    let (salt, keys) = rest.split_once('$')?;
    let (_, server_key) = keys.split_once(':')?;

    let (salt, iterations) = (BASE64.decode(salt).ok()?, iterations.parse().ok()?);
    let salted = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password.as_bytes(), &salt, iterations);
    let mac = Hmac::<Sha256>::new_from_slice(&salted).ok()?.chain_update(b"Server Key");
    Some(mac.verify_slice(&BASE64.decode(server_key).ok()?).is_ok())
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
