//! Five-field cron expressions, evaluated in a time zone.

use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::{ErrorKind, Result};

const MAX_EXPRESSION_BYTES: usize = 500;

pub struct Cron {
    pattern: croner::Cron,
    zone: TimeZone,
}

impl Cron {
    pub fn parse(expression: &str, zone: TimeZone) -> Result<Self> {
        let parser = CronParser::builder()
            // If six fields were allowed, the first would silently mean seconds.
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            // Without this rule, `30 2,14 * * *` loses a run when daylight saving time starts.
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let field_count = expression.split_whitespace().count();
        let pattern = match expression.trim() {
            text if text.len() > MAX_EXPRESSION_BYTES => Err("it is too long".into()),
            text if field_count != 5 && !text.starts_with('@') => Err(format!("it has {field_count} fields")),
            text if text.eq_ignore_ascii_case("@midnight") => {
                parser.build().parse("@daily").map_err(|error| error.to_string())
            }
            text => parser.build().parse(text).map_err(|error| error.to_string()),
        };
        let pattern = pattern.map_err(|cause| {
            ErrorKind::Invalid.with_message(format_args!(
                "cannot read `{expression:.80}` as cron: {}; give minute, hour, day, month and weekday in quotes, \
                 such as '0 9 * * mon-fri', or `@daily`",
                cause.trim_end_matches('.')
            ))
        })?;
        Ok(Self { pattern, zone })
    }

    /// Returns the matching times after `from`, in order.
    pub fn list_times_after(&self, from: Timestamp) -> impl Iterator<Item = Timestamp> {
        let find_next = |time: &Timestamp| {
            Some(self.pattern.find_next_occurrence(&self.truncate_to_second(*time)?, false).ok()?.timestamp())
        };
        std::iter::successors(find_next(&from), find_next)
    }

    /// Returns the next `count` times (at least one) after `from`. Fails if the expression never matches.
    pub fn list_upcoming_times(&self, from: Timestamp, count: usize) -> Result<Vec<Timestamp>> {
        let times: Vec<_> = self.list_times_after(from).take(count.max(1)).collect();
        if times.is_empty() {
            return Err(ErrorKind::Invalid.with_message(format_args!(
                "`{}` never fires, because no month has such a day; check the day and the month",
                self.pattern.as_str()
            )));
        }
        Ok(times)
    }

    pub(super) fn find_time_at_or_before(&self, time: Timestamp) -> Option<Timestamp> {
        Some(self.pattern.find_previous_occurrence(&self.truncate_to_second(time)?, true).ok()?.timestamp())
    }

    /// Returns an English description that includes the time zone.
    pub fn describe(&self) -> String {
        let zone = self.zone.iana_name().unwrap_or("local time");
        format!("{} ({zone})", self.pattern.describe().trim_end_matches('.'))
    }

    fn truncate_to_second(&self, time: Timestamp) -> Option<jiff::ZonedDateTime> {
        Some(Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(self.zone.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_times(expression: &str, from: &str, count: usize) -> Result<String> {
        let zone = TimeZone::get("America/New_York").unwrap();
        let times = Cron::parse(expression, zone.clone())?.list_upcoming_times(from.parse().unwrap(), count)?;
        let format_time =
            |time: &Timestamp| time.to_zoned_datetime(zone.clone()).strftime("%a %d %H:%M %Z").to_string();
        Ok(times.iter().map(format_time).collect::<Vec<_>>().join(", "))
    }

    #[test]
    fn expressions_follow_crontab_semantics() {
        for (expression, expected) in [
            ("0 9 * * 0", "Sun 03 09:00 EST, Sun 10 09:00 EST"),
            ("0 9 * * 7", "Sun 03 09:00 EST, Sun 10 09:00 EST"),
            ("0 9 * JAN Sat-Sun", "Sat 02 09:00 EST, Sun 03 09:00 EST"),
            ("0 9 5 * mon", "Mon 04 09:00 EST, Tue 05 09:00 EST"),
            ("5/30\t* * * *", "Fri 01 19:05 EST, Fri 01 19:35 EST"),
            ("@daily", "Sat 02 00:00 EST, Sun 03 00:00 EST"),
            ("@midnight", "Sat 02 00:00 EST, Sun 03 00:00 EST"),
        ] {
            assert_eq!(format_times(expression, "2027-01-02T00:00:00.5Z", 2).unwrap(), expected, "{expression}");
        }
    }

    #[test]
    fn a_fixed_time_runs_at_the_end_of_a_skipped_hour_and_once_in_a_repeated_one() {
        assert_eq!(
            format_times("30 2,14 * * *", "2027-03-14T00:00:00Z", 2).unwrap(),
            "Sun 14 03:00 EDT, Sun 14 14:30 EDT"
        );
        assert_eq!(
            format_times("30 1 * * *", "2027-11-07T00:00:00Z", 2).unwrap(),
            "Sun 07 01:30 EDT, Mon 08 01:30 EST"
        );
        assert_eq!(format_times("30 1 * * *", "2027-11-07T06:10:00Z", 1).unwrap(), "Mon 08 01:30 EST");
    }

    #[test]
    fn invalid_or_never_matching_expressions_are_rejected() {
        for expression in ["", "* * * *", "0 0 9 * * *", "61 * * * *", "@reboot", "@often", "é * * * *", "0 0 30 2 *"]
        {
            assert!(format_times(expression, "2027-01-01T00:00:00Z", 1).is_err(), "{expression}");
        }
    }

    #[test]
    fn mutated_expressions_are_rejected_or_yield_increasing_times() {
        let from = "2027-03-27T00:00Z".parse().unwrap();
        for text in agentd_testkit::generate_mutations(
            &["*/15 1-3 * * mon-fri", "30 2,14 1 jan 0", "@weekly", "5/15 * * * 7"],
            1000,
        ) {
            if let Ok(cron) = Cron::parse(&text, TimeZone::get("Europe/Berlin").unwrap()) {
                let times = Vec::from_iter([from].into_iter().chain(cron.list_times_after(from).take(4)));
                assert!(times.is_sorted_by(|a, b| a < b), "{text:?}");
                assert!(!cron.describe().is_empty(), "{text:?}");
            }
        }
    }
}
