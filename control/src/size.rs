//! Sizes in bytes, written as Postgres writes them.

const UNITS: [&str; 5] = ["B", "kB", "MB", "GB", "TB"];

/// Reads `512MB`, and also `1.5GB`, `512 mb`, `512M` and `512MiB`. A kilobyte has 1024 bytes.
pub fn parse(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a size; write it like 512MB or 1.5GB");
    let lower = text.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let power = match lower.as_bytes()[number.len()..] {
        [b'b'] => Some(0),
        [prefix] | [prefix, b'b'] | [prefix, b'i', b'b'] => {
            b"kmgt".iter().position(|it| *it == prefix).map(|index| index as i32 + 1)
        }
        _ => None,
    };
    let number: f64 = number.trim().parse().map_err(|_| wrong())?;
    let bytes = number * 1024f64.powi(power.ok_or_else(wrong)?);
    (0.0..i64::MAX as f64).contains(&bytes).then_some(bytes as u64).ok_or_else(wrong)
}

/// Writes the largest unit that fits, with one decimal at most.
pub fn format(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(UNITS.len() as u32 - 1);
    let number = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    format!("{}{}", number.trim_end_matches(".0"), UNITS[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["512MB", " 512 MB ", "512mb", "512M", "512MiB", "0.5GB", "524288kB"] {
            assert_eq!(parse(text), Ok(512 << 20), "{text}");
        }
        for text in ["", "512", "MB", "-1MB", "1,5GB", "5PB", "nanGB", "1e30TB", "5 M B", "5éB"] {
            assert!(parse(text).is_err(), "{text}");
        }
        assert_eq!([0, 1023, 100 << 20, 3 << 29].map(format), ["0B", "1023B", "100MB", "1.5GB"]);
    }
}
