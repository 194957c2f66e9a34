//! From tokens to a syntax tree, by recursive descent. Statements are here.
//!
//! Every cycle of calls passes through [`Parser::nested`], which bounds the recursion.

mod expression;

use std::rc::Rc;

use crate::ast::{Assignment, Block, Command, Expr, Form, Lambda, Suffix};
use crate::element::Op;
use crate::error::{Result, Stop};
use crate::lexer::{self, Kind, Token};

pub(crate) const MAX_NESTING: usize = 100;

const ASSIGNMENTS: [(&str, Op); 6] = [
    ("=", Op::Assign),
    ("+=", Op::Add),
    ("-=", Op::Sub),
    ("*=", Op::Mul),
    ("/=", Op::Div),
    ("%=", Op::Rem),
];

pub(crate) fn parse(source: &[u8], first_line: usize) -> Result<Block> {
    Parser { tokens: &lexer::tokenize(source, first_line)?, nesting: 0 }.statements("")
}

struct Parser<'a> {
    /// Those not yet taken. Nothing takes the last, which is [`Kind::End`].
    tokens: &'a [Token<'a>],
    nesting: usize,
}

impl<'a> Parser<'a> {
    /// Stops before `closer`, which is empty for the end of the input.
    fn statements(&mut self, closer: &str) -> Result<Block> {
        let mut block = Vec::new();
        loop {
            while self.eat("\n") || self.eat(";") {}
            if [closer, ""].contains(&self.peek().text) {
                return Ok(block);
            }
            block.push(self.statement()?);
            if !["\n", ";", closer, ""].contains(&self.peek().text) {
                return Err(self.expected("the end of the statement"));
            }
        }
    }

    fn block(&mut self) -> Result<Block> {
        self.expect("{")?;
        let block = self.nested(|parser| parser.statements("}"))?;
        self.expect("}")?;
        Ok(block)
    }

    fn statement(&mut self) -> Result<Expr> {
        let at = self.peek().at;
        let form = if self.eat("let") {
            let name = self.name()?;
            self.expect("=")?;
            Form::Let(name, self.expression()?.into())
        } else if self.peek().text == "fn" && self.tokens[1].kind == Kind::Name {
            self.take();
            Form::Let(self.name()?, Expr { at, form: self.function()? }.into())
        } else if self.eat("while") {
            Form::While(self.expression()?.into(), self.block()?)
        } else if self.eat("for") {
            let name = self.name()?;
            self.expect("in")?;
            let start = self.expression()?;
            self.expect("..")?;
            Form::For(name, [start, self.expression()?].into(), self.block()?)
        } else if self.eat(":") {
            Form::Command(self.command()?)
        } else {
            return self.assignment_or_expression();
        };
        Ok(Expr { at, form })
    }

    fn assignment_or_expression(&mut self) -> Result<Expr> {
        let target = self.expression()?;
        let (at, op_at) = (target.at, self.peek().at);
        let Some(op) = self.eat_one_of(&ASSIGNMENTS) else { return Ok(target) };
        let refusal = || at.error("only `x`, `x[i]` and `x[i..j]` can be assigned to");
        let (name, index) = match target.form {
            Form::Name(name) => (name, None),
            Form::Suffixed(base, suffixes) => match (base.form, <[_; 1]>::try_from(suffixes)) {
                (Form::Name(name), Ok([(at, Suffix::Index(index))])) => (name, Some((at, index))),
                _ => return Err(refusal()),
            },
            _ => return Err(refusal()),
        };
        let assignment = Assignment { name, index, op, op_at, value: self.expression()? };
        Ok(Expr { at, form: Form::Assign(assignment.into()) })
    }

    fn variable(&mut self) -> Result<Box<Expr>> {
        Ok(Box::new(Expr { at: self.peek().at, form: Form::Name(self.name()?) }))
    }

    fn command(&mut self) -> Result<Command> {
        let at = self.peek().at;
        Ok(match self.name()?.as_str() {
            "gc" => Command::Gc,
            "purge" => Command::Purge,
            "free" => Command::Free(self.variable()?),
            "why" => Command::Why(self.variable()?),
            "mem" => Command::Mem,
            "help" => Command::Help,
            "quit" => Command::Quit,
            other => return Err(at.error(format!("there is no command `:{other}`; try `:help`"))),
        })
    }

    /// The parameters and the body.
    fn function(&mut self) -> Result<Form> {
        self.expect("(")?;
        let parameters = self.list(")", Self::name)?;
        Ok(Form::Function(Rc::new(Lambda { parameters, body: self.block()? })))
    }

    /// Items between commas, up to and including `closer`.
    fn list<T>(&mut self, closer: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closer) {
            items.push(item(self)?);
            if !self.eat(",") && self.peek().text != closer {
                return Err(self.expected(&format!("`,` or `{closer}`")));
            }
        }
        Ok(items)
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            return Err(self.peek().at.error(format!("nested more than {MAX_NESTING} deep")));
        }
        self.nesting += 1;
        let parsed = parse(self);
        self.nesting -= 1;
        parsed
    }

    fn name(&mut self) -> Result<String> {
        match self.peek().kind {
            Kind::Name => Ok(self.take().text.into()),
            _ => Err(self.expected("a name")),
        }
    }

    fn peek(&self) -> Token<'a> {
        self.tokens[0]
    }

    fn take(&mut self) -> Token<'a> {
        let token = self.peek();
        self.tokens = &self.tokens[1..];
        token
    }

    fn eat(&mut self, symbol: &str) -> bool {
        self.eat_one_of(&[(symbol, ())]).is_some()
    }

    fn eat_one_of<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        let &(_, meaning) = table.iter().find(|(symbol, _)| *symbol == self.peek().text)?;
        self.take();
        Some(meaning)
    }

    fn expect(&mut self, symbol: &str) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    fn expected(&self, what: &str) -> Stop {
        let Token { text, at, .. } = self.peek();
        match text {
            "" => Stop::Unfinished(at, format!("expected {what}, found the end of the input")),
            "\n" => at.error(format!("expected {what}, found the end of the line")),
            _ => at.error(format!("expected {what}, found `{text}`")),
        }
    }
}
