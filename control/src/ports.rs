//! Choosing ports that have to be free again after every restart.

use std::ops::RangeInclusive;

pub const SERVICE_PORTS: RangeInclusive<u16> = 15000..=19999;
pub const ENDPOINT_PORTS: RangeInclusive<u16> = 20000..=32767;

/// The ports of `range`, from a random one on, so that installations side by side rarely meet.
///
/// The ports that the kernel gives to outgoing connections come last: a connection
/// could take one while its owner is stopped.
pub fn candidates(range: RangeInclusive<u16>) -> impl Iterator<Item = u16> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range");
    let text = text.unwrap_or_default();
    let mut bounds = text.split_whitespace().filter_map(|number| number.parse().ok());
    let ephemeral = bounds.next().unwrap_or(32768)..=bounds.next().unwrap_or(60999);
    let random = getrandom::u32().expect("the kernel supplies random bytes") as usize;
    let mut ports: Vec<u16> = range.collect();
    let first = random % ports.len().max(1);
    ports.rotate_left(first);
    ports.sort_by_key(|port| ephemeral.contains(port));
    ports.into_iter()
}
