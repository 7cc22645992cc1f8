use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output, TensorSpec, TensorType};
use serde_json::json;

use crate::{User, files};

/// Two tensors of 512 bytes, in one file or in parts.
fn user_with_model(split_size: Option<u64>) -> User {
    let user = User::new();
    let mut metadata = Metadata::default();
    metadata.set("general.name", "old");
    metadata.set("count", 7_u16);
    metadata.set("unwanted", true);
    metadata.set("token", "cut?");
    let ty = TensorType::from_id(24).unwrap();
    let tensors = ["first", "second"].map(|name| TensorSpec { name: name.into(), shape: vec![512], ty });
    let layout = GgufLayout::new(&user.path("m.gguf"), &metadata, &tensors, split_size).unwrap();
    let output = Output::create(layout, Existing::Keep).unwrap();
    for index in 0..2 {
        output.write_at(index, 0, &[index as u8 + 1; 512]).unwrap();
    }
    output.commit().unwrap();
    user
}

fn place(bytes: &[u8], part: &[u8]) -> usize {
    bytes.windows(part.len()).position(|window| window == part).unwrap()
}

#[test]
fn keys_change_in_their_types_and_tensors_stay() {
    let user = user_with_model(None);
    let before = user.read("m.gguf");
    std::fs::write(user.path("t.jinja"), "\u{feff}{{ messages }}\r\n").unwrap();
    let changes =
        "--set count=9 --set general.name=1=2 --set scale=0.5 --set ids:[i8]=[1,-2] --remove unwanted";
    let printed =
        user.exits(0, &format!("gguf-patch m.gguf {changes} --chat-template t.jinja -o out/new.gguf"));
    assert_eq!((printed.as_str(), user.read("m.gguf")), ("out/new.gguf\n", before));
    user.exits(0, "diff m.gguf out/new.gguf");
    let metadata = json!({
        "general.name": "1=2", "count": 9, "token": "cut?", "scale": 0.5, "ids": [1, -2],
        "tokenizer.chat_template": "{{ messages }}\n",
    });
    assert_eq!(user.json("info out/new.gguf")["metadata"], metadata);
    let file = hf2q_formats::gguf::File::open(user.path("out/new.gguf")).unwrap();
    let types = ["count", "scale", "ids"].map(|key| file.metadata().get(key).unwrap().type_name());
    assert_eq!(types, ["u16", "f32", "[i8]"]);
}

#[test]
fn what_hf2q_cannot_read_survives_a_patch_in_place() {
    let user = user_with_model(None);
    let mut bytes = user.read("m.gguf");
    let character = place(&bytes, b"cut?") + 3;
    let tensor_type = place(&bytes, b"second") + 18;
    bytes[character] = 0xe2;
    bytes[tensor_type] = 200;
    std::fs::write(user.path("m.gguf"), &bytes).unwrap();
    let mut permissions = user.path("m.gguf").metadata().unwrap().permissions();
    permissions.set_readonly(cfg!(unix));
    std::fs::set_permissions(user.path("m.gguf"), permissions.clone()).unwrap();

    user.exits(0, &format!("gguf-patch m.gguf --set general.name={}", "long".repeat(11)));
    assert!(user.read("m.gguf").len() > bytes.len());
    user.exits(0, "gguf-patch m.gguf --set general.name=old");
    assert!(user.read("m.gguf") == bytes && files(user.work.path()).len() == 1);
    assert_eq!(user.path("m.gguf").metadata().unwrap().permissions(), permissions);
}

#[test]
fn a_split_set_is_patched_by_its_first_part() {
    let user = user_with_model(Some(1000));
    user.is_refused(1, "gguf-patch m-00002-of-00002.gguf --set count=1", "first part");
    user.exits(0, "gguf-patch m-00001-of-00002.gguf --set count=1");
    let copy = user.exits(0, "gguf-patch m-00001-of-00002.gguf --set general.name=new -o copy.gguf");
    assert_eq!(copy, "copy-00001-of-00002.gguf\n");
    user.exits(0, "diff m-00001-of-00002.gguf copy-00001-of-00002.gguf");
    assert_eq!(user.json("info copy-00001-of-00002.gguf")["metadata"]["count"], 1);
}

#[test]
fn a_bad_change_is_refused_and_changes_nothing() {
    let user = user_with_model(None);
    let before = user.read("m.gguf");
    std::fs::write(user.path("bad.jinja"), "{% for %}").unwrap();
    std::fs::write(user.path("cut.gguf"), &before[..before.len() - 1]).unwrap();
    for (status, arguments, words) in [
        (2, "m.gguf", "--set"),
        (2, "m.gguf --set count", "KEY=VALUE"),
        (2, "m.gguf --set =1", "cannot be a key"),
        (2, "m.gguf --set a=1 --set count=70000", "has type u16"),
        (2, "m.gguf --set a:int=1", "not a type"),
        (2, "m.gguf --set general.alignment=64", "where the tensors lie"),
        (1, "m.gguf --remove absent", "no key `absent`"),
        (1, "m.gguf --chat-template bad.jinja", "bad.jinja"),
        (1, "cut.gguf --set a=1", "cut short"),
        (1, "bad.jinja --set a=1", "GGUF"),
    ] {
        user.is_refused(status, &format!("gguf-patch {arguments}"), words);
    }
    assert!(user.read("m.gguf") == before);
}
