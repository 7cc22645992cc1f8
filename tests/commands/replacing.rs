//! A name that hf2q chooses never replaces a file that was made in another way.

use hf2q_fixtures::Tiny;
use hf2q_formats::safetensors;

use crate::multimodal::multimodal;
use crate::{User, files, narrow};

/// The same checkpoint in `other/tiny`, after training has moved one weight of a matrix with this in its name.
fn write_retrained(user: &User, model: &Tiny, matrix: &str) {
    model.write_checkpoint(&user.path("other/tiny")).unwrap();
    let mut tensors = model.tensors().unwrap();
    let (.., values) =
        tensors.iter_mut().find(|(name, shape, _)| name.contains(matrix) && shape.len() > 1).unwrap();
    *values.last_mut().unwrap() += 1.0;
    safetensors::write(&user.path("other/tiny/model.safetensors"), model.stored, &tensors).unwrap();
}

fn is_kept(user: &User, line: &str, words: &str) {
    let contents =
        || files(user.work.path()).iter().map(|path| std::fs::read(path).unwrap()).collect::<Vec<_>>();
    let before = contents();
    user.is_refused(1, line, words);
    assert!(contents() == before, "{line}");
}

#[test]
fn a_model_gives_way_only_to_itself_or_to_a_name_that_the_user_gives() {
    let user = User::with(&narrow(1));
    write_retrained(&user, &narrow(1), "down_proj");
    std::fs::write(user.path("text"), "Words, words and more words. ".repeat(4)).unwrap();
    for _ in 0..2 {
        user.exits(0, "convert tiny:q4_0");
    }
    let corpus = "--imatrix-corpus text --imatrix-n-ctx 16";
    for (line, words) in [
        ("tiny:q4_0 --random-weights", "`--random-weights`"),
        ("tiny:q4_0 --random-weights --layers 2 -o .", "`--random-weights`"),
        ("tiny:q4_0 --tensor-type ffn_up=q8_0", "`--tensor-type`"),
        (&format!("tiny:q4_0 {corpus}"), "calibration text"),
        (&format!("tiny:q4_0 --tune {corpus}"), "`--tune`"),
        ("other/tiny:q4_0", "other weights"),
    ] {
        is_kept(&user, &format!("convert {line}"), words);
    }
    assert!(user.logs("convert tiny:q4_0 --random-weights --dry-run").contains("is kept"));
    user.exits(0, "gguf-patch tiny-q4_0.gguf --set general.author=me");
    is_kept(&user, "convert tiny:q4_0", "general.author");
    user.exits(0, "convert other/tiny:q4_0 -o other");
    is_kept(&user, "gguf-patch other/tiny-q4_0.gguf --set general.author=me -o .", "exists");
    user.exits(0, "convert other/tiny:q4_0 -o tiny-q4_0.gguf");

    std::fs::write(user.path("tiny-q8_0.gguf"), "precious").unwrap();
    is_kept(&user, "convert tiny", "no whole GGUF file");
    assert!(!user.logs("info tiny").contains("is kept"));
    std::fs::write(user.path("tiny-fit.recipe.json"), "precious").unwrap();
    is_kept(&user, &format!("convert tiny --fit 1MB {corpus}"), "earlier recipe");
}

#[test]
fn the_parts_of_another_model_are_neither_replaced_nor_removed() {
    let user = User::with(&narrow(1));
    write_retrained(&user, &narrow(1), "down_proj");
    user.exits(0, "convert tiny:f16 --split-size 40K");
    for size in ["40K", "70K"] {
        is_kept(&user, &format!("convert other/tiny:f16 --split-size {size}"), "other weights");
    }
    user.exits(0, "convert tiny:f16 --split-size 70K");
}

#[test]
fn a_projector_is_replaced_only_with_its_model() {
    let user = User::with(&multimodal("qwen3"));
    write_retrained(&user, &multimodal("qwen3"), "visual");
    user.exits(0, "convert tiny:f16");
    is_kept(&user, "convert other/tiny:f16", "mmproj-tiny-f16.gguf");
    user.exits(0, "convert other/tiny:f16 -o tiny-f16.gguf");
    std::fs::remove_file(user.path("tiny-f16.gguf")).unwrap();
    is_kept(&user, "convert tiny:f16 -o tiny-f16.gguf", "mmproj-tiny-f16.gguf");
}

#[test]
fn an_mlx_folder_gives_way_only_to_itself_or_to_a_name_that_the_user_gives() {
    let user = User::with(&narrow(1));
    write_retrained(&user, &narrow(1), "down_proj");
    for _ in 0..2 {
        user.exits(0, "convert tiny --format mlx");
    }
    is_kept(&user, "convert other/tiny --format mlx", "model.safetensors");
    is_kept(&user, "convert tiny --format mlx --tune", "`--tune`");
    user.exits(0, "convert other/tiny --format mlx -o tiny-mlx-q4");
}
