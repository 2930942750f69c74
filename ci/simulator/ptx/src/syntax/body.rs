//! One function's signature and statements.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::lexer::Lexer;
use super::{Function, Instruction, Origin, Position, Statement};

/// Parses the definition at `offset`, which `items` found.
pub fn function(text: &str, offset: usize) -> Result<Function<'_>> {
    let mut parser = Parser { lexer: Lexer::new(text, offset), origin: Origin::default(), callers: HashMap::new() };
    let function = parser.function();
    parser.lexer.locate(function)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    origin: Origin,
    /// The outermost caller of each position, as last announced.
    callers: HashMap<Position, Position>,
}

impl<'a> Parser<'a> {
    fn function(&mut self) -> Result<Function<'a>> {
        let (lexer, mut function) = (&mut self.lexer, Function::default());
        if lexer.accept("(") {
            function.results = lexer.list(")", Lexer::variable)?;
        }
        function.name = lexer.next();
        if lexer.accept("(") {
            function.parameters = lexer.list(")", Lexer::variable)?;
        }
        loop {
            match lexer.next() {
                "{" => break,
                ".maxntid" | ".reqntid" => {
                    let mut threads = lexer.number()?;
                    while lexer.accept(",") {
                        threads *= lexer.number()?;
                    }
                    function.most_threads = Some(threads);
                }
                ".minnctapersm" | ".maxnreg" => _ = lexer.number()?,
                ".noreturn" => {}
                other => bail!("unknown directive `{other}`"),
            }
        }
        function.body = self.scope()?;
        Ok(function)
    }

    fn scope(&mut self) -> Result<Vec<Statement<'a>>> {
        let mut statements = Vec::new();
        while !self.lexer.accept("}") {
            if self.lexer.accept("{") {
                statements.push(Statement::Scope(self.scope()?));
            } else if self.lexer.accept(".loc") {
                self.location()?;
            } else if self.lexer.accept(".pragma") {
                self.lexer.skip_past(";")?;
            } else if self.lexer.peek().starts_with('.') {
                statements.extend(self.lexer.declaration()?.into_iter().map(Statement::Declare));
            } else if !self.lexer.accept(";") {
                statements.push(self.label_or_instruction()?);
            }
        }
        Ok(statements)
    }

    fn label_or_instruction(&mut self) -> Result<Statement<'a>> {
        let lexer = &mut self.lexer;
        let origin = Origin { offset: lexer.offset, ..self.origin };
        let guard = lexer.accept("@").then(|| lexer.operand()).transpose()?;
        let word = lexer.next();
        Ok(if !lexer.accept(":") {
            Statement::Instruction(Instruction {
                guard,
                opcode: word,
                operands: lexer.list(";", Lexer::operand)?,
                origin,
            })
        } else if lexer.accept(".branchtargets") {
            Statement::Targets(word, lexer.list(";", Lexer::operand)?)
        } else if lexer.accept(".callprototype") {
            lexer.skip_past(";")?;
            Statement::Label(word)
        } else {
            Statement::Label(word)
        })
    }

    fn location(&mut self) -> Result<()> {
        let position = self.position()?;
        let mut caller = position;
        if self.lexer.accept(",") {
            self.lexer.skip_past("inlined_at")?;
            let inlined_at = self.position()?;
            caller = *self.callers.get(&inlined_at).unwrap_or(&inlined_at);
        }
        self.callers.insert(position, caller);
        self.origin = Origin { position, caller, offset: 0 };
        Ok(())
    }

    fn position(&mut self) -> Result<Position> {
        let mut number = || self.lexer.number().map(|number| number as u32);
        Ok(Position { file: number()?, line: number()?, column: number()? })
    }
}
