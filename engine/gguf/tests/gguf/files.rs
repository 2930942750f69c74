//! Files on disk: split, very large, oddly named, and changed while open.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use kiln_gguf::{Format, Gguf, Strings, Value, Writer};
use tempfile::tempdir;

use crate::support::{Raw, assert_refused};

/// A part of a model of `total` tensors. Each is named after its one value.
fn part(index: i64, parts: i64, total: i64, values: &[f32]) -> Vec<u8> {
    let mut writer = Writer::default();
    for (key, number) in [("split.no", index), ("split.count", parts), ("split.tensors.count", total)] {
        writer.set(key, Value::Integer(number));
    }
    if index == 0 {
        writer.set("general.name", Value::Text("whole".into()));
    }
    values.iter().for_each(|value| writer.tensor(&value.to_string(), Format::F32, &[1], &value.to_le_bytes()));
    writer.finish()
}

/// Three parts, of which the first has only metadata.
fn split_model(folder: &Path) -> [PathBuf; 3] {
    let folder = folder.join("modèles à moi");
    fs::create_dir(&folder).unwrap();
    [(0, &[][..]), (1, &[1.0, 2.0]), (2, &[3.0])].map(|(index, values)| {
        let path = folder.join(format!("模型 q4.1-{:05}-of-00003.gguf", index + 1));
        fs::write(&path, part(index, 3, 3, values)).unwrap();
        path
    })
}

#[test]
fn any_part_opens_the_whole_model() {
    let folder = tempdir().unwrap();
    let paths = split_model(folder.path());
    for path in &paths {
        let gguf = Gguf::open(path).unwrap();
        assert_eq!(gguf.require::<&str>("general.name").unwrap(), "whole");
        assert_eq!(["1", "2", "3"].map(|name| gguf.decode(gguf.tensor(name).unwrap()).unwrap()[0]), [1.0, 2.0, 3.0]);
        assert!(gguf.parts().iter().map(|part| &part.path).eq(&paths));
    }
}

#[test]
fn a_missing_or_wrong_part_is_named() {
    let folder = tempdir().unwrap();
    let [first, second, third] = split_model(folder.path());
    let cut = part(2, 3, 3, &[3.0])[..50].into();
    for (bytes, cause) in [
        (cut, "cut short"),
        (part(1, 3, 3, &[3.0]), "another part"),
        (part(2, 4, 3, &[3.0]), "another model"),
        (part(2, 3, 4, &[3.0]), "another model"),
        (part(2, 3, 3, &[2.0]), "tensor \"2\" twice"),
        (part(2, 3, 3, &[3.0, 4.0]), "more tensors"),
        (part(3, 3, 3, &[3.0]), "split counts are absurd"),
    ] {
        fs::write(&third, bytes).unwrap();
        assert_refused(Gguf::open(&first), cause);
        assert_refused(Gguf::open(&second), "in part 3 of 3, 模型 q4.1-00003-of-00003.gguf");
    }
    fs::write(&third, part(2, 3, 3, &[])).unwrap();
    assert_refused(Gguf::open(&first), "hold 2 of 3 tensors");

    let renamed = first.with_file_name("model.gguf");
    fs::rename(&first, &renamed).unwrap();
    assert_refused(Gguf::open(&second), "00001-of-00003.gguf: it is missing");
    assert_refused(Gguf::open(&renamed), "must end in -00001-of-00003.gguf");
}

#[test]
fn tensors_may_be_larger_and_lie_further_than_32_bits_reach() {
    let (folder, rows) = (tempdir().unwrap(), (1 << 30) + 4);
    let path = folder.path().join("sparse.gguf");
    let header = Raw::new(2, 0).tensor("large", &[8, rows], 0, 0).tensor("far", &[1], 0, 32 * rows).file(0);
    let file = File::create(&path).unwrap();
    file.write_all_at(&header, 0).unwrap();
    file.write_all_at(bytemuck::bytes_of(&[5f32, 7.0]), header.len() as u64 + 32 * rows - 4).unwrap();

    let gguf = Gguf::open(&path).unwrap();
    let mut row = [1f32; 8];
    gguf.read_rows(gguf.tensor("large").unwrap(), rows as usize - 1, bytemuck::bytes_of_mut(&mut row)).unwrap();
    assert_eq!(row, [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 5.0]);
    assert_eq!(gguf.decode(gguf.tensor("far").unwrap()).unwrap(), [7.0]);

    file.set_len(1 << 32).unwrap();
    let error = gguf.decode(gguf.tensor("far").unwrap()).unwrap_err();
    assert!(format!("{error:#}").contains("cut short while in use"));
}

#[test]
fn a_vocabulary_is_read_across_buffers_or_skipped() {
    let tokens: Strings = (0..50_000).map(|token| token.to_string()).collect();
    let mut writer = Writer::default();
    writer.set("tokenizer.ggml.tokens", Value::Strings(tokens.clone()));
    writer.set("tokenizer.ggml.scores", Value::Floats(vec![0.0; 50_000]));
    writer.set("llama.heads", Value::Integers(vec![4, 8]));
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, writer.finish()).unwrap();

    assert_eq!(Gguf::open(&path).unwrap().require::<&Strings>("tokenizer.ggml.tokens").unwrap(), &tokens);
    let gguf = Gguf::open_without_vocabulary(&path).unwrap();
    assert_eq!(gguf.metadata().filter(|(_, value)| **value == Value::Skipped).count(), 2);
    assert_eq!(gguf.require::<&[i64]>("llama.heads").unwrap(), [4, 8]);
}

#[test]
fn a_folder_is_not_a_model() {
    assert_refused(Gguf::open(tempdir().unwrap().path()), "needs config.json");
}
