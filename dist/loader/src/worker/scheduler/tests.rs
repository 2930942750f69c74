//! The scheduler on the reference back end, whose results do not depend on how tokens are batched.

use kiln_abi::guest::Open;
use kiln_abi::{Batch, Fork, KernelUse};
use kiln_gguf::Format;
use kiln_model::reference::Reference;
use kiln_model::seeded::Recipe;
use kiln_model::{Engine, Family};
use kiln_sampling::{Sampling, Spellings};

use super::*;
use crate::job::{Finish, Grammar, Job};

/// The reference, with a count of the tokens that it was fed.
struct Counted(Engine<Reference>, usize);

impl Backend for Counted {
    fn forward(&mut self, batch: &Batch) -> kiln_abi::Result<Output<'_>> {
        self.1 += batch.tokens.len();
        self.0.forward(batch)
    }

    fn fork(&mut self, fork: Fork) -> kiln_abi::Result<()> {
        self.0.fork(fork)
    }

    fn kernels(&self) -> Vec<KernelUse> {
        Vec::new()
    }
}

fn llama() -> Scheduler<Counted> {
    scheduler(Family::Llama, u32::MAX)
}

fn scheduler(family: Family, rewind: u32) -> Scheduler<Counted> {
    let recipe =
        Recipe { width: 16, inner: 16, heads: 2, kv_heads: 1, head_size: 8, ..Recipe::new(family, Format::F32) };
    let model = recipe.generate();
    let model = kiln_abi::Source::Memory(&model);
    let options =
        kiln_abi::Options { model, context: 256, sequences: 3, threads: 1, gpu: None, share: Default::default() };
    Scheduler { part: 16, ..Scheduler::new(Counted(Engine::open(&options).unwrap(), 0), 3, rewind, false) }
}

fn job(prompt: &[u32], limit: usize) -> Job {
    Job { prompt: prompt.to_vec(), limit, ..Job::default() }
}

/// Token N is spelt as its number and a space.
fn start(scheduler: &mut Scheduler<Counted>, job: Job) -> JobId {
    let tokens = (0..320).map(|token| format!("{token} ").into_bytes()).collect();
    let id = JobId::unique();
    scheduler.obey(Order::Start(id, job.into()), &Compiler::new(Spellings { tokens, stops: vec![2] }));
    id
}

/// Runs jobs together, and returns the events of each.
fn run(scheduler: &mut Scheduler<Counted>, jobs: &[Job]) -> Vec<Vec<Event>> {
    let ids: Vec<_> = jobs.iter().map(|job| start(scheduler, job.clone())).collect();
    let all: Vec<_> = std::iter::from_fn(|| scheduler.is_busy().then(|| scheduler.step().unwrap())).flatten().collect();
    ids.iter().map(|id| all.iter().filter(|(of, _)| of == id).map(|(_, event)| event.clone()).collect()).collect()
}

fn tokens(events: &[Event]) -> Vec<u32> {
    events.iter().filter_map(|event| if let Event::Token(token, _) = event { Some(*token) } else { None }).collect()
}

fn answer(scheduler: &mut Scheduler<Counted>, prompt: &[u32], limit: usize) -> Vec<u32> {
    tokens(&run(scheduler, &[job(prompt, limit)])[0])
}

#[test]
fn a_next_turn_pays_only_for_its_new_tokens() {
    let (mut chat, first) = (llama(), [1, 5, 9, 7, 3, 8, 4]);
    let second = [&first[..], &answer(&mut chat, &first, 4), &[20, 21]].concat();
    chat.slots.backend.1 = 0;
    assert_eq!(answer(&mut chat, &second, 5), answer(&mut llama(), &second, 5));
    assert_eq!(chat.slots.backend.1, 3 + 4, "the last token of the answer and two more, then four steps");
    assert_eq!(answer(&mut chat, &[1, 5, 6], 5), answer(&mut llama(), &[1, 5, 6], 5));
}

#[test]
fn a_recurrent_model_goes_on_from_its_end_or_starts_again() {
    let qwen = || scheduler(Family::Qwen35, 0);
    let mut chat = qwen();
    let second = [&[1, 5, 9][..], &answer(&mut chat, &[1, 5, 9], 2), &[20]].concat();
    assert_eq!(answer(&mut chat, &second, 1), answer(&mut qwen(), &second, 1));
    assert_eq!(chat.slots.backend.1, second.len(), "no token was fed twice");
    assert_eq!(answer(&mut chat, &[1, 5, 6], 3), answer(&mut qwen(), &[1, 5, 6], 3));
}

#[test]
fn a_model_that_cannot_go_back_goes_on_from_near_the_end_of_its_last_prompt() {
    let qwen = || scheduler(Family::Qwen35, 0);
    let (mut chat, first) = (qwen(), Vec::from_iter(10..50));
    let events = run(&mut chat, &[Job { may_go_on: true, ..job(&first, 4) }]);
    assert_eq!(tokens(&events[0]), answer(&mut qwen(), &first, 4));
    let second = [&first[..38], &[7, 8, 9]].concat();
    let events = run(&mut chat, &[job(&second, 4)]);
    assert_eq!(events[0][0], Event::Started { reused: first.len() - OPENING });
    assert_eq!(tokens(&events[0]), answer(&mut qwen(), &second, 4));
}

#[test]
fn jobs_read_what_they_share_once_and_keep_their_own_caches() {
    let prompts = [200, 201].map(|last| Vec::from_iter((0..100).chain([last, 5, 6])));
    let mut server = llama();
    let events = run(&mut server, &prompts.each_ref().map(|prompt| job(prompt, 2)));
    assert!(matches!(events[1][0], Event::Started { reused: 100 }), "{events:?}");
    for (prompt, events) in prompts.iter().zip(events) {
        assert_eq!(tokens(&events), answer(&mut llama(), prompt, 2));
        let next = job(&[prompt, &tokens(&events)[..]].concat(), 1);
        assert_eq!(run(&mut server, &[next])[0][0], Event::Started { reused: prompt.len() + 1 });
    }
}

#[test]
fn jobs_of_every_kind_answer_together_as_they_do_alone() {
    let grammar = Some(Grammar { lark: "start: /(1[0-9] ){4}/".into(), spellings: Default::default() });
    let kinds = [
        Job::default(),
        Job { sampling: Sampling::GREEDY, ..Job::default() },
        Job { sampling: Sampling { top_k: 0, ..Sampling::DEFAULT }, ..Job::default() },
        Job { sampling: Sampling { presence_penalty: 2.0, ..Sampling::DEFAULT }, spare_prompt: true, ..Job::default() },
        Job { bias: vec![(77, 100.0)], ..Job::default() },
        Job { odds: Some(2), ..Job::default() },
        Job { grammar, ..Job::default() },
    ];
    let sized = |(index, kind): (usize, &Job)| {
        let prompt = (0..1 + index * 29 % 50).map(|at| (at + at / 20 * index) as u32).collect();
        Job { prompt, limit: 5 + index % 3, ..kind.clone() }
    };
    let jobs: Vec<_> = kinds.iter().cycle().take(14).enumerate().map(sized).collect();
    let together = run(&mut llama(), &jobs);
    for (job, events) in jobs.iter().zip(&together) {
        assert_eq!(events[1..], run(&mut llama(), std::slice::from_ref(job))[0][1..], "{job:?}");
    }
    assert_eq!(tokens(&together[4]), [77; 6]);
    assert!(matches!(&together[5][1], Event::Token(_, Some(odds)) if odds.best.len() == 2));
    assert!(tokens(&together[6]).iter().map(|token| token / 10).eq([1; 4]));
    assert_eq!(together[6].last(), Some(&Event::Finished(Finish::Stop)));

    let resumed = Job { answer: tokens(&together[6])[..2].to_vec(), ..jobs[6].clone() };
    assert_eq!(run(&mut llama(), &[resumed])[0][1..], together[6][3..]);
}

#[test]
fn a_bad_grammar_ends_only_its_own_job() {
    let grammar = Some(Grammar { lark: "start: missing".into(), spellings: Default::default() });
    let events = run(&mut llama(), &[Job { grammar, ..job(&[1], 3) }, job(&[1], 3)]);
    assert!(matches!(&events[0][..], [Event::Refused(reason)] if reason.contains("missing")), "{events:?}");
    assert_eq!(tokens(&events[1]).len(), 3);
}

#[test]
fn a_cancelled_job_frees_its_slot_for_the_next_step() {
    let mut scheduler = llama();
    let ids = [1, 2, 3, 4].map(|token| start(&mut scheduler, job(&[token], 99)));
    assert!(scheduler.step().unwrap().iter().all(|(id, _)| *id != ids[3]));
    scheduler.obey(Order::Cancel(ids[0]), &Compiler::default());
    let events = scheduler.step().unwrap();
    assert!(events.iter().all(|(id, _)| *id != ids[0]) && events.iter().any(|(id, _)| *id == ids[3]));
}

#[test]
fn a_long_prompt_blocks_neither_answers_nor_short_prompts() {
    assert_eq!(share(&[9000], 512), [(0, 512)]);
    assert_eq!(share(&[9000, 1, 20], 512), [(1, 1), (0, 235), (2, 20)]);
    assert_eq!(share(&[9000, 8000, 20, 7000], 512), [(0, 256), (2, 20), (3, 236)]);
}

#[test]
fn logits_resume_at_any_row() {
    let logits = |from, step| {
        let mut all = Vec::new();
        let keep = |rows: &[f32]| {
            all.extend_from_slice(rows);
            Ok(())
        };
        llama().logits(&[1, 5, 9, 7], from, step, keep).unwrap();
        all
    };
    let tail = logits(0, false).split_off(3 * 320);
    assert_eq!(tail.len(), 320);
    assert!(logits(3, false) == tail && logits(3, true) == tail);
}
