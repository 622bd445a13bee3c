//! Loads workflow definitions. Every error includes its file and line number.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;
use shiftboss_shared::model::{Invalid, Name};
use shiftboss_shared::workflow::{Definition, DefinitionError, Plan};
use toml::Spanned;

use super::file::{describe_toml_error, get_line_number};
use super::text::{describe_dangling_link, read_text_file};

const EXTENSIONS: [&str; 2] = ["toml", "json"];

struct SourceFile {
    path: PathBuf,
    text: String,
}

/// The part of a definition that is needed to locate the keys of its steps.
#[derive(Deserialize)]
struct Outline<T> {
    steps: Vec<T>,
}

impl SourceFile {
    fn is_json(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    }

    fn build_error(&self, line: usize, message: &str) -> Invalid {
        Invalid(format!("{}, line {line}: {message}", self.path.display()))
    }

    fn parse_definition(&self) -> Result<Definition, Invalid> {
        let definition: Definition = match self.is_json() {
            true => serde_json::from_str(&self.text).map_err(|error| {
                let message = error.to_string();
                let message = message.rsplit_once(" at line ").map_or(&*message, |parts| parts.0);
                self.build_error(error.line(), message)
            }),
            false => toml::from_str(&self.text).map_err(|error| {
                let (line_number, message) = describe_toml_error(&self.text, &error);
                self.build_error(line_number, &message)
            }),
        }?;
        definition.validate_definition().map_err(|error| self.locate_error(&error))?;
        Ok(definition)
    }

    fn locate_error(&self, DefinitionError { step, key, message }: &DefinitionError) -> Invalid {
        let offset = match *step {
            None => self.text.find(key),
            Some(step) if self.is_json() => self.find_json_offset(step, key),
            Some(step) => self.find_toml_offset(step, key),
        };
        self.build_error(get_line_number(&self.text, offset.unwrap_or(0)), message)
    }

    fn find_toml_offset(&self, step: usize, key: &str) -> Option<usize> {
        type Step = Spanned<BTreeMap<String, Spanned<toml::Value>>>;
        let outline: Outline<Step> = toml::from_str(&self.text).ok()?;
        let step = outline.steps.get(step)?;
        Some(step.get_ref().get(key).map_or(step.span(), Spanned::span).start)
    }

    fn find_json_offset(&self, step: usize, key: &str) -> Option<usize> {
        let step = *serde_json::from_str::<Outline<&RawValue>>(&self.text).ok()?.steps.get(step)?;
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(step.get()).ok()?;
        let value = fields.get(key).unwrap_or(&step).get();
        Some(value.as_ptr().addr() - self.text.as_ptr().addr())
    }
}

pub(crate) fn is_definition_file(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    EXTENSIONS.iter().any(|expected| extension.eq_ignore_ascii_case(expected))
}

fn parse_workflow_name(path: &Path) -> Result<Name, Invalid> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    stem.parse().map_err(|error| Invalid(format!("{}: {error}", path.display())))
}

/// Finds the file of workflow `name`. A dangling link matches, so that reading it fails.
fn find_definition(directory: &Path, name: &Name) -> Result<Option<PathBuf>, Invalid> {
    let paths = EXTENSIONS.map(|extension| directory.join(format!("{name}.{extension}")));
    let is_present = |path: &PathBuf| !name.contains('/') && path.symlink_metadata().is_ok();
    if paths.iter().all(is_present) {
        let message = format!("{} has both {name}.toml and {name}.json", directory.display());
        return Err(Invalid(message));
    }
    Ok(paths.into_iter().find(is_present))
}

pub(crate) struct WorkflowDirectory(pub(super) PathBuf);

impl WorkflowDirectory {
    /// Returns `None` if the directory has no definition of `name`.
    pub(crate) fn load_workflow(&self, name: &Name) -> Result<Option<Plan>, Invalid> {
        find_definition(&self.0, name)?.map(|path| self.load_workflow_file(&path)).transpose()
    }

    /// Child workflows are resolved in the parent directory of `path`, and then in this directory.
    pub(crate) fn load_workflow_file(&self, path: &Path) -> Result<Plan, Invalid> {
        let (name, parent) = (parse_workflow_name(path)?, path.parent().unwrap_or(&self.0));
        let (mut loaded, mut pending) = (BTreeMap::new(), vec![(name.clone(), path.to_owned())]);
        while let Some((next, path)) = pending.pop() {
            let source = SourceFile { text: read_text_file(&path)?, path };
            let definition = source.parse_definition()?;
            loaded.insert(next, definition.clone());
            let children = definition.list_child_workflows();
            for (step, child) in children.filter(|(_, name)| !loaded.contains_key(*name)) {
                let sibling = find_definition(parent, child)?;
                let found =
                    if sibling.is_some() { sibling } else { find_definition(&self.0, child)? };
                let message = format!("there is no workflow {child} in {}", self.0.display());
                let error = DefinitionError { step: Some(step), key: "workflow".into(), message };
                pending.push((child.clone(), found.ok_or_else(|| source.locate_error(&error))?));
            }
        }
        Plan::new(&name, &loaded)
    }

    /// Loads all definitions in name order. Skips hidden files, which editors create.
    pub(crate) fn load_workflows(&self) -> Result<Vec<Plan>, Invalid> {
        let build_error = |cause| Invalid(format!("cannot read {}: {cause}", self.0.display()));
        let listing =
            fs::read_dir(&self.0).and_then(|files| files.map(|file| Ok(file?.path())).collect());
        let mut paths: Vec<PathBuf> = match listing {
            Err(_) if let Some(cause) = describe_dangling_link(&self.0) => Err(build_error(cause))?,
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            listing => listing.map_err(|error| build_error(error.to_string()))?,
        };
        paths.retain(|path| {
            let name = path.file_name().unwrap_or_default();
            !name.as_encoded_bytes().starts_with(b".") && is_definition_file(path)
        });
        paths.sort();
        let load_plan = |path: &PathBuf| {
            self.load_workflow(&parse_workflow_name(path)?)?.ok_or_else(|| {
                Invalid(format!("{} needs its extension in lower case", path.display()))
            })
        };
        paths.iter().map(load_plan).collect()
    }
}
