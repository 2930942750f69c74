//! Each kind of wrong file gets one line that names the cause.

use std::fs::File;
use std::io::Write;

use kiln_gguf::Gguf;

use crate::support::{Raw, assert_refused, open_frugally};

#[track_caller]
fn refuses(bytes: impl Into<Vec<u8>>, cause: &str) {
    assert_refused(open_frugally(bytes.into()), cause);
}

#[test]
fn other_kinds_of_file_are_named() {
    refuses("", "empty");
    refuses("GG", "cut short");
    refuses("<!DOCTYPE html><title>404</title>", "a web page");
    refuses("\u{feff}\r\n\r\n          <html>", "a web page");
    refuses("version https://git-lfs.github.com/spec/v1\n", "Git LFS");
    refuses("Entry not found\n", "it starts with \"Entry not found\\n\"");
    refuses(*b"GGUF\0\0\0\x03", "big-endian");
    refuses(*b"GGUF\x01\0\0\0", "version 1;");
}

#[test]
fn absurd_counts_and_nesting_are_refused() {
    refuses(Raw::new(u64::MAX, 0).0, "claims 18446744073709551615 tensors");
    refuses(Raw::new(0, 1 << 40).0, "metadata keys");
    refuses(Raw::new(60_000, 60_000).0, "cut short");
    refuses(Raw::new(0, 1).u64(1 << 60).0, "bytes in a name");
    refuses(Raw::new(0, 1).text("k").u32(8).u64(u64::MAX).0, "in \"k\": the file is cut short");
    refuses(Raw::new(0, 1).list("k", 4, 1 << 62).0, "items in a list");
    for item_code in 0..=12 {
        refuses(Raw::new(0, 1).list("k", item_code, 4_000_000).0, "cut short");
    }
    refuses((0..10_000).fold(Raw::new(0, 1).list("k", 9, 1), |raw, _| raw.u32(9).u64(1)).0, "nested more than 8");
}

#[test]
fn a_large_file_cannot_have_as_large_a_header() {
    let folder = tempfile::tempdir().unwrap();
    let open_padded = |raw: Raw| {
        let path = folder.path().join("model.gguf");
        let mut file = File::create(&path).unwrap();
        file.write_all(&raw.0).and_then(|()| file.set_len(1 << 33)).unwrap();
        Gguf::open(&path)
    };
    assert_refused(open_padded(Raw::new(0, 1).text("k").u32(8).u64(1 << 32)), "limit of 128 MiB");
    let bytes = vec![0; 1 << 22];
    let lists = ["a", "b", "c"].iter().fold(Raw::new(0, 3), |raw, key| raw.list(key, 0, 1 << 22).bytes(&bytes));
    assert_refused(open_padded(lists), "limit of 8388608 numbers");
}

#[test]
fn wrong_metadata_is_named() {
    refuses(Raw::new(0, 1).text("k").u32(13).0, "13 is not a type of value");
    refuses(Raw::new(0, 2).list("k", 4, 0).list("k", 4, 0).0, "\"k\" twice");
    for alignment in [0, 48] {
        refuses(Raw::new(0, 1).text("general.alignment").u32(4).u32(alignment).0, "not a power of two");
    }
}

#[test]
fn wrong_tensors_are_named() {
    let one = |shape: &[u64], code, offset| Raw::new(1, 0).tensor("t", shape, code, offset).file(64);
    refuses(one(&[256], 35, 0), "in tensor \"t\": the tensor type TQ2_0 is not supported");
    refuses(one(&[8], 999, 0), "type number 999");
    refuses(one(&[1; 5], 0, 0), "5 dimensions");
    refuses(one(&[8, 0], 0, 0), "absurd shape");
    refuses(one(&[1 << 32, 1 << 32, 2], 0, 0), "absurd shape");
    refuses(one(&[48], 8, 0), "rows of 48, but Q8_0 has blocks of 32");
    refuses(one(&[17], 0, 0), "it has 128 of 132 bytes");
    refuses(one(&[8], 0, u64::MAX - 31), "cut short");
    refuses(one(&[8], 0, 4), "not aligned");
    let two = |name, offset| Raw::new(2, 0).tensor("t", &[16], 0, 0).tensor(name, &[8], 0, offset).file(256);
    refuses(two("u", 32), "\"u\" overlaps");
    refuses(two("t", 64), "\"t\" twice");
}
