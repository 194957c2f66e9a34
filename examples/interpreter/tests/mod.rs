//! Tests on the host back end. The expected values are worked out without the interpreter.

mod errors;
mod language;
mod memory;

use gpugc::{Backend, Builder, Runtime};

use crate::eval::{Interpreter, on_large_stack};
use crate::{parser, repl};

const BUDGET: usize = 16 << 20;

fn builder() -> Builder {
    Runtime::builder().environment(false).backend(Backend::Host).budget(BUDGET).evict(false)
}

/// Gives what `work` returns and what it prints.
fn with_interpreter<T: Send>(
    rt: &Runtime,
    work: impl FnOnce(&mut Interpreter) -> T + Send,
) -> (T, String) {
    let mut out = Vec::new();
    let result = on_large_stack(|| work(&mut Interpreter::new(rt, &mut out).unwrap())).unwrap();
    (result, String::from_utf8(out).unwrap())
}

fn run(vm: &mut Interpreter, source: &str) {
    vm.run(&parser::parse(source.as_bytes(), 1).unwrap(), false).unwrap();
}

fn script(rt: &Runtime, source: &str) -> String {
    with_interpreter(rt, |vm| run(vm, source)).1
}

/// The REPL's errors and its output.
fn piped(builder: Builder, input: &[u8]) -> (String, String) {
    with_interpreter(&builder.build().unwrap(), |vm| {
        let mut errors = Vec::new();
        repl::on_pipe(vm, input, &mut errors).unwrap();
        String::from_utf8(errors).unwrap()
    })
}

/// Checks the REPL's output, with its lines joined by ` | `, with and without stress.
#[track_caller]
fn prints(input: &str, expected: &str) {
    for stress in [false, true] {
        let (errors, out) = piped(builder().stress(stress), input.as_bytes());
        assert_eq!((&*errors, &*out.trim_end().replace('\n', " | ")), ("", expected));
    }
}
