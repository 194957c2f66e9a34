//! The syntax tree.
//!
//! Chains of operators, suffixes and `else if` are flat lists. So a tree is only as deep as its
//! source is nested, which the parser limits, and walking or dropping it cannot overflow the stack.

use std::rc::Rc;

use crate::element::{Number, Op};
use crate::error::Position;

pub(crate) type Block = Vec<Expr>;

/// An expression or a statement, and where it starts.
pub(crate) struct Expr {
    pub(crate) at: Position,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    Number(Number),
    Text(Rc<str>),
    Name(String),
    Array(Vec<Expr>),
    Function(Rc<Lambda>),
    Not(Box<Expr>),
    /// Operators of one precedence, applied from the left.
    Chain(Box<Expr>, Vec<(Position, Infix, Expr)>),
    Suffixed(Box<Expr>, Vec<(Position, Suffix)>),
    /// Conditions with their blocks, then the `else` block.
    If(Vec<(Expr, Block)>, Block),
    While(Box<Expr>, Block),
    For(String, Box<[Expr; 2]>, Block),
    Let(String, Box<Expr>),
    Assign(Box<Assignment>),
    Command(Command),
}

pub(crate) struct Lambda {
    pub(crate) parameters: Vec<String>,
    pub(crate) body: Block,
}

#[derive(Clone, Copy)]
pub(crate) enum Infix {
    And,
    Or,
    Op(Op),
}

pub(crate) enum Suffix {
    Call(Vec<Expr>),
    Index(Index),
}

pub(crate) enum Index {
    One(Expr),
    Range(Option<Expr>, Option<Expr>),
}

/// `name[index] op= value`.
pub(crate) struct Assignment {
    pub(crate) name: String,
    pub(crate) index: Option<(Position, Index)>,
    pub(crate) op: Op,
    pub(crate) op_at: Position,
    pub(crate) value: Expr,
}

pub(crate) enum Command {
    Gc,
    Purge,
    Free(Box<Expr>),
    Why(Box<Expr>),
    Mem,
    Help,
    Quit,
}
