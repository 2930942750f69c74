//! The compile step. The ignored tests run the real nvcc, from the user's cache.

use tempfile::TempDir;

use super::*;
use crate::matrix::Matrix;

const KERNEL: &str = r#"
#ifdef __CUDA_ARCH__
#include "device only.cuh"
#endif
namespace { __device__ __noinline__ int twice(int x) { return make_int2(x, x).x * FACTOR; } }
extern "C" __global__ void sum(int* x) { for (int i = 0; i < 4; ++i) x[0] += twice(x[i + 1]); }
"#;

struct Sources {
    workshop: Workshop,
    toolkit: Toolkit,
    folder: TempDir,
}

impl Sources {
    fn new(version: &str) -> Self {
        let workshop = Workshop::open().unwrap();
        let matrix = Matrix::read(&workshop.root.join("variants.toml")).unwrap();
        let toolkit = Toolkit::named(&workshop, &matrix, version).unwrap();
        toolkit.provide(&workshop).unwrap();
        let sources = Self { workshop, toolkit, folder: TempDir::with_prefix("größe ").unwrap() };
        sources.save("sum.cu", KERNEL);
        sources.save("device only.cuh", "#define FACTOR 2");
        sources
    }

    /// Ends the file with its folder's name, so that no earlier run has cached it.
    fn save(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), format!("{text}\n// {}\n", self.folder.path().display())).unwrap();
    }

    fn compile(&self, target: &str, level: Level) -> Result<Compiled> {
        let (toolkit, folder, source) = (&self.toolkit, self.folder.path(), "sum.cu".as_ref());
        compile(&self.workshop, &Unit { toolkit, folder, source, target, level, flags: &[], strict: true })
    }

    fn ptx(&self, target: &str, level: Level) -> String {
        fs::read_to_string(self.workshop.cache.path(&self.compile(target, level).unwrap().ptx)).unwrap()
    }
}

#[test]
#[ignore = "needs the pinned toolkits"]
fn the_level_reaches_cicc_on_both_of_its_back_ends() {
    for (version, target) in [("12.8.93", "sm_50"), ("13.0.88", "sm_120")] {
        let sources = Sources::new(version);
        let calls = |level| sources.ptx(target, level).matches("call.uni").count();
        // Unoptimised, the loop stays and `make_int2` is called. At O3 the one is unrolled, and the other gone.
        assert_eq!([Level::O0, Level::O3].map(calls), [2, 4], "{version}");
    }
}

#[test]
#[ignore = "needs the pinned toolkits"]
fn only_an_edit_to_what_was_read_compiles_again() {
    let sources = Sources::new("13.0.88");
    let compile = || sources.compile("sm_75", Level::O3).unwrap();
    let first = compile();
    sources.save("unused.cuh", "#define FACTOR 5");
    assert!(first.is_new && !compile().is_new);

    sources.save("device only.cuh", "#define FACTOR 3");
    assert_ne!(compile().cubin, first.cubin);
    sources.save("device only.cuh", "#define FACTOR 2");
    let undone = compile();
    assert!(!undone.is_new && undone.cubin == first.cubin);
}

#[test]
#[ignore = "needs the pinned toolkits"]
fn a_cubin_is_the_same_in_any_folder_and_its_lines_are_kept() {
    for version in ["12.8.93", "13.0.88"] {
        let (here, there) = (Sources::new(version), Sources::new(version));
        let [cubin, twin] = [&here, &there].map(|sources| sources.compile("sm_120", Level::O1).unwrap().cubin);
        assert_eq!(cubin, twin);
        let ptx = fs::read_to_string(here.workshop.cache.ptx_folder().join(cubin.sha256 + ".ptx")).unwrap();
        assert!(ptx.contains(".loc") && ptx.contains(" \"sum.cu\""), "{ptx}");
    }
}

#[test]
#[ignore = "needs the pinned toolkits"]
fn a_warning_is_an_error() {
    let sources = Sources::new("13.0.88");
    sources.save("device only.cuh", "#define FACTOR (1 << 40)");
    let error = sources.compile("sm_75", Level::O3).err().unwrap().to_string();
    assert!(error.contains("sum.cu(5)") && error.contains("shift count is too large"), "{error}");
}

#[test]
fn each_kernel_gets_its_own_figures() {
    let log = "ptxas info    : Compiling entry function 'tile' for 'sm_50'\n\
                   ptxas info    : Function properties for tile\n    \
                   24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads\n\
                   ptxas info    : Used 255 registers, used 1 barriers, 4096 bytes smem, 352 bytes cmem[0]\n\
                   ptxas info    : Compiling entry function 'add' for 'sm_50'\n    \
                   0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n\
                   ptxas info    : Used 8 registers, used 0 barriers\n";
    let found = resources(log);
    assert_eq!(found["tile"], Resources { registers: 255, static_shared_bytes: 4096, spill_bytes: 16 });
    assert_eq!(found["add"], Resources { registers: 8, ..Resources::default() });
}
