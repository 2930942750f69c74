//! A running `kiln serve`, and requests to it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body};

/// Dropping it kills the server.
pub struct Server {
    pub process: Child,
    /// As `host:port`.
    pub address: String,
    notes: Arc<Mutex<String>>,
    agent: Agent,
}

/// A response whose body has yet to be read. Dropping it then closes the connection.
pub struct Reply(pub Response<Body>);

impl Server {
    /// Runs a `kiln serve` command on a free port, and waits until it listens.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.args(["--port", "0"]).stderr(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(process.stderr.take().expect("it is piped")).lines().map_while(Result::ok);
        let mut notes = String::new();
        let address = loop {
            let Some(line) = lines.next() else { bail!("the server ended with {}:\n{notes}", process.wait()?) };
            match line.split_once("listening on http://") {
                Some((_, address)) => break address.to_owned(),
                None => notes += &(line + "\n"),
            }
        };
        let notes = Arc::new(Mutex::new(notes));
        let kept = Arc::clone(&notes);
        thread::spawn(move || lines.for_each(|line| *kept.lock().unwrap() += &(line + "\n")));
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.max_idle_connections(1024).max_idle_connections_per_host(1024).build().into();
        Ok(Self { process, address, notes, agent })
    }

    /// What it has written to stderr.
    pub fn notes(&self) -> String {
        self.notes.lock().unwrap().clone()
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<Reply> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        Ok(Reply(if method == "POST" {
            self.agent.run(request.body(body)?)
        } else {
            self.agent.run(request.body(())?)
        }?))
    }

    pub fn get(&self, path: &str) -> Result<Reply> {
        self.send("GET", path, &[], &[])
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// The value of a metric that has no labels.
    pub fn metric(&self, name: &str) -> Result<u64> {
        let text = self.get("/metrics")?.text()?;
        let value = text.lines().find_map(|line| line.strip_prefix("kiln_")?.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
    }

    /// The ids of its worker processes, on Linux.
    pub fn workers(&self) -> Result<Vec<u32>> {
        let ids = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(ids.filter(|&id| status(id, "PPid:") == Some(self.process.id().into())).collect())
    }

    /// The memory that it and its workers hold, on Linux.
    pub fn resident_kib(&self) -> Result<u64> {
        Ok(self.workers()?.into_iter().chain([self.process.id()]).filter_map(|id| status(id, "VmRSS:")).sum())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

impl Reply {
    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    pub fn text(mut self) -> Result<String> {
        Ok(self.0.body_mut().read_to_string()?)
    }

    /// The body of a response that must have this status.
    pub fn json(self, expected: u16) -> Result<Value> {
        let (status, text) = (self.status(), self.text()?);
        ensure!(status == expected, "the status is {status}, not {expected}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    /// The objects of a stream of either API, as they come.
    pub fn events(self) -> impl Iterator<Item = Result<Value>> {
        let lines = BufReader::new(self.0.into_body().into_reader()).lines();
        let lines = lines.filter(|line| !matches!(line.as_deref(), Ok("" | "data: [DONE]")));
        lines.map(|line| Ok(serde_json::from_str(line?.trim_start_matches("data: "))?))
    }
}

fn status(process: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
}
