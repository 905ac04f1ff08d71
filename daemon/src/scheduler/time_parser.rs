//! Parses user-written times, durations and time zones.

use agentd_harness::Workspace;
use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp, ZonedDateTime};

use crate::{ErrorKind, Result};

const WEEKDAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

/// Returns the time zone called `name`, or the workspace's time zone if `name` is `None`.
pub(crate) fn resolve_time_zone(name: Option<&str>, workspace: &Workspace) -> Result<TimeZone> {
    // A machine with no zone set, such as a container, runs on UTC.
    let get_workspace_zone =
        || Ok(Some(workspace.time_zone()).filter(|zone| !zone.is_unknown()).unwrap_or(TimeZone::UTC));
    name.map_or_else(get_workspace_zone, parse_time_zone)
}

pub fn parse_time_zone(name: &str) -> Result<TimeZone> {
    TimeZone::get(name).map_err(|_| {
        ErrorKind::Invalid.with_message(format_args!("`{name}` is not a time zone; give one like `Europe/Berlin`"))
    })
}

/// Parses a non-negative duration, truncated to milliseconds. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<SignedDuration> {
    // The error below lists the accepted formats, and replaces the parser's errors.
    let span = text.trim().to_lowercase().parse::<Span>().ok();
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let duration = duration.filter(|duration| !duration.is_negative()).ok_or_else(|| {
        ErrorKind::Invalid.with_message(format_args!(
            "cannot read `{text}` as a length of time; write one like `90s`, `10m`, `1h30m` or `2d`"
        ))
    })?;
    Ok(SignedDuration::from_millis(duration.as_millis() as i64))
}

/// Parses an absolute or relative time, using `now` for the current time and the time zone.
pub fn parse_time(text: &str, now: &ZonedDateTime) -> Result<Timestamp> {
    parse_timestamp(text.trim(), now).ok_or_else(|| {
        ErrorKind::Invalid.with_message(format_args!(
            "cannot read `{text}` as a time; write one like `+90s`, `+1h30m`, `in 30m`, `17:00`, `tomorrow 9am`, \
             `2027-03-01 09:00` or `2027-03-01T09:00:00Z`"
        ))
    })
}

/// Like [`parse_time`], but rejects a time in the past.
pub(crate) fn parse_future_time(text: &str, now: &ZonedDateTime) -> Result<Timestamp> {
    let timestamp = parse_time(text, now)?;
    if timestamp < now.timestamp() {
        let format_local =
            |time: Timestamp| time.to_zoned_datetime(now.time_zone().clone()).strftime("%F %T %Z").to_string();
        return Err(ErrorKind::Invalid.with_message(format_args!(
            "`{text}` is {}, which is in the past; it is now {}, so give a later time",
            format_local(timestamp),
            format_local(now.timestamp())
        )));
    }
    // Stored and displayed times have millisecond precision, and a job must never run before its displayed time.
    Ok(Timestamp::from_millisecond(timestamp.as_millisecond()).unwrap_or(timestamp))
}

fn parse_timestamp(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    if let Ok(timestamp) = text.parse::<Timestamp>() {
        return Some(timestamp);
    }
    let text = text.to_lowercase();
    if text == "now" {
        return Some(now.timestamp());
    }
    if let Some(span) = text.strip_prefix('+').or(text.strip_prefix("in ")) {
        return Some(now.checked_add(span.trim().parse::<Span>().ok()?).ok()?.timestamp());
    }
    let text = match text.split_once('t') {
        Some((date, time)) if date.parse::<Date>().is_ok() => format!("{date} {time}"),
        _ => text,
    };
    let mut words: Vec<_> = text.split_whitespace().filter(|word| *word != "at").collect();
    let day = words.iter().enumerate().find_map(|(index, word)| Some((index, parse_day(word, now.date())?)));
    let candidates = match day {
        Some((index, dates)) => {
            words.remove(index);
            dates
        }
        None => [now.date(), now.date().tomorrow().ok()?],
    };
    let time = parse_time_of_day(&words.concat())?;
    let [first, second] = candidates.map(|date| now.time_zone().to_timestamp(date.to_datetime(time)).ok());
    first.filter(|first| *first >= now.timestamp()).or(second)
}

/// Returns the date that `word` names, and the date to use if the time of day has already passed on the first.
fn parse_day(word: &str, today: Date) -> Option<[Date; 2]> {
    match (word, WEEKDAYS.iter().position(|day| word.len() >= 3 && day.starts_with(word))) {
        ("today", _) => Some([today; 2]),
        ("tomorrow", _) => Some([today.tomorrow().ok()?; 2]),
        (_, Some(index)) => {
            let weekday = Weekday::from_monday_zero_offset(index as i8).ok()?;
            let next = today.nth_weekday(1, weekday).ok()?;
            Some([if today.weekday() == weekday { today } else { next }, next])
        }
        _ => Some([Date::strptime("%Y-%m-%d", word).ok().filter(|date| date.year() >= 1000)?; 2]),
    }
}

/// Parses `17:00`, `17:00:30`, `9am`, `9:30pm` or `noon`. A bare number is ambiguous between AM and PM, and is
/// rejected.
fn parse_time_of_day(text: &str) -> Option<Time> {
    match text {
        "noon" => Time::new(12, 0, 0, 0).ok(),
        "midnight" => Some(Time::midnight()),
        _ => ["%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p"].iter().find_map(|format| Time::strptime(format, text).ok()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_test_time() -> ZonedDateTime {
        "2027-03-13T18:00:00-05:00[America/New_York]".parse().unwrap()
    }

    #[test]
    fn each_time_format_is_parsed_in_the_local_zone() {
        for (text, utc) in [
            ("+90s", "2027-03-13T23:01:30Z"),
            ("+1h30m", "2027-03-14T00:30:00Z"),
            ("in 30m", "2027-03-13T23:30:00Z"),
            ("In 2 Hours", "2027-03-14T01:00:00Z"),
            ("19:00", "2027-03-14T00:00:00Z"),
            ("today 7:15 pm", "2027-03-14T00:15:00Z"),
            // Daylight saving time starts overnight.
            ("17:00", "2027-03-14T21:00:00Z"),
            ("+1d", "2027-03-14T22:00:00Z"),
            ("tomorrow 9am", "2027-03-14T13:00:00Z"),
            ("9AM Tomorrow", "2027-03-14T13:00:00Z"),
            ("tomorrow at 2:30", "2027-03-14T07:30:00Z"),
            ("tomorrow 12am", "2027-03-14T05:00:00Z"),
            ("sat noon", "2027-03-20T16:00:00Z"),
            ("2027-04-01 09:00", "2027-04-01T13:00:00Z"),
            ("2027-04-01T09:00:05", "2027-04-01T13:00:05Z"),
            ("2027-04-01T09:00:00+02:00", "2027-04-01T07:00:00Z"),
        ] {
            assert_eq!(parse_future_time(text, &get_test_time()).unwrap().to_string(), utc, "{text}");
        }
    }

    #[test]
    fn past_and_ambiguous_times_are_rejected() {
        for text in ["today 17:00", "2020-01-01 09:00", "2020-01-01T00:00:00Z", "in 5m ago"] {
            assert!(parse_future_time(text, &get_test_time()).unwrap_err().message.contains("in the past"), "{text}");
        }
        for text in ["", "5", "+5", "25:00", "13pm", "tomorrow", "2027-04-01", "2027-02-30 09:00", "+99999y", "é"] {
            assert!(parse_future_time(text, &get_test_time()).unwrap_err().message.contains("cannot read"), "{text}");
        }
    }

    #[test]
    fn mutated_input_is_rejected_or_round_trips() {
        let now = "2027-03-27T23:30:00+01:00[Europe/Berlin]".parse::<ZonedDateTime>().unwrap();
        let samples = [
            "+1h30m",
            "in 30m",
            "17:00",
            "tomorrow at 2:30am",
            "fri 9pm",
            "2027-03-01 09:00",
            "2028-01-01T09:00:00Z",
            "2d",
        ];
        for text in agentd_testkit::generate_mutations(&samples, 3000) {
            if let Ok(duration) = parse_duration(&text) {
                assert!(!duration.is_negative(), "{text:?}");
            }
            if let Ok(time) = parse_future_time(&text, &now) {
                assert_eq!(parse_future_time(&time.to_string(), &now).ok(), Some(time), "{text:?}");
            }
        }
    }
}
