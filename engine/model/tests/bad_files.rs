//! Every family's reader, on a model with one tensor or setting spoilt. It names the cause, or gives a plan that runs.

use std::collections::BTreeMap;

use kiln_abi::guest::Open;
use kiln_abi::{Backend, Batch, Options, Source, Span};
use kiln_gguf::{Format, Gguf, Value, Writer};
use kiln_model::Engine;
use kiln_model::reference::Reference;
use kiln_model::seeded::Recipe;

/// A model's settings, and the shapes of its tensors, whose values do not matter here.
#[derive(Clone)]
struct Outline {
    settings: BTreeMap<String, Value>,
    shapes: BTreeMap<String, [usize; 4]>,
}

impl Outline {
    fn of(recipe: Recipe) -> Self {
        let gguf = Gguf::from_bytes(Recipe { width: 16, inner: 8, head_size: 32, vocabulary: 6, ..recipe }.generate());
        let gguf = gguf.unwrap();
        let settings = gguf.metadata().filter(|(key, _)| !key.starts_with("tokenizer."));
        Self {
            settings: settings.map(|(key, value)| (key.into(), value.clone())).collect(),
            shapes: gguf.tensors().map(|tensor| (tensor.name.clone(), tensor.shape)).collect(),
        }
    }

    fn all() -> impl Iterator<Item = Self> {
        Recipe::every_kind(Format::F32).map(Self::of)
    }

    /// The error, if the changed model cannot be loaded and fed two tokens.
    fn refusal<T>(&self, change: impl FnOnce(&mut Self) -> T) -> Option<String> {
        let (mut changed, mut writer) = (self.clone(), Writer::default());
        change(&mut changed);
        changed.settings.into_iter().for_each(|(key, value)| writer.set(&key, value));
        for (name, shape) in changed.shapes {
            writer.tensor(&name, Format::F32, &shape, bytemuck::cast_slice(&vec![0.5f32; shape.iter().product()]));
        }
        let file = writer.finish();
        let options = Options {
            model: Source::Memory(&file),
            context: 2,
            sequences: 1,
            threads: 1,
            gpu: None,
            share: Default::default(),
        };
        let batch =
            Batch { tokens: &[0, 0], spans: &[Span { sequence: 0, position: 0, length: 2, outputs: 1 }], top: 0 };
        let outcome = Engine::<Reference>::open(&options).and_then(|mut engine| engine.forward(&batch).map(drop));
        outcome.err().map(|error| error.to_string())
    }

    #[track_caller]
    fn assert_refuses<T>(&self, change: impl FnOnce(&mut Self) -> T, cause: &str) {
        let message = self.refusal(change).unwrap_or_else(|| panic!("no error, where {cause:?} was expected"));
        assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    }
}

#[test]
fn an_unknown_family_and_an_unused_tensor_are_named() {
    for outline in Outline::all() {
        assert_eq!(outline.refusal(|_| ()), None);
        let rename =
            |model: &mut Outline| model.settings.insert("general.architecture".into(), Value::Text("t5".into()));
        outline.assert_refuses(rename, "family \"t5\" is not supported");
        outline.assert_refuses(|model| model.settings.clear(), "lacks general.architecture");
        outline.assert_refuses(|model| model.shapes.insert("extra.weight".into(), [1; 4]), "\"extra.weight\"");
    }
}

#[test]
fn a_missing_tensor_is_named_unless_the_family_can_do_without() {
    for outline in Outline::all() {
        for name in outline.shapes.keys() {
            // Some tensors decide which others a model has, and then one of those is named.
            let refusal = outline.refusal(|model| model.shapes.remove(name));
            assert!(refusal.as_ref().is_none_or(|message| message.contains("the tensor")), "{name}: {refusal:?}");
        }
        for name in ["token_embd.weight", "blk.0.attn_norm.weight", "output_norm.weight"] {
            outline.assert_refuses(|model| model.shapes.remove(name), &format!("lacks the tensor {name}"));
        }
    }
}

#[test]
fn every_misshapen_tensor_is_refused() {
    for outline in Outline::all() {
        for name in outline.shapes.keys() {
            for axis in [0, 2, 3] {
                outline.assert_refuses(|model| model.shapes.get_mut(name).unwrap()[axis] += 1, name);
            }
            // Rows may set a size that no setting gives. Then another tensor disagrees, or none does.
            let refusal = outline.refusal(|model| model.shapes.get_mut(name).unwrap()[1] += 1);
            assert!(refusal.is_some() || name == "token_embd.weight", "{name}");
        }
    }
}

#[test]
fn absurd_settings_never_panic() {
    let integers = [0, 1, 3, 31, 1 << 16, 1 << 31, u32::MAX.into()];
    let floats = [0.0, -1.0, 1.0, f32::MAX, f32::NAN].map(Value::Float);
    let lists = [vec![], vec![0; 4], vec![-1; 4], vec![i32::MAX.into(); 4]].map(Value::Integers);
    let values = [&integers.map(Value::Integer)[..], &floats, &lists, &[Value::Text("?".into())]].concat();
    for outline in Outline::all() {
        for key in outline.settings.keys() {
            outline.refusal(|model| model.settings.remove(key));
            for value in &values {
                let refusal = outline.refusal(|model| model.settings.insert(key.clone(), value.clone()));
                if key.ends_with(".block_count") || key.ends_with(".embedding_length") {
                    assert!(refusal.is_some() || outline.settings[key] == *value, "{key} may be {value:?}");
                }
            }
        }
    }
}
