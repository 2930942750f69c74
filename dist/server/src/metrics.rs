//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use kiln_loader::Summary;

use crate::Shared;
use crate::models::Resident;

/// In seconds.
const BUCKETS: [f64; 10] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics {
    pub generated: AtomicU64,
    pub abandoned: AtomicU64,
    pub running: AtomicU64,
    pub loads: AtomicU64,
    pub problems: AtomicU64,
    prompt: AtomicU64,
    reused: AtomicU64,
    requests: Mutex<BTreeMap<(String, u16), u64>>,
    /// The count up to each bucket, and the sum.
    first_tokens: Mutex<([u64; BUCKETS.len()], f64)>,
}

impl Metrics {
    pub fn count_request(&self, route: &str, status: StatusCode) {
        *self.requests.lock().unwrap().entry((route.into(), status.as_u16())).or_default() += 1;
    }

    pub fn count_prompt(&self, tokens: usize, reused: usize) {
        self.prompt.fetch_add(tokens as u64, Relaxed);
        self.reused.fetch_add(reused as u64, Relaxed);
    }

    pub fn time_first_token(&self, time: Duration) -> Duration {
        let (counts, sum) = &mut *self.first_tokens.lock().unwrap();
        *sum += time.as_secs_f64();
        counts.iter_mut().zip(BUCKETS).for_each(|(count, bound)| *count += u64::from(time.as_secs_f64() <= bound));
        time
    }
}

pub async fn report(State(server): Shared) -> impl IntoResponse {
    let (metrics, mut text) = (&server.metrics, String::new());
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, f64)>| {
        text += &format!("# HELP kiln_{name} {help}.\n# TYPE kiln_{name} {kind}\n");
        text.extend(samples.iter().map(|(labels, value)| format!("kiln_{name}{labels} {value}\n")));
    };
    let plain = |value: u64| vec![(String::new(), value as f64)];

    for (name, help, counter) in [
        ("prompt_tokens_total", "Tokens of prompts", &metrics.prompt),
        ("cached_tokens_total", "Tokens of prompts that came from a cache", &metrics.reused),
        ("generated_tokens_total", "Tokens of answers", &metrics.generated),
        ("abandoned_answers_total", "Answers cut off by their client or by an error", &metrics.abandoned),
        ("model_loads_total", "Loads of a model, also after a fault or for another context", &metrics.loads),
        ("problems_total", "Drivers, cards and variants that were passed over", &metrics.problems),
    ] {
        family(name, "counter", help, plain(counter.load(Relaxed)));
    }
    let running = metrics.running.load(Relaxed);
    let admitted = u64::from(server.settings.places()) - server.places.available_permits() as u64;
    family("answers_running", "gauge", "Answers that have a slot", plain(running));
    family("answers_waiting", "gauge", "Answers that have none", plain(admitted.saturating_sub(running)));

    let requests = metrics.requests.lock().unwrap().clone().into_iter();
    let requests = requests
        .map(|((route, status), count)| (labels([("route", &route), ("status", &status.to_string())]), count as f64));
    family("requests_total", "counter", "Responses that have begun", requests.collect());

    let loaded = server.models.loaded();
    let of_models = |value: fn(&Summary) -> usize| {
        let sample =
            |it: &Resident| (labels([("model", &it.model.name), ("variant", it.variant())]), value(&it.place) as f64);
        loaded.iter().map(sample).collect()
    };
    family("model_slots", "gauge", "The answers that each loaded model has room for", of_models(|it| it.sequences));
    family("model_context_tokens", "gauge", "The context of each of those", of_models(|it| it.context));

    let (counts, sum) = *metrics.first_tokens.lock().unwrap();
    let bucket = |bound: f64| format!("_bucket{}", labels([("le", &bound.to_string().replace("inf", "+Inf"))]));
    let mut samples: Vec<_> =
        BUCKETS.into_iter().zip(counts).map(|(bound, count)| (bucket(bound), count as f64)).collect();
    samples.extend([("_sum".into(), sum), ("_count".into(), counts[BUCKETS.len() - 1] as f64)]);
    family("first_token_seconds", "histogram", "The time from a request to its first token", samples);

    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escaped = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{{{}}}", pairs.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).join(","))
}
