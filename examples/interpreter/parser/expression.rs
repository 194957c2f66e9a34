//! Expressions: a loop for each level of precedence, then prefixes, suffixes and atoms.

use super::Parser;
use crate::ast::{Expr, Form, Index, Infix, Suffix};
use crate::element::{Number, Op};
use crate::error::{Locate, Result};
use crate::lexer::Kind;

/// From loosest to tightest.
const LEVELS: [&[(&str, Infix)]; 5] = [
    &[("or", Infix::Or)],
    &[("and", Infix::And)],
    &[
        ("==", Infix::Op(Op::Eq)),
        ("!=", Infix::Op(Op::Ne)),
        ("<", Infix::Op(Op::Lt)),
        ("<=", Infix::Op(Op::Le)),
        (">", Infix::Op(Op::Gt)),
        (">=", Infix::Op(Op::Ge)),
    ],
    &[("+", Infix::Op(Op::Add)), ("-", Infix::Op(Op::Sub))],
    &[("*", Infix::Op(Op::Mul)), ("/", Infix::Op(Op::Div)), ("%", Infix::Op(Op::Rem))],
];
const COMPARISONS: usize = 2;

impl Parser<'_> {
    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| parser.chain(0))
    }

    fn chain(&mut self, level: usize) -> Result<Expr> {
        // An operand must follow, so the statement cannot end here.
        while self.eat("\n") {}
        let at = self.peek().at;
        if level == COMPARISONS && self.eat("not") {
            let operand = self.nested(|parser| parser.chain(level))?;
            return Ok(Expr { at, form: Form::Not(operand.into()) });
        }
        let Some(operators) = LEVELS.get(level) else { return self.signed() };
        let (first, mut rest) = (self.chain(level + 1)?, Vec::new());
        while let (at, Some(infix)) = (self.peek().at, self.eat_one_of(operators)) {
            rest.push((at, infix, self.chain(level + 1)?));
        }
        Ok(if rest.is_empty() { first } else { Expr { at, form: Form::Chain(first.into(), rest) } })
    }

    fn signed(&mut self) -> Result<Expr> {
        let at = self.peek().at;
        let form = if !self.eat("-") {
            return self.suffixed();
        } else if self.peek().kind == Kind::Number {
            // The least i32 has no positive counterpart to negate.
            Form::Number(number(&format!("-{}", self.take().text)).at(at)?)
        } else {
            // Multiplying by -1 is exact in every type, so negation needs no kernel.
            let factor = Expr { at, form: Form::Number((-1).into()) };
            Form::Chain(self.nested(Self::signed)?.into(), vec![(at, Infix::Op(Op::Mul), factor)])
        };
        Ok(Expr { at, form })
    }

    fn suffixed(&mut self) -> Result<Expr> {
        let (base, mut suffixes) = (self.atom()?, Vec::new());
        loop {
            let at = self.peek().at;
            if self.eat("(") {
                suffixes.push((at, Suffix::Call(self.list(")", Self::expression)?)));
            } else if self.eat("[") {
                suffixes.push((at, Suffix::Index(self.index()?)));
                self.expect("]")?;
            } else if suffixes.is_empty() {
                return Ok(base);
            } else {
                return Ok(Expr { at: base.at, form: Form::Suffixed(base.into(), suffixes) });
            }
        }
    }

    fn index(&mut self) -> Result<Index> {
        let start = (self.peek().text != "..").then(|| self.expression()).transpose()?;
        match (start, self.eat("..")) {
            (Some(index), false) => Ok(Index::One(index)),
            (start, _) => {
                let end = (self.peek().text != "]").then(|| self.expression()).transpose()?;
                Ok(Index::Range(start, end))
            }
        }
    }

    fn atom(&mut self) -> Result<Expr> {
        let at = self.peek().at;
        let form = match self.peek().kind {
            Kind::Number => Form::Number(number(self.take().text).at(at)?),
            Kind::Text => Form::Text(self.take().text.trim_matches('"').into()),
            Kind::Name => Form::Name(self.name()?),
            _ if self.eat("[") => Form::Array(self.list("]", Self::expression)?),
            _ if self.eat("fn") => self.function()?,
            _ if self.eat("if") => self.conditional()?,
            _ if self.eat("(") => {
                let inner = self.expression()?;
                self.expect(")")?;
                return Ok(inner);
            }
            _ => return Err(self.expected("an expression")),
        };
        Ok(Expr { at, form })
    }

    fn conditional(&mut self) -> Result<Form> {
        let mut branches = Vec::new();
        loop {
            branches.push((self.expression()?, self.block()?));
            if !self.eat("else") {
                return Ok(Form::If(branches, Vec::new()));
            }
            if !self.eat("if") {
                return Ok(Form::If(branches, self.block()?));
            }
        }
    }
}

fn number(text: &str) -> std::result::Result<Number, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
        let too_large = |_| format!("{text} does not fit in an i32; write {text}.0 for an f64");
        text.parse::<i32>().map(Number::from).map_err(too_large)
    } else {
        text.parse::<f64>().map(Number::from).map_err(|_| format!("`{text}` is not a number"))
    }
}
