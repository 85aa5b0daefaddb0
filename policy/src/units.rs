//! Sizes, rates and durations as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

const BINARY_UNITS: [(&str, u64); 4] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
const DECIMAL_UNITS: [(&str, u64); 4] =
    [("TB", 1_000_000_000_000), ("GB", 1_000_000_000), ("MB", 1_000_000), ("kB", 1_000)];

impl Size {
    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let invalid =
            || format!("{text:?} is not a size\nwrite a number and a unit, such as \"10MB\" or \"1.5 GiB\"");
        let (number, unit) =
            text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len()));
        let number = number.replace('_', "");
        let unit = unit.trim().to_ascii_uppercase();
        let factor = match unit.as_str() {
            "" | "B" | "BYTE" | "BYTES" => 1,
            "K" | "M" | "G" | "T" => {
                return Err(format!(
                    "{text:?} could be decimal or binary\nwrite \"{number}{unit}B\" or \"{number}{unit}iB\""
                ));
            }
            _ => {
                let mut units = BINARY_UNITS.iter().chain(&DECIMAL_UNITS);
                let kubernetes_style = format!("{unit}B");
                let known = |name: &str| {
                    name.eq_ignore_ascii_case(&unit) || name.eq_ignore_ascii_case(&kubernetes_style)
                };
                units.find(|(name, _)| known(name)).ok_or_else(invalid)?.1
            }
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
        if fraction.len() > 9 || (factor == 1 && !fraction.is_empty()) {
            return Err(invalid());
        }
        let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| invalid())?;
        let bytes = u128::from(digits) * u128::from(factor) / 10u128.pow(fraction.len() as u32);
        // The top half stays free, so that sums of sizes can't overflow.
        let bytes = i64::try_from(bytes).map_err(|_| format!("{text:?} is too large\nthe limit is 8 EiB"))?;
        Ok(Self(bytes.unsigned_abs()))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = |units: &[(&'static str, u64)]| {
            let fitting = units.iter().find(|(_, factor)| self.0 >= *factor);
            fitting.filter(|(_, factor)| self.0.is_multiple_of(*factor)).copied()
        };
        if let Some((name, factor)) = exact(&BINARY_UNITS).or_else(|| exact(&DECIMAL_UNITS)) {
            return f.pad(&format!("{} {name}", self.0 / factor));
        }
        match BINARY_UNITS.iter().find(|(_, factor)| self.0 >= *factor) {
            Some((name, factor)) => f.pad(&format!("{:.1} {name}", self.0 as f64 / *factor as f64)),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}

/// So many requests in so long.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rate {
    pub count: u32,
    pub per: Duration,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("{text:?} is not a rate\nwrite a count and a unit, such as \"50/s\" or \"600/min\"");
        let (count, unit) = text.split_once('/').ok_or_else(invalid)?;
        let seconds = match unit.trim().to_ascii_lowercase().as_str() {
            "s" | "sec" | "second" => 1,
            "m" | "min" | "minute" => 60,
            "h" | "hour" => 3600,
            _ => return Err(invalid()),
        };
        let count = count.trim().parse().ok().filter(|count| *count > 0).ok_or_else(invalid)?;
        Ok(Self { count, per: Duration::from_secs(seconds) })
    }
}

/// Reads `90s`, `1h 30m` or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    let text = text.trim();
    let duration = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    duration.ok().filter(|duration| !duration.is_zero() && *duration <= TEN_YEARS).ok_or_else(|| {
        format!("{text:?} is not a duration\nwrite a time above zero and under ten years, such as \"30s\" or \"1h 30m\"")
    })
}

/// For what is deleted at that age, where a bare 30 is more likely meant as days than as seconds.
pub fn parse_age(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<u64>() {
        Ok(number) => Err(format!("{number} has no unit\nwrite one, such as \"{number}d\"")),
        Err(_) => parse_duration(text),
    }
}
