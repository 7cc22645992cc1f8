//! Finds the modules of a crate that import each other in a circle.
//!
//! A module and those inside it may use each other. Any other import is between two siblings, or between
//! files inside them, and siblings must stand in one order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::zip;
use std::path::Path;

use crate::modules::{Crate, ModulePath};

/// For each module, the siblings that it uses, each with the imports that say so.
type Arrows = BTreeMap<ModulePath, BTreeMap<ModulePath, BTreeSet<String>>>;

pub struct Circle {
    /// Such as `a -> b -> a`.
    pub modules: String,
    /// The imports that make it, one on each line.
    pub imports: String,
}

/// The shortest circle through each module of the crate whose root is the file `root`.
pub fn circles(root: &Path) -> Vec<Circle> {
    let arrows = arrows(&Crate::read(root), root.parent().unwrap());
    let found: BTreeSet<_> = arrows.keys().filter_map(|start| shortest_circle(&arrows, start)).collect();
    found.into_iter().map(|circle| describe(&arrows, circle)).collect()
}

fn arrows(tree: &Crate, folder: &Path) -> Arrows {
    let mut arrows = Arrows::new();
    for import in tree.imports() {
        let importer = &tree.modules[&import.from];
        let from = &importer.file_module;
        let to = &tree.modules[&import.to].file_module;
        let Some(fork) = zip(from, to).position(|(left, right)| left != right) else { continue };
        let file = importer.file.strip_prefix(folder).unwrap_or(&importer.file);
        let used = arrows.entry(from[..=fork].to_vec()).or_default();
        let imports = used.entry(to[..=fork].to_vec()).or_default();
        imports.insert(format!("{} uses {}", file.display(), import.spelling));
    }
    arrows
}

/// The circle begins at its first module by name, so that it is the same from every start.
fn shortest_circle<'a>(arrows: &'a Arrows, start: &'a ModulePath) -> Option<Vec<&'a ModulePath>> {
    let mut seen = BTreeSet::new();
    let mut walks = VecDeque::from([vec![start]]);
    while let Some(mut walk) = walks.pop_front() {
        let Some(used) = arrows.get(walk[walk.len() - 1]) else { continue };
        if used.contains_key(start) {
            let first = (0..walk.len()).min_by_key(|&index| walk[index])?;
            walk.rotate_left(first);
            return Some(walk);
        }
        for next in used.keys() {
            if seen.insert(next) {
                walks.push_back([&walk[..], &[next]].concat());
            }
        }
    }
    None
}

fn describe(arrows: &Arrows, mut circle: Vec<&ModulePath>) -> Circle {
    const SHOWN_FOR_AN_ARROW: usize = 4;

    circle.push(circle[0]);
    let names: Vec<_> = circle.iter().map(|module| module.join("::")).collect();
    let mut imports = String::new();
    for pair in circle.windows(2) {
        for import in arrows[pair[0]][pair[1]].iter().take(SHOWN_FOR_AN_ARROW) {
            imports += &format!("    {import}\n");
        }
    }
    Circle { modules: names.join(" -> "), imports }
}

#[test]
fn a_circle_is_found_however_it_is_spelled() {
    struct Case {
        why: &'static str,
        /// Files of a crate whose root, unless it is given, declares `a`, `b` and `c`. The rest are empty.
        files: &'static [(&'static str, &'static str)],
        want: &'static [&'static str],
    }
    const A_USES_B: (&str, &str) = ("a.rs", "use crate::b::B; pub struct A;");
    const A_AND_B: &[&str] = &["a -> b -> a"];
    let cases = [
        Case { why: "one way", files: &[A_USES_B, ("b.rs", "pub struct B;")], want: &[] },
        Case {
            why: "two files",
            files: &[A_USES_B, ("b.rs", "use super::{a::{self as x}};")],
            want: A_AND_B,
        },
        Case {
            why: "three files",
            files: &[A_USES_B, ("b.rs", "use crate::c::C;"), ("c.rs", "use crate::a::A;")],
            want: &["a -> b -> c -> a"],
        },
        Case {
            why: "an inline path",
            files: &[A_USES_B, ("b.rs", "fn f(_: Vec<crate::a::A>) {}")],
            want: A_AND_B,
        },
        Case {
            why: "a macro's argument",
            files: &[A_USES_B, ("b.rs", "fn f() { dbg!([B { a: crate::a::A }]); }")],
            want: A_AND_B,
        },
        Case {
            why: "a re-export under another name",
            files: &[("lib.rs", "mod a; mod b; pub use a::A as Z;"), A_USES_B, ("b.rs", "use crate::Z;")],
            want: A_AND_B,
        },
        Case {
            why: "globs",
            files: &[
                ("lib.rs", "mod a; mod b; pub use a::*;"),
                A_USES_B,
                ("b.rs", "use super::*; fn f(_: A) {}"),
            ],
            want: A_AND_B,
        },
        Case {
            why: "a variable that is spelled like a module",
            files: &[A_USES_B, ("b.rs", "use super::*; fn f(a: u8) -> u8 { a }")],
            want: &[],
        },
        Case {
            why: "an inline module is part of its file",
            files: &[A_USES_B, ("b.rs", "mod tests { use crate::a::A; }")],
            want: A_AND_B,
        },
        Case {
            why: "a module with its children",
            files: &[("a.rs", "mod x; use x::X; struct A;"), ("a/x.rs", "use super::A; pub struct X;")],
            want: &[],
        },
        Case {
            why: "the children of one module",
            files: &[
                ("a.rs", "mod x; mod y;"),
                ("a/x.rs", "use super::y::Y;"),
                ("a/y/mod.rs", "use super::x::X;"),
            ],
            want: &["a::x -> a::y -> a::x"],
        },
        Case {
            why: "a folder and a sibling, though no file leads back to itself",
            files: &[
                ("a.rs", "mod x; pub mod y;"),
                ("a/x.rs", "use crate::b::B;"),
                ("a/y.rs", "pub struct Y;"),
                ("b.rs", "use crate::a::y::Y;"),
            ],
            want: A_AND_B,
        },
    ];
    for Case { why, files, want } in cases {
        let folder = tempfile::tempdir().unwrap();
        let defaults = [("lib.rs", "mod a; mod b; mod c;"), ("a.rs", ""), ("b.rs", ""), ("c.rs", "")];
        for (name, text) in defaults.iter().chain(files) {
            let file = folder.path().join(name);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let found = circles(&folder.path().join("lib.rs"));
        let found: Vec<_> = found.iter().map(|circle| circle.modules.as_str()).collect();
        assert_eq!(found, want, "{why}");
    }
}
