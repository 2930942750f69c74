//! One function's signature and statements.

use anyhow::{Result, bail};

use super::lexer::Lexer;
use super::{Function, Instruction, Origin, Statement};

/// Parses the definition at `offset`, which `items` found.
pub fn function(text: &str, offset: usize) -> Result<Function<'_>> {
    let mut lexer = Lexer::new(text, offset);
    let function = lexer.function();
    lexer.locate(function)
}

impl<'a> Lexer<'a> {
    fn function(&mut self) -> Result<Function<'a>> {
        let mut function = Function::default();
        if self.accept("(") {
            function.results = self.list(")", Self::variable)?;
        }
        function.name = self.next();
        if self.accept("(") {
            function.parameters = self.list(")", Self::variable)?;
        }
        loop {
            match self.next() {
                "{" => break,
                ".maxntid" | ".reqntid" => {
                    let mut threads = self.number()?;
                    while self.accept(",") {
                        threads *= self.number()?;
                    }
                    function.most_threads = Some(threads);
                }
                ".minnctapersm" | ".maxnreg" => _ = self.number()?,
                ".noreturn" => {}
                other => bail!("unknown directive `{other}`"),
            }
        }
        function.body = self.scope()?;
        Ok(function)
    }

    fn scope(&mut self) -> Result<Vec<Statement<'a>>> {
        let mut statements = Vec::new();
        while !self.accept("}") {
            if self.accept("{") {
                statements.push(Statement::Scope(self.scope()?));
            } else if self.accept(".pragma") {
                self.skip_past(";")?;
            } else if self.peek().starts_with('.') {
                statements.extend(self.declaration()?.into_iter().map(Statement::Declare));
            } else if !self.accept(";") {
                statements.push(self.label_or_instruction()?);
            }
        }
        Ok(statements)
    }

    fn label_or_instruction(&mut self) -> Result<Statement<'a>> {
        let origin = Origin { offset: self.offset, call: None };
        let guard = self.accept("@").then(|| self.operand()).transpose()?;
        let word = self.next();
        Ok(if !self.accept(":") {
            Statement::Instruction(Instruction {
                guard,
                opcode: word,
                operands: self.list(";", Self::operand)?,
                origin,
            })
        } else if self.accept(".branchtargets") {
            Statement::Targets(word, self.list(";", Self::operand)?)
        } else if self.accept(".callprototype") {
            self.skip_past(";")?;
            Statement::Label(word)
        } else {
            Statement::Label(word)
        })
    }
}
