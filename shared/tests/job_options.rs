//! Checks the migrations and the Python, Node and PHP libraries against `JOB_OPTIONS`.

use std::{fs, path::Path};

use shiftboss_shared::model::JOB_OPTIONS;

/// Concatenates the files with `extension` in `directory` and its subdirectories.
fn read_sources(directory: &Path, extension: &str) -> String {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory));
    let mut text = String::new();
    for entry in entries.expect("the directory exists") {
        let path = entry.expect("the directory is readable").path();
        if path.is_dir() {
            text += &read_sources(&path, extension);
        } else if path.extension().is_some_and(|actual| actual == extension) {
            text += &fs::read_to_string(path).expect("the file is UTF-8");
        }
    }
    text
}

fn to_camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first_word = words.next().unwrap_or_default().to_owned();
    words.fold(first_word, |text, word| text + &word[..1].to_uppercase() + &word[1..])
}

#[test]
fn finds_every_inbox_column_in_the_migrations() {
    for database in ["sqlite", "postgres", "mysql"] {
        let sql = read_sources(&Path::new("migrations").join(database), "sql");
        let code_lines = sql.lines().filter(|line| !line.trim_start().starts_with("--"));
        let sql = Vec::from_iter(code_lines).join("\n");
        let statements = sql.split(';').filter(|statement| statement.contains(" @inbox "));
        let words = Vec::from_iter(statements.flat_map(str::split_whitespace));
        for column in JOB_OPTIONS.iter().filter_map(|option| option.inbox_column) {
            assert!(words.contains(&column), "no {database} migration adds inbox.{column}");
        }
    }
}

#[test]
fn finds_every_option_and_renamed_column_in_the_libraries() {
    for (library, extension) in [("python", "py"), ("node", "ts"), ("php", "php")] {
        let source = read_sources(&Path::new("worker").join(library).join("src"), extension);
        for option in JOB_OPTIONS.iter().filter(|option| option.flag.is_some()) {
            let declaration = match library {
                "python" => format!("\n    {}: ", option.name),
                "node" => format!("\n  {}?: ", to_camel_case(option.name)),
                _ => format!("'{}'", option.name),
            };
            assert!(source.contains(&declaration), "{library} lacks the option {}", option.name);
            if let Some(column) = option.inbox_column.filter(|_| option.format_column.is_some()) {
                let is_written = column == option.name || source.contains(column);
                assert!(is_written, "{library} does not write the inbox column {column}");
            }
        }
    }
}
