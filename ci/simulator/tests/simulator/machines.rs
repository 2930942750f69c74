//! The driver's side: profiles, their faults, and what each driver version refuses.

use std::ffi::{CStr, CString};
use std::os::unix::process::ExitStatusExt;

use kiln_machines::Machine;

use crate::cuda::{DRIVER, function, launch, on_machine, open_context, play, profile, profiles};
use crate::{call, get};

/// A module whose kernel `double` doubles the float that its argument points to.
fn doubler(version: &str, target: &str) -> CString {
    let kernel = ".entry double(.param .u64 at) { .reg .b64 a; .reg .f32 x;
        ld.param.u64 a, [at]; ld.global.f32 x, [a]; add.f32 x, x, x; st.global.f32 [a], x; }";
    CString::new(format!(".version {version}\n.target {target}\n.address_size 64\n{kernel}")).unwrap()
}

/// The kernel, and a float of 1 in mapped host memory.
fn prepare(version: &str) -> (usize, *mut f32) {
    open_context();
    let (module, value) = (doubler(version, "sm_50"), get!(cuMemHostAlloc(4, 2)) as *mut f32);
    unsafe { value.write(1.0) };
    (function(get!(cuModuleLoadData(module.as_ptr())), "double"), value)
}

fn faulty(keys: &str) -> String {
    profile("ampere-a100-r580").replace("memory_mib", &format!("{keys}\nmemory_mib"))
}

#[test]
fn every_profile_is_read() {
    let files = profiles().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let profiles =
        files.filter(|path| path.extension().is_some_and(|end| end == "toml") && !path.ends_with("Cargo.toml"));
    assert!(profiles.map(|path| Machine::read(&path).unwrap()).filter(|machine| machine.expect.is_some()).count() > 30);
}

#[test]
fn visible_devices_are_reordered_and_end_at_an_invalid_entry() {
    let machine = || profile("mixed-four-generations-r535") + "[env]\nCUDA_VISIBLE_DEVICES = \"3,0,9,1\"";
    on_machine(machine, || {
        assert_eq!(call!(cuDeviceGetCount([0i32].as_mut_ptr())), 3);
        assert_eq!(call!(cuInit(0)), 0);
        assert_eq!(get!(cuDeviceGetCount()), 2);
        assert_eq!([0, 1].map(|device| get!(cuDeviceGetAttribute(75, device))), [6, 8]);
    });
}

#[test]
fn an_old_driver_lacks_newer_functions() {
    on_machine(
        || profile("old-driver-r418"),
        || {
            let has = |name: &str| unsafe { DRIVER.get::<fn()>(name) }.is_ok();
            assert_eq!(["cuDeviceGetUuid", "cuDeviceGetUuid_v2", "cuLaunchKernelEx"].map(has), [true, false, false]);
            assert_eq!(get!(cuDriverGetVersion()), 10_010);
        },
    );
}

#[test]
fn code_for_another_card_or_a_newer_driver_is_refused() {
    on_machine(
        || profile("ada-l4-r550"),
        || {
            open_context();
            let load = |image: CString| call!(cuModuleLoadData([0usize].as_mut_ptr(), image.as_ptr()));
            assert_eq!(
                [("8.4", "sm_89"), ("8.4", "sm_90"), ("9.0", "sm_89")].map(|(v, t)| load(doubler(v, t))),
                [0, 209, 222]
            );
        },
    );
}

#[test]
fn memory_is_sparse_and_ends_at_the_size_of_the_card() {
    on_machine(
        || profile("ampere-a100-r580"),
        || {
            open_context();
            assert_eq!(call!(cuMemsetD8_v2(get!(cuMemAlloc_v2(70usize << 30)), 0, 70usize << 30)), 0);
            assert_eq!(call!(cuMemAlloc_v2([0usize].as_mut_ptr(), 11usize << 30)), 2);
        },
    );
}

#[test]
fn a_graph_runs_at_each_launch_and_not_at_capture() {
    on_machine(
        || profile("ampere-a100-r580"),
        || {
            let ((double, value), stream, mut graph) = (prepare("8.0"), get!(cuStreamCreate(1)), 0usize);
            assert_eq!(call!(cuStreamBeginCapture_v2(stream, 1)) + launch(double, 1, stream, &[value as usize]), 0);
            assert_eq!(call!(cuStreamSynchronize(stream)), 900);
            assert_eq!(call!(cuStreamEndCapture(stream, &raw mut graph)), 0);
            let executable = get!(cuGraphInstantiateWithFlags(graph, 0));
            (0..3).for_each(|_| assert_eq!(call!(cuGraphLaunch(executable, stream)), 0));
            assert_eq!((call!(cuStreamSynchronize(stream)), unsafe { *value }), (0, 8.0));
        },
    );
}

#[test]
fn a_copy_from_pinned_memory_reads_it_late() {
    on_machine(
        || profile("ampere-a100-r580"),
        || {
            let ((_, value), device, mut seen) = (prepare("8.0"), get!(cuMemAlloc_v2(4)), 0f32);
            assert_eq!(call!(cuMemcpyHtoDAsync_v2(device, value, 4, 0)), 0);
            unsafe { value.write(5.0) };
            assert_eq!((call!(cuMemcpyDtoH_v2(&raw mut seen, device, 4)), seen), (0, 5.0));
        },
    );
}

#[test]
fn a_fault_is_sticky_and_tells_its_story() {
    on_machine(
        || profile("ampere-a100-r580"),
        || {
            let ((double, _), pool, mut story) = (prepare("8.0"), get!(cuMemAlloc_v2(64)), std::ptr::null());
            call!(kilnDescribeMemory(pool, 16, c"weights".as_ptr()));
            assert_eq!(launch(double, 1, 0, &[pool + 16]), 0);
            assert_eq!([call!(cuStreamSynchronize(0)), call!(cuMemFree_v2(pool))], [700, 700]);
            assert_eq!(call!(cuGetErrorString(700, &raw mut story)), 0);
            assert!(unsafe { CStr::from_ptr(story) }.to_string_lossy().contains("offset 16 of `weights`"));
        },
    );
}

#[test]
fn wrong_results_begin_after_some_launches_and_spare_the_other_toolkit() {
    on_machine(
        || faulty("fault = \"wrong-result\"\nfault_toolkit = \"cuda_v13\"\nfault_after_launches = 1"),
        || {
            let doubled = ["9.0", "9.0", "8.0"].map(prepare).map(|(double, value)| {
                assert_eq!(launch(double, 1, 0, &[value as usize]) + call!(cuStreamSynchronize(0)), 0);
                unsafe { *value == 2.0 }
            });
            assert_eq!(doubled, [true, false, true]);
        },
    );
}

#[test]
fn a_crash_is_a_segmentation_fault() {
    let output = play(|| faulty("fault = \"crash\""), || _ = launch(prepare("8.0").0, 1, 0, &[0]));
    assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
}
