//! The `--time FROM..TO` filter: durations since the start, or times of day.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::units::parse_duration;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Open,
    SinceStart(u64),
    Clock(Time),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TimeRange(Moment, Moment);

impl FromStr for TimeRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || "write a range like 2s..5s, ..500ms or 14:32..14:35".to_owned();
        let moment = |text: &str| match text.trim() {
            "" => Ok(Moment::Open),
            clock if clock.find(':') == Some(1) => format!("0{clock}")
                .parse()
                .map(Moment::Clock)
                .map_err(|_| wrong()),
            clock if clock.contains(':') => clock.parse().map(Moment::Clock).map_err(|_| wrong()),
            duration => parse_duration(duration)
                .map(|since| Moment::SinceStart(since.as_nanos() as u64))
                .map_err(|_| wrong()),
        };
        let (from, to) = text.split_once("..").ok_or_else(wrong)?;
        match (moment(from)?, moment(to)?) {
            (Moment::SinceStart(from), Moment::SinceStart(to)) if from >= to => {
                Err("the range must end after it starts".to_owned())
            }
            (from, to) => Ok(Self(from, to)),
        }
    }
}

impl fmt::Display for TimeRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = [self.0, self.1].map(|moment| match moment {
            Moment::Open => String::new(),
            Moment::SinceStart(since) => format!("{:?}", Duration::from_nanos(since)),
            Moment::Clock(time) => time.to_string(),
        });
        write!(formatter, "{from}..{to}")
    }
}

impl TimeRange {
    /// In nanoseconds since `started`, which is in nanoseconds since 1970. A time of day means its
    /// occurrence nearest to the middle of the run, so that a run through midnight needs no dates.
    pub fn resolve(&self, started: u64, elapsed: u64, zone: &TimeZone) -> Range<u64> {
        let middle = i128::from(started) + i128::from(elapsed / 2);
        let nearest = |time: Time| {
            let date = Timestamp::from_nanosecond(middle)
                .ok()?
                .to_zoned_datetime(zone.clone())
                .date();
            let on = |days: i64| {
                Some(
                    zone.to_timestamp(date.checked_add(days.days()).ok()?.to_datetime(time))
                        .ok()?
                        .as_nanosecond(),
                )
            };
            let nearest = [-1, 0, 1]
                .into_iter()
                .filter_map(on)
                .min_by_key(|at| at.abs_diff(middle))?;
            Some(u64::try_from(nearest - i128::from(started)).unwrap_or(0))
        };
        let resolve = |moment, open| match moment {
            Moment::Open => open,
            Moment::SinceStart(since) => since,
            Moment::Clock(time) => nearest(time).unwrap_or(open),
        };
        resolve(self.0, 0)..resolve(self.1, u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn a_run_through_midnight_needs_no_dates() {
        // The run starts at 23:58 on its clock, and lasts five minutes.
        let (started, zone) = (
            (86_400 - 3600 - 120) * SECOND,
            TimeZone::fixed(jiff::tz::offset(1)),
        );
        let resolve = |text: &str| {
            text.parse::<TimeRange>()
                .unwrap()
                .resolve(started, 300 * SECOND, &zone)
        };
        assert_eq!(resolve("23:59 .. 0:01:30"), 60 * SECOND..210 * SECOND);
        assert_eq!(resolve("23:00..1.5m"), 0..90 * SECOND);
        assert_eq!(resolve("2s.."), 2 * SECOND..u64::MAX);
    }

    #[test]
    fn malformed_ranges_are_refused() {
        for text in ["2s", "5s..2s", "25:00..", "a..b"] {
            assert!(text.parse::<TimeRange>().is_err(), "{text}");
        }
    }
}
