//! The read-eval-print loop, on a terminal or a pipe.
//!
//! Lines gather until they parse, or fail for another reason than ending too soon. They are
//! numbered from the start of the input, so an error inside an old function names the right one.

use std::env;
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::error::{Fallible, Stop};
use crate::eval::{INTERRUPTED, Interpreter};
use crate::parser::parse;

enum Input {
    /// With its line break. A paste may bring several at once.
    Lines(Vec<u8>),
    Cancel,
    End,
}

pub(crate) fn on_pipe(
    vm: &mut Interpreter,
    mut input: impl BufRead,
    errors: &mut dyn Write,
) -> Fallible<()> {
    repl(vm, errors, |_| {
        let mut line = Vec::new();
        Ok(if input.read_until(b'\n', &mut line)? == 0 { Input::End } else { Input::Lines(line) })
    })
}

pub(crate) fn on_terminal(vm: &mut Interpreter) -> Fallible<()> {
    let mut editor = DefaultEditor::new()?;
    // History is a convenience: the REPL works without a file for it.
    let history = env::var_os("HOME").map(|home| Path::new(&home).join(".gpugc_history"));
    if let Some(path) = &history {
        _ = editor.load_history(path);
    }
    catch_interrupts();
    repl(vm, &mut io::stderr(), |prompt| match editor.readline(prompt) {
        Ok(line) => {
            INTERRUPTED.store(false, Relaxed);
            editor.add_history_entry(&line)?;
            if let Some(path) = &history {
                _ = editor.append_history(path);
            }
            Ok(Input::Lines((line + "\n").into()))
        }
        Err(ReadlineError::Interrupted) => Ok(Input::Cancel),
        Err(ReadlineError::Eof) => Ok(Input::End),
        Err(ReadlineError::Io(cause)) if cause.kind() == io::ErrorKind::InvalidData => {
            writeln!(io::stderr(), "error: the input is not valid UTF-8")?;
            Ok(Input::Cancel)
        }
        Err(cause) => Err(cause.into()),
    })
}

/// Makes Ctrl-C stop the running program rather than the process.
fn catch_interrupts() {
    extern "C" fn handler(_: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    // SAFETY: the handler has the right signature, and only stores to an atomic.
    unsafe { libc::signal(libc::SIGINT, handler as *const () as libc::sighandler_t) };
}

fn repl(
    vm: &mut Interpreter,
    errors: &mut dyn Write,
    mut read: impl FnMut(&str) -> Fallible<Input>,
) -> Fallible<()> {
    let (mut entry, mut first_line, mut next_line) = (Vec::new(), 1, 1);
    loop {
        let mark = if entry.is_empty() { '>' } else { '|' };
        match read(&format!("{next_line}{mark} "))? {
            Input::Lines(lines) => {
                next_line += lines.iter().filter(|&&byte| byte == b'\n').count();
                entry.extend(lines);
                match parse(&entry, first_line).and_then(|program| vm.run(&program, true)) {
                    Ok(()) => {}
                    Err(Stop::Unfinished(..)) => continue,
                    Err(Stop::Quit) => return Ok(()),
                    Err(error) => writeln!(errors, "error: {error}")?,
                }
            }
            Input::Cancel => {}
            Input::End => {
                if let Err(error) = parse(&entry, first_line) {
                    writeln!(errors, "error: {error}")?;
                }
                return Ok(());
            }
        }
        // This fails, and so ends the loop, once nobody reads the output.
        vm.out.flush()?;
        entry.clear();
        first_line = next_line;
    }
}
