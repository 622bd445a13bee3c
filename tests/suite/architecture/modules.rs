//! Parses a crate into its modules, and resolves the dependencies between them. Code under
//! `#[cfg(test)]` is ignored.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, Type, UseTree, Visibility};

/// A module or item path below the crate root, such as `["store", "engine"]`.
pub type ModulePath = Vec<String>;

#[derive(Default)]
pub struct Module {
    /// The flattened tokens of every item except `use` and `mod`.
    pub tokens: Vec<String>,
    /// The paths in `use` declarations, as written.
    pub imports: Vec<Import>,
    /// The names of the types with an inherent `impl` block.
    pub implemented_types: BTreeSet<String>,
    defined_names: BTreeSet<String>,
}

pub struct Import {
    pub path: Vec<String>,
    /// The local name, or `*`.
    name: String,
    is_reexport: bool,
}

pub struct Crate(pub BTreeMap<ModulePath, Module>);

impl Crate {
    /// `read_source` returns the source of a module.
    pub fn new(read_source: &dyn Fn(&[String]) -> String) -> Self {
        let (mut modules, mut pending_paths) = (BTreeMap::new(), vec![ModulePath::new()]);
        while let Some(path) = pending_paths.pop() {
            let mut module = Module::default();
            for item in syn::parse_file(&read_source(&path)).unwrap().items {
                let tokens = flatten_tokens(item.to_token_stream());
                match item {
                    _ if tokens.windows(4).take(16).any(|run| run == ["cfg", "(", "test", ")"]) => {
                    }
                    Item::Mod(child) if child.content.is_none() => {
                        pending_paths.push([&path[..], &[child.ident.to_string()]].concat());
                    }
                    Item::Use(import) => {
                        let is_reexport = !matches!(import.vis, Visibility::Inherited);
                        module.add_imports(&import.tree, Vec::new(), is_reexport);
                    }
                    item => module.add_item(&item, tokens),
                }
            }
            modules.insert(path, module);
        }
        Self(modules)
    }

    /// Returns the modules that define what the module at `path` uses, other than by re-exporting it.
    pub fn list_dependencies(&self, path: &ModulePath) -> BTreeSet<ModulePath> {
        let module = &self.0[path];
        let used_imports = module.imports.iter().filter(|import| {
            !import.is_reexport || import.name != "*" && module.tokens.contains(&import.name)
        });
        let paths =
            used_imports.map(|import| import.path.clone()).chain(module.list_inline_paths());
        let mut dependencies =
            BTreeSet::from_iter(paths.filter_map(|used| self.resolve_path(path, &used)));
        dependencies.remove(path);
        dependencies
    }

    /// Returns the module that defines `segments`, as written in the module at `scope`, following
    /// imports. Returns `None` for a path outside the crate.
    pub fn resolve_path(&self, scope: &[String], segments: &[String]) -> Option<ModulePath> {
        let Some((name, remainder)) = segments.split_first() else { return Some(scope.to_vec()) };
        let (module, child) = (&self.0[scope], [scope, std::slice::from_ref(name)].concat());
        match name.as_str() {
            "crate" => self.resolve_path(&[], remainder),
            "self" => self.resolve_path(scope, remainder),
            "super" => self.resolve_path(&scope[..scope.len() - 1], remainder),
            _ if self.0.contains_key(&child) => self.resolve_path(&child, remainder),
            _ if module.defined_names.contains(name) => Some(scope.to_vec()),
            _ => module.imports.iter().find_map(|import| match import.name.as_str() {
                // `use name;` and `use name::name;` import from another crate.
                _ if import.path[0] == *name => None,
                "*" => Some([scope, &import.path].concat()).filter(|source| {
                    self.0.get(source).is_some_and(|child| child.defined_names.contains(name))
                }),
                local_name if local_name == name => {
                    self.resolve_path(scope, &[&import.path, remainder].concat())
                }
                _ => None,
            }),
        }
    }
}

impl Module {
    fn add_imports(&mut self, tree: &UseTree, mut path: Vec<String>, is_reexport: bool) {
        let name = match tree {
            UseTree::Path(prefix) => {
                path.push(prefix.ident.to_string());
                return self.add_imports(&prefix.tree, path, is_reexport);
            }
            UseTree::Group(group) => {
                return (group.items.iter())
                    .for_each(|tree| self.add_imports(tree, path.clone(), is_reexport));
            }
            UseTree::Name(item) => {
                path.extend(Some(item.ident.to_string()).filter(|name| name != "self"));
                path.last().unwrap().clone()
            }
            UseTree::Rename(item) => {
                path.push(item.ident.to_string());
                item.rename.to_string()
            }
            UseTree::Glob(_) => "*".into(),
        };
        self.imports.push(Import { path, name, is_reexport });
    }

    fn add_item(&mut self, item: &Item, tokens: Vec<String>) {
        const KEYWORDS: [&str; 8] =
            ["const", "enum", "fn", "static", "struct", "trait", "type", "!"];
        if let Item::Impl(block) = item {
            if let (None, Type::Path(implemented)) = (&block.trait_, &*block.self_ty) {
                self.implemented_types
                    .insert(implemented.path.segments.last().unwrap().ident.to_string());
            }
        } else {
            // By keyword, so that the items inside a macro call and `macro_rules!` are found too.
            let names = tokens.windows(2).filter(|pair| KEYWORDS.contains(&&*pair[0]));
            let max_count = if matches!(item, Item::Fn(_)) { 2 } else { usize::MAX };
            self.defined_names.extend(names.take(max_count).map(|pair| pair[1].clone()));
        }
        self.tokens.extend(tokens);
    }

    /// Returns each `a::b` path in the tokens.
    fn list_inline_paths(&self) -> impl Iterator<Item = Vec<String>> {
        let paths = self.tokens.chunk_by(|token, next_token| token == ":" || next_token == ":");
        let texts = paths.flat_map(|tokens| {
            // A single colon separates a name from its type.
            let text = tokens.concat().replace("::", " ");
            Vec::from_iter(text.split(':').filter(|path| path.contains(' ')).map(String::from))
        });
        texts.map(|text| text.split(' ').map(String::from).collect())
    }
}

/// Omits doc comments, empties string literals, and keeps the delimiters of groups as `(` and `)`.
fn flatten_tokens(stream: TokenStream) -> Vec<String> {
    let mut tokens = Vec::new();
    for tree in stream {
        match tree {
            TokenTree::Group(group) => match flatten_tokens(group.stream()) {
                inner if inner.starts_with(&["doc".into(), "=".into()]) => drop(tokens.pop()),
                inner => tokens.extend(["(".into()].into_iter().chain(inner).chain([")".into()])),
            },
            TokenTree::Literal(literal) if literal.to_string().contains('"') => {
                tokens.push("\"\"".into())
            }
            token => tokens.push(token.to_string()),
        }
    }
    tokens
}
