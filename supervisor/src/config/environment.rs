//! The environment of Shiftboss and its workers. The process's variables override `env_file`.

mod parser;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::sync::LazyLock;

use parser::{Assignment, parse_assignments};
use shiftboss_shared::model::Invalid;

#[derive(Debug, Clone, Default)]
pub(crate) struct Environment(pub(super) BTreeMap<OsString, OsString>);

impl Environment {
    /// Returns the variables at process start, so that a reload applies changes to `env_file`.
    pub(super) fn from_process() -> Self {
        static ORIGINAL: LazyLock<Environment> =
            LazyLock::new(|| Environment(std::env::vars_os().collect()));
        ORIGINAL.clone()
    }

    /// An empty variable counts as unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str().filter(|value| !value.is_empty())
    }

    pub(super) fn load_env_file(&mut self, text: &str) -> Result<(), String> {
        let mut loaded = BTreeMap::new();
        let assignments = parse_assignments(text, &|name| self.get(name).is_some())?;
        for Assignment { line_number, name, value, dotenv_syntax } in assignments {
            if let Some(syntax) = dotenv_syntax {
                print_warning(&format!(
                    "`env_file`, line {line_number}: the value of {name} contains {syntax}, which is \
                     not interpreted, as in systemd; rewrite it, or single-quote the value to keep it"
                ));
            }
            loaded.insert(name.into(), value.into());
        }
        loaded.append(&mut self.0);
        self.0 = loaded;
        Ok(())
    }

    /// Replaces each `${NAME}` in the value of `setting`.
    pub(super) fn expand_value(&self, setting: &str, mut text: &str) -> Result<String, Invalid> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once("${") {
            let (name, remainder) = after
                .split_once('}')
                .ok_or_else(|| Invalid(format!("`{setting}` has a ${{ with no }}")))?;
            let value = self.0.get(OsStr::new(name)).and_then(|value| value.to_str());
            let value = value.ok_or_else(|| {
                Invalid(format!("`{setting}` needs the variable {name}, which is not set; export it or add it to `env_file`"))
            })?;
            expanded.extend([before, value]);
            text = remainder;
        }
        Ok(expanded + text)
    }

    /// Exports `env_file` to the process, because libraries read `PGPASSWORD` and `TZ` directly.
    ///
    /// # Safety
    /// No other thread may be running.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn export_variables(&self) {
        for (name, value) in self.0.iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
            // SAFETY: the caller guarantees that no other thread reads the environment.
            unsafe { std::env::set_var(name, value) };
            if name == "TZ" {
                // Parsing a local time in the config file has cached the host's zone.
                jiff::tz::db().reset_system_time_zone_cache();
            }
        }
    }
}

/// Writes to the log on a reload, and to standard error before the log has started.
fn print_warning(message: &str) {
    if tracing::enabled!(tracing::Level::WARN) {
        tracing::warn!("{message}");
    } else {
        let _ = writeln!(io::stderr(), "warning: {message}");
    }
}
