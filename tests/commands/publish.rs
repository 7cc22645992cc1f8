//! `hf2q publish`, against a stand-in for the Hub.

use crate::mock_uploads::{MockUploads, PART_BYTES, TOKEN, sha256};
use crate::{User, files};

const PUBLISH: &str = "publish set --to me/set";
const LARGE: usize = 11 * PART_BYTES + 7;
const SMALL: usize = 300;
const SENT: [&str; 6] = ["README.md", "SHA256SUMS", "a.gguf", "b.gguf", "empty.gguf", "more/notes.txt"];

/// No two parts are alike.
fn noise(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + at / PART_BYTES) as u8).collect()
}

fn user_and_hub() -> (User, MockUploads) {
    let hub = MockUploads::start();
    let mut user = User::new();
    user.variables = vec![("HF_ENDPOINT", hub.url.clone()), ("HF_TOKEN", TOKEN.into())];
    let sums = format!("{}  b.gguf\n", sha256(&noise(LARGE)));
    let contents = [b"# A card".to_vec(), sums.into(), noise(SMALL), noise(LARGE), vec![], b"notes".to_vec()];
    let others = [".env", "b.gguf.work/layer"].map(|name| (name, b"private".to_vec()));
    for (name, bytes) in SENT.into_iter().zip(contents).chain(others) {
        let path = user.path("set").join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    (user, hub)
}

fn assert_has_the_folder(user: &User, hub: &MockUploads) {
    let wanted = SENT.map(|name| (name.to_owned(), user.read(&format!("set/{name}"))));
    assert!(hub.state().files == wanted.into());
    assert_eq!(hub.state().leaked_tokens, 0);
    assert!(files(user.home.path()).is_empty(), "no journal is left");
}

#[test]
fn a_folder_becomes_a_private_repository_and_only_changes_are_sent_again() {
    let (user, hub) = user_and_hub();
    assert_eq!(user.json(&format!("{PUBLISH} --dry-run"))["files"].as_array().unwrap().len(), SENT.len());
    assert_eq!(hub.state().is_private, None);
    hub.state().faults.extend([(2, vec![503]), (5, vec![0])]);
    assert_eq!(user.exits(0, PUBLISH).trim(), format!("{}/me/set", hub.url));
    assert_has_the_folder(&user, &hub);
    assert_eq!(hub.state().is_private, Some(true));

    std::fs::remove_file(user.path("set/empty.gguf")).unwrap();
    assert!(user.json(PUBLISH)["commit"].is_null());
    std::fs::write(user.path("set/README.md"), "# Another").unwrap();
    assert_eq!(user.json(PUBLISH)["changed"], serde_json::json!(["README.md"]));
    let state = hub.state();
    assert_eq!((state.commits, state.received), (2, LARGE + SMALL));
}

#[test]
fn a_stopped_upload_goes_on_from_its_parts_unless_they_have_expired() {
    for has_expired in [false, true] {
        let (user, hub) = user_and_hub();
        hub.state().faults.insert(9, vec![400]);
        user.is_refused(1, PUBLISH, "repeat the command");
        assert_eq!(hub.state().commits, 0);
        let first = hub.state().received;
        assert!(first >= SMALL + 8 * PART_BYTES);

        hub.state().epoch = usize::from(has_expired);
        user.exits(0, PUBLISH);
        assert_has_the_folder(&user, &hub);
        assert_eq!(hub.state().received, LARGE + if has_expired { first } else { SMALL });
    }
}

#[test]
fn a_stored_journal_is_followed() {
    let (mut user, hub) = user_and_hub();
    let bytes = noise(PART_BYTES + 1);
    std::fs::write(user.path("set/a.gguf"), &bytes).unwrap();
    let oid = sha256(&bytes);
    hub.state().parts.insert((oid.clone(), 1), bytes[..PART_BYTES].to_vec());
    let journal =
        include_str!("../stored/upload-1.json").replace("STORE", &format!("{}/{oid}", hub.state().store));
    let folder = user.home.path().join(".local/state/hf2q/uploads-v1");
    std::fs::create_dir_all(&folder).unwrap();
    let name = sha256(format!("{}/me/set {oid}", hub.url).as_bytes());
    std::fs::write(folder.join(name).with_extension("json"), journal).unwrap();
    user.variables.push(("XDG_STATE_HOME", user.home.path().join(".local/state").display().to_string()));
    user.exits(0, PUBLISH);
    assert_has_the_folder(&user, &hub);
    assert_eq!(hub.state().received, LARGE + 1);
}

#[test]
fn nothing_goes_to_a_public_repository_unless_that_is_asked_for() {
    for was_there in [true, false] {
        let (user, hub) = user_and_hub();
        hub.state().is_private = was_there.then_some(false);
        hub.state().ignores_visibility = true;
        user.is_refused(1, PUBLISH, "--public");
        assert!(hub.state().files.is_empty() && hub.state().received == 0);
    }
    let (user, hub) = user_and_hub();
    assert_eq!(user.json(&format!("{PUBLISH} --public"))["private"], false);
    assert_has_the_folder(&user, &hub);
}

#[test]
fn no_log_holds_the_token() {
    let (mut user, _hub) = user_and_hub();
    user.variables.push(("RUST_LOG", "trace".into()));
    let log = user.logs(PUBLISH);
    // A dump of a request would break it into rows.
    assert!(log.contains("TRACE") && !log.contains(&TOKEN[3..10]));

    user.variables.push(("HF_TOKEN", TOKEN.to_owned() + "z"));
    let log = String::from_utf8(user.command(PUBLISH).output().unwrap().stderr).unwrap();
    assert!(log.contains("Invalid credentials") && log.contains("HF_TOKEN") && !log.contains(&TOKEN[3..10]));
}

#[test]
fn what_cannot_be_published_is_refused_with_its_remedy() {
    let (mut user, hub) = user_and_hub();
    user.is_refused(2, "publish set --to set", "OWNER/NAME");
    user.is_refused(1, "publish . --to me/set", "no folder with a GGUF");
    user.is_refused(1, "publish set/a.gguf --to me/set", "no folder with a GGUF");
    user.is_refused(1, "publish absent --to me/set", "absent");
    for (name, value) in [("HF_HUB_OFFLINE", "1"), ("HF_TOKEN", "")] {
        user.variables.push((name, value.into()));
        user.is_refused(1, PUBLISH, name);
        user.variables.pop();
    }
    std::fs::write(user.path("set/b.gguf"), "patched").unwrap();
    user.is_refused(1, PUBLISH, "has changed since SHA256SUMS");
    std::fs::remove_file(user.path("set/b.gguf")).unwrap();
    user.is_refused(1, PUBLISH, "b.gguf is gone");
    std::fs::write(user.path("set/SHA256SUMS"), "nonsense").unwrap();
    user.is_refused(1, PUBLISH, "Correct it or remove it");
    assert_eq!(hub.state().is_private, None);

    std::fs::remove_file(user.path("set/SHA256SUMS")).unwrap();
    hub.state().wants_xet = true;
    user.is_refused(1, PUBLISH, "only by Xet");
    assert_eq!(hub.state().commits, 0);
}
