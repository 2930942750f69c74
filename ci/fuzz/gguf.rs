//! No file may make the readers panic, hang or ask for much memory.

#![no_main]

use std::sync::LazyLock;

use kiln_gguf::{Format, Gguf};
use kiln_model::seeded::Recipe;
use kiln_model::{Family, Plan};

static MODELS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let small =
        |&family| Recipe { width: 8, inner: 8, head_size: 16, vocabulary: 4, ..Recipe::new(family, Format::F16) };
    Family::ALL.iter().map(|family| small(family).generate()).collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(gguf) = Gguf::from_bytes(input.into()) {
        gguf.tensors().for_each(|tensor| drop(gguf.decode(tensor).expect("a listed tensor is there")));
    }
    // Random bytes seldom get as far as a family's reader, so they also pick a real model and bytes of it to replace.
    let [model, edits @ ..] = input else { return };
    let mut bytes = MODELS[usize::from(*model) % MODELS.len()].clone();
    for &[low, high, byte] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % bytes.len().min(4096);
        bytes[at] = byte;
    }
    drop(Gguf::from_bytes(bytes).and_then(|gguf| Plan::read(&gguf)));
});
