//! Two kinds of signature: the release engineer's own on each file of code, and minisign's on the checksums.

use std::env;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::cache::{Blob, Cache, read};
use crate::target::Target;
use crate::workshop::run;

#[derive(clap::Args)]
pub struct Signing {
    /// Sign SHA256SUMS with this minisign secret key, whose password is KILN_SIGN_PASSWORD or is asked for
    #[arg(long, value_name = "FILE", env = "KILN_SIGN_KEY")]
    sign_key: Option<String>,
    /// Run `COMMAND FILE` on each file of code before it is hashed, to sign it in place
    #[arg(long, value_name = "COMMAND", env = "KILN_SIGN_COMMAND", hide_env_values = true)]
    sign_command: Option<String>,
}

/// An empty setting counts as none: that is how a CI service passes a secret that it lacks.
fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().filter(|text| !text.is_empty())
}

impl Signing {
    /// The environment in which `sh -c "$KILN_SIGN" sh FILE` signs a file, if there is a hook.
    pub fn hook(&self, target: Target) -> Option<[(&'static str, String); 2]> {
        let command = given(&self.sign_command)?.trim_end();
        Some([("KILN_SIGN", format!("{command} \"$1\"")), ("KILN_TARGET", target.to_string())])
    }

    /// `code` as the hook leaves it.
    pub fn sign_code(&self, cache: &Cache, target: Target, name: &str, code: &Blob) -> Result<Blob> {
        let Some(hook) = self.hook(target) else { return Ok(code.clone()) };
        let scratch = cache.scratch()?;
        let file = scratch.path().join(name);
        cache.export(code, &file)?;
        run(Command::new("sh").args(["-c", &hook[0].1, "sh"]).arg(&file).envs(hook))
            .with_context(|| format!("--sign-command failed on {name}"))?;
        cache.store(&read(&file)?)
    }

    /// What the install scripts check signatures with; empty without a key.
    pub fn public_key(&self, cache: &Cache) -> Result<String> {
        let Some(file) = self.minisign(cache, |command, made| _ = command.arg("-R").arg("-p").arg(made))? else {
            return Ok(String::new());
        };
        Ok(String::from_utf8(file)?.lines().nth(1).context("minisign wrote no public key")?.into())
    }

    /// `comment` is signed too. It takes the place of minisign's default, which holds the time.
    pub fn sign(&self, cache: &Cache, file: &Blob, comment: &str) -> Result<Option<Blob>> {
        let sign = |command: &mut Command, made| {
            command.args(["-S", "-t", comment, "-m"]).arg(cache.path(file)).arg("-x").arg(made);
        };
        self.minisign(cache, sign)?.map(|signature| cache.store(&signature)).transpose()
    }

    /// The file that minisign makes with the secret key, if there is one.
    fn minisign(&self, cache: &Cache, task: impl FnOnce(&mut Command, PathBuf)) -> Result<Option<Vec<u8>>> {
        let Some(key) = given(&self.sign_key) else { return Ok(None) };
        let scratch = cache.scratch()?;
        let (made, mut command) = (scratch.path().join("made"), Command::new("minisign"));
        task(command.args(["-s", key]), made.clone());
        match env::var("KILN_SIGN_PASSWORD") {
            Ok(password) => {
                let (reader, mut writer) = std::io::pipe()?;
                writeln!(writer, "{password}")?;
                command.stdin(reader)
            }
            Err(_) => command.stdin(Stdio::inherit()).stdout(std::io::stderr()).stderr(Stdio::inherit()),
        };
        run(&mut command).with_context(|| format!("cannot sign with {key}"))?;
        read(&made).map(Some)
    }
}
