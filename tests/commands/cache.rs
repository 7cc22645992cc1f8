use std::path::{MAIN_SEPARATOR, PathBuf};

use hf2q_library::{Error, ResolveOptions, resolve};
use sha2::{Digest, Sha256};

use crate::mock_hub::hex;
use crate::{User, files, narrow};

#[test]
fn a_folder_is_converted_once_and_again_when_it_changes() {
    let user = User::with(&narrow(1));
    let stamps = || -> Vec<_> {
        user.kept(".gguf")
            .into_iter()
            .map(|path| (path.metadata().unwrap().modified().unwrap(), path))
            .collect()
    };
    user.runs("tiny");
    let first = stamps();
    assert!(first.len() == 1 && first[0].1.starts_with(user.home.path().join(".cache/hf2q/v1")));
    user.runs("tiny:q8_0");
    assert_eq!(stamps(), first);

    narrow(2).write_checkpoint(&user.path("tiny")).unwrap();
    user.runs("tiny");
    let second = stamps();
    assert!(second.len() == 1 && second[0].1 != first[0].1);

    std::fs::write(&second[0].1, "damaged").unwrap();
    user.runs("tiny");
    user.runs("tiny:f16 --cache-dir elsewhere");
    assert!(files(&user.path("elsewhere")).iter().any(|path| path.ends_with("f16.gguf")));
}

/// The stamp is a hash of each input's name, size and time. Entries of released versions must keep their names.
#[test]
fn an_entry_is_named_by_the_same_files_as_ever() {
    let user = User::with(&narrow(2));
    std::fs::write(user.path("tiny/README.md"), "# A card").unwrap();
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let small = ["config.json", "model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json"];
    let mut stamp = Sha256::new();
    for name in small.iter().chain(&shards).chain(&["config.json"]) {
        let found = user.path("tiny").join(name).metadata().unwrap();
        let changed = found.modified().unwrap().duration_since(std::time::UNIX_EPOCH).unwrap();
        stamp.update(format!("{name} {} {}\n", found.len(), changed.as_nanos()));
    }
    user.runs("tiny");
    assert_eq!(user.kept(&format!("--{}{MAIN_SEPARATOR}q8_0.gguf", hex(&stamp.finalize()[..8]))).len(), 1);
}

#[test]
fn a_preset_that_needs_an_importance_matrix_is_not_made_on_the_way() {
    User::with(&hf2q_fixtures::Tiny::default()).is_refused(
        1,
        "parity tiny:iq2_xs --tokens 1 --dump x",
        "hf2q convert",
    );
}

#[test]
fn the_best_preset_that_fits_is_chosen() {
    let user = User::with(&hf2q_fixtures::Tiny::default());
    let chosen = |tag: &str, memory: u64| -> Result<PathBuf, Error> {
        let options = ResolveOptions {
            memory: Some(memory),
            cache_dir: Some(user.path("cache")),
            ..Default::default()
        };
        let found = resolve(&format!("{}{tag}", user.path("tiny").display()), &options, &|_| {})?;
        assert_eq!(found.id, "tiny");
        Ok(found.path.file_name().unwrap().into())
    };
    // The weights take 0.98 MB in q8_0, 0.76 MB in q6_k and 0.54 MB in q4_0.
    assert_eq!(chosen("", u64::MAX).unwrap().as_os_str(), "q8_0.gguf");
    assert_eq!(chosen("", 1_000_000).unwrap().as_os_str(), "q6_k.gguf");
    assert!(matches!(chosen("", 600_000), Err(Error::TooLarge { .. })));
    assert_eq!(chosen(":f16", 600_000).unwrap().as_os_str(), "f16.gguf");
}

#[test]
fn a_mixture_that_fits_in_no_preset_takes_four_bits_or_what_is_already_converted() {
    for (earlier, want) in [(None, "q4_k_m.gguf"), (Some(u64::MAX), "q8_0.gguf")] {
        let user = User::with(&crate::hub_files::mixture());
        let chosen = |memory: u64| -> Result<PathBuf, Error> {
            let options = ResolveOptions {
                memory: Some(memory),
                cache_dir: Some(user.path("cache")),
                ..Default::default()
            };
            Ok(resolve(user.path("tiny").to_str().unwrap(), &options, &|_| {})?
                .path
                .file_name()
                .unwrap()
                .into())
        };
        if let Some(memory) = earlier {
            chosen(memory).unwrap();
        }
        assert_eq!(chosen(900_000).unwrap().as_os_str(), want);
        assert!(matches!(chosen(100_000), Err(Error::TooLarge { .. })));
    }
}

#[test]
fn what_an_earlier_release_converted_is_converted_once_more_if_its_checkpoint_is_on_disk() {
    for name in ["tiny", "org/tiny"] {
        let (user, hub) = crate::hub::user_and_hub();
        user.runs(name);
        hub.state().down = true;
        let path = user.kept("q8_0.gguf").remove(0);
        let right = std::fs::read(&path).unwrap();
        let make_old = || {
            user.exits(0, &format!("gguf-patch {} --set llama.rope.freq_base=5", path.display()));
            std::fs::remove_file(&user.kept(".edition-2")[0]).unwrap();
        };
        make_old();
        assert!(user.logs(&format!("parity {name} --tokens 1 --device reference")).contains("once more"));
        assert!(std::fs::read(&path).unwrap() == right, "{name}");
        assert!(!user.logs(&format!("parity {name} --tokens 1 --device reference")).contains("once more"));

        if name == "org/tiny" {
            make_old();
            for shard in &user.kept(".safetensors") {
                std::fs::remove_file(shard).unwrap();
            }
            user.runs(name);
        }
    }
}

#[test]
fn a_preset_that_most_matrices_cannot_have_says_how_many() {
    let user = User::with(&narrow(1));
    for line in ["convert tiny:q4_k_m", "parity tiny:q4_k_m --tokens 1 --device reference"] {
        assert!(user.logs(line).contains("8 of 9 matrices fall back"), "{line}");
    }
    assert!(!user.logs("convert tiny:q4_0 --tensor-type output=q8_0").contains("fall back"));
}
