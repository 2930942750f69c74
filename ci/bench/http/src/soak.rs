//! Many clients at once, some of which leave or send bad requests. Every answer must be the one that its prompt gets
//! from an idle server, and memory must not grow.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::Server;

const CLIENTS: u64 = 64;
const CASES: usize = 96;
/// Logits depend a little on what they are batched with, so an answer is cut before a closer call than this.
const CLEAR_LEAD: f64 = 0.02;

/// A prompt, and its greedy answer.
struct Case {
    messages: Value,
    tokens: usize,
    answer: String,
}

pub struct Outcome {
    pub checked: u64,
    pub left: u64,
    pub refused: u64,
    /// At the end of each tenth of the time.
    pub resident_kib: Vec<u64>,
}

enum Deed {
    Checked,
    Left,
    Refused,
}

struct Soak<'a> {
    server: &'a Server,
    model: &'a str,
}

pub fn run(server: &Server, model: &str, time: Duration) -> Result<Outcome> {
    let soak = Soak { server, model };
    let cases: Vec<_> = (0..CASES).map(|index| soak.case(index)).collect::<Result<_>>()?;
    let distinct: HashSet<_> = cases.iter().map(|case| &case.answer).collect();
    ensure!(distinct.len() >= CASES * 3 / 4, "with {} distinct answers, a crossed one could pass", distinct.len());

    let start = Instant::now();
    let client = |seed: u64| -> Result<[u64; 3]> {
        let (mut rng, mut counts) = (Rng::with_seed(seed), [0; 3]);
        while start.elapsed() < time {
            counts[soak.act(&cases[rng.usize(..CASES)], &mut rng)? as usize] += 1;
            thread::sleep(Duration::from_millis(rng.u64(..200)));
        }
        Ok(counts)
    };
    let (counts, resident_kib) = thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|seed| scope.spawn(move || client(seed))).collect();
        let sample = |_| {
            thread::sleep(time / 10);
            server.resident_kib()
        };
        let samples: Result<Vec<_>> = (0..10).map(sample).collect();
        let counts: Result<Vec<_>> =
            clients.into_iter().map(|client| client.join().expect("it does not panic")).collect();
        Ok::<_, anyhow::Error>((counts?, samples?))
    })?;
    let is_idle = || Ok::<_, anyhow::Error>(server.metric("answers_running")? + server.metric("answers_waiting")? == 0);
    while !is_idle()? {
        ensure!(start.elapsed() < time + Duration::from_secs(60), "answers are left over with no client");
        thread::sleep(Duration::from_millis(20));
    }
    let [checked, left, refused] = [0, 1, 2].map(|deed| counts.iter().map(|counts| counts[deed]).sum());
    Ok(Outcome { checked, left, refused, resident_kib })
}

impl Soak<'_> {
    /// Cases share beginnings of several lengths, so that caches are reused and copied.
    fn case(&self, index: usize) -> Result<Case> {
        let system = format!("Rules {}. ", index % 3).repeat(index % 4 * 3);
        let messages =
            json!([{"role": "system", "content": system}, {"role": "user", "content": (index * 7919).to_string()}]);
        let mut case = Case { messages, tokens: 4 + index % 24, answer: String::new() };
        let reply = self
            .server
            .post("/v1/chat/completions", &self.openai(&case, json!({"logprobs": true, "top_logprobs": 2})))?;
        let lead = |best: &Value| Some(best[0]["logprob"].as_f64()? - best[1]["logprob"].as_f64()?);
        let odds = reply.json(200)?["choices"][0]["logprobs"]["content"].take();
        let odds = odds.as_array().context("there are no log-probabilities")?;
        case.tokens = odds.iter().take_while(|token| lead(&token["top_logprobs"]) > Some(CLEAR_LEAD)).count();
        Ok(Case { answer: self.whole(&self.openai(&case, json!({})))?, ..case })
    }

    fn act(&self, case: &Case, rng: &mut Rng) -> Result<Deed> {
        let endless = || self.openai(case, json!({"max_tokens": 200, "ignore_eos": true, "stream": true}));
        let (answer, expected) = match rng.u8(..10) {
            0..3 => (self.whole(&self.openai(case, json!({})))?, case.answer.clone()),
            3..5 => {
                let request = self.openai(case, json!({"stream": true}));
                (self.streamed("/v1/chat/completions", &request, "/choices/0/delta/content")?, case.answer.clone())
            }
            5 if case.tokens > 0 => {
                let options = json!({"temperature": 0, "num_predict": case.tokens});
                let request = json!({"model": self.model, "messages": case.messages, "options": options});
                (self.streamed("/api/chat", &request, "/message/content")?, case.answer.clone())
            }
            5 | 6 => {
                let number = rng.u32(..);
                let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": number}}});
                let request = self.openai(case, json!({"response_format": format, "max_tokens": 20}));
                (self.whole(&request)?, number.to_string())
            }
            7 => {
                self.server.post("/v1/chat/completions", &endless())?.events().take(rng.usize(..4)).for_each(drop);
                return Ok(Deed::Left);
            }
            8 => {
                let body = endless().to_string();
                let head =
                    format!("POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}", body.len());
                let request = format!("{head}\r\n\r\n{body}");
                let sent = if rng.bool() { request.len() } else { rng.usize(..request.len()) };
                TcpStream::connect(&self.server.address)?.write_all(&request.as_bytes()[..sent])?;
                return Ok(Deed::Left);
            }
            _ => return self.misbehave(case, rng).map(|()| Deed::Refused),
        };
        ensure!(answer == expected, "{} got {answer:?}, not {expected:?}", case.messages);
        Ok(Deed::Checked)
    }

    fn misbehave(&self, case: &Case, rng: &mut Rng) -> Result<()> {
        let changed = |change: Value| self.openai(case, change).to_string();
        let unsatisfiable = json!({"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}});
        let (status, body) = match rng.u8(..6) {
            0 => (400, "{\"model\": ".to_owned()),
            1 => (400, changed(json!({"temperature": "hot"}))),
            2 => (400, changed(json!({"logit_bias": {"99999999": 1}}))),
            3 => (400, changed(json!({"response_format": unsatisfiable, "max_tokens": 9}))),
            4 => (400, changed(json!({"messages": [{"role": "user", "content": "long ".repeat(2000)}]}))),
            _ => (404, changed(json!({"model": format!("../{}", rng.u32(..))}))),
        };
        let error = self.server.send("POST", "/v1/chat/completions", &[], body.as_bytes())?.json(status)?;
        error["error"]["message"].as_str().map(drop).context("an error has no message")
    }

    fn openai(&self, case: &Case, changes: Value) -> Value {
        let mut request =
            json!({"model": self.model, "messages": case.messages, "temperature": 0, "max_tokens": case.tokens});
        changes.as_object().into_iter().flatten().for_each(|(key, value)| request[key] = value.clone());
        request
    }

    fn whole(&self, request: &Value) -> Result<String> {
        let response = self.server.post("/v1/chat/completions", request)?.json(200)?;
        Ok(response["choices"][0]["message"]["content"].as_str().context("there is no content")?.into())
    }

    fn streamed(&self, path: &str, request: &Value, pointer: &str) -> Result<String> {
        let events: Vec<_> = self.server.post(path, request)?.events().collect::<Result<_>>()?;
        let has_end =
            events.last().is_some_and(|last| last["done"] == true || last["choices"][0]["finish_reason"].is_string());
        ensure!(has_end, "a stream ends with {:?}", events.last());
        Ok(events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect())
    }
}
