//! The install scripts, and how the builder fills in their settings.

pub struct Script {
    pub name: &'static str,
    /// How the names of its archives end.
    pub installs: &'static str,
    /// The line that sets a variable to a text.
    assignment: fn(&str, &str) -> String,
}

pub const SHELL: Script = Script {
    name: "install.sh",
    installs: ".tar.gz",
    assignment: |name, text| format!("\n{name}='{}'\n", text.replace('\'', r"'\''")),
};

/// PowerShell takes curly quotes for straight ones, and version 5 reads a script in the system's code page.
pub const POWERSHELL: Script = Script {
    name: "install.ps1",
    installs: ".zip",
    assignment: |name, text| {
        let plain = |unit| char::from_u32(u32::from(unit)).filter(|letter| letter.is_ascii() && *letter != '\'');
        let spell = |unit| plain(unit).map_or_else(|| format!("' + [char]{unit} + '"), String::from);
        format!("\n${name} = '{}'\n", text.encode_utf16().map(spell).collect::<String>())
    },
};

impl Script {
    /// The template sets each of the variables to an empty text.
    pub fn fill(&self, template: &str, settings: &[(&str, &str)]) -> String {
        let assign = self.assignment;
        let set = |script: String, &(name, text)| script.replacen(&assign(name, ""), &assign(name, text), 1);
        settings.iter().fold(template.into(), set)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_stay_text() {
        let settings = [("built_version", "1.2.3"), ("release_url", "it's ‘$(x)"), ("release_key", "RW")];
        let shell = SHELL.fill(include_str!("../../../dist/install/install.sh"), &settings);
        assert!(shell.contains("\nbuilt_version='1.2.3'\nrelease_url='it'\\''s ‘$(x)'\nrelease_key='RW'\n"));
        let powershell = POWERSHELL.fill(include_str!("../../../dist/install/install.ps1"), &settings);
        let url = "'it' + [char]39 + 's ' + [char]8216 + '$(x)'";
        assert!(
            powershell.contains(&format!("\n$built_version = '1.2.3'\n$release_url = {url}\n$release_key = 'RW'\n"))
        );
        assert!(powershell.is_ascii());
    }
}
