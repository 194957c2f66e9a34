//! The README and the manual show code that is known to work.

use gpugc::{Array, Backend, Runtime};

#[test]
fn the_readmes_snippet_is_the_quickstart() {
    let (_summary, code) = include_str!("../../examples/quickstart.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../README.md").contains(&format!("```rust\n{code}```")));
}

#[test]
fn the_manuals_program_is_the_kernel_example() {
    let (_summary, code) = include_str!("../../examples/kernel.rs").split_once("\n\n").unwrap();
    let (code, _tests) = code.split_once("\n#[cfg(test)]").unwrap();
    assert!(include_str!("../../docs/arrays.md").contains(&format!("```rust\n{code}```")));
}

#[test]
fn the_manuals_vector_of_guards_works() -> gpugc::Result<()> {
    let rt = Runtime::builder().environment(false).backend(Backend::Host).build()?;
    let stream = rt.stream()?;
    let (inputs, sum) = ([rt.array(vec![1])?, rt.array(vec![2])?], rt.alloc::<i32>(1, &stream)?);

    let reads: Vec<_> = inputs.iter().map(Array::reading).collect();
    let (terms, mut total) = stream.guards((reads, sum.overwriting()))?; // `terms` is a `Vec`

    total.host()?[0] = terms[0].host()?[0] + terms[1].host()?[0];
    assert_eq!(total.host()?, [3]);
    Ok(())
}
