//! The cases: each family, each format, and the shapes that take kernels down their rarer paths.

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::check::Case;
use kiln_model::seeded::Recipe;

/// Every case, with its name.
pub fn suite() -> Vec<(String, Case)> {
    let families = Family::ALL.iter().map(|&family| (format!("family/{family}"), family_case(family)));
    let formats = Format::ALL.iter().map(|&format| (format!("format/{format}"), format_case(format)));
    families.chain(formats).collect()
}

/// In F16, where quantisation noise cannot hide a mistake.
fn family_case(family: Family) -> Case {
    Case::new(Recipe { layers: 2, ..Recipe::new(family, Format::F16) })
}

fn format_case(format: Format) -> Case {
    Case::new(Recipe::new(Family::Llama, format))
}
