//! Conversations on a dense, a recurrent and a sliding-window model, and what each turn computes.

use std::path::Path;

use serde_json::{Value, json};

use crate::families::write_family;
use crate::harness::{CHAT, TestServer, merged, serve};
use crate::scripted::TEMPLATE;

pub const KINDS: [&str; 3] = ["llama", "qwen35", "gemma4"];

pub fn start(family: &str, flags: &str, persistent: Option<&Path>) -> TestServer {
    let folder = tempfile::tempdir().unwrap();
    let model = write_family(folder.path(), family);
    let template = folder.path().join("template.jinja");
    std::fs::write(&template, TEMPLATE).unwrap();
    let mut command = serve();
    command.arg(model).arg("--chat-template").arg(template).args(flags.split_whitespace());
    command.args(persistent.into_iter().flat_map(|folder| ["--kv-persist".as_ref(), folder]));
    TestServer::serving(&mut command, family, folder)
}

pub fn say(role: &str, seed: usize, length: usize) -> Value {
    let letters = (0..length).map(|at| char::from(b'a' + ((at * at + seed * (at + 1)) % 23) as u8));
    json!({"role": role, "content": format!("{seed} {}", letters.collect::<String>()), "reasoning_content": "I ponder. ".repeat(9)})
}

pub struct ChatClient<'a> {
    server: &'a TestServer,
    /// The prompts that it has sent.
    sent: Vec<Vec<u64>>,
}

pub struct ChatTurn {
    message: Value,
    pub cached: usize,
    /// The tokens that were computed though an earlier prompt began with them.
    pub repeated: usize,
}

impl<'a> ChatClient<'a> {
    pub fn new(server: &'a TestServer) -> Self {
        Self { server, sent: Vec::new() }
    }

    pub fn ask(&mut self, messages: &[Value], max_tokens: usize) -> ChatTurn {
        let body =
            json!({"messages": messages, "max_tokens": max_tokens, "ignore_eos": true, "temperature": 0});
        let tokens: Vec<u64> =
            serde_json::from_value(self.server.post("POST /tokenize", &body).json(200)["tokens"].take())
                .unwrap();
        let common = self
            .sent
            .iter()
            .map(|sent| sent.iter().zip(&tokens).take_while(|(a, b)| a == b).count())
            .max()
            .unwrap_or(0);
        self.sent.push(tokens);
        let mut reply = self.server.post(CHAT, &body).json(200);
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize;
        ChatTurn {
            message: reply["choices"][0]["message"].take(),
            cached,
            repeated: common.saturating_sub(cached),
        }
    }
}

#[test]
fn twenty_turns_with_edits_forks_and_another_conversation_repeat_at_most_64_tokens_each() {
    for family in KINDS {
        let server = start(family, "--max-slots 1", None);
        let mut client = ChatClient::new(&server);
        let mut chats = [0, 1].map(|_| vec![say("system", 0, 300)]);
        for turn in 0..20 {
            for (nth, chat) in chats.iter_mut().enumerate() {
                chat.push(say("user", 2 * turn + nth, 70));
                let mut repeated = client.ask(chat, 4).repeated;
                if turn % 5 == 2 {
                    *chat.last_mut().unwrap() = say("user", 100 + turn, 90);
                    repeated = repeated.max(client.ask(chat, 4).repeated);
                }
                // The template drops its reasoning on the next turn.
                chat.push(say("assistant", turn, 40));
                assert!(repeated <= 64, "{family}, turn {turn}: {repeated}");
            }
        }
    }
}

#[test]
fn an_interrupted_tool_loop_goes_on_from_where_its_reasoning_began() {
    let server = start("qwen35", "", None);
    let mut client = ChatClient::new(&server);
    let mut chat = vec![say("user", 1, 900), say("assistant", 2, 50), say("user", 3, 100)];
    for round in 0..30 {
        client.ask(&chat, 2);
        let calls = json!({"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]});
        chat.extend([merged(say("assistant", round, 5), calls), say("tool", round, 20)]);
    }
    chat.push(say("user", 4, 10));
    let turn = client.ask(&chat, 2);
    assert!(turn.cached > 1050 && turn.repeated <= 16, "{} and {}", turn.cached, turn.repeated);
}

#[test]
fn a_repeat_after_a_long_answer_and_after_side_requests_comes_from_the_cache() {
    for family in KINDS {
        let server = start(family, "--max-slots 1", None);
        let mut client = ChatClient::new(&server);
        let chat = [say("user", 1, 700)];
        let first = client.ask(&chat, 150);
        for side in [2, 3] {
            _ = client.ask(&[say("user", side, 20)], 5);
        }
        let again = client.ask(&chat, 150);
        assert!(again.message == first.message && again.cached > 700, "{family}");
    }
}

#[test]
fn what_came_before_does_not_change_an_answer() {
    for family in KINDS {
        let last = |prompts: &[usize]| {
            let server = start(family, "", None);
            let answers = prompts
                .iter()
                .map(|&own| ChatClient::new(&server).ask(&[say("system", 0, 500), say("user", own, 30)], 30));
            answers.collect::<Vec<_>>().pop().unwrap()
        };
        let fresh = last(&[3]);
        let used = last(&[1, 2, 3]);
        assert!(fresh.message == used.message && used.cached > 500, "{family}");
    }
}

#[cfg(unix)]
#[test]
fn the_cache_outlives_a_restart_and_a_kill_but_not_a_change_of_settings() {
    let folder = tempfile::tempdir().unwrap();
    let mut chat = vec![say("user", 1, 15_000)];
    let run = |chat: &[Value], flags: &str, signal: &str| {
        let mut server = start("qwen35", flags, Some(folder.path()));
        let turn = ChatClient::new(&server).ask(chat, 8);
        server.signal(signal);
        server.process.wait().unwrap();
        turn
    };
    run(&chat, "", "TERM");
    chat.extend([say("assistant", 2, 10), say("user", 3, 900)]);
    let [killed, after] = ["KILL", "TERM"].map(|signal| run(&chat, "--ctx 20000", signal));
    assert!(
        killed.cached > 15_000 && after.cached >= killed.cached && after.message == killed.message,
        "the saved cache serves the next turn"
    );
    let short = [say("user", 4, 200)];
    assert_eq!(
        ["", "--kv-type q8", ""].map(|flags| run(&short, flags, "TERM").cached > 200),
        [false, false, true]
    );
}
