//! Workers as processes: killed, stopped, orphaned, and restarted after the files around them have changed.

use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::world::{BLACKWELL, Outcome, Running, World, assert_says, target_folder};

/// So long that the worker cannot finish it before it is read.
pub const LONG_ANSWER: &str = "run model.gguf hi --raw -n 1000 --temp 1 --seed 1 --threads 1";

/// A process's state and its parent, unless it is gone.
fn status(process: &str) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

fn worker_of(running: &Running) -> i32 {
    let processes = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut children = processes.filter(|name| status(name).is_some_and(|(_, parent)| parent == running.process.id()));
    children.next().expect("kiln has a worker").parse().unwrap()
}

pub fn signal(process: i32, signal: i32) {
    // SAFETY: the process is one that this test started.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

/// Does something to the worker's process once the answer has begun.
fn in_mid_answer(world: &World, meddle: impl FnOnce(i32)) -> Outcome {
    let mut running = world.start(LONG_ANSWER);
    running.wait_for("using", 1);
    meddle(worker_of(&running));
    running.finish()
}

#[test]
#[ignore = "needs a dist"]
fn a_killed_or_stopped_worker_is_replaced_even_after_an_upgrade() {
    let mut world = World::new("");
    let whole = world.set("KILN_TIMEOUT", "4").kiln(LONG_ANSWER).succeeded().text;

    let outcome = in_mid_answer(&world, |worker| signal(worker, libc::SIGSTOP)).succeeded();
    assert_says(&outcome.notes, &["using cpu/", "hung", "using cpu/"]);
    assert_eq!(outcome.text, whole);

    world.own_library("");
    let outcome = in_mid_answer(&world, |worker| {
        fs::remove_file(&world.program).unwrap();
        signal(worker, libc::SIGKILL);
    });
    assert_says(&outcome.notes, &["using cpu/", "SIGKILL", "using cpu/"]);
    assert_eq!(outcome.succeeded().text, whole);
}

#[test]
#[ignore = "needs a dist"]
fn the_last_variant_is_restarted_once() {
    let mut world = World::new("");
    let mut running = world.set("KILN_VARIANT", "cpu/x86-64-v1").start(LONG_ANSWER);
    for _ in 0..2 {
        running.wait_for("using", 1);
        signal(worker_of(&running), libc::SIGKILL);
    }
    assert_says(&running.finish().failed().notes, &["SIGKILL", "using", "SIGKILL", "cannot run the model"]);
}

#[test]
#[ignore = "needs a dist"]
fn another_program_can_embed_the_engine() {
    let mut world = World::new(BLACKWELL);
    let kiln = std::mem::replace(&mut world.program, target_folder().join("release/examples/embed"));
    std::os::unix::fs::symlink(kiln, world.path("kiln")).unwrap();
    let text = world.kiln("kiln model.gguf 1 5 9").succeeded().text;
    assert_says(&text, &["using cuda_v13/sm_120"]);
    assert_eq!(text.lines().filter(|line| line.parse::<u32>().is_ok()).count(), 16, "{text}");
}

#[test]
#[ignore = "needs a dist"]
fn a_worker_that_never_ends_is_left_behind() {
    // A traced process stops, and its parent does not see it end while the tracer looks away.
    // SAFETY: the process is one that this test started.
    let trace = |worker: i32| assert_eq!(unsafe { libc::ptrace(libc::PTRACE_ATTACH, worker, 0usize, 0usize) }, 0);
    let outcome = in_mid_answer(World::new("").set("KILN_TIMEOUT", "4"), trace).succeeded();
    assert_says(&outcome.notes, &["using cpu/", "hung", "using cpu/"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_model_that_is_replaced_in_use_is_an_error() {
    let world = World::new("");
    let outcome = in_mid_answer(&world, |worker| {
        fs::copy(world.path("model.gguf"), world.path("new")).unwrap();
        fs::rename(world.path("new"), world.path("model.gguf")).unwrap();
        signal(worker, libc::SIGKILL);
    });
    assert_says(&outcome.failed().notes, &["model.gguf was cut, replaced or removed while in use"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_hung_worker_is_out_of_reach_of_ctrl_c_yet_ends_with_kiln() {
    let world = World::new(&BLACKWELL.replace("[driver]", "[driver]\ninit = 'hang'"));
    let mut running = world.start("doctor");
    running.wait_for("waiting", 0);
    let (kiln, worker) = (running.process.id() as i32, worker_of(&running));
    // SAFETY: this only asks.
    assert_ne!(unsafe { libc::getpgid(worker) }, kiln, "the terminal signals kiln's group");

    signal(kiln, libc::SIGKILL);
    let start = Instant::now();
    while status(&worker.to_string()).is_some_and(|(state, _)| state != 'Z') {
        assert!(start.elapsed() < Duration::from_secs(20), "the worker outlived kiln");
        thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(running.finish().status, None);
}
