//! Misuse that must not compile. `TRYBUILD=overwrite` rewrites the expected messages.

#[test]
fn misuse_of_guards_is_rejected() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
