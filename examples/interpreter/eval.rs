//! The evaluator, which walks the syntax tree.
//!
//! Any allocation may collect, even halfway through an expression; the values in hand are roots.
//! The walk recurses only through [`Interpreter::eval`], which counts its depth, and runs on a
//! stack that is large enough for the limit.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{panic, thread};

use gpugc::{Attached, Gc, Heap, Runtime};

use crate::ast::{Assignment, Command, Expr, Form, Index, Infix, Suffix};
use crate::device::Device;
use crate::element::Op;
use crate::error::{Fallible, Locate, Position, Result, Stop};
use crate::value::{Env, Value};
use crate::vector::{self, Vector};
use crate::{builtins, commands};

pub(crate) const MAX_CALLS: usize = 1_000;
/// Of unfinished expressions, over all the calls in progress.
pub(crate) const MAX_DEPTH: usize = 10_000;
/// Several times what a level takes without optimisation. Untouched pages cost nothing.
const STACK_BYTES: usize = MAX_DEPTH * (24 << 10);

/// Set this to stop the program that is running.
pub(crate) static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Runs `work` on a stack that suits an [`Interpreter`], which cannot change threads once made.
pub(crate) fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
    })
}

pub(crate) struct Interpreter<'a> {
    pub(crate) device: Device,
    pub(crate) out: &'a mut dyn Write,
    calls: usize,
    depth: usize,
    globals: Gc<Env>,
    _attached: Attached,
    /// Last, so that its final collection finds the globals' cycles dead.
    heap: Heap,
}

impl<'a> Interpreter<'a> {
    pub(crate) fn new(rt: &Runtime, out: &'a mut dyn Write) -> Fallible<Self> {
        let heap = Heap::new();
        // From here on, a shortage of device memory collects this heap.
        let _attached = rt.attach(&heap);
        let globals = Env::new(&heap, None);
        builtins::define_all(&globals);
        Ok(Self { device: Device::new(rt)?, out, calls: 0, depth: 0, globals, _attached, heap })
    }

    /// With `echo`, prints the value of each statement that has one.
    pub(crate) fn run(&mut self, program: &[Expr], echo: bool) -> Result<()> {
        let globals = self.globals.clone();
        for statement in program {
            let value = self.eval(statement, &globals)?;
            if echo && !matches!(value, Value::Nil) {
                builtins::print(self, &mut [value]).at(statement.at)?;
            }
        }
        Ok(())
    }

    fn eval(&mut self, expr: &Expr, env: &Gc<Env>) -> Result<Value> {
        if self.depth == MAX_DEPTH {
            return Err(expr.at.error(format!("more than {MAX_DEPTH} expressions are unfinished")));
        }
        self.depth += 1;
        let value = self.step(expr, env);
        self.depth -= 1;
        value
    }

    /// Evaluates, and blames the expression if `check` refuses its value.
    fn eval_as<T>(
        &mut self,
        check: fn(&Value) -> Fallible<T>,
        expr: &Expr,
        env: &Gc<Env>,
    ) -> Result<T> {
        check(&self.eval(expr, env)?).at(expr.at)
    }

    fn step(&mut self, &Expr { at, ref form }: &Expr, env: &Gc<Env>) -> Result<Value> {
        match form {
            Form::Number(number) => return Ok(Value::Number(*number)),
            Form::Text(text) => return Ok(Value::Text(text.clone())),
            Form::Name(name) => return env.with(name, |value| value.clone()).at(at),
            Form::Function(lambda) => return Ok(Value::Function(lambda.clone(), env.clone())),
            Form::Array(items) => {
                let numbers = items.iter().map(|item| self.eval_as(Value::number, item, env));
                let numbers = numbers.collect::<Result<Vec<_>>>()?;
                return Vector::literal(&self.device, &numbers).map(Value::Array).at(at);
            }
            Form::Not(operand) => {
                return Ok(i32::from(!self.eval_as(Value::is_true, operand, env)?).into());
            }
            Form::Chain(first, rest) => {
                let first = self.eval(first, env)?;
                return rest.iter().try_fold(first, |left, link| self.infix(left, link, env));
            }
            Form::Suffixed(base, suffixes) => {
                let base = self.eval(base, env)?;
                return suffixes.iter().try_fold(base, |base, link| self.suffix(base, link, env));
            }
            Form::If(branches, otherwise) => {
                for (condition, block) in branches {
                    if self.eval_as(Value::is_true, condition, env)? {
                        return self.block(at, block, env, []);
                    }
                }
                return self.block(at, otherwise, env, []);
            }
            Form::While(condition, body) => {
                while self.eval_as(Value::is_true, condition, env)? {
                    self.block(at, body, env, [])?;
                }
            }
            Form::For(name, bounds, body) => {
                let start = self.eval_as(Value::integer, &bounds[0], env)?;
                for index in start..self.eval_as(Value::integer, &bounds[1], env)? {
                    self.block(at, body, env, [(name, index.into())])?;
                }
            }
            Form::Let(name, value) => env.define(name, self.eval(value, env)?),
            Form::Assign(assignment) => self.assign(at, assignment, env)?,
            Form::Command(command) => self.command(at, command, env)?,
        }
        Ok(Value::Nil)
    }

    /// Runs a block in a new environment, and gives the value of its last statement.
    fn block<'n>(
        &mut self,
        at: Position,
        block: &[Expr],
        parent: &Gc<Env>,
        variables: impl IntoIterator<Item = (&'n String, Value)>,
    ) -> Result<Value> {
        // Every loop and call comes through here.
        if INTERRUPTED.load(Relaxed) {
            return Err(at.error("interrupted"));
        }
        let Some((last, others)) = block.split_last() else { return Ok(Value::Nil) };
        let env = Env::new(&self.heap, Some(parent));
        variables.into_iter().for_each(|(name, value)| env.define(name, value));
        for statement in others {
            self.eval(statement, &env)?;
        }
        self.eval(last, &env)
    }

    fn infix(
        &mut self,
        mut left: Value,
        &(at, infix, ref right): &(Position, Infix, Expr),
        env: &Gc<Env>,
    ) -> Result<Value> {
        let truth = match infix {
            Infix::And => left.is_true().at(at)? && self.eval_as(Value::is_true, right, env)?,
            Infix::Or => left.is_true().at(at)? || self.eval_as(Value::is_true, right, env)?,
            Infix::Op(op) => {
                let right = self.eval(right, env)?;
                // An intermediate result is unique, so a whole chain needs only one new array.
                vector::combine(&self.device, &mut left, op, &right).at(at)?;
                return Ok(left);
            }
        };
        Ok(i32::from(truth).into())
    }

    fn suffix(
        &mut self,
        base: Value,
        &(at, ref suffix): &(Position, Suffix),
        env: &Gc<Env>,
    ) -> Result<Value> {
        match suffix {
            Suffix::Call(arguments) => {
                let arguments = arguments.iter().map(|argument| self.eval(argument, env));
                let arguments = arguments.collect::<Result<_>>()?;
                self.call(at, base, arguments)
            }
            Suffix::Index(index) => {
                let (array, selection) = (base.array().at(at)?, self.select(index, env)?);
                let view = selection.range(array).and_then(|range| array.view(range)).at(at)?;
                Ok(match selection {
                    Selection::One(_) => Value::Number(view.download(&self.device).at(at)?[0]),
                    Selection::Range(..) => Value::Array(view),
                })
            }
        }
    }

    fn call(&mut self, at: Position, callee: Value, mut arguments: Vec<Value>) -> Result<Value> {
        let (lambda, env) = match callee {
            Value::Builtin(builtin) => return (builtin.call)(self, &mut arguments).at(at),
            Value::Function(lambda, env) => (lambda, env),
            _ => return callee.mismatch("a function").at(at),
        };
        if arguments.len() != lambda.parameters.len() {
            return Err(at.error(builtins::wrong_count(lambda.parameters.len(), arguments.len())));
        }
        if self.calls == MAX_CALLS {
            return Err(at.error(format!("more than {MAX_CALLS} calls are in progress")));
        }
        self.calls += 1;
        let value = self.block(at, &lambda.body, &env, lambda.parameters.iter().zip(arguments));
        self.calls -= 1;
        value
    }

    fn select(&mut self, index: &Index, env: &Gc<Env>) -> Result<Selection> {
        let mut count = |expr| self.eval_as(Value::count, expr, env);
        Ok(match index {
            Index::One(index) => Selection::One(count(index)?),
            Index::Range(start, end) => Selection::Range(
                start.as_ref().map_or(Ok(0), &mut count)?,
                end.as_ref().map(count).transpose()?,
            ),
        })
    }

    fn assign(&mut self, at: Position, assignment: &Assignment, env: &Gc<Env>) -> Result<()> {
        let &Assignment { ref name, ref index, op, op_at, ref value } = assignment;
        let selection = match index {
            Some((at, index)) => Some((*at, self.select(index, env)?)),
            None => None,
        };
        let value = self.eval(value, env)?;
        // The variable is updated where it is: a clone of it would not be unique.
        let update = |variable: &mut Value| match (selection, variable) {
            (None, variable) if op == Op::Assign => {
                *variable = value;
                Ok(())
            }
            (None, variable) => vector::combine(&self.device, variable, op, &value).at(op_at),
            (Some((at, selection)), Value::Array(array)) => {
                let range = selection.range(array).at(at)?;
                array.update(&self.device, range, op, &value).at(op_at)
            }
            (Some((at, _)), other) => other.mismatch("an array").at(at),
        };
        env.with(name, update).at(at)?
    }

    fn command(&mut self, at: Position, command: &Command, env: &Gc<Env>) -> Result<()> {
        let report = match command {
            Command::Gc => commands::gc(self).at(at)?,
            Command::Purge => commands::purge(self).at(at)?,
            Command::Mem => commands::mem(self),
            Command::Help => commands::HELP.into(),
            Command::Free(variable) => {
                return self.eval_as(|value| value.array().map(Vector::free), variable, env);
            }
            Command::Why(variable) => {
                let array = self.eval_as(|value| value.array().cloned(), variable, env)?;
                commands::why(self, &array, env)
            }
            Command::Quit => return Err(Stop::Quit),
        };
        writeln!(self.out, "{report}").at(at)
    }
}

/// An [`Index`] that has been evaluated.
#[derive(Clone, Copy)]
enum Selection {
    One(usize),
    Range(usize, Option<usize>),
}

impl Selection {
    fn range(self, array: &Vector) -> Fallible<Range<usize>> {
        match self {
            Self::One(index) => array.place(index),
            Self::Range(start, end) => Ok(start..end.unwrap_or(array.len())),
        }
    }
}
