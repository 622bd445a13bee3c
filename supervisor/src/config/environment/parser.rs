//! The syntax of `env_file`, which is that of systemd's `EnvironmentFile` (systemd.exec(5)).
//!
//! Every assignment that systemd accepts has the same value here. No line is discarded: where
//! systemd would ignore one, it is either accepted (`export NAME=value`, a `.` in a name) or an
//! error. Messages never quote a value, which may be a secret.

use std::{iter::Peekable, str::Chars};

const BLANKS: [char; 2] = [' ', '\t'];
const LINE_ENDS: [char; 2] = ['\n', '\r'];

#[derive(Debug, Default)]
pub(super) struct Assignment {
    pub(super) line_number: usize,
    pub(super) name: String,
    pub(super) value: String,
    /// Syntax that dotenv loaders interpret, and that is part of `value` here.
    pub(super) dotenv_syntax: Option<&'static str>,
}

/// `is_defined` returns whether the process's environment has a variable.
pub(super) fn parse_assignments(
    text: &str,
    is_defined: &dyn Fn(&str) -> bool,
) -> Result<Vec<Assignment>, String> {
    let chars = text.chars().peekable();
    let (assignments, current) = Default::default();
    let mut scanner = Scanner { chars, line_number: 1, is_defined, assignments, current };
    loop {
        scanner.read_characters_while(|c| BLANKS.contains(&c) || LINE_ENDS.contains(&c));
        let line_number = scanner.line_number;
        match scanner.chars.peek() {
            None => return Ok(scanner.assignments),
            Some('#' | ';') => drop(scanner.read_characters_while(|c| !LINE_ENDS.contains(&c))),
            _ => {
                scanner.read_assignment().map_err(|cause| format!("line {line_number} {cause}"))?
            }
        }
    }
}

struct Scanner<'a> {
    chars: Peekable<Chars<'a>>,
    line_number: usize,
    is_defined: &'a dyn Fn(&str) -> bool,
    assignments: Vec<Assignment>,
    current: Assignment,
}

impl Scanner<'_> {
    fn read_character_if(&mut self, predicate: impl Fn(char) -> bool) -> Option<char> {
        let character = self.chars.next_if(|&c| predicate(c))?;
        if character == '\n' || character == '\r' && self.chars.peek() != Some(&'\n') {
            self.line_number += 1;
        }
        Some(character)
    }

    fn read_characters_while(&mut self, predicate: impl Fn(char) -> bool) -> String {
        std::iter::from_fn(|| self.read_character_if(&predicate)).collect()
    }

    fn read_assignment(&mut self) -> Result<(), &'static str> {
        let line_number = self.line_number;
        let name = self.read_name().ok_or(
            "is not NAME=value, where NAME has only ASCII letters, digits and _, and does not start with a digit",
        )?;
        self.current = Assignment { line_number, name, ..Assignment::default() };
        // A value is any number of quoted parts, and then an optional unquoted part. Blanks before
        // each part are skipped.
        loop {
            let follows_blank = !self.read_characters_while(|c| BLANKS.contains(&c)).is_empty();
            match self.read_character_if(|c| c == '\'' || c == '"') {
                Some(quote) => {
                    match quote {
                        '"' => self.read_double_quoted_part(),
                        _ => self.read_single_quoted_part(),
                    }
                    self.read_character_if(|c| c == quote)
                        .ok_or("opens a quote that is never closed")?;
                }
                None => break self.read_unquoted_part(follows_blank),
            }
        }
        if self.current.value.contains('\0') {
            return Err("has a value that contains a NUL");
        }
        self.assignments.push(std::mem::take(&mut self.current));
        Ok(())
    }

    /// Reads up to and including the `=`.
    fn read_name(&mut self) -> Option<String> {
        let text = self.read_characters_while(|c| c != '=' && !LINE_ENDS.contains(&c));
        self.read_character_if(|c| c == '=')?;
        let name = match text.trim_end_matches(BLANKS).split_once(BLANKS) {
            Some(("export", name)) => name.trim_start_matches(BLANKS),
            _ => text.trim_end_matches(BLANKS),
        };
        let is_valid = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| is_name_character(c) || c == '.');
        is_valid.then(|| name.into())
    }

    fn read_single_quoted_part(&mut self) {
        let text = self.read_characters_while(|c| c != '\'');
        self.current.value += &text;
    }

    /// A backslash escapes only `"`, `\`, `` ` ``, `$` and a line feed; otherwise it is literal.
    fn read_double_quoted_part(&mut self) {
        while let Some(character) = self.read_character_if(|c| c != '"') {
            self.detect_dotenv_syntax(character);
            let literal = match character {
                '\\' if self.read_character_if(|c| c == '\n').is_some() => continue,
                '\\' => self.read_character_if(|c| "\"\\`$".contains(c)).unwrap_or('\\'),
                _ => character,
            };
            self.current.value.push(literal);
        }
    }

    /// Quotes are literal, a backslash escapes any character, and trailing blanks are removed.
    fn read_unquoted_part(&mut self, mut follows_blank: bool) {
        let mut trimmed_length = self.current.value.len();
        while let Some(character) = self.read_character_if(|c| !LINE_ENDS.contains(&c)) {
            self.detect_dotenv_syntax(character);
            if character == '#' && follows_blank {
                self.current.dotenv_syntax = Some("a # comment");
            }
            let literal = match character {
                '\\' => self.read_character_if(|_| true).filter(|c| !LINE_ENDS.contains(c)),
                _ => Some(character),
            };
            self.current.value.extend(literal);
            follows_blank = BLANKS.contains(&character);
            if !follows_blank {
                trimmed_length = self.current.value.len();
            }
        }
        self.current.value.truncate(trimmed_length);
    }

    /// Records whether `character`, which was just read, starts `\n`, `${NAME}` or a defined `$NAME`.
    fn detect_dotenv_syntax(&mut self, character: char) {
        let next = self.chars.peek().copied();
        self.current.dotenv_syntax = match character {
            '\\' if next == Some('n') => Some("a \\n escape"),
            '$' if next == Some('{') || self.is_at_defined_name() => Some("a $variable reference"),
            _ => return,
        };
    }

    fn is_at_defined_name(&self) -> bool {
        let name = String::from_iter(self.chars.clone().take_while(|&c| is_name_character(c)));
        (self.is_defined)(&name) || self.assignments.iter().any(|earlier| earlier.name == name)
    }
}

fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}
