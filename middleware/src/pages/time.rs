//! Writes times and durations for people. A page has no script, so it cannot know their time zone.

use jiff::Timestamp;

const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// A point in time, as a `<time>` element shows it.
pub(crate) struct Moment(Timestamp);

impl Moment {
    /// Creates the moment `seconds` after the Unix epoch.
    pub fn at(seconds: u64) -> Self {
        let seconds = i64::try_from(seconds).unwrap_or(i64::MAX);
        Self(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX))
    }

    /// Returns the RFC 3339 form, for the `datetime` attribute.
    pub fn exact(&self) -> String {
        self.0.to_string()
    }

    /// Returns text such as `3 Feb 2027, 14:05 UTC`.
    pub fn words(&self) -> String {
        self.0.strftime("%-d %b %Y, %H:%M UTC").to_string()
    }
}

/// Returns text such as `30 days` or `90 minutes`. It rounds up, so that "at most" stays true.
pub(crate) fn duration(seconds: u64) -> String {
    for (length, unit) in [(DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")] {
        if seconds >= 3 * length || (seconds >= length && seconds.is_multiple_of(length)) {
            return count(seconds.div_ceil(length), unit);
        }
    }
    count(seconds, "second")
}

fn count(number: u64, unit: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{number} {unit}{plural}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_names_its_zone() {
        let moment = Moment::at(1_801_663_500);
        assert_eq!(moment.words(), "3 Feb 2027, 14:05 UTC");
        assert_eq!(moment.exact(), "2027-02-03T14:05:00Z");
        assert!(Moment::at(u64::MAX).words().contains("9999"));
    }

    #[test]
    fn a_duration_is_never_understated() {
        for (seconds, words) in [
            (1, "1 second"),
            (90, "90 seconds"),
            (HOUR, "1 hour"),
            (90 * MINUTE, "90 minutes"),
            (36 * HOUR, "36 hours"),
            (30 * DAY, "30 days"),
            (30 * DAY + 1, "31 days"),
        ] {
            assert_eq!(duration(seconds), words);
        }
    }
}
