//! Random values from the kernel.

/// Returns `bytes` random bytes, in hexadecimal.
pub fn random_hex(bytes: usize) -> String {
    let mut random = vec![0; bytes];
    getrandom::fill(&mut random).expect("the kernel supplies random bytes");
    hex::encode(random)
}

pub fn random_number() -> u64 {
    getrandom::u64().expect("the kernel supplies random bytes")
}
