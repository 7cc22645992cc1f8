//! `hf2q launch`, with a shell script in each client's place. Conformance runs the real ones.
#![cfg(unix)]

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::scripted;

#[test]
fn a_client_gets_the_server_and_its_arguments_and_gives_its_status_back() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("a \"model\".gguf");
    scripted::write(&model, scripted::TEMPLATE, &["Hi"], &[]).unwrap();
    let launch = |client: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
        command
            .env_clear()
            .env("PATH", folder.path())
            .env("HOME", folder.path())
            .env("HF2Q_AUTH_TOKEN", "s3cret");
        command
            .args(["launch", client])
            .arg(&model)
            .args(["--device", "cpu", "--ctx", "4000", "--", "-p", "$HOME; x"])
            .output()
            .unwrap()
    };
    let cases = [
        (
            "claude",
            "$ANTHROPIC_AUTH_TOKEN $ANTHROPIC_BASE_URL",
            "\"CLAUDE_CODE_MAX_CONTEXT_TOKENS\":\"4000\"",
        ),
        ("codex", "$HF2Q_AUTH_TOKEN", "model_context_window=4000"),
        ("opencode", "$HF2Q_AUTH_TOKEN $OPENCODE_CONFIG_CONTENT", "\"context\":4000"),
    ];
    for (client, variables, context) in cases {
        assert!(String::from_utf8_lossy(&launch(client).stderr).contains("npm install -g"));
        let program = folder.path().join(client);
        std::fs::write(&program, format!("#!/bin/sh\nprintf '%s\\n' \"{variables}\" \"$@\"\nexit 7\n"))
            .unwrap();
        std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
        let output = launch(client);
        let printed = String::from_utf8(output.stdout).unwrap();
        let words = ["http://127.0.0.1:", r#""a \"model\"""#, context, "\n-p\n$HOME; x\n"];
        assert!(
            output.status.code() == Some(7) && words.iter().all(|word| printed.contains(word)),
            "{printed}"
        );
        assert!(
            printed.starts_with("s3cret") && printed.matches("s3cret").count() == 1,
            "the key is in no argument"
        );
    }
    assert_eq!(
        folder.path().read_dir().unwrap().count(),
        1 + cases.len(),
        "nothing is written to the home folder"
    );
}

#[test]
fn without_a_key_of_the_users_the_server_gets_a_random_one_that_only_the_client_has() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model.gguf");
    scripted::write(&model, scripted::TEMPLATE, &["Hi"], &[]).unwrap();
    let program = folder.path().join("claude");
    std::fs::write(&program, "#!/bin/sh\necho \"$ANTHROPIC_BASE_URL $ANTHROPIC_AUTH_TOKEN\"\nread end\n")
        .unwrap();
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();
    let launch = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
        command.env_clear().env("PATH", folder.path()).args([
            "launch",
            "claude",
            "--no-config",
            "--device",
            "cpu",
        ]);
        command
            .arg(&model)
            .args(["--ctx", "256"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut process = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let (url, key) = line.trim().split_once(' ').unwrap();
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let status = |key: &str| {
            agent.get(format!("{url}/v1/models")).header("x-api-key", key).call().unwrap().status()
        };
        assert_eq!([status("none"), status(key)], [401, 200]);
        drop(process.stdin.take());
        process.wait().unwrap();
        key.to_owned()
    };
    assert_ne!(launch(), launch());
}
