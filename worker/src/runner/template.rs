//! A handler's `command`, and the substitution of payload fields into its arguments.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use shiftboss_shared::model::Invalid;

/// A program and its arguments. A field is always a complete argument, so no shell parses it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Template(Vec<Part>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Part {
    Literal(String),
    Field(String),
}

impl Template {
    /// Creates a template that runs `line` with `sh -c`.
    pub fn from_shell_line(line: &str) -> Result<Self, Invalid> {
        if line.trim().is_empty() {
            return Self::new(&[]);
        }
        Ok(Self(["sh".into(), "-c".into(), parse_literal(line)?].map(Part::Literal).into()))
    }

    pub fn new(elements: &[String]) -> Result<Self, Invalid> {
        let parse_part = |element: &String| match parse_field(element) {
            Some((name, "")) => Ok(Part::Field(name.into())),
            _ => parse_literal(element).map(Part::Literal),
        };
        let parts: Vec<Part> = elements.iter().map(parse_part).collect::<Result<_, _>>()?;
        match parts.first() {
            Some(Part::Literal(program)) if !program.is_empty() => Ok(Self(parts)),
            Some(Part::Field(_)) => {
                Err(Invalid("a job's payload may not choose the program".into()))
            }
            _ => Err(Invalid("a command cannot be empty".into())),
        }
    }

    pub fn get_program(&self) -> &str {
        if let Some(Part::Literal(program)) = self.0.first() { program } else { "" }
    }

    pub(super) fn has_fields(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Field(_)))
    }

    /// Returns the program and its arguments, with the fields of `payload` substituted.
    pub(super) fn render_arguments(&self, payload: &str) -> Result<Vec<String>, String> {
        let fields: HashMap<String, &RawValue> = match self.has_fields() {
            true => serde_json::from_str(payload).unwrap_or_default(),
            false => HashMap::new(),
        };
        let mut is_after_separator = false;
        let render_part = |part: &Part| match part {
            Part::Literal(text) => {
                is_after_separator |= text == "--";
                Ok(text.clone())
            }
            Part::Field(name) => match fields.get(name).map(|value| value.get()) {
                None | Some("null") => {
                    Err(format!("the payload has no field {name:?}, which `command` needs"))
                }
                Some(json) if !json.starts_with('"') => Ok(json.into()),
                Some(json) => match serde_json::from_str::<String>(json) {
                    Err(error) => Err(format!("the field {name:?} is not valid text: {error}")),
                    Ok(text) if text.starts_with('-') && !is_after_separator => Err(format!(
                        "the field {name:?} starts with `-` and would be read as an option; \
                         put \"--\" before it in `command`"
                    )),
                    Ok(text) => Ok(text),
                },
            },
        };
        self.0.iter().map(render_part).collect()
    }
}

/// If `text` starts with `{name}`, returns the name and the remaining text.
fn parse_field(text: &str) -> Option<(&str, &str)> {
    let (name, remainder) = text.strip_prefix('{')?.split_once('}')?;
    let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-');
    is_name.then_some((name, remainder))
}

/// Unescapes `{{name}}` to `{name}`, and rejects a field that is embedded in other text.
fn parse_literal(element: &str) -> Result<String, Invalid> {
    let (mut text, mut remainder) = (String::new(), element);
    while let Some(brace) = remainder.find('{') {
        text += &remainder[..brace];
        let escaped = parse_field(&remainder[brace + 1..])
            .and_then(|(name, after)| Some((name, after.strip_prefix('}')?)));
        remainder = match (escaped, parse_field(&remainder[brace..])) {
            (Some((name, after)), _) => {
                text += &format!("{{{name}}}");
                after
            }
            (None, Some((name, _))) if !text.ends_with('$') => {
                return Err(Invalid(format!(
                    "{{{name}}} must be a whole element of a command array, not part of {element:?}. \
                     To build on it, pass it to a shell as an argument: \
                     [\"sh\", \"-c\", 'convert \"$1\" \"$1.mp4\"', \"sh\", \"{{{name}}}\"]. \
                     For the text itself, write {{{{{name}}}}}"
                )));
            }
            _ => {
                text.push('{');
                &remainder[brace + 1..]
            }
        };
    }
    Ok(text + remainder)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_template(elements: &[&str], payload: &str) -> Result<Vec<String>, String> {
        let elements: Vec<String> = elements.iter().map(|text| text.to_string()).collect();
        Template::new(&elements).map_err(|error| error.0)?.render_arguments(payload)
    }

    #[test]
    fn passes_field_as_one_verbatim_argument() {
        let payload = r#"{"path":"a b; $(rm x)\n","n":1.50,"list":[1,"x"]}"#;
        let arguments = render_template(&["p", "{path}", "{n}", "{list}"], payload).unwrap();
        assert_eq!(arguments, ["p", "a b; $(rm x)\n", "1.50", r#"[1,"x"]"#]);
    }

    #[test]
    fn preserves_braces_that_are_not_fields() {
        let elements = ["p", "${x}", "{}", "a{3}", "{ print $1 }", "{{.Name}}", r#"{"a":{"b":1}}"#];
        assert_eq!(render_template(&elements, "{}").unwrap(), elements);
        assert_eq!(
            render_template(&["p", "{{x}}", "a{{x}}b"], "{}").unwrap(),
            ["p", "{x}", "a{x}b"]
        );
    }

    #[test]
    fn rejects_embedded_field_and_field_as_program() {
        assert!(
            render_template(&["p", "{path}.mp4"], "{}").unwrap_err().contains(r#""sh", "{path}"]"#)
        );
        assert!(
            Template::from_shell_line("cat {path}").is_err()
                && Template::from_shell_line("{path}").is_err()
        );
        assert!(render_template(&["{path}"], r#"{"path":"rm"}"#).is_err());
    }

    #[test]
    fn rejects_missing_field_and_option_like_value() {
        for payload in ["{}", "[]", r#"{"path":null}"#] {
            assert!(
                render_template(&["p", "{path}"], payload)
                    .unwrap_err()
                    .contains("no field \"path\"")
            );
        }
        assert!(
            render_template(&["p", "{path}", "--"], r#"{"path":"-rf"}"#)
                .unwrap_err()
                .contains("option")
        );
        assert_eq!(
            render_template(&["p", "--", "{path}"], r#"{"path":"-rf"}"#).unwrap(),
            ["p", "--", "-rf"]
        );
    }
}
