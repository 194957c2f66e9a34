//! Misuse that must not compile. `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
fn misuse_is_rejected_with_a_clear_message() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
