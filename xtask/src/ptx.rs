//! Edits of PTX text that make a cubin small, the same in every folder, or fit for another card.

use std::path::Path;

/// Prefixes of private symbols. Eight hex digits follow, a checksum of the source's absolute path.
const PRIVATE_PREFIXES: [&str; 2] = ["_INTERNAL_", "_GLOBAL__N__"];

/// `ptx` as it would be wherever `folder`, which holds the sources, lay.
pub fn relocate(ptx: &str, folder: &Path) -> String {
    let as_in_ptx = |&byte: &u8| if byte.is_ascii() { char::from(byte).into() } else { format!("\\{byte:o}") };
    let folder: String = folder.as_os_str().as_encoded_bytes().iter().map(as_in_ptx).collect();
    let mut ptx = ptx.replace(&format!("\"{folder}/"), "\"");
    for prefix in PRIVATE_PREFIXES {
        let is_checksum = |digits: &&str| digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        if let Some(checksum) = ptx.split(prefix).skip(1).find_map(|rest| rest.get(..8).filter(is_checksum)) {
            ptx = ptx.replace(&format!("{prefix}{checksum}"), &format!("{prefix}00000000"));
        }
    }
    ptx
}

/// `ptx` without line information, which would more than double the cubin.
pub fn strip(ptx: &str) -> String {
    let mut in_debug_section = false;
    let is_code = |line: &&str| {
        let mut words = line.split_whitespace();
        match words.next() {
            Some(".section") if words.next().is_some_and(|name| name.starts_with(".debug")) => in_debug_section = true,
            Some("}") if in_debug_section => in_debug_section = false,
            Some(".loc" | ".file") => {}
            _ => return !in_debug_section,
        }
        false
    };
    ptx.split_inclusive('\n').filter(is_code).collect()
}

/// `ptx` with its `.target` replaced.
pub fn retarget(ptx: &str, target: &str) -> String {
    let directive = format!(".target {target}\n");
    ptx.split_inclusive('\n').map(|line| if line.starts_with(".target ") { &directive } else { line }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_line_information_is_stripped() {
        let code = ".entry k()\n{\n\t.local .b8 depot[8];\n\tret;\n}\n";
        let annotated = code.replace("\tret", "\t.loc\t1 8 0, function_name $L__info_string0, inlined_at 1 2 3\n\tret")
            + "\t.file\t1 \"k.cu\"\n\t.section\t.debug_str\n\t{\n$L__info_string0:\n.b8 95,0\n\t}\n";
        assert_eq!(strip(&annotated), code);
    }

    #[test]
    fn retargeting_changes_one_line() {
        assert_eq!(
            retarget(".version 8.7\n.target sm_120\n// sm_120\n", "sm_90"),
            ".version 8.7\n.target sm_90\n// sm_120\n"
        );
    }
}
