//! Values and environments: everything that the collector sees.
//!
//! A function holds the environment that it was made in, and that environment usually holds the
//! function. Only tracing frees such a cycle and the arrays in it. Deriving `Trace` is all that
//! takes: values on the Rust stack are roots without being registered.

use std::collections::{HashMap, HashSet, VecDeque};
use std::iter;
use std::rc::Rc;

use gpugc::{Gc, GcCell, Heap, Trace};

use crate::ast::Lambda;
use crate::builtins::Builtin;
use crate::element::{Number, Type};
use crate::error::Fallible;
use crate::vector::Vector;

#[derive(Clone, Default, Trace)]
pub(crate) enum Value {
    #[default]
    Nil,
    Number(#[trace(skip)] Number),
    Text(#[trace(skip)] Rc<str>),
    Array(Vector),
    Builtin(#[trace(skip)] &'static Builtin),
    Function(#[trace(skip)] Rc<Lambda>, Gc<Env>),
}

impl Value {
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Nil => "nil".into(),
            Self::Number(number) => format!("an {}", number.ty),
            Self::Text(_) => "a string".into(),
            Self::Array(array) => format!("an {} array", array.ty),
            Self::Builtin(_) | Self::Function(..) => "a function".into(),
        }
    }

    pub(crate) fn mismatch<T>(&self, expected: &str) -> Fallible<T> {
        Err(format!("expected {expected}, found {}", self.describe()).into())
    }

    pub(crate) fn number(&self) -> Fallible<Number> {
        match self {
            Self::Number(number) => Ok(*number),
            _ => self.mismatch("a number"),
        }
    }

    pub(crate) fn integer(&self) -> Fallible<i32> {
        match self {
            Self::Number(number) if number.ty == Type::I32 => Ok(number.get()),
            _ => self.mismatch("an i32"),
        }
    }

    /// A length or an index.
    pub(crate) fn count(&self) -> Fallible<usize> {
        let integer = self.integer()?;
        Ok(integer.try_into().map_err(|_| format!("expected 0 or more, found {integer}"))?)
    }

    pub(crate) fn is_true(&self) -> Fallible<bool> {
        Ok(self.number()?.get::<f64>() != 0.0)
    }

    pub(crate) fn array(&self) -> Fallible<&Vector> {
        match self {
            Self::Array(array) => Ok(array),
            _ => self.mismatch("an array"),
        }
    }
}

impl From<i32> for Value {
    fn from(integer: i32) -> Self {
        Self::Number(integer.into())
    }
}

/// The variables of one block or call.
#[derive(Trace)]
pub(crate) struct Env {
    parent: Option<Gc<Env>>,
    variables: GcCell<HashMap<String, Value>>,
}

impl Env {
    pub(crate) fn new(heap: &Heap, parent: Option<&Gc<Self>>) -> Gc<Self> {
        heap.alloc(Self { parent: parent.cloned(), variables: GcCell::default() })
    }

    pub(crate) fn define(&self, name: &str, value: Value) {
        self.variables.borrow_mut().insert(name.into(), value);
    }

    /// The variables that share `array`'s storage and that `env` reaches, nearest first. `f.a` is
    /// the `a` that the function `f` has captured.
    pub(crate) fn names_of(env: &Gc<Self>, array: &Vector) -> Vec<String> {
        let (mut names, mut seen) = (Vec::new(), HashSet::new());
        let mut queue = VecDeque::from([(String::new(), env.clone())]);
        while let Some((prefix, env)) = queue.pop_front() {
            if !seen.insert(Gc::as_ptr(&env)) {
                continue;
            }
            // An enclosing scope's variables need no further prefix, so it goes first.
            env.parent.iter().for_each(|parent| queue.push_front((prefix.clone(), parent.clone())));
            let variables = env.variables.borrow();
            let mut variables = Vec::from_iter(variables.iter());
            variables.sort_by_key(|&(name, _)| name);
            for (name, value) in variables {
                match value {
                    Value::Array(other) if other.bytes.shares_storage(&array.bytes) => {
                        names.push(format!("{prefix}{name}"));
                    }
                    // Only the nearest function is named, or a chain would take quadratic space.
                    Value::Function(_, env) => queue.push_back((format!("{name}."), env.clone())),
                    _ => {}
                }
            }
        }
        names
    }

    /// Lends out the innermost variable of that name. `visit` may collect, which takes a borrowed
    /// environment's values for roots, but must not evaluate anything.
    pub(crate) fn with<T>(&self, name: &str, visit: impl FnOnce(&mut Value) -> T) -> Fallible<T> {
        for env in iter::successors(Some(self), |env| env.parent.as_deref()) {
            if let Some(value) = env.variables.borrow_mut().get_mut(name) {
                return Ok(visit(value));
            }
        }
        Err(format!("`{name}` is not defined").into())
    }
}
