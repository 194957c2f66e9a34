//! All output. Text is escaped here, so that no log or file name can control the terminal.

use std::io::{self, ErrorKind, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::events;
use crate::failure::Failure;

/// Spells out control characters, and those that are invisible or reorder text.
pub(crate) fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// JSON that stays valid when printed: what [`escape`] would spell out is in JSON's own notation.
pub(crate) fn json(value: &impl Serialize) -> Result<String, Failure> {
    let plain = serde_json::to_string_pretty(value).map_err(Failure::failed)?;
    let mut json = String::with_capacity(plain.len());
    for character in plain.chars() {
        if matches!(character, '\n' | ' '..='~') || character.escape_debug().len() == 1 {
            json.push(character);
        } else {
            let units = character.encode_utf16(&mut [0; 2]).to_vec();
            json.extend(units.iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    Ok(json)
}

/// Writes one line to standard error. If that fails, there is nowhere to report it.
pub(crate) fn say(line: &str) {
    _ = writeln!(io::stderr(), "{}", escape(line));
}

/// Writes the result to standard output. A reader that has stopped listening is no error.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    let mut out = io::stdout().lock();
    match text.lines().try_for_each(|line| writeln!(out, "{}", escape(line))) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::failed(format_args!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// A bar on standard error, if that is a terminal. It disappears when dropped.
pub(crate) fn progress(doing: &'static str, total: Option<u64>) -> ProgressBar {
    if events::are_printed() {
        // They would tear the bar.
        return ProgressBar::hidden();
    }
    let (bar, template) = match total {
        Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {percent}%, {eta} left"),
        None => (ProgressBar::no_length(), "{msg} {binary_bytes}"),
    };
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style());
    bar.with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}
