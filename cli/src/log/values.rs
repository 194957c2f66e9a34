//! Reads single cells. An error is the end of a sentence that starts with the cell.

use super::rows::Kind;
use super::{Access, Action};

const ROUNDED: &str = "is in scientific notation, so a spreadsheet may have rounded it; use the \
                       original log, or save the column as whole numbers";

const TOO_LARGE: &str = "is too large for any address space";
const NOT_WHOLE: &str = "is not a whole number of bytes";

/// A GPU spins for a launch's time and cannot be interrupted, so a wrong one must not last hours.
const LONGEST_LAUNCH_NANOSECONDS: u64 = 60_000_000_000;

const KINDS: [(&str, Kind); 7] = [
    ("allocate", Kind::Block(Action::Allocate)),
    ("free", Kind::Block(Action::Free)),
    // RMM writes `free`, and its guide says `deallocate`.
    ("deallocate", Kind::Block(Action::Free)),
    ("read", Kind::Use(Access::Read)),
    ("write", Kind::Use(Access::Write)),
    ("overwrite", Kind::Use(Access::Overwrite)),
    ("launch", Kind::Launch),
];

/// `Some(None)` is an allocation that failed.
pub(super) fn action(cell: &[u8]) -> Option<Option<Kind>> {
    let letters = || cell.iter().filter(|b| !b" _-".contains(b)).map(u8::to_ascii_lowercase);
    match KINDS.iter().find(|(name, _)| cell.eq_ignore_ascii_case(name.as_bytes())) {
        Some(&(_, kind)) => Some(Some(kind)),
        None => letters().eq(*b"allocatefailure").then_some(None),
    }
}

/// A pointer or a stream. These are only compared, so decimal ones can be read as hexadecimal.
pub(super) fn handle(cell: &[u8]) -> Result<u64, &'static str> {
    let digits = match cell {
        [b'0', b'x' | b'X', digits @ ..] => digits,
        _ => cell.strip_suffix(b".0").unwrap_or(cell),
    };
    let is_null = |null: &&str| cell.eq_ignore_ascii_case(null.as_bytes());
    match number(digits, 16) {
        Some(value) => Ok(value),
        None if ["(nil)", "nil", "null", "nullptr"].iter().any(is_null) => Ok(0),
        None if is_scientific(cell) => Err(ROUNDED),
        None => Err("is not a hexadecimal number of up to 64 bits"),
    }
}

/// A size, perhaps with its thousands marked or with a fraction of zero. Where cells are separated
/// by commas, the decimal mark is known to be a point.
pub(super) fn size(cell: &[u8], decimal_point: bool) -> Result<u64, &'static str> {
    let size = match number(cell, 10) {
        Some(size) => Some(size),
        None if is_scientific(cell) => return Err(ROUNDED),
        None => number(formatted(cell, decimal_point)?.as_bytes(), 10),
    };
    size.filter(|&size| size <= isize::MAX as u64).ok_or(TOO_LARGE)
}

/// A launch's time, which is written like a [`size`].
pub(super) fn nanoseconds(cell: &[u8], decimal_point: bool) -> Result<u64, &'static str> {
    match size(cell, decimal_point) {
        Ok(time @ ..=LONGEST_LAUNCH_NANOSECONDS) => Ok(time),
        Ok(_) | Err(TOO_LARGE) => {
            Err("is over the limit of 60 seconds; it must be a duration, in nanoseconds")
        }
        Err(_) if cell.starts_with(b"-") => Err("is negative"),
        Err(NOT_WHOLE) => Err("is not a whole number of nanoseconds"),
        Err(cause) => Err(cause),
    }
}

/// The digits of a whole number as a spreadsheet shows it.
fn formatted(cell: &[u8], decimal_point: bool) -> Result<String, &'static str> {
    let text = String::from_utf8_lossy(cell);
    let text = text.strip_prefix('+').unwrap_or(&text);
    let all_digits = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
    let ungrouped = |text: &str| {
        let Some(mark) = text.chars().find(|c| !c.is_ascii_digit()) else {
            return all_digits(text).then(|| text.to_owned());
        };
        let mut groups = text.split(mark);
        let first = groups.next().filter(|first| all_digits(first) && first.len() <= 3)?;
        let is_mark = ",.' _\u{a0}\u{202f}\u{2009}\u{2019}".contains(mark);
        let rest = groups.all(|group| all_digits(group) && group.len() == 3);
        (is_mark && rest && !first.starts_with('0')).then(|| text.replace(mark, ""))
    };
    let marks: &[char] = if decimal_point { &['.'] } else { &['.', ','] };
    let fraction = text.rfind(marks).map(|at| (&text[..at], &text[at..=at], &text[at + 1..]));
    let fraction = fraction.filter(|(whole, mark, _)| !whole.contains(mark));
    let zeros = fraction.filter(|(.., digits)| number(digits.as_bytes(), 10) == Some(0));
    match (ungrouped(text), zeros.and_then(|(whole, ..)| ungrouped(whole))) {
        (Some(_), whole) if whole.is_some() || decimal_point && fraction.is_some() => {
            Err("could have a decimal mark or a thousands mark; save sizes as plain digits")
        }
        (grouped, whole) => grouped.or(whole).ok_or(NOT_WHOLE),
    }
}

pub(super) fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let append = |value: u64, &digit: &u8| {
        value.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
    };
    digits.iter().try_fold(0, append).filter(|_| !digits.is_empty())
}

fn is_scientific(cell: &[u8]) -> bool {
    let text = String::from_utf8_lossy(cell).replace(',', ".");
    text.contains(['e', 'E']) && text.parse::<f64>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_formatted_sizes() {
        for text in ["65536", "+65536", "65536.0", "65536.000", "65,536", "65,536.00", "65 536"] {
            assert_eq!(size(text.as_bytes(), true), Ok(65536), "{text}");
        }
        for text in ["65.536", "65,536", "65536,00", "65.536,0", "65'536", "65\u{a0}536"] {
            assert_eq!(size(text.as_bytes(), false), Ok(65536), "{text}");
        }
        assert_eq!(size(b"512,000", true), Ok(512_000));
        assert_eq!(size(b"1.512.000", false), Ok(1_512_000));
    }

    #[test]
    fn refuses_sizes_that_are_in_doubt() {
        for (text, decimal_point, cause) in [
            ("1.54E+08", true, "scientific"),
            ("1,54E+08", false, "scientific"),
            ("1.234", true, "decimal mark"),
            ("512.000", false, "decimal mark"),
            ("512,000", false, "decimal mark"),
            ("0,512", false, "whole number"),
            ("1.5", true, "whole number"),
            ("-1", true, "whole number"),
            ("", true, "whole number"),
            ("2 MiB", true, "whole number"),
            ("9223372036854775808", true, "too large"),
            ("99999999999999999999999", true, "too large"),
        ] {
            let refusal = size(text.as_bytes(), decimal_point).unwrap_err();
            assert!(refusal.contains(cause), "{text} {refusal}");
        }
    }
}
