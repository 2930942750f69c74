//! Continues some tokens with an installed Kiln's variants: `embed PREFIX/bin/kiln MODEL.gguf 1 5 9`.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use kiln_loader::{Generation, Install, Loader, Options, Sampling};

fn main() -> anyhow::Result<()> {
    kiln_loader::become_worker_if_asked();

    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kiln, model, tokens @ ..] = &arguments[..] else { anyhow::bail!("usage: embed KILN MODEL TOKEN...") };
    let prompt = tokens.iter().map(|token| token.parse()).collect::<Result<Vec<u32>, _>>()?;

    let install = Install::of_program(Path::new(kiln))?;
    let loader = Loader::start(&install, Options::default(), |notice| eprintln!("{notice}"))?;
    let mut engine = loader.open(Path::new(model), prompt.len())?;
    let cancel = AtomicBool::new(false);
    let request = Generation { prompt: &prompt, limit: 16, stop: &[], sampling: Sampling::GREEDY, cancel: &cancel };
    engine.generate(&request, |token| {
        println!("{token}");
        ControlFlow::Continue(())
    })?;
    Ok(())
}
