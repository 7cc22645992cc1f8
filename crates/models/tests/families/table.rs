//! The table in docs/reference/models.md follows from `FAMILIES` and each family's `checks.toml`.

use hf2q_models::{FAMILIES, Registration};

use crate::tiny::{Aspect, CHECKS, VARIANTS, Variant, VariantKind, workspace_root};

const WRITE: &str = "HF2Q_WRITE_DOCS";
const HEADER: &str =
    "| family | classes in `config.json` | `general.architecture` | also | checked with | real weights |
| --- | --- | --- | --- | --- | --- |
";

fn quoted<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut distinct = Vec::new();
    for name in names.map(|name| format!("`{name}`")) {
        if !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    distinct.join(", ")
}

fn those_that_hold<const N: usize>(facts: [(&str, bool); N]) -> String {
    facts.iter().filter(|(_, holds)| *holds).map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}

fn row(family: &Registration) -> String {
    let checks = &CHECKS[family.folder];
    let variants: Vec<&Variant> = VARIANTS
        .iter()
        .filter(|variant| variant.family == family.folder && variant.has_reference())
        .collect();
    let has = |kind| variants.iter().any(|variant| variant.kind == kind);
    let is_checked = |aspect| variants.iter().any(|variant| variant.exception(aspect).is_none());
    let drafts = FAMILIES.iter().any(|other| other.folder == family.folder && other.drafts());
    let cells = [
        checks.title.clone().unwrap_or(family.folder.to_owned()),
        quoted(family.classes.iter().map(|class| class.name)),
        quoted(family.classes.iter().map(|class| class.architecture)),
        those_that_hold([
            ("embeds", has(VariantKind::Encoder)),
            ("images", has(VariantKind::Multimodal)),
            ("MTP", drafts),
            ("MLX", family.mlx.is_some()),
        ]),
        those_that_hold([
            ("transformers", is_checked(Aspect::Reference)),
            ("GPU", is_checked(Aspect::Gpu)),
            ("llama.cpp", is_checked(Aspect::Peer)),
            ("mlx-lm", family.mlx.is_some() && is_checked(Aspect::Mlx)),
        ]),
        checks.real_weights.join(", "),
    ];
    format!("| {} |\n", cells.join(" | "))
}

#[test]
fn the_table_of_models_is_current() {
    let path = workspace_root().join("docs/reference/models.md");
    let page = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (before, table) = page.split_once("| family |").expect("the page has the table");
    let (_, after) = table.split_once("\n\n").expect("a blank line ends the table");
    let rows: String = FAMILIES.iter().filter(|family| !family.is_drafter).map(row).collect();
    let current = format!("{before}{HEADER}{rows}\n{after}");
    if std::env::var_os(WRITE).is_some() {
        std::fs::write(&path, current).unwrap();
    } else {
        assert!(
            page == current,
            "{} is stale: run `{WRITE}=1 cargo test -p hf2q-models table`",
            path.display()
        );
    }
}
