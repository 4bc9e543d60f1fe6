//! Turning a local time into UTC, given a zone's abbreviation or its name in the IANA database.

use chrono::offset::LocalResult;
use chrono::{DateTime, FixedOffset, NaiveDateTime, Offset, TimeDelta, TimeZone, Utc};
use chrono_tz::{OffsetName, TZ_VARIANTS, Tz};

/// Letter case does not matter. An error is the reason, worded to follow the text that was typed.
pub fn to_utc(local: NaiveDateTime, zone: &str) -> Result<DateTime<Utc>, String> {
    // An abbreviation wins over a name, so that CET is +01 in summer too, as it is in Postgres.
    let mut meanings = meanings(zone, local);
    let times = if let Some((one, here)) = meanings.next() {
        if let Some((other, there)) = meanings.find(|(other, _)| *other != one) {
            return Err(format!("is ambiguous: {zone} is {one} in {here} and {other} in {there}"));
        }
        one.from_local_datetime(&local).map(|time| time.to_utc())
    } else {
        let named = TZ_VARIANTS.iter().find(|it| it.name().eq_ignore_ascii_case(zone));
        named.ok_or("has an unknown time zone")?.from_local_datetime(&local).map(|it| it.to_utc())
    };
    match times {
        LocalResult::Single(time) => Ok(time),
        LocalResult::Ambiguous(..) => Err("is ambiguous: the clocks were put back over it".into()),
        LocalResult::None => Err("does not exist: the clocks were put forward over it".into()),
    }
}

/// The zones that use an abbreviation, each with the offset that it means there. All four seasons
/// around `near` count, because otherwise PST in July would silently mean the Philippines.
fn meanings(abbreviation: &str, near: NaiveDateTime) -> impl Iterator<Item = (FixedOffset, Tz)> {
    let seasons = (-2..2).filter_map(move |it| near.checked_add_signed(TimeDelta::weeks(13 * it)));
    seasons.flat_map(move |time| {
        TZ_VARIANTS.iter().filter_map(move |zone| {
            let offset = zone.offset_from_utc_datetime(&time);
            offset.abbreviation()?.eq_ignore_ascii_case(abbreviation).then(|| (offset.fix(), *zone))
        })
    })
}
