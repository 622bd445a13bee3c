//! Enforces the structure that docs/architecture.md describes. There is no allowlist.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, path::Path, sync::LazyLock};

use libtest_mimic::Trial;
use modules::{Crate, ModulePath};

/// For a parent module, its children in import order: each may import only those before it.
const IMPORT_ORDER: [(&str, &str, &str); 3] = [
    ("shared", "", "model protocol read_readiness workflow store operations"),
    (
        "shared",
        "store",
        "types network location engine tables backends lifecycle subscribers commit repositories",
    ),
    (
        "supervisor",
        "",
        "http_client pool host log scaling process config state tasks runtime api http mcp cli",
    ),
];

/// The modules that may name a database: URL parsing, the row type, and the backends.
const DATABASE_MODULES: [&str; 3] = ["store::location", "store::engine::row", "store::backends"];
const DATABASE_PREFIXES: [&str; 5] = ["Postgres", "Pg", "Mysql", "MySql", "Sqlite"];

const PURE_MODULES: [&str; 4] = ["workflow", "pool", "scaling", "state"];
/// Comma-separated token sequences that perform I/O or read a clock.
const IMPURE_TOKENS: &str = "tokio,sqlx,Store,sysinfo,procfs,fs : :,env : :,net : :,thread : :,\
    Command,Instant,SystemTime,: : now,elapsed ( ),read_host_clock";

const MAX_FILES_PER_TYPE: usize = 2;

type Rule = fn(&str, &Crate) -> Vec<String>;

const RULES: [(&str, Rule); 6] = [
    ("follows_import_order", check_import_order),
    ("has_no_import_cycle", check_cycles),
    ("names_databases_only_in_backends", check_database_names),
    ("keeps_pure_modules_free_of_io", check_purity),
    ("limits_files_per_type", check_files_per_type),
    ("reads_no_column_by_index", check_column_indexes),
];

/// Violates every rule if it is appended to `workflow::plan`, which shows that each rule can fail.
const VIOLATING_SOURCE: &str = "
    use crate::store::{Database::Sqlite, engine::Session};
    impl Session { fn read_row() { Moment::now(); row.try_get(3); } }";

static CRATES: LazyLock<[(&str, Crate); 3]> =
    LazyLock::new(|| ["shared", "supervisor", "worker"].map(|name| (name, parse_crate(name, ""))));
static VIOLATING_CRATE: LazyLock<Crate> = LazyLock::new(|| parse_crate("shared", VIOLATING_SOURCE));

pub fn list_trials() -> Vec<Trial> {
    let trials = RULES.map(|(name, check_rule)| {
        Trial::test(format!("architecture::{name}"), move || {
            let violations = CRATES.iter().flat_map(|(name, modules)| check_rule(name, modules));
            assert_eq!(Vec::from_iter(violations), [""; 0]);
            assert!(check_rule("shared", &VIOLATING_CRATE).concat().contains("workflow::plan"));
            Ok(())
        })
    });
    trials.into()
}

/// Appends `extra_source` to the module `workflow::plan`.
fn parse_crate(crate_name: &str, extra_source: &str) -> Crate {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(crate_name).join("src");
    Crate::new(&|path| {
        let base = root.join(path.join("/"));
        let roots = ["mod.rs", "lib.rs", "main.rs"].map(|name| base.join(name));
        let mut files = [base.with_extension("rs")].into_iter().chain(roots);
        let source = files.find_map(|file| fs::read_to_string(file).ok()).unwrap();
        source + if path == ["workflow", "plan"] { extra_source } else { "" }
    })
}

fn check_import_order(crate_name: &str, modules: &Crate) -> Vec<String> {
    let mut violations = Vec::new();
    for (_, parent, order) in IMPORT_ORDER.into_iter().filter(|(name, ..)| *name == crate_name) {
        let parent = Vec::from_iter(parent.split_terminator("::").map(String::from));
        let get_rank = |path: &ModulePath| {
            let child = path.strip_prefix(&parent[..])?.first()?;
            let rank = order.split(' ').position(|name| name == child);
            Some(rank.unwrap_or_else(|| panic!("add {child} to IMPORT_ORDER")))
        };
        for path in modules.0.keys().filter(|path| get_rank(path).is_some()) {
            let dependencies = modules.list_dependencies(path).into_iter();
            let later = dependencies.filter(|dependency| get_rank(dependency) > get_rank(path));
            violations.extend(later.map(|dependency| {
                format!("{} imports {}", path.join("::"), dependency.join("::"))
            }));
        }
    }
    violations
}

/// Repeatedly removes each module that imports nothing or that nothing imports. Cycles remain.
fn check_cycles(_: &str, modules: &Crate) -> Vec<String> {
    let paths = modules.0.keys();
    let mut graph = BTreeMap::from_iter(paths.map(|path| (path, modules.list_dependencies(path))));
    while let Some((&acyclic, _)) = graph.iter().find(|(path, dependencies)| {
        dependencies.is_empty() || !graph.values().any(|others| others.contains(**path))
    }) {
        graph.remove(acyclic);
        for dependencies in graph.values_mut() {
            dependencies.remove(acyclic);
        }
    }
    let format_edges = |(path, dependencies): (&ModulePath, BTreeSet<ModulePath>)| {
        let names = Vec::from_iter(dependencies.iter().map(|dependency| dependency.join("::")));
        format!("{} imports {}", path.join("::"), names.join(", "))
    };
    graph.into_iter().map(format_edges).collect()
}

/// Returns a violation for each module whose name and space-separated tokens `find_match` matches.
fn search_modules(
    modules: &Crate,
    find_match: impl Fn(&str, &str) -> Option<String>,
) -> Vec<String> {
    let violations = modules.0.iter().filter_map(|(path, module)| {
        let imports = Vec::from_iter(module.imports.iter().map(|import| import.path.join(" : : ")));
        let (name, code) =
            (path.join("::"), format!(" {} {} ", imports.join(" "), module.tokens.join(" ")));
        find_match(&name, &code).map(|found| format!("{name} uses `{found}`"))
    });
    violations.collect()
}

fn check_database_names(crate_name: &str, modules: &Crate) -> Vec<String> {
    search_modules(modules, |name, code| {
        // The worker library's producer accepts the application's own connection types.
        let is_allowed = crate_name == "worker"
            || DATABASE_MODULES.iter().any(|allowed| name.starts_with(allowed));
        let is_database =
            |token: &&str| DATABASE_PREFIXES.iter().any(|prefix| token.starts_with(prefix));
        code.split(' ').find(is_database).filter(|_| !is_allowed).map(String::from)
    })
}

fn check_purity(_: &str, modules: &Crate) -> Vec<String> {
    search_modules(modules, |name, code| {
        let is_pure = PURE_MODULES.contains(&name.split("::").next()?);
        let is_used = |tokens: &&str| code.contains(&format!(" {tokens} "));
        IMPURE_TOKENS.split(',').find(is_used).filter(|_| is_pure).map(String::from)
    })
}

fn check_column_indexes(_: &str, modules: &Crate) -> Vec<String> {
    search_modules(modules, |_, code| {
        let mut calls = code.split(" try_get").skip(1).filter_map(|call| call.split_once("( "));
        let has_index =
            calls.any(|(_, arguments)| arguments.starts_with(|first: char| first.is_ascii_digit()));
        has_index.then(|| "try_get(INDEX)".into())
    })
}

fn check_files_per_type(_: &str, modules: &Crate) -> Vec<String> {
    let mut files_by_type = BTreeMap::<_, Vec<String>>::new();
    for (path, module) in &modules.0 {
        for name in &module.implemented_types {
            let definition = modules.resolve_path(path, std::slice::from_ref(name));
            files_by_type.entry((name, definition)).or_default().push(path.join("::"));
        }
    }
    files_by_type.retain(|_, files| files.len() > MAX_FILES_PER_TYPE);
    files_by_type
        .iter()
        .map(|((name, _), files)| format!("{name} has methods in {files:?}"))
        .collect()
}
