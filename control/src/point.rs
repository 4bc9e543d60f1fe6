//! A point in a branch's history, and a length of time, as people and psql write them.

use std::time::Duration;

use chrono::{DateTime, NaiveDate, SecondsFormat, TimeDelta, Utc};
use flint_pg::Lsn;

const FORMATS: [&str; 2] = ["%Y-%m-%d %H:%M:%S%.f %#z", "%Y-%m-%d %H:%M %#z"];
const DATE_BYTES: usize = "2026-01-31".len();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Point {
    Lsn(Lsn),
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
        if let Some(length) = text.strip_suffix("ago") {
            let length = TimeDelta::from_std(parse_duration(length)?).ok();
            let time = length.and_then(|length| now.checked_sub_signed(length));
            return time.map(Point::Time).ok_or_else(|| format!("{text:?} is too long ago"));
        }

        let mut time = text.to_ascii_uppercase();
        if time.get(DATE_BYTES..=DATE_BYTES) == Some("T") {
            time.replace_range(DATE_BYTES..=DATE_BYTES, " ");
        }
        if let Some(rest) = ["Z", "UTC", "GMT"].iter().find_map(|zone| time.strip_suffix(zone)) {
            time = format!("{rest}+00");
        }
        let parse =
            |time: &str| FORMATS.iter().find_map(|it| DateTime::parse_from_str(time, it).ok());
        match parse(&time) {
            Some(time) => Ok(Point::Time(time.to_utc())),
            None if parse(&format!("{time}+00")).is_some() || time.parse::<NaiveDate>().is_ok() => {
                Err(format!(
                    "{text:?} has no time zone; write it like \"2026-01-31 14:30:00+01\", or with Z"
                ))
            }
            None => Err(format!(
                "{text:?} is neither an LSN nor a time; write it like 0/16B3748, \
                 \"2026-01-31 14:30:00+01\" or \"10m ago\""
            )),
        }
    }
}

impl std::fmt::Display for Point {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Point::Lsn(lsn) => lsn.fmt(f),
            Point::Time(time) => f.write_str(&time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
        }
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|_| format!("{text:?} is not a length of time; write it like 90s, 10m, 2h or 7d"))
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
        ] {
            assert_eq!(parse(text).as_deref(), Ok("2026-01-31T12:00:00Z"), "{text}");
        }
        assert_eq!(parse("2026-01-31 12:00:00.12345+00").unwrap(), "2026-01-31T12:00:00.123450Z");
        assert_eq!(
            (parse("a/ff").unwrap(), parse("A/FF").unwrap()),
            ("A/FF".into(), "A/FF".into())
        );
    }

    #[test]
    fn what_is_not_a_point_is_explained() {
        for (text, cause) in [
            ("2026-01-31 12:00:00", "has no time zone"),
            ("2026-01-31T12:00", "has no time zone"),
            ("2026-01-31", "has no time zone"),
            ("2026-02-31 12:00:00Z", "neither"),
            ("2026-01-3é", "neither"),
            ("0/xyz", "neither"),
            ("ten minutes ago", "not a length of time"),
            ("999999999y ago", "too long ago"),
        ] {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
