//! A crate's modules, read from its sources, and where each path in them leads.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Expr, ExprLit, Item, ItemMod, Lit, Meta, Token, UseTree};

/// A module's names, from the crate's root, which has none.
pub type ModulePath = Vec<String>;
/// A path as the source spells it, such as `super::plan::Plan`.
type Segments = Vec<String>;

pub struct Module {
    pub file: PathBuf,
    /// The module that the file as a whole is. That is this one, unless this one is written inline.
    pub file_module: ModulePath,
    contents: Contents,
}

pub struct Crate {
    pub modules: HashMap<ModulePath, Module>,
}

/// A path in the module `from` that names something defined in the module `to`.
pub struct Import {
    pub from: ModulePath,
    pub to: ModulePath,
    pub spelling: String,
}

enum Definition {
    Module(ModulePath),
    ItemIn(ModulePath),
}

/// The look-ups in progress, since globs and `use name::name` lead back to themselves.
type Pending = Vec<(ModulePath, String)>;

impl Crate {
    pub fn read(root: &Path) -> Self {
        let mut tree = Self { modules: HashMap::new() };
        tree.read_file(&[], root, root.parent().unwrap());
        tree
    }

    /// `folder` is where the files of the module's children lie.
    fn read_file(&mut self, path: &[String], file: &Path, folder: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.read_items(path, path, file, folder, &parsed.items);
    }

    fn read_items(
        &mut self,
        path: &[String],
        file_module: &[String],
        file: &Path,
        folder: &Path,
        items: &[Item],
    ) {
        // A module with a file for each platform holds what all of them do.
        let mut contents = self.modules.remove(path).map(|module| module.contents).unwrap_or_default();
        for item in items {
            let Item::Mod(child) = item else {
                contents.visit_item(item);
                continue;
            };
            let name = child.ident.to_string();
            let child_folder = folder.join(&name);
            let child_path = [path, &[name]].concat();
            let named_files = named_files(child);
            if let Some((_, items)) = &child.content {
                self.read_items(&child_path, file_module, file, &child_folder, items);
            } else if !named_files.is_empty() {
                for relative in named_files {
                    let child_file = file.with_file_name(relative);
                    self.read_file(&child_path, &child_file, child_file.parent().unwrap());
                }
            } else if child_folder.join("mod.rs").exists() {
                self.read_file(&child_path, &child_folder.join("mod.rs"), &child_folder);
            } else {
                self.read_file(&child_path, &child_folder.with_extension("rs"), &child_folder);
            }
        }
        let module = Module { file: file.to_owned(), file_module: file_module.to_vec(), contents };
        self.modules.insert(path.to_vec(), module);
    }

    /// Every path that stays within the crate, followed through re-exports to its definition.
    pub fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (from, module) in &self.modules {
            for segments in &module.contents.paths {
                for definition in self.resolve(from, segments, &mut Pending::new()) {
                    let to = match definition {
                        // A lone word, such as a variable, may be spelled like a module.
                        Definition::Module(_) if segments.len() == 1 => continue,
                        Definition::Module(to) | Definition::ItemIn(to) => to,
                    };
                    imports.push(Import { from: from.clone(), to, spelling: segments.join("::") });
                }
            }
        }
        imports
    }

    /// One name may have several definitions: a module and a function, or one for each platform.
    fn resolve(&self, from: &[String], segments: &[String], pending: &mut Pending) -> Vec<Definition> {
        let Some((name, prefix)) = segments.split_last() else { return Vec::new() };
        if prefix.is_empty() {
            return self.look_up(from, name, pending);
        }
        let mut definitions = Vec::new();
        for scope in self.resolve(from, prefix, pending) {
            let Definition::Module(module) = scope else {
                // A variant or a method goes with its type.
                definitions.push(scope);
                continue;
            };
            let found = self.look_up(&module, name, pending);
            if found.is_empty() {
                // A macro made it there, or the module passes it on from another crate.
                definitions.push(Definition::ItemIn(module));
            }
            definitions.extend(found);
        }
        definitions
    }

    fn look_up(&self, path: &[String], name: &str, pending: &mut Pending) -> Vec<Definition> {
        match name {
            "crate" => return vec![Definition::Module(Vec::new())],
            "self" => return vec![Definition::Module(path.to_vec())],
            "super" => return vec![Definition::Module(path[..path.len().saturating_sub(1)].to_vec())],
            _ => {}
        }
        let key = (path.to_vec(), name.to_owned());
        if pending.contains(&key) {
            return Vec::new();
        }
        pending.push(key);
        let definitions = self.look_up_declared(path, name, pending);
        pending.pop();
        definitions
    }

    fn look_up_declared(&self, path: &[String], name: &str, pending: &mut Pending) -> Vec<Definition> {
        let contents = &self.modules[path].contents;
        let mut definitions = Vec::new();
        let child = [path, &[name.to_owned()]].concat();
        if self.modules.contains_key(&child) {
            definitions.push(Definition::Module(child));
        }
        if contents.items.iter().any(|item| item == name) {
            definitions.push(Definition::ItemIn(path.to_vec()));
        }
        if let Some(imported) = contents.uses.get(name) {
            for segments in imported {
                definitions.extend(self.resolve(path, segments, pending));
            }
        } else if definitions.is_empty() {
            for glob in &contents.globs {
                for scope in self.resolve(path, glob, pending) {
                    if let Definition::Module(module) = scope {
                        definitions.extend(self.look_up(&module, name, pending));
                    }
                }
            }
        }
        definitions
    }
}

/// The files that `#[path]` names, by itself or within `#[cfg_attr]`.
fn named_files(module: &ItemMod) -> Vec<String> {
    let mut files = Vec::new();
    for attribute in &module.attrs {
        let mut settings = vec![attribute.meta.clone()];
        if attribute.path().is_ident("cfg_attr") {
            settings
                .extend(attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap());
        }
        for setting in settings {
            if let Meta::NameValue(setting) = setting
                && setting.path.is_ident("path")
                && let Expr::Lit(ExprLit { lit: Lit::Str(file), .. }) = setting.value
            {
                files.push(file.value());
            }
        }
    }
    files
}

/// What one module declares and mentions. A `use` inside a function counts as the module's.
#[derive(Default)]
struct Contents {
    items: Vec<String>,
    uses: HashMap<String, Vec<Segments>>,
    globs: Vec<Segments>,
    paths: Vec<Segments>,
}

impl Contents {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.add_use(&with(&path.ident), &path.tree),
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(prefix, tree);
                }
            }
            UseTree::Name(leaf) if leaf.ident == "self" => self.bind(prefix.last().unwrap(), prefix.to_vec()),
            UseTree::Name(leaf) => self.bind(&leaf.ident.to_string(), with(&leaf.ident)),
            UseTree::Rename(leaf) => self.bind(&leaf.rename.to_string(), with(&leaf.ident)),
            UseTree::Glob(_) => {
                self.globs.push(prefix.to_vec());
                self.paths.push(prefix.to_vec());
            }
        }
    }

    fn bind(&mut self, name: &str, segments: Segments) {
        self.uses.entry(name.to_owned()).or_default().push(segments.clone());
        self.paths.push(segments);
    }

    /// A macro's arguments are not parsed, so a path there is a run of words with `::` between them.
    fn add_paths_among(&mut self, tokens: TokenStream) {
        let mut colons = 0;
        let mut in_path = false;
        for token in tokens {
            match token {
                TokenTree::Punct(punct) if punct.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(word) => {
                    if !in_path || colons != 2 {
                        self.paths.push(Vec::new());
                    }
                    self.paths.last_mut().unwrap().push(word.to_string());
                    in_path = true;
                }
                TokenTree::Group(group) => {
                    self.add_paths_among(group.stream());
                    in_path = false;
                }
                _ => in_path = false,
            }
            colons = 0;
        }
    }
}

impl Visit<'_> for Contents {
    fn visit_item(&mut self, item: &Item) {
        let name = match item {
            Item::Use(item) => return self.add_use(&[], &item.tree),
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Macro(item) => item.ident.as_ref(),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            Item::Union(item) => Some(&item.ident),
            _ => None,
        };
        if let Some(name) = name {
            self.items.push(name.to_string());
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.add_paths_among(call.tokens.clone());
        visit::visit_macro(self, call);
    }
}
