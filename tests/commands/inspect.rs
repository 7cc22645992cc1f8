use hf2q_formats::gguf::{Metadata, TensorSpec, TensorType, Writer};
use serde_json::json;

use crate::{User, narrow};

/// Writes tensors of name, type id, shape and bytes.
fn write(user: &User, file: &str, title: &str, tensors: &[(&str, u32, &[usize], &[u8])]) {
    let mut metadata = Metadata::default();
    metadata.set("general.name", title);
    let spec = |&(name, id, shape, _): &(&str, u32, &[usize], _)| TensorSpec {
        name: name.into(),
        shape: shape.into(),
        ty: TensorType::from_id(id).unwrap(),
    };
    let specs: Vec<_> = tensors.iter().map(spec).collect();
    let mut writer = Writer::new(std::fs::File::create(user.path(file)).unwrap(), &metadata, &specs).unwrap();
    for (.., bytes) in tensors {
        writer.write(bytes).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn diff_reports_each_kind_of_difference() {
    let user = User::new();
    let zeros = &[0; 8][..];
    write(
        &user,
        "a.gguf",
        "a",
        &[
            ("same", 24, &[8], zeros),
            ("bytes", 0, &[2], zeros),
            ("type", 1, &[4], zeros),
            ("shape", 1, &[4], zeros),
            ("gone", 0, &[2], zeros),
        ],
    );
    let changed = &[0, 0, 0, 1, 0, 0, 2, 0];
    write(
        &user,
        "b.gguf",
        "a",
        &[
            ("new", 0, &[2], zeros),
            ("bytes", 0, &[2], changed),
            ("type", 30, &[4], zeros),
            ("shape", 1, &[2, 2], zeros),
            ("same", 24, &[1, 8], zeros),
        ],
    );

    let report: serde_json::Value =
        serde_json::from_str(&user.exits(1, "diff a.gguf b.gguf --json")).unwrap();
    let differences = json!([
        { "name": "bytes", "kind": "bytes", "differing_bytes": 2, "bytes": 8, "share": 0.25, "first_offset": 3 },
        { "name": "type", "kind": "type", "a": "f16", "b": "bf16" },
        { "name": "shape", "kind": "shape", "a": [4], "b": [2, 2] },
        { "name": "gone", "kind": "missing" },
        { "name": "new", "kind": "extra" },
    ]);
    assert_eq!((&report["same"], &report["tensors"]), (&json!(false), &differences));
    assert_eq!(
        report["by_type"]["f32"],
        json!({ "tensors": 3, "differing_tensors": 3, "bytes": 24, "differing_bytes": 2 })
    );
    let text = user.exits(1, "diff a.gguf b.gguf");
    assert!(
        text.contains("bytes: 2 of 8 bytes differ (25.00%), the first at offset 3")
            && text.contains("5 of 6 tensors"),
        "{text}"
    );
}

#[test]
fn diff_counts_metadata_only_when_asked() {
    let user = User::new();
    write(&user, "a.gguf", "one", &[("x", 24, &[1], &[7])]);
    write(&user, "b.gguf", "two", &[("x", 24, &[1], &[7])]);
    user.exits(0, "diff a.gguf b.gguf");
    user.exits(0, "diff a.gguf a.gguf --metadata");
    assert!(
        user.exits(1, "diff a.gguf b.gguf --metadata")
            .contains(r#"general.name: String "one" against String "two""#)
    );
    user.is_refused(2, "diff a.gguf", "B.gguf");
    user.is_refused(2, "diff a.gguf absent.gguf", "cannot read absent.gguf");
}

#[test]
fn info_describes_a_file_or_what_a_checkpoint_would_become() {
    let user = User::with(&narrow(1));
    user.exits(0, "convert tiny:q4_0 -o m.gguf");
    let mut info = user.json("info m.gguf");
    assert_eq!(
        json!([info["architecture"], info["preset"], info["vocab_size"], info["parameters"]]),
        json!(["llama", "q4_0", 260, 58_048])
    );
    assert!(user.exits(0, "info --model m.gguf --tensors").contains("blk.0.attn_q.weight"));
    info["path"].take();
    assert_eq!(user.json("info tiny:q4_0"), info);
    assert!(user.kept(".gguf").is_empty());
}

#[test]
fn a_cut_file_is_refused_by_every_reader() {
    let user = User::with(&narrow(1));
    user.exits(0, "convert tiny -o m.gguf");
    let whole = user.read("m.gguf");
    for end in [100, whole.len() / 2] {
        std::fs::write(user.path("cut.gguf"), &whole[..end]).unwrap();
        user.is_refused(1, "info cut.gguf", "cut short");
        user.is_refused(2, "diff m.gguf cut.gguf", "cut short");
        user.is_refused(1, "parity cut.gguf --device reference --tokens 1", "cut short");
    }
}
