//! Where errors point, and the limits.

use super::{builder, piped, prints};
use crate::eval::MAX_CALLS;
use crate::parser::MAX_NESTING;

/// Checks that there is one error, and that the REPL goes on after it.
#[track_caller]
fn fails(input: impl AsRef<[u8]>, expected: &str) {
    let (errors, out) = piped(builder(), &[input.as_ref(), b"\nsum(iota(4))"].concat());
    assert!(errors.contains(expected) && errors.lines().count() == 1, "{errors}");
    assert_eq!(out, "6\n");
}

#[test]
fn syntax_errors_have_a_place() {
    fails("let é = 1 $", "line 1, column 11: unexpected character '$'");
    fails("\n(1 +\n  )", "line 3, column 3: expected an expression, found `)`");
    fails("1 + 12ab", "line 1, column 5: `12ab` is not a number");
    fails("2147483648", "line 1, column 1: 2147483648 does not fit in an i32");
    fails("print(\"a)", "line 1, column 7: this string has no closing quote");
    fails("f() = 1", "line 1, column 1: only `x`");
    fails(":collect", "line 1, column 2: there is no command `:collect`");
    fails(b"[1,\n# \xc3\xa9\xff", "line 2, column 4: the byte 0xff is not valid UTF-8");
    fails(b"\xff\xfe1\0", "line 1, column 1: this is UTF-16");
    let (errors, _) = piped(builder(), b"if 1 {\n");
    assert_eq!(errors, "error: line 1, column 7: expected `}`, found the end of the input\n");
}

#[test]
fn run_time_errors_have_a_place() {
    fails("fn f() {\n  y\n}\nf()", "line 2, column 3: `y` is not defined");
    fails("[1] + [1.0]", "line 1, column 5: cannot combine an i32 array with an f64 array");
    fails("[1] * 0.5", "line 1, column 5: cannot combine an i32 array with an f64");
    fails("[1] + [1, 2]", "line 1, column 5: the lengths differ: 1 and 2");
    fails("[1][1]", "line 1, column 4: index 1 is outside");
    fails("[1][-1]", "line 1, column 5: expected 0 or more");
    fails("[1][1..0]", "line 1, column 4: the range 1..0 is out of bounds");
    fails("if [1] {}", "line 1, column 4: expected a number, found an i32 array");
    fails("len(1, 2)", "line 1, column 4: expected 1 argument, found 2");
    fails("min([])", "line 1, column 4: an empty array");
    fails("zeros(2147483647)", "line 1, column 6: out of device memory");
    fails(
        "let a = iota(3); let v = a[1..]\n:free a\nv + 1",
        "line 3, column 3: the array was freed",
    );
}

#[test]
fn a_failed_update_leaves_its_variable() {
    let input = b"let a = fill(3000000, 1); let b = a\na += 1\na[0] = 2\na += [1]\nsum(a)";
    let (errors, out) = piped(builder(), input);
    assert_eq!((errors.matches("out of device memory").count(), errors.lines().count()), (2, 3));
    assert_eq!(out, "3000000\n");
}

#[test]
fn nesting_is_limited() {
    let parentheses = |depth| format!("{}1{}", "(".repeat(depth), ")".repeat(depth));
    prints(&parentheses(MAX_NESTING - 1), "1");
    fails(parentheses(MAX_NESTING), "line 1, column 101: nested more than 100 deep");
    for opener in ["[", "-", "not ", "f(", "a[", "if ", "while 1 {", "fn f() {", "fn() {"] {
        fails(opener.repeat(20_000), "nested more than 100 deep");
    }
}

#[test]
fn calls_are_limited() {
    let down = "fn f(n) { if n > 1 { 1 + f(n - 1) } else { 1 } }";
    prints(&format!("{down}; f({MAX_CALLS})"), "1000");
    fails(format!("{down}; f({MAX_CALLS} + 1)"), "column 27: more than 1000 calls");
    for (open, close) in [("len(", ")"), ("[", "]"), ("a[..", "]"), ("for i in 0..1 {", "}")] {
        let body = format!("{}f(){}", open.repeat(90), close.repeat(90));
        fails(format!("let a = [1]; fn f() {{ {body} }}; f()"), "more than 10000 expressions");
    }
}

#[test]
fn long_chains_are_flat() {
    let long = |start: &str, link: &str| format!("{start}{}", link.repeat(30_000));
    prints(&long("0", "+1"), "30000");
    prints(&long("fn f() { f }; f", "()"), "fn()");
    prints(&(long("if 0 {}", " else if 0 {}") + " else { 5 }"), "5");
    let list = "let list = nil; for i in 0..100000 { let next = list; list = fn() { next } }";
    let (errors, out) = piped(builder(), format!("{list}; list = 1; list").as_bytes());
    assert_eq!((&*errors, &*out), ("", "1\n"));
}
