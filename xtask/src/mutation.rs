//! Single-instruction mistakes of the kinds that a compiler makes, as edits of PTX text.

use std::ops::Range;

/// Prefixes of opcodes, each with what it is swapped for.
const SWAPS: [(&str, &str); 20] = [
    ("add.", "sub."),
    ("sub.", "add."),
    ("mul.lo.", "add."),
    ("mul.f", "add.f"),
    ("mul.rn.", "add.rn."),
    ("min.", "max."),
    ("max.", "min."),
    ("and.", "or."),
    ("or.", "and."),
    ("xor.", "or."),
    ("shl.b", "shr.u"),
    ("shr.u", "shl.b"),
    ("shr.s", "shl.b"),
    ("neg.", "abs."),
    ("setp.eq.", "setp.ne."),
    ("setp.ne.", "setp.eq."),
    ("setp.lt.", "setp.ge."),
    ("setp.ge.", "setp.lt."),
    ("setp.gt.", "setp.le."),
    ("setp.le.", "setp.gt."),
];

/// Instructions whose constants are plain values, so that any other is as valid.
const WITH_VALUES: [&str; 18] = [
    "add", "sub", "mul", "mad", "fma", "div", "min", "max", "and", "or", "xor", "shl", "shr", "setp", "selp", "mov",
    "bfe", "prmt",
];

pub struct Mutation<'a> {
    pub kernel: &'a str,
    /// The `.loc` directive before it, which names the source line.
    location: &'a str,
    span: Range<usize>,
    replacement: String,
}

/// Every mutation of every kernel in `ptx`.
pub fn mutations(ptx: &str) -> Vec<Mutation<'_>> {
    let (mut all, mut kernel, mut location) = (Vec::new(), None, "");
    for line in ptx.lines().map(str::trim) {
        if let Some((_, name)) = line.split_once(".entry ") {
            kernel = name.split('(').next();
        } else if line.contains(".func ") {
            kernel = None;
        } else if line.starts_with(".loc") {
            location = line;
        } else if let (Some(kernel), Some(instruction)) = (kernel, line.strip_suffix(';')) {
            let start = instruction.as_ptr().addr() - ptx.as_ptr().addr();
            let span = start..start + instruction.len();
            all.extend(variations(instruction).map(|replacement| Mutation {
                kernel,
                location,
                span: span.clone(),
                replacement,
            }));
        }
    }
    all
}

fn variations(instruction: &str) -> impl Iterator<Item = String> {
    let (opcode, operands) = instruction.split_once(char::is_whitespace).unwrap_or_default();
    let operands: Vec<&str> = operands.split(',').map(str::trim).collect();
    let write = |opcode: &str, operands: &[&str]| format!("{opcode} {}", operands.join(", "));

    let swapped =
        SWAPS.iter().find_map(|(from, to)| Some(write(&format!("{to}{}", opcode.strip_prefix(from)?), &operands)));
    let unmasked = match (opcode.strip_prefix("and.b"), &operands[..]) {
        (Some(bits), &[target, value, mask]) if mask.parse::<i64>().is_ok() => {
            Some(write(&format!("mov.b{bits}"), &[target, value]))
        }
        _ => None,
    };
    let has_values =
        opcode.split('.').next().is_some_and(|name| WITH_VALUES.contains(&name)) && !opcode.ends_with("pred");
    let is_mask = opcode.starts_with("and.") || opcode.starts_with("or.");
    let reconstant = (0..operands.len()).filter(|_| has_values).find_map(|index| {
        let (constant, mut operands) = (changed(operands[index], is_mask)?, operands.clone());
        operands[index] = &constant;
        Some(write(opcode, &operands))
    });
    [swapped, unmasked, reconstant].into_iter().flatten()
}

/// A mask without its lowest bit, another integer one higher, or a float with the lowest bit of its exponent
/// flipped (or 1 for 0).
fn changed(constant: &str, is_mask: bool) -> Option<String> {
    match constant.strip_prefix("0f").map(|digits| u32::from_str_radix(digits, 16)) {
        Some(Ok(0)) => Some("0f3F800000".into()),
        Some(bits) => Some(format!("0f{:08X}", bits.ok()? ^ 1 << 23)),
        None => {
            let whole = constant.parse::<i64>().ok()?;
            Some(if is_mask { whole & whole.wrapping_sub(1) } else { whole.wrapping_add(1) }.to_string())
        }
    }
}

impl Mutation<'_> {
    /// Where its instruction starts.
    pub fn offset(&self) -> usize {
        self.span.start
    }

    pub fn apply(&self, ptx: &str) -> String {
        [&ptx[..self.span.start], &self.replacement, &ptx[self.span.end..]].concat()
    }

    pub fn describe(&self, ptx: &str) -> String {
        let mut words = self.location.split_whitespace().skip(1);
        let (file, line) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        let is_file = |directive: &&str| directive.split_whitespace().take(2).eq([".file", file]);
        let file = ptx.lines().rfind(is_file).and_then(|directive| directive.split('"').nth(1)).unwrap_or("?");
        let file = file.rsplit('/').next().unwrap_or(file);
        let original = Vec::from_iter(ptx[self.span.clone()].split_whitespace()).join(" ");
        let ptx_line = ptx[..self.span.start].lines().count();
        format!("{file}:{line} (PTX line {ptx_line}): `{original}` as `{}`", self.replacement)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_is_swapped_dropped_or_changed_within_kernels_alone() {
        let ptx = ".func f()\n\tadd.s32 %r1, %r1, 1;\n.visible .entry k(\n\t.loc 1 7 0\n\
                   \tand.b32 \t%r1, %r2, 255;\n\tret;\n.file 1 \"k.cu\"";
        let all = mutations(ptx);
        let replacements: Vec<_> = all.iter().map(|mutation| mutation.replacement.as_str()).collect();
        assert_eq!(replacements, ["or.b32 %r1, %r2, 255", "mov.b32 %r1, %r2", "and.b32 %r1, %r2, 254"]);
        assert_eq!(all[1].apply(ptx), ptx.replace("and.b32 \t%r1, %r2, 255", "mov.b32 %r1, %r2"));
        assert_eq!(all[1].describe(ptx), "k.cu:7 (PTX line 5): `and.b32 %r1, %r2, 255` as `mov.b32 %r1, %r2`");
    }
}
