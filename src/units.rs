//! Durations, sizes, counts and number lists, as users type them and as we print them.

use std::time::Duration;

/// Splits `1.5 ms` into its number and its lower-case suffix.
fn quantity(text: &str) -> Option<(f64, String)> {
    let text: String = text
        .chars()
        .filter(|c| !c.is_whitespace() && *c != '_')
        .collect();
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    Some((number.parse().ok()?, suffix.to_lowercase()))
}

fn scaled(number: f64, scale: f64) -> Option<u64> {
    let value = (number * scale).round();
    (value < 2_f64.powi(62)).then_some(value as u64)
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let nanoseconds = quantity(text).and_then(|(number, suffix)| {
        let scale = match suffix.as_str() {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" | "msec" => 1e6,
            "" | "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
            "m" | "min" | "mins" | "minute" | "minutes" => 60e9,
            "h" | "hr" | "hour" | "hours" => 3600e9,
            _ => return None,
        };
        scaled(number, scale)
    });
    nanoseconds
        .map(Duration::from_nanos)
        .ok_or_else(|| "write a duration like 500ms, 2s or 1.5m".to_owned())
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let bytes = quantity(text).and_then(|(number, suffix)| {
        let prefix = suffix
            .strip_suffix("ib")
            .or(suffix.strip_suffix('b'))
            .unwrap_or(&suffix);
        let power = ["", "k", "m", "g", "t"]
            .iter()
            .position(|known| *known == prefix)?;
        scaled(number, 1024_f64.powi(power as i32))
    });
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "write a size above zero, like 4K, 16M or 16MiB".to_owned())
}

/// A whole number above zero; `10k` and `2M` are in powers of 1000.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let count = quantity(text).and_then(|(number, suffix)| {
        let power = ["", "k", "m", "g"]
            .iter()
            .position(|known| *known == suffix)?;
        (power > 0 || number.fract() == 0.0).then(|| scaled(number, 1000_f64.powi(power as i32)))?
    });
    count
        .filter(|&count| count > 0)
        .ok_or_else(|| "write a whole number above zero, like 997 or 10k".to_owned())
}

/// A set of numbers written `0,2-5`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NumberList(pub Vec<u32>);

/// The most numbers that one range may hold: Linux has no more pids.
const LONGEST_RANGE: u32 = 1 << 22;

pub fn parse_list(text: &str) -> Result<NumberList, String> {
    let wrong = || "write numbers and ranges like 0,2-5".to_owned();
    let mut numbers = Vec::new();
    let parts: Vec<_> = text.split('-').map(str::trim).collect();
    for item in parts
        .join("-")
        .split([',', ' ', '\n'])
        .filter(|item| !item.is_empty())
    {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (u32, u32) = (
            first.parse().map_err(|_| wrong())?,
            last.parse().map_err(|_| wrong())?,
        );
        if first > last || last - first > LONGEST_RANGE || numbers.len() > LONGEST_RANGE as usize {
            return Err(wrong());
        }
        numbers.extend(first..=last);
    }
    numbers.sort_unstable();
    numbers.dedup();
    if numbers.is_empty() {
        Err(wrong())
    } else {
        Ok(NumberList(numbers))
    }
}

/// The inverse of [`parse_list`], for sorted numbers.
pub fn show_list(numbers: &[u32]) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers
        .chunk_by(|number, next| *next == number + 1)
        .map(show)
        .collect::<Vec<_>>()
        .join(",")
}

/// Three significant digits, in the largest of `units` (each `step` times the last) that leaves at
/// least 1.
fn three_digits(value: u64, step: f64, units: &[&str]) -> String {
    let (mut value, mut unit) = (value as f64, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        _ if unit == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[unit])
}

pub fn show_nanoseconds(nanoseconds: u64) -> String {
    if nanoseconds == 0 {
        "0".to_owned()
    } else {
        three_digits(nanoseconds, 1000.0, &[" ns", " µs", " ms", " s"])
    }
}

pub fn show_size(bytes: u64) -> String {
    three_digits(bytes, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

/// Exact below 100,000, and rounded above.
pub fn show_magnitude(count: u64) -> String {
    if count < 100_000 {
        show_count(count)
    } else {
        three_digits(count, 1000.0, &["", " K", " M", " G", " T"])
    }
}

/// Exact, with thousands separated.
pub fn show_count(count: u64) -> String {
    let mut digits = count.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// `1 sample`, `1,200 samples`.
pub fn counted(count: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        show_count(count),
        match count {
            1 => "",
            _ if noun.ends_with('s') => "es",
            _ => "s",
        }
    )
}

/// Never rounds a little to nothing, or nearly all to all.
pub fn show_share(part: u64, whole: u64) -> String {
    match percent(part, whole) {
        _ if part == 0 => "0%".to_owned(),
        _ if part == whole => "100%".to_owned(),
        ..0.1 => "under 0.1%".to_owned(),
        share => format!("{:.1}%", share.min(99.9)),
    }
}

pub fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        100.0 * part as f64 / whole as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_spaces_do_not_matter() {
        assert_eq!(parse_duration(" 1.5 M"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_duration("500MS"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_size("16 mib"), Ok(16 << 20));
        assert_eq!(parse_size("4K"), parse_size("4096"));
        assert_eq!(parse_count("10k"), Ok(10_000));
        assert_eq!(parse_list("5, 0 - 2,1\n"), Ok(NumberList(vec![0, 1, 2, 5])));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "-1", "1x", "1..2", "99999999999999999999999"] {
            assert!(
                parse_duration(text).is_err()
                    && parse_size(text).is_err()
                    && parse_count(text).is_err(),
                "{text}"
            );
        }
        for text in ["", "3-1", "a", "0-4000000000", "-1"] {
            assert!(parse_list(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(show_nanoseconds(999_600_000), "1.00 s");
        assert_eq!(show_nanoseconds(50_120_000), "50.1 ms");
        assert_eq!(show_size(1536), "1.50 KiB");
        assert_eq!(show_magnitude(350_000_052), "350 M");
        assert_eq!(
            [show_count(999), show_count(1000), show_count(1_234_567)],
            ["999", "1,000", "1,234,567"]
        );
    }
}
