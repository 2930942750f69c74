//! What holds for any file that the writer can make, and for any damage to one.

use std::collections::HashMap;

use fastrand::Rng;
use kiln_gguf::{Format, Gguf, Value, Writer};

use crate::support::{assert_refused, open_frugally};

/// A random file, and what it holds.
struct Sample {
    metadata: Vec<(String, Value)>,
    tensors: Vec<(String, Format, Vec<usize>, Vec<u8>)>,
    /// Without the padding after the last tensor.
    bytes: Vec<u8>,
}

fn several<T, C: FromIterator<T>>(rng: &mut Rng, item: impl Fn(&mut Rng) -> T) -> C {
    (0..rng.usize(..6)).map(|_| item(rng)).collect()
}

fn value(rng: &mut Rng) -> Value {
    match rng.u8(..7) {
        0 => Value::Integer(rng.u32(..).into()),
        1 => Value::Float(rng.f32()),
        2 => Value::Bool(rng.bool()),
        3 => Value::Text(several(rng, |rng| rng.char(..))),
        4 => Value::Integers(several(rng, |rng| rng.i32(..).into())),
        5 => Value::Floats(several(rng, Rng::f32)),
        _ => Value::Strings(several(rng, |rng| several::<_, Vec<_>>(rng, |rng| rng.u8(..)))),
    }
}

fn sample(rng: &mut Rng) -> Sample {
    let alignment = 1 << rng.u8(..9);
    let mut metadata = vec![("general.alignment".into(), Value::Integer(alignment as i64))];
    metadata.extend((0..rng.usize(..8)).map(|key| (format!("key {key}"), value(rng))));
    let tensors = Vec::from_iter((0..rng.usize(1..4)).map(|index| {
        let format = *rng.choice(Format::ALL).unwrap();
        let mut shape = Vec::from_iter((0..rng.usize(1..=4)).map(|_| rng.usize(1..3)));
        shape[0] *= format.block_values();
        let mut data = vec![0; format.bytes_for(shape.iter().product())];
        rng.fill(&mut data);
        (format!("tensor {index}"), format, shape, data)
    }));
    let mut writer = Writer::default();
    metadata.iter().for_each(|(key, value)| writer.set(key, value.clone()));
    tensors.iter().for_each(|(name, format, shape, data)| writer.tensor(name, *format, shape, data));
    let (mut bytes, last) = (writer.finish(), tensors[tensors.len() - 1].3.len());
    bytes.truncate(bytes.len() + last - last.next_multiple_of(alignment));
    Sample { metadata, tensors, bytes }
}

#[test]
fn what_is_written_is_read_back() {
    for seed in 0..500 {
        let Sample { metadata, tensors, bytes } = sample(&mut Rng::with_seed(seed));
        let gguf = Gguf::from_bytes(bytes).unwrap();
        let written: HashMap<_, _> = metadata.iter().map(|(key, value)| (key.as_str(), value)).collect();
        assert_eq!(HashMap::from_iter(gguf.metadata()), written, "seed {seed}");
        assert_eq!(gguf.tensors().count(), tensors.len());
        for (name, format, mut shape, data) in tensors {
            let tensor = gguf.tensor(&name).unwrap();
            let mut found = vec![0; tensor.bytes()];
            gguf.read_rows(tensor, 0, &mut found).unwrap();
            shape.resize(4, 1);
            assert_eq!((tensor.format, tensor.shape.into(), found), (format, shape, data), "seed {seed}");
        }
    }
}

#[test]
fn a_file_cut_at_any_length_says_so() {
    for seed in 0..40 {
        let bytes = sample(&mut Rng::with_seed(seed)).bytes;
        (1..bytes.len()).for_each(|length| assert_refused(open_frugally(bytes[..length].into()), "cut short"));
    }
}

#[test]
fn a_damaged_file_is_refused_or_can_be_read_whole() {
    let mut outcomes = [0; 2];
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let whole = sample(&mut rng).bytes;
        for _ in 0..200 {
            let mut bytes = whole.clone();
            for _ in 0..rng.usize(1..4) {
                let byte = [0, 1, 9, 0x7f, 0xff, rng.u8(..)][rng.usize(..6)];
                bytes[rng.usize(..whole.len().min(500))..]
                    .iter_mut()
                    .take(rng.usize(1..=8))
                    .for_each(|old| *old = byte);
            }
            let opened = open_frugally(bytes);
            outcomes[usize::from(opened.is_ok())] += 1;
            let Ok(gguf) = opened else { continue };
            assert!(gguf.tensors().map(|tensor| tensor.bytes()).sum::<usize>() <= whole.len());
            assert!(gguf.tensors().all(|tensor| gguf.decode(tensor).is_ok()), "seed {seed}");
        }
    }
    assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?} were refused and read");
}
