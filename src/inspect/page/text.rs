//! Text and numbers as a page shows them.

use std::fmt::{self, Display, Formatter, Write};

const MOST_CHARS: usize = 120;

/// A user's text, safe in an element or a quoted attribute. A long one loses its middle.
pub(super) struct Text<'a>(pub(super) &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cut = self.0.chars().count().saturating_sub(MOST_CHARS);
        let mut chars = self.0.chars();
        chars.by_ref().take(MOST_CHARS / 2).try_for_each(|c| escape(f, c))?;
        if cut > 0 {
            f.write_char('…')?;
        }
        chars.skip(cut).try_for_each(|c| escape(f, c))
    }
}

fn escape(f: &mut Formatter<'_>, c: char) -> fmt::Result {
    // These have no width, or reorder the text around them.
    let invisible = matches!(
        c,
        '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{2069}' | '\u{feff}'
    );
    match c {
        '&' => f.write_str("&amp;"),
        '<' => f.write_str("&lt;"),
        '>' => f.write_str("&gt;"),
        '"' => f.write_str("&quot;"),
        '\'' => f.write_str("&#39;"),
        _ if c.is_control() || invisible => write!(f, "{}", c.escape_default()),
        _ => f.write_char(c),
    }
}

/// A number with commas between its thousands.
pub(super) struct Count(pub(super) u64);

impl Display for Count {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..1000 => write!(f, "{}", self.0),
            count => write!(f, "{},{:03}", Self(count / 1000), count % 1000),
        }
    }
}

/// A number and a noun that agrees with it.
pub(super) struct Counted(pub(super) u64, pub(super) &'static str);

impl Display for Counted {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", Count(self.0), self.1, if self.0 == 1 { "" } else { "s" })
    }
}

/// A round size, without the zeros that `Bytes` would print.
pub(super) fn round_size(bytes: usize) -> String {
    scaled(bytes as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

/// A value in the last of `units` that it reaches, each `ratio` times the one before.
pub(super) fn scaled(mut value: f64, ratio: f64, units: &[&str]) -> String {
    let mut unit = "";
    for (index, next) in units.iter().enumerate() {
        if index > 0 {
            if value < ratio {
                break;
            }
            value /= ratio;
        }
        unit = next;
    }
    let digits = format!("{value:.2}");
    format!("{}{unit}", digits.trim_end_matches('0').trim_end_matches('.'))
}
