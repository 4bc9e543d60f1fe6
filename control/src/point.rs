//! A point in a branch's history, as people, psql and `date` write it.

use chrono::{DateTime, Datelike, NaiveDate, NaiveDateTime, SecondsFormat, TimeDelta, Utc};
use flint_pg::Lsn;
use flint_service::parse_duration;

use crate::time_zone;

/// The ways to write a time before its zone. The first that matches is used.
const FORMATS: [&str; 7] = [
    "%Y-%m-%d %H:%M:%S%.f",
    "%Y-%m-%d %H:%M",
    "%a, %d %b %Y %H:%M:%S",   // date -R
    "%a %b %d %H:%M:%S %Y",    // date in the C locale
    "%a %b %d %I:%M:%S %p %Y", // date in en_US
    "%a %d %b %Y %I:%M:%S %p", // date in en_US, with some versions of glibc
    "%a %d %b %H:%M:%S %Y",    // date in en_GB
];
const TIME_EXAMPLE: &str = "\"2026-01-31 14:30:00+01\"";
const DATE_BYTES: usize = "2026-01-31".len();

#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub enum Point {
    Lsn(Lsn),
    #[display("{}", _0.to_rfc3339_opts(SecondsFormat::AutoSi, true))]
    Time(DateTime<Utc>),
}

impl Point {
    pub fn parse(text: &str, now: DateTime<Utc>) -> Result<Point, String> {
        let text = text.trim();
        if let Ok(lsn) = text.parse() {
            return Ok(Point::Lsn(lsn));
        }
        if text.eq_ignore_ascii_case("now") {
            return Ok(Point::Time(now));
        }
        // A time is tried first, because America/Chicago ends with "ago" too.
        if let Some(time) = parse_time(text) {
            let advice =
                format!("write it like {TIME_EXAMPLE}, or with Z or a zone like Europe/Berlin");
            return time.map(Point::Time).map_err(|reason| format!("{text:?} {reason}; {advice}"));
        }
        if !text.to_ascii_lowercase().ends_with("ago") {
            return Err(format!(
                "{text:?} is neither an LSN nor a time; write it like 0/16B3748, \
                 {TIME_EXAMPLE} or \"10m ago\""
            ));
        }
        let length = TimeDelta::from_std(parse_duration(&text[..text.len() - "ago".len()])?).ok();
        let time = length.and_then(|length| now.checked_sub_signed(length));
        time.map(Point::Time).ok_or_else(|| format!("{text:?} is too long ago"))
    }
}

/// Reads a time in the future: a duration from `now`, or a time with its zone.
pub fn parse_expiry(text: &str, now: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
    let time = parse_time(text).unwrap_or_else(|| {
        let length = TimeDelta::from_std(parse_duration(text)?).ok();
        let time = length.and_then(|it| now.checked_add_signed(it));
        Ok(time.unwrap_or(DateTime::<Utc>::MAX_UTC))
    });
    match time {
        Ok(time) if time <= now => Err(format!("the expiry {text:?} is not in the future")),
        Ok(time) if time.year() > 9999 => Err(format!("the expiry {text:?} is too far away")),
        Ok(time) => Ok(time),
        Err(cause) => {
            Err(format!("the expiry is wrong ({cause}); write it like 7d or {TIME_EXAMPLE}"))
        }
    }
}

/// Returns `None` if the text is no time at all, and an error if its zone is missing or unusable.
fn parse_time(text: &str) -> Option<Result<DateTime<Utc>, String>> {
    let mut words: Vec<_> = text.split_whitespace().collect();
    // `date` prints the zone before the year.
    if let [_, _, _, .., zone, year] = &mut words[..]
        && !zone.starts_with(|first: char| first.is_ascii_digit())
        && year.len() == 4
        && year.bytes().all(|byte| byte.is_ascii_digit())
    {
        std::mem::swap(zone, year);
    }
    let mut text = words.join(" ").to_ascii_uppercase();
    // ISO 8601 has a T after the date, and may have a comma before a fraction, as `date -Ins` does.
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        text = text.replace(',', ".");
        if text.get(DATE_BYTES..=DATE_BYTES) == Some("T") {
            text.replace_range(DATE_BYTES..=DATE_BYTES, " ");
        }
    }
    let split = FORMATS.iter().find_map(|it| NaiveDateTime::parse_and_remainder(&text, it).ok());
    let (local, zone) = split.or_else(|| Some((text.parse::<NaiveDate>().ok()?.into(), "")))?;
    let zone = zone.trim();
    match DateTime::parse_from_str(&format!("{local} {zone}"), "%Y-%m-%d %H:%M:%S%.f %#z") {
        Ok(time) => Some(Ok(time.to_utc())),
        Err(_) if zone.is_empty() => Some(Err("has no time zone".into())),
        Err(_) => zone.starts_with(char::is_alphabetic).then(|| time_zone::to_utc(local, zone)),
    }
}

pub fn time_of(micros: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_micros(micros).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<String, String> {
        let now = "2026-01-31T12:10:00Z".parse().unwrap();
        Point::parse(text, now).map(|point| point.to_string())
    }

    #[test]
    fn one_time_has_many_spellings() {
        for text in [
            "2026-01-31T12:00:00Z",
            "2026-01-31t12:00:00z",
            "2026-01-31 12:00:00+00",
            " 2026-01-31 12:00:00.000000 UTC\r\n",
            "2026-01-31 13:00+01",
            "2026-01-31 17:30:00+05:30",
            "2026-01-31 17:30:00 +0530",
            "2026-01-31T04:00:00-08",
            "10m ago",
            "10 minutes ago",
            "9m 60s ago",
            "600S Ago",
            "2026-01-31T13:00:00,000000000+01:00",
            "2026-01-31 13:00 Europe/Berlin",
            "2026-01-31 06:00 america/chicago",
            "2026-01-31 14:00 CEST",
            "Sat Jan 31 13:00:00 CET 2026",
            "Sat Jan 31 09:00:00 -03 2026",
            "Sat Jan 31 07:00:00\u{202f}AM EST 2026",
            "Sat 31 Jan 2026 09:00:00 PM JST",
            "Sat 31 Jan 12:00:00 GMT 2026",
            "Sat, 31 Jan 2026 13:00:00 +0100",
        ] {
            assert_eq!(parse(text).as_deref(), Ok("2026-01-31T12:00:00Z"), "{text}");
        }
        assert_eq!(parse("Sat, 31 Oct 2026 12:00:00 +0000").unwrap(), "2026-10-31T12:00:00Z");
        assert_eq!(parse("2026-01-31 12:00:00.12345+00").unwrap(), "2026-01-31T12:00:00.123450Z");
        assert_eq!(
            (parse("a/ff").unwrap(), parse("A/FF").unwrap()),
            ("A/FF".into(), "A/FF".into())
        );
    }

    #[test]
    fn an_expiry_is_in_the_future() {
        let parse = |text| parse_expiry(text, "2026-01-31T12:00:00Z".parse().unwrap());
        assert_eq!(parse(" 1d").unwrap(), parse("2026-02-01 13:00+01").unwrap());
        for (text, cause) in [
            ("0s", "not in the future"),
            ("2026-01-31 12:00+01", "not in the future"),
            ("2026-02-01", "has no time zone"),
            ("999999999y", "too far away"),
            ("1h ago", "not a length of time"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_point_is_explained() {
        for (text, cause) in [
            ("2026-01-31 12:00:00", "has no time zone"),
            ("2026-01-31T12:00", "has no time zone"),
            ("2026-01-31", "has no time zone"),
            ("Sat Jan 31 13:00:00 2026", "has no time zone"),
            ("2026-02-31 12:00:00Z", "neither"),
            ("2026-01-3é", "neither"),
            ("0/xyz", "neither"),
            ("ten minutes ago", "not a length of time"),
            ("999999999y ago", "too long ago"),
            ("10M ago", "minutes or months"),
            ("1h30M ago", "minutes or months"),
            ("2026-01-31 12:00 Europe/Berlim", "unknown time zone"),
            ("2026-01-31 12:00 UTC+2", "unknown time zone"),
            ("2026-01-31 12:00 IST", "is ambiguous: IST is"),
            ("2026-07-31 12:00 PST", "+08:00 in Asia/Manila"),
            ("2026-10-25 02:30 Europe/Berlin", "put back"),
            ("2026-03-29 02:30 Europe/Berlin", "put forward"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
