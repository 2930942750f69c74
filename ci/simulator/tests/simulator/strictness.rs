//! Each kind of fault in a small kernel, beside the repair that makes the same kernel pass.

use kiln_ptx::{Fault, FaultKind, Gpu, Hardware, Launch, Module};

/// A GPU with a buffer of 4 KiB, of which the first half is zeros and the rest uninitialised.
struct Bench {
    gpu: Gpu,
    buffer: u64,
}

impl Bench {
    fn new() -> Self {
        let mut gpu = Gpu::new(Hardware { multiprocessors: 2, shared_bytes: 99 << 10, threads: 2 });
        let buffer = gpu.memory.allocate(4096, "buffer").unwrap();
        gpu.memory.fill(buffer, 0, 2048).unwrap();
        Self { gpu, buffer }
    }

    /// In `body`, `g` and `s` point to the buffer and to 4 KiB of shared memory, `gt` and `st` to the thread's word in
    /// each, and `bar` to room for an mbarrier. `t` and `b` are the thread and block; `first` is true for thread 0.
    fn launch(&mut self, blocks: u32, threads: u32, dependent: bool, body: &str) -> Result<(), Fault> {
        let text = format!(
            ".version 8.3\n.target sm_90a\n.address_size 64\n.file 1 \"k.cu\"
            .entry k(.param .u64 buffer) {{
                .shared .align 128 .b8 tile[4096]; .shared .align 8 .b64 bar;
                .reg .b64 g, gt, a; .reg .b32 s, st, t, b, x, y, e<4>; .reg .pred first, p;
                ld.param.u64 g, [buffer]; mov.u32 s, tile; mov.u32 t, %tid.x; mov.u32 b, %ctaid.x;
                mad.wide.u32 gt, t, 4, g; mad.lo.u32 st, t, 4, s; setp.eq.u32 first, t, 0;
                .loc 1 42 1
                {body}
            }}"
        );
        let kernel = &Module::load(text, &mut self.gpu.memory).unwrap().kernel("k").unwrap();
        let (grid, block, arguments) = ([blocks, 1, 1], [threads, 1, 1], &[self.buffer.to_le_bytes().to_vec()]);
        let (shared_bytes, opted_in_bytes, distortion) = (0, None, None);
        self.gpu.launch(&Launch { kernel, grid, block, shared_bytes, opted_in_bytes, arguments, dependent, distortion })
    }
}

/// `body` must pass with the text between its two `~` and fail without it. Gives the message.
#[track_caller]
fn needs(blocks: u32, threads: u32, kind: FaultKind, body: &str) -> String {
    Bench::new().launch(blocks, threads, false, &body.replace('~', "")).unwrap();
    let parts: Vec<_> = body.split('~').collect();
    let fault = Bench::new().launch(blocks, threads, false, &format!("{}{}", parts[0], parts[2])).unwrap_err();
    assert_eq!(fault.kind, kind, "{fault}");
    fault.message
}

#[test]
fn an_overrun_names_kernel_line_thread_and_address() {
    let message = needs(1, 8, FaultKind::OutOfBounds, "setp.lt.u32 p, t, 5; ~@p~ st.global.u32 [gt+4076], t;");
    for part in ["kernel `k`", "k.cu:42", "thread (5, 0, 0)", "offset 4096 of `buffer`"] {
        assert!(message.contains(part), "{message}");
    }
    needs(1, 8, FaultKind::OutOfBounds, "setp.lt.u32 p, t, 5; ~@p~ st.shared.u32 [st+4076], t;");
    needs(1, 1, FaultKind::OutOfBounds, ".local .align 4 .b8 stack[16]; ~@!first~ st.local.u32 [stack+16], t;");
}

#[test]
fn bounds_are_exact_to_the_tensor() {
    let mut bench = Bench::new();
    bench.gpu.memory.describe(bench.buffer, 12, "first").unwrap();
    bench.gpu.memory.describe(bench.buffer + 12, 12, "second").unwrap();
    bench.launch(1, 6, false, "ld.global.u32 x, [gt];").unwrap();
    for body in ["ld.global.u32 x, [g+24];", "ld.global.u64 a, [g+8];"] {
        assert_eq!(bench.launch(1, 1, false, body).unwrap_err().kind, FaultKind::OutOfBounds);
    }
}

#[test]
fn a_prefetch_stays_in_its_tensor_once_there_are_any() {
    for prefetch in ["prefetch.global.L2 [g+32];", "cp.async.bulk.prefetch.L2.global [g], 48;"] {
        let mut bench = Bench::new();
        bench.launch(1, 1, false, &format!("add.u64 g, g, 4096; {prefetch}")).unwrap();
        bench.gpu.memory.describe(bench.buffer, 48, "long").unwrap();
        bench.launch(1, 1, false, prefetch).unwrap();
        bench.gpu.memory.describe(bench.buffer, 32, "short").unwrap();
        let message = bench.launch(1, 1, false, prefetch).unwrap_err().message;
        assert!(message.starts_with("out-of-bounds global prefetch"), "{message}");
    }
}

#[test]
fn misaligned_and_uninitialised_accesses() {
    needs(1, 2, FaultKind::Misaligned, "~@first~ ld.global.u64 a, [gt];");
    needs(1, 32, FaultKind::Uninitialised, "~st.global.u32 [gt+2048], t;~ ld.global.u32 x, [gt+2048];");
    needs(1, 32, FaultKind::Uninitialised, "st.shared.u16 [st], t; ~st.shared.u16 [st+2], t;~ ld.shared.u32 x, [st];");
    // What an earlier block left in shared memory does not count.
    needs(
        2,
        32,
        FaultKind::Uninitialised,
        "setp.eq.u32 p, b, 0; ~mov.pred p, 1;~ @p st.shared.u32 [st], t; ld.shared.u32 x, [st];",
    );
}

#[test]
fn races_in_shared_memory() {
    needs(1, 64, FaultKind::Race, "st.shared.u32 [st], t; ~bar.sync 0;~ ld.shared.u32 x, [s];");
    needs(1, 32, FaultKind::Race, "st.shared.u32 [st], t; ~bar.warp.sync -1;~ ld.shared.u32 x, [s];");
    needs(1, 32, FaultKind::Race, "@first st.shared.u32 [s], t; ~bar.warp.sync -1;~ ld.shared.u32 x, [s];");
    needs(1, 32, FaultKind::Race, "ld.global.u32 x, [g]; ~bar.warp.sync -1;~ @first st.global.u32 [g], 1;");
    let overwrite = "st.shared.u32 [st], t; bar.sync 0; ld.shared.u32 x, [s]; bar.warp.sync -1; ~bar.sync 0;~";
    for thread in [0, 63] {
        needs(1, 64, FaultKind::Race, &format!("{overwrite} setp.eq.u32 p, t, {thread}; @p st.shared.u32 [s], 9;"));
    }
    needs(1, 64, FaultKind::Race, "add.u32 x, s, 0; ~add.u32 x, s, t;~ st.shared.u8 [x], t;");
}

#[test]
fn races_between_blocks() {
    needs(2, 1, FaultKind::Race, "~mad.wide.u32 g, b, 4, g;~ st.global.u32 [g], b;");
    needs(
        2,
        1,
        FaultKind::Race,
        "mad.wide.u32 a, b, 4, g; ld.global.u32 x, [a+4]; ~add.u64 a, a, 64;~ st.global.u32 [a], 7;",
    );
    let last_block_merges = "mad.wide.u32 a, b, 128, gt; st.global.u32 [a+2048], t; ~membar.gl;~ bar.sync 0;
        @first atom.global.add.u32 x, [g], 1; @first st.shared.u32 [s], x; bar.sync 0;
        ld.shared.u32 x, [s]; setp.eq.u32 p, x, 7; @p ld.global.u32 y, [gt+2048]; @p ld.global.u32 y, [gt+2560];";
    needs(8, 32, FaultKind::Race, last_block_merges);
}

#[test]
fn blocks_may_wait_for_each_other_if_all_are_resident() {
    let grid_barrier = "@first red.global.add.u32 [g], 1; mov.u32 y, %nctaid.x;
        SPIN: ld.volatile.global.u32 x, [g]; setp.lt.u32 p, x, y; @p bra SPIN;";
    Bench::new().launch(4, 512, false, grid_barrier).unwrap();
    assert_eq!(Bench::new().launch(33, 32, false, grid_barrier).unwrap_err().kind, FaultKind::Deadlock);
}

#[test]
fn lanes_of_one_warp_can_take_turns_at_a_lock() {
    let mut bench = Bench::new();
    let body = "SPIN: atom.global.cas.b32 x, [g], 0, 1; setp.ne.u32 p, x, 0; @p bra SPIN;
        membar.gl; ld.global.u32 y, [g+4]; add.u32 y, y, 1; st.global.u32 [g+4], y;
        membar.gl; atom.global.exch.b32 x, [g], 0;";
    bench.launch(3, 64, false, body).unwrap();
    assert_eq!(bench.gpu.memory.read(bench.buffer + 4, 4).unwrap(), 192u32.to_le_bytes());
}

#[test]
fn deadlocks_and_traps() {
    needs(1, 64, FaultKind::Deadlock, "shr.u32 x, t, 5; ~mov.u32 x, 1;~ bar.sync x;");
    needs(1, 32, FaultKind::Deadlock, "@first bra ON; shfl.sync.idx.b32 x, t, 1, 31, ~-2; //~ -1;\n ON: bar.sync 0;");
    needs(1, 1, FaultKind::Trap, "~@!first~ trap;");
    Bench::new().launch(1, 32, false, "@first bra ON; barrier.sync 0; exit; ON: barrier.sync 0;").unwrap();
}

#[test]
fn asynchronous_copies_land_only_when_awaited() {
    let copies = "cp.async.ca.shared.global [st], [gt], 4; cp.async.commit_group;
        cp.async.ca.shared.global [st+512], [gt], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 x, [st];";
    needs(1, 64, FaultKind::Race, &format!("{copies} ~cp.async.wait_group 0;~ ld.shared.u32 x, [st+512];"));
    needs(1, 64, FaultKind::Race, &format!("{copies} ~bar.sync 0;~ ld.shared.u32 x, [s];"));

    let start = "@first mbarrier.init.shared.b64 [bar], 1; bar.sync 0;";
    let copy = "@first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [g], 1024, [bar];";
    let expect = "@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 1024;";
    let wait = "WAIT: mbarrier.try_wait.parity.shared.b64 p, [bar], 0; @!p bra WAIT;";
    needs(1, 64, FaultKind::Race, &format!("{start} {expect} {copy} ~{wait}~ ld.shared.u32 x, [st];"));
    let (read, write) = ("@first ld.global.u32 x, [g+1024];", "setp.eq.u32 p, t, 63; @p st.global.u32 [g+1024], t;");
    needs(1, 64, FaultKind::Race, &format!("{start} {expect} {read} {copy} ~{wait}~ {write}"));
    needs(1, 64, FaultKind::Deadlock, &format!("{start} {expect} ~{copy}~ {wait}"));
}

#[test]
fn wgmma_holds_its_factors_and_sums_until_awaited() {
    let fill = "st.shared.u32 [st], 0;";
    let multiply = "bar.sync 0; shr.u32 x, s, 4; or.b32 x, x, 0x80000; mov.b64 a, {x, 16};
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {e0, e1, e2, e3}, {t, t, t, t}, a, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned;";
    let (fence, wait) = ("fence.proxy.async;", "wgmma.wait_group.sync.aligned 0;");
    needs(1, 128, FaultKind::Race, &format!("{fill} ~{fence}~ {multiply} {wait}"));
    needs(1, 128, FaultKind::Race, &format!("{fill} {fence} {multiply} ~{wait}~ st.global.u32 [gt], e1; {wait}"));
    needs(1, 128, FaultKind::Race, &format!("{fill} {fence} {multiply} ~{wait}~ mov.u32 t, 0; {wait}"));
    needs(1, 128, FaultKind::Race, &format!("{fill} {fence} {multiply} ~mov.b32 y, e0;~ mov.b32 e0, y; {wait}"));
    needs(
        1,
        128,
        FaultKind::Race,
        &format!("{fill} {fence} {multiply} ~{wait}~ bar.sync 0; st.shared.u32 [st], 1; {wait}"),
    );
}

#[test]
fn a_dependent_launch_overlaps_until_it_waits() {
    let chain = |middle: &str, last: &str| {
        let mut bench = Bench::new();
        bench.launch(1, 32, false, "griddepcontrol.launch_dependents; st.global.u32 [gt], t;")?;
        bench.launch(1, 32, true, middle)?;
        bench.launch(1, 32, true, last)
    };
    let (wait, trigger, read) = ("griddepcontrol.wait;", "griddepcontrol.launch_dependents;", "ld.global.u32 x, [gt];");
    chain(&format!("{wait} {read} {trigger}"), read).unwrap();
    chain(&format!("{trigger} {wait}"), &format!("{wait} {read}")).unwrap();
    assert_eq!(chain(read, "").unwrap_err().kind, FaultKind::Race);
    assert_eq!(chain(&format!("{trigger} {wait}"), read).unwrap_err().kind, FaultKind::Race);
}

#[test]
fn launches_past_the_limits_are_refused() {
    assert_eq!(Bench::new().launch(1, 1025, false, "").unwrap_err().kind, FaultKind::OverLimit);
    needs(1, 1, FaultKind::OverLimit, "~//~ .shared .b8 big[49152]; st.shared.u8 [big], t;\n");
    needs(1, 1, FaultKind::OverLimit, "~//~ .local .b8 deep[524304]; st.local.u8 [deep], t;\n");
}

#[test]
fn unknown_instructions_and_modifiers_are_errors() {
    for instruction in ["frobnicate.u32 x, x;", "add.oddly.u32 x, x, x;", "cp.async.wait_all;"] {
        let text = format!(".version 8.0\n.target sm_75\n.entry k() {{ .reg .b32 x; exit; {instruction} }}");
        let error = Module::load(text, &mut Bench::new().gpu.memory).unwrap().kernel("k").err().unwrap();
        assert!(format!("{error:#}").contains("cannot simulate"), "{error:#}");
    }
}
