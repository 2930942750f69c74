//! The little that the loader knows of a model file, which it reads before any worker starts.

use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kiln_gguf::{Gguf, Part};
use kiln_model::{Outline, Plan};

use crate::os;
use crate::placement::Anatomy;
use crate::self_test::Case;

pub struct Model {
    pub path: PathBuf,
    pub trained_context: usize,
    /// The bytes of the matrices that a device must hold.
    pub weight_bytes: u64,
    pub anatomy: Anatomy,
    pub outline: Outline,
    pub cases: Vec<Case>,
    /// Of each of its files, when it was read.
    stamps: Vec<(PathBuf, [u64; 4])>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        let gguf = Gguf::open_without_vocabulary(path)?;
        let stamp = |part: &Part| Ok((path::absolute(&part.path)?, os::stamp(&part.metadata)));
        let plan = Plan::read(&gguf).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self {
            path: path::absolute(path)?,
            trained_context: plan.trained_context as usize,
            weight_bytes: plan.matrices().map(|matrix| matrix.tensor.bytes() as u64).sum(),
            anatomy: Anatomy::of(&plan),
            outline: plan.outline(),
            cases: Case::covering(&plan),
            stamps: gguf.parts().iter().map(stamp).collect::<Result<_>>()?,
        })
    }

    /// A worker reads the file by itself, and must not get other weights than those of the answer so far.
    pub fn ensure_unchanged(&self) -> Result<()> {
        for (path, stamp) in &self.stamps {
            let unchanged = fs::metadata(path).is_ok_and(|file| os::stamp(&file) == *stamp);
            ensure!(unchanged, "the model file {} was cut, replaced or removed while in use", path.display());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kiln_gguf::{Format, Value, Writer};
    use kiln_model::Family;
    use kiln_model::seeded::Recipe;

    use super::*;

    #[test]
    fn a_change_to_any_part_is_noticed() {
        let whole = Gguf::from_bytes(Recipe::new(Family::Qwen2, Format::Q4_0).generate()).unwrap();
        let mut writers = [Writer::default(), Writer::default()];
        whole.metadata().for_each(|(key, value)| writers[0].set(key, value.clone()));
        for tensor in whole.tensors() {
            writers[1].tensor(&tensor.name, tensor.format, &tensor.shape, &vec![0; tensor.bytes()]);
        }
        let folder = tempfile::tempdir().unwrap();
        let path = |index| folder.path().join(format!("model-0000{}-of-00002.gguf", index + 1));
        for (index, mut writer) in writers.into_iter().enumerate() {
            for (key, number) in [("no", index), ("count", 2), ("tensors.count", whole.tensors().count())] {
                writer.set(&format!("split.{key}"), Value::Integer(number as i64));
            }
            fs::write(path(index), writer.finish()).unwrap();
        }

        let model = Model::read(&path(0)).unwrap();
        model.ensure_unchanged().unwrap();
        fs::write(path(1), "").unwrap();
        assert!(model.ensure_unchanged().unwrap_err().to_string().contains("00002-of-00002.gguf was cut"));
    }
}
