//! What programs print.

use super::{builder, prints, script};

#[test]
fn operators_have_precedence() {
    prints("1 + 2 * 3; (1 + 2) * 3; 10 - 3 - 2; -(2 + 1) * 2", "7 | 9 | 5 | -6");
    prints("7 / 2; 7 / 2.0; f32(1) / 3; 1e3; 2.5e-1", "3 | 3.5 | 0.33333334 | 1000.0 | 0.25");
    prints("not 1.5 > 2; 0 and missing; 2 or missing; 1 or 0 and 0", "1 | 0 | 1 | 1");
}

#[test]
fn branches_and_loops() {
    prints("if 0 { 1 } else if 2 { 3 } else { 4 }; if 0 { 1 }", "3");
    prints("let n = 0; for i in 1..5 { n += i }; while n < 100 { n *= 3 }; n", "270");
    prints("let x = 1; if 1 { let x = 2; x += 1 }; x", "1");
    prints("fn fib(n) { if n < 2 { n } else { fib(n - 1) + fib(n - 2) } }; fib(10)", "55");
}

#[test]
fn closures_share_their_environment() {
    let counter = "fn counter() { let n = 0; fn() { n += 1; n } }";
    prints(&format!("{counter}; let a = counter(); a(); a(); counter()(); a()"), "1 | 2 | 1 | 3");
}

#[test]
fn arrays_and_views() {
    prints("[1, 2.5]; []; fill(2, f32(3))", "f64[1.0, 2.5] | i32[] | f32[3.0, 3.0]");
    prints("let a = iota(4); 10 - a * a; a >= 2", "i32[10, 9, 6, 1] | i32[0, 0, 1, 1]");
    prints("let a = iota(5); a[1..4][1..] + a[..2]; a[4]; len(a[5..])", "i32[2, 4] | 4 | 0");
    prints("iota(21)", "i32[0, 1, 2, ..., 18, 19, 20] (21 elements)");
    prints("sum(iota(5000)); min(7 - iota(5000)); max([3, 9, 4])", "12497500 | -4992 | 9");
    prints("sum([]); sum(zeros(0)); [] + 1", "0 | 0.0 | i32[]");
}

#[test]
fn arrays_are_values() {
    prints("let a = iota(3); let v = a[1..]; a[1] = 7; v += 1; a; v", "i32[0, 7, 2] | i32[2, 3]");
    prints("let a = iota(4); a[1..] += a[..3]; a", "i32[0, 1, 3, 5]");
    prints("fn f(x) { x *= 2; x }; let a = [4]; f(a); min(a, 0); a", "i32[8] | i32[0] | i32[4]");
}

#[test]
fn edge_values_are_defined() {
    prints("[2147483647] + 1; [-2147483648] / -1", "i32[-2147483648] | i32[-2147483648]");
    prints("[7, -7] / 0; [7, -7] % 0; [7, -7] % 2", "i32[0, 0] | i32[7, -7] | i32[1, -1]");
    prints("i32([nan, inf, -1e10, -1.9])", "i32[0, 2147483647, -2147483648, -1]");
    prints("min([1, nan, 0]); max([nan, 1]); max(1, nan)", "NaN | NaN | NaN");
    prints("min([0.0, -0.0]); min([-0.0, 0.0]); max([-0.0, 0.0])", "-0.0 | -0.0 | 0.0");
}

#[test]
fn sums_have_a_fixed_order() {
    // Two columns of 64. The first absorbs its ones into 2^24, and the second adds up to 64.
    prints("let a = fill(128, f32(1)); a[0] = 16777216; sum(a)", "16777280.0");
}

#[test]
fn input_can_span_lines() {
    prints("\u{feff}fn f(a,\r\n b) { # é\r\n\r\n a +\r\n b\r\n}\r\nf(1, [\n2,\n])", "i32[3]");
    prints("print(\"a # (\", nil)\n:quit\n2", "a # ( nil");
}

#[test]
fn the_closures_script_is_right() {
    let out = script(&builder().build().unwrap(), include_str!("../scripts/closures.arr"));
    assert!(out.starts_with("f64[1.0, 2.0, 3.0] f64[11.0, 12.0, 13.0]\npi 3.14159265"), "{out}");
    assert!(out.ends_with("f64[0.0, 6.0, 15.0, 20.0, 15.0, 6.0, 0.0]\n"), "{out}");
}
