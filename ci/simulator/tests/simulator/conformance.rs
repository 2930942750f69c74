//! Hundreds of instructions, each on edge values, against what a Hopper card gave for the same PTX.
//!
//! To record again, run this test's binary on such a card with `KILN_DRIVER=libcuda.so.1 KILN_RECORD=results.bin`.

use std::ffi::CString;

use half::{bf16, f16};

use crate::cuda::{function, launch, on_machine, open_context, profile};
use crate::{call, get};

const THREADS: usize = 128;

struct Case {
    body: String,
    /// `bits` or a float type, and by how many places results may differ.
    format: &'static str,
    places: u64,
}

fn cases() -> Vec<Case> {
    let (mut cases, mut heading) = (Vec::new(), "");
    let table = include_str!("hopper/instructions.txt");
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with('[') {
            heading = line.trim_matches(['[', ']']);
        } else {
            let (format, places) = heading.split_once(' ').unwrap_or((heading, "0"));
            cases.extend(expand(line).into_iter().map(|body| Case { body, format, places: places.parse().unwrap() }));
        }
    }
    cases
}

fn expand(line: &str) -> Vec<String> {
    let Some((before, rest)) = line.split_once('<') else { return vec![line.to_owned()] };
    let (choices, after) = rest.split_once('>').unwrap();
    choices.split('|').flat_map(|choice| expand(&format!("{before}{choice}{after}"))).collect()
}

impl Case {
    fn mentions(&self, names: &[&str]) -> bool {
        self.body.split(|other: char| !other.is_ascii_alphanumeric()).any(|word| names.contains(&word))
    }

    /// How many bytes of each thread's result are kept.
    fn bytes(&self) -> usize {
        if self.mentions(&["d64"]) && !self.mentions(&["fold"]) { 8 } else { 4 }
    }

    fn kernel(&self, index: usize) -> String {
        let fold: String =
            (0..8).map(|part| format!("mad.lo.u32 d, d, 31, e{part}; shf.l.wrap.b32 d, d, d, 13;")).collect();
        let widen = match self.bytes() {
            8 => "",
            _ if self.mentions(&["d", "fold"]) => "cvt.u64.u32 d64, d;",
            _ if self.mentions(&["d16"]) => "cvt.u64.u16 d64, d16;",
            _ => "selp.b64 d64, 1, 0, p;",
        };
        let rows = (0..8).map(|row| {
            let [a, b, c, d] = [0, 1, 2, 3].map(|word| (row + word * (1 + row / 6)) % 6);
            format!("st.shared.v4.b32 [e0+{}], {{m{a}, m{b}, m{c}, m{d}}};", 2048 * row)
        });
        let fill = format!("mad.lo.u32 e0, tid, 16, tile; {} fence.proxy.async; bar.sync 0;", String::from_iter(rows));
        include_str!("hopper/kernel.ptx")
            .replace("NAME", &format!("case{index}"))
            .replace("PREPARE", if self.mentions(&["tile"]) { &fill } else { "" })
            .replace("BODY", &(self.body.replace("fold", &fold) + widen))
    }

    fn agrees(&self, ours: u64, theirs: u64) -> bool {
        let near = |bits: u32, is_nan: fn(u64) -> bool| {
            (0..64).step_by(bits as usize).all(|shift| {
                let [a, b] = [ours, theirs].map(|all| all >> shift & u64::MAX >> (64 - bits));
                if is_nan(a) || is_nan(b) { is_nan(a) && is_nan(b) } else { a.abs_diff(b) <= self.places }
            })
        };
        match self.format {
            "f64" => near(64, |bits| f64::from_bits(bits).is_nan()),
            "f32" => near(32, |bits| f32::from_bits(bits as u32).is_nan()),
            "f16" => near(16, |bits| f16::from_bits(bits as u16).is_nan()),
            "bf16" => near(16, |bits| bf16::from_bits(bits as u16).is_nan()),
            _ => ours == theirs,
        }
    }
}

/// Each thread's 32 words, in the order that `kernel.ptx` loads them.
fn inputs() -> Vec<u32> {
    const INTEGERS: [i64; 10] = [0, 1, -1, 2, 0x80, 0x7fff, 0x8000, 0x7fff_ffff, -0x8000_0000, i64::MIN];
    const FLOATS: [f64; 14] =
        [0.0, 0.5, 1.0, 1.5, 2.5, 255.5, 65_504.0, 65_520.0, 3e9, 3e38, 1e-40, 1e-6, f64::INFINITY, f64::NAN];
    let mut state = 0x9e37_79b9_7f4a_7c15u64;
    let random = &mut || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state ^ state >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(32)
    };
    type Random<'a> = &'a mut dyn FnMut() -> u64;
    let integer = |random: Random| INTEGERS.get(random() as usize % 20).map_or_else(&mut *random, |&edge| edge as u64);
    let within_one = |random: Random| random() as i64 as f64 / i64::MAX as f64;
    let float = |random: Random| match FLOATS.get(random() as usize % 32) {
        Some(edge) => edge.copysign(within_one(random)),
        None => within_one(random) * f64::from(1 << (random() % 10)),
    };
    let pair = |random: Random, value: &dyn Fn(Random) -> f64| {
        bytemuck::cast([(); 2].map(|()| f16::from_f32(value(random) as f32)))
    };
    let mut words: Vec<u32> = Vec::new();
    for _ in 0..THREADS {
        words.extend([(); 3].map(|()| integer(random) as u32));
        words.extend([(); 2].map(|()| if random() % 16 == 0 { 64 + random() % 8 } else { random() % 40 } as u32));
        words.extend([(); 3].map(|()| (float(random) as f32).to_bits()));
        words.extend([(); 3].map(|()| -> u32 { pair(random, &float) }));
        words.push((8.0 * within_one(random) as f32).to_bits());
        words.extend([(); 6].map(|()| -> u32 { pair(random, &|random| (random() % 15) as f64 - 7.0) }));
        words.extend([(); 2].map(|()| -> u32 { pair(random, &within_one) }));
        words.extend(bytemuck::cast::<_, [u32; 6]>([(); 3].map(|()| integer(random))));
        words.extend(bytemuck::cast::<_, [u32; 6]>([(); 3].map(|()| float(random))));
    }
    words
}

/// Each case's results, thread by thread, from the driver that this process has.
fn run(cases: &[Case], inputs: &[u32]) -> Vec<u8> {
    let head = ".version 8.3\n.target sm_90a\n.address_size 64\n\
                .shared .align 16 .b8 owns[2048];\n.shared .align 1024 .b8 tiles[16384];\n";
    let text = head.to_owned() + &String::from_iter(cases.iter().enumerate().map(|(index, case)| case.kernel(index)));
    open_context();
    let text = CString::new(text).unwrap();
    let module = get!(cuModuleLoadData(text.as_ptr()));
    let (source, target) = (get!(cuMemAlloc_v2(size_of_val(inputs))), get!(cuMemAlloc_v2(8 * THREADS)));
    assert_eq!(call!(cuMemcpyHtoD_v2(source, inputs.as_ptr(), size_of_val(inputs))), 0);
    let mut all = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let mut results = [[0u8; 8]; THREADS];
        let launched = launch(function(module, &format!("case{index}")), THREADS as u32, 0, &[source, target]);
        assert_eq!((launched, call!(cuMemcpyDtoH_v2(&raw mut results, target, 8 * THREADS))), (0, 0), "{}", case.body);
        all.extend(results.iter().flat_map(|result| &result[..case.bytes()]));
    }
    all
}

#[test]
fn instructions_give_what_a_real_card_gave() {
    on_machine(
        || profile("hopper-h100-r550"),
        || {
            let (cases, inputs) = (cases(), inputs());
            let results = run(&cases, &inputs);
            if let Some(path) = std::env::var_os("KILN_RECORD") {
                return std::fs::write(path, results).unwrap();
            }
            let recorded = include_bytes!("hopper/results.bin");
            assert_eq!(results.len(), recorded.len(), "the cases have changed: record them again");
            let (mut pairs, mut failures) = (results.iter().zip(recorded), Vec::new());
            for case in &cases {
                let join = |(ours, theirs): (u64, u64), (a, b): (&u8, &u8)| {
                    (ours << 8 | u64::from(*a), theirs << 8 | u64::from(*b))
                };
                let mut next = || Vec::from_iter(pairs.by_ref().take(case.bytes())).into_iter().rfold((0, 0), join);
                let wrong: Vec<_> =
                    (0..THREADS).map(|thread| (thread, next())).filter(|(_, (a, b))| !case.agrees(*a, *b)).collect();
                if let Some((thread, (ours, theirs))) = wrong.first() {
                    let (count, inputs) = (wrong.len(), &inputs[32 * thread..][..32]);
                    failures
                        .push(format!("{}\n  {count} wrong, as {ours:#x} for {theirs:#x} from {inputs:x?}", case.body));
                }
            }
            assert!(
                failures.is_empty(),
                "{} of {} cases differ:\n{}",
                failures.len(),
                cases.len(),
                failures.join("\n")
            );
        },
    );
}
