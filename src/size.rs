//! Sizes as people write and read them.

use std::fmt;

/// A number of bytes that prints as `1.50 GiB` and parses from `2GiB`, `512 MB` or `4096`.
///
/// `KiB`, `MiB`, `GiB`, `TiB` and the bare letters `K`, `M`, `G`, `T` are powers of 1,024;
/// `kB`, `MB`, `GB` and `TB` are powers of 1,000. Letter case is ignored.
///
/// ```
/// use gpugc::Bytes;
///
/// assert_eq!("1.5 GiB".parse::<Bytes>()?, Bytes(3 << 29));
/// assert_eq!(Bytes(3 << 29).to_string(), "1.50 GiB");
/// # Ok::<(), gpugc::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = if power == 0 { 0 } else { 2 };
        f.pad(&format!("{value:.decimals$} {unit}"))
    }
}

pub(crate) fn parse(text: &str) -> Result<usize, String> {
    let not_a_size = || format!("{text:?} is not a size such as 4096, 512MiB or 1.5GiB");
    let too_large = || format!("{text:?} is too large");
    let number = text.trim().trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: usize = match text.trim()[number.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "t" | "ti" | "tib" => 1 << 40,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "tb" => 1_000_000_000_000,
        _ => return Err(not_a_size()),
    };
    let number = number.trim_end();
    if !number.bytes().all(|b| b.is_ascii_digit() || b == b'.') {
        return Err(not_a_size());
    }
    if let Ok(whole) = number.parse::<usize>() {
        return whole.checked_mul(unit).ok_or_else(too_large);
    }
    let bytes = number.parse::<f64>().map_err(|_| not_a_size())? * unit as f64;
    if bytes >= usize::MAX as f64 {
        Err(too_large())
    } else if unit == 1 && bytes.fract() != 0.0 {
        Err(not_a_size())
    } else {
        Ok(bytes.round() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_usual_spellings() {
        for (text, bytes) in [
            ("4096", 4096),
            (" 2GiB\n", 2 << 30),
            ("2 gib", 2 << 30),
            ("2G", 2 << 30),
            ("1.5MiB", 3 << 19),
            ("3MB", 3_000_000),
            ("7 B", 7),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_size() {
        for text in ["", "GiB", "-1", "1e9", "1,5GiB", "2 bananas", "1.5", "nan", "é"] {
            assert!(parse(text).unwrap_err().contains("not a size"), "{text}");
        }
        for text in ["99999999999999999999999", "17000000TiB"] {
            assert!(parse(text).unwrap_err().contains("too large"), "{text}");
        }
    }

    #[test]
    fn prints_in_the_largest_unit() {
        let printed = [0, 1023, 1024, 5 << 20].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.00 KiB", "5.00 MiB"]);
    }
}
