//! The `kiln` program: one module for each command.

mod bench;
mod chat;
mod console;
mod doctor;
mod list;
mod logits;
mod manual;
mod model;
mod pull;
mod reply;
mod rm;
mod run;
mod sampling;
mod serve;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Runs language models on the best engine for this machine
#[derive(Parser)]
#[command(name = "kiln", version)]
enum Command {
    /// Answer a prompt, or chat
    Run(run::Run),
    /// Download a model from Hugging Face, or bring it up to date
    Pull(pull::Pull),
    /// List the models in the Hugging Face cache and in Ollama's store
    #[command(alias = "ls")]
    List(list::List),
    /// Remove models that Kiln pulled
    Rm(rm::Rm),
    /// Serve models over OpenAI's and Ollama's APIs
    Serve(serve::Serve),
    /// Show which variant each GPU and the CPU get, and why
    Doctor(doctor::Doctor),
    /// Measure prefill and decode speed
    Bench(bench::Bench),
    /// Write the logits at each position of a token sequence
    Logits(logits::Logits),
    /// Print the tokens of standard input as a JSON array
    Tokenize(tokenize::Tokenize),
    /// Print a shell's completions
    Completions(manual::Completions),
    /// Print the man page
    #[command(hide = true)]
    Manual,
    /// What install.ps1 and setup.exe call
    #[cfg(windows)]
    #[command(hide = true, subcommand)]
    Setup(kiln_setup::Setup),
}

fn main() -> ExitCode {
    kiln_loader::become_worker_if_asked();
    match run() {
        Err(error) if !error.is::<console::Closed>() => {
            console::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn run() -> anyhow::Result<()> {
    #[cfg(windows)]
    kiln_loader::launcher::forward_if_launcher()?;
    match Command::parse() {
        Command::Run(command) => command.run(),
        Command::Pull(command) => command.run(),
        Command::List(command) => command.run(),
        Command::Rm(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Logits(command) => command.run(),
        Command::Tokenize(command) => command.run(),
        Command::Completions(command) => command.run(Command::command()),
        Command::Manual => manual::print_man_page(Command::command()),
        #[cfg(windows)]
        Command::Setup(command) => command.run(),
    }
}
