//! From bytes to tokens.
//!
//! A line break ends a statement, so it is a token, except directly inside `( )` or `[ ]`.

use crate::error::{Position, Result};

/// Longer ones come first, so that they win.
const SYMBOLS: &str = "== != <= >= += -= *= /= %= .. + - * / % < > = ( ) [ ] { } , ; :";
const KEYWORDS: [&str; 10] = ["let", "fn", "if", "else", "while", "for", "in", "and", "or", "not"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Number,
    Name,
    /// With its quotes, so that it cannot be mistaken for a symbol.
    Text,
    /// Punctuation, a keyword or a line break.
    Symbol,
    End,
}

#[derive(Clone, Copy)]
pub(crate) struct Token<'a> {
    pub(crate) kind: Kind,
    pub(crate) text: &'a str,
    pub(crate) at: Position,
}

fn decode(source: &[u8], first_line: usize) -> Result<&str> {
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = source {
        return Err(Position { line: first_line, column: 1 }.error("this is UTF-16, not UTF-8"));
    }
    let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
    str::from_utf8(source).map_err(|error| {
        let (good, bad) = source.split_at(error.valid_up_to());
        let good = String::from_utf8_lossy(good);
        let line = first_line + good.matches('\n').count();
        let column = 1 + good.chars().rev().take_while(|&c| c != '\n').count();
        Position { line, column }.error(format!("the byte {:#04x} is not valid UTF-8", bad[0]))
    })
}

/// The last token is always [`Kind::End`].
pub(crate) fn tokenize(source: &[u8], first_line: usize) -> Result<Vec<Token<'_>>> {
    let mut rest = decode(source, first_line)?;
    let mut at = Position { line: first_line, column: 1 };
    let (mut tokens, mut brackets, mut end) = (Vec::new(), Vec::new(), at);
    while let Some(first) = rest.chars().next() {
        let (kind, len) = match first {
            '\n' if matches!(brackets.last(), None | Some(&"{")) => (Some(Kind::Symbol), 1),
            '#' => (None, span(rest, |c| c != '\n')),
            _ if first.is_whitespace() => (None, first.len_utf8()),
            '0'..='9' => (Some(Kind::Number), number_len(rest)),
            '"' => {
                let len = 1 + span(&rest[1..], |c| c != '"' && c != '\n');
                if !rest[len..].starts_with('"') {
                    return Err(at.error("this string has no closing quote"));
                }
                (Some(Kind::Text), len + 1)
            }
            _ if is_word(first) => {
                let len = span(rest, is_word);
                let reserved = KEYWORDS.contains(&&rest[..len]);
                (Some(if reserved { Kind::Symbol } else { Kind::Name }), len)
            }
            _ => match SYMBOLS.split(' ').find(|symbol| rest.starts_with(symbol)) {
                Some(symbol) => (Some(Kind::Symbol), symbol.len()),
                None => return Err(at.error(format!("unexpected character {first:?}"))),
            },
        };
        let text;
        (text, rest) = rest.split_at(len);
        tokens.extend(kind.map(|kind| Token { kind, text, at }));
        at.column += text.chars().count();
        match text {
            "(" | "[" | "{" => brackets.push(text),
            ")" | "]" | "}" => _ = brackets.pop(),
            _ => {}
        }
        if text == "\n" {
            at = Position { line: at.line + 1, column: 1 };
        } else if kind.is_some() {
            end = at;
        }
    }
    tokens.push(Token { kind: Kind::End, text: "", at: end });
    Ok(tokens)
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn span(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.find(|c| !belongs(c)).unwrap_or(text.len())
}

/// Takes in any letters too, so that `12ab` is one bad number. The dots of `1..2` stay out.
fn number_len(text: &str) -> usize {
    let mut len = 0;
    loop {
        len += span(&text[len..], is_word);
        match text.as_bytes()[len - 1..] {
            [_, b'.', b'0'..=b'9', ..] | [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => len += 1,
            _ => return len,
        }
    }
}
