//! Names the place of an instruction, for a message. Line information is read only then.

use std::collections::HashMap;

use crate::syntax::Origin;

/// How many inlined calls are named.
const DEEPEST: usize = 6;

pub struct Source {
    pub text: String,
    pub files: HashMap<u32, String>,
}

impl Source {
    pub fn describe(&self, origin: Origin) -> String {
        let mut lines = self.lines(origin.offset);
        lines.extend(origin.call.iter().flat_map(|&call| self.lines(call)));
        lines.dedup();
        let instruction = self.text[origin.offset..].split([';', '\n']).next().unwrap_or_default();
        let instruction = Vec::from_iter(instruction.split_whitespace().take(6)).join(" ");
        let ptx = format!("PTX line {}: {instruction}", self.text[..origin.offset].matches('\n').count() + 1);
        if lines.is_empty() { ptx } else { format!("{} ({ptx})", lines.join(" from ")) }
    }

    /// The source line of the instruction at `offset`, then those of the calls that it was inlined into.
    fn lines(&self, offset: usize) -> Vec<String> {
        let (mut lines, mut wanted) = (Vec::new(), None);
        // Each is `.loc FILE LINE COLUMN`, perhaps with `, function_name NAME, inlined_at FILE LINE COLUMN`.
        for directive in self.text[..offset]
            .lines()
            .rev()
            .filter_map(|line| line.trim().strip_prefix(".loc")?.strip_prefix([' ', '\t']))
        {
            let position = Vec::from_iter(directive.split(',').next().unwrap_or_default().split_whitespace());
            let [file, line, _] = position[..] else { continue };
            if wanted.as_ref().is_some_and(|wanted| *wanted != position) {
                continue;
            }
            let path = file.parse().ok().and_then(|number| self.files.get(&number)).map_or("?", String::as_str);
            let path = path.rsplit_once("-linux/include/").map_or(path.trim_start_matches("./"), |(_, header)| header);
            lines.push(format!("{path}:{line}"));
            wanted = directive.split_once("inlined_at").map(|(_, caller)| Vec::from_iter(caller.split_whitespace()));
            if wanted.is_none() || lines.len() == DEEPEST {
                break;
            }
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inlined_calls_are_followed_outwards() {
        let text = ".loc 1 30 5\n.loc 2 7 1, function_name f, inlined_at 1 30 5\nmov.u32 a, 0;\n.loc 1 31 5\n\
                    .loc 2 3 9, function_name g, inlined_at 2 7 1\n.local .b8 d;\ntrap;";
        let source = Source { text: text.into(), files: [(1, "k.cu".into()), (2, "./h.cuh".into())].into() };
        let origin = Origin { offset: text.find("trap").unwrap(), call: None };
        assert_eq!(source.describe(origin), "h.cuh:3 from h.cuh:7 from k.cu:30 (PTX line 7: trap)");
    }
}
