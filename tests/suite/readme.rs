//! The README shows code that is known to work.

#[test]
fn the_readmes_snippet_is_the_quickstart() {
    let (_summary, code) = include_str!("../../examples/quickstart.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../README.md").contains(&format!("```rust\n{code}```")));
}
