//! `kiln completions` and the man page, both made from the definition of the command line.

use anyhow::Result;
use clap::{Arg, Command};
use clap_complete::Shell;
use roff::{Roff, bold, italic, roman};

use crate::console;

/// The variables that no option stands for.
const ENVIRONMENT: [(&str, &str); 4] = [
    ("KILN_HOME", "The folder for Kiln's own state. The default is ~/.local/state/kiln."),
    ("KILN_DRIVER", "The only CUDA driver library to try."),
    ("KILN_TIMEOUT", "How many seconds a driver or a worker may go without a sign of life."),
    ("CUDA_VISIBLE_DEVICES", "Which GPUs the driver shows."),
];

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read them
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut kiln: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut kiln, "kiln", &mut script);
        console::print(&String::from_utf8(script)?)
    }
}

/// Prints one page, with a section for each command.
pub fn print_man_page(kiln: Command) -> Result<()> {
    let mut kiln = kiln.disable_help_subcommand(true);
    kiln.build();
    let mut page = Roff::new();
    page.control("TH", ["KILN", "1", "\"\"", &format!("Kiln {}", env!("CARGO_PKG_VERSION"))]);
    page.control("SH", ["NAME"]).text([roman(format!("kiln - {}", about(&kiln)))]);
    page.control("SH", ["SYNOPSIS"]).text([
        bold("kiln "),
        italic("COMMAND "),
        roman("["),
        italic("OPTIONS"),
        roman("]"),
    ]);
    page.control("SH", ["COMMANDS"]);
    for command in kiln.get_subcommands_mut().filter(|command| !command.is_hide_set()) {
        let usage = command.render_usage().to_string();
        page.control("SS", [usage.lines().next().unwrap_or_default().trim_start_matches("Usage: ")]);
        page.text([roman(about(command))]);
        for argument in
            command.get_arguments().filter(|argument| !argument.is_hide_set() && argument.get_id() != "help")
        {
            let short = argument.get_short().filter(|_| argument.get_long().is_some());
            let short = short.map(|letter| format!("-{letter}, ")).unwrap_or_default();
            entry(&mut page, &format!("{short}{argument}"), &help(argument));
        }
    }
    page.control("SH", ["ENVIRONMENT"]);
    ENVIRONMENT.iter().for_each(|&(name, meaning)| entry(&mut page, name, meaning));
    page.control("SH", ["EXIT STATUS"]).text([roman("0 on success, 1 on a failure, and 2 on a usage error.")]);
    console::print(&page.render())
}

fn entry(page: &mut Roff, term: &str, meaning: &str) {
    page.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}

fn about(command: &Command) -> String {
    command.get_long_about().or(command.get_about()).unwrap_or_default().to_string()
}

fn help(argument: &Arg) -> String {
    let mut help = argument.get_long_help().or(argument.get_help()).unwrap_or_default().to_string();
    if argument.get_action().takes_values() {
        let values: Vec<_> = argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        help.extend((!values.is_empty()).then(|| format!(" [one of: {}]", values.join(", "))));
        help.extend(argument.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())));
    }
    help.extend(argument.get_env().map(|name| format!(" [variable: {}]", name.display())));
    help
}
