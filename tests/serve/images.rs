//! Images over HTTP: each protocol's forms, the limits, and fetching.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use image::ImageFormat;
use serde_json::{Value, json};

use crate::harness::{CHAT, HttpReply, MESSAGES, RESPONSES, TestServer, merged, serve};
use crate::image_cache::write;
use crate::multimodal::{IMAGE_TOKENS, drawn, multimodal, picture};

fn base64(file: &[u8]) -> String {
    base64::Engine::encode(&base64::prelude::BASE64_STANDARD, file)
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", base64(file))
}

/// A part of a message in Chat Completions.
fn image_part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
}

fn seeing(flags: &str) -> TestServer {
    let folder = tempfile::tempdir().unwrap();
    let model = write(folder.path(), &multimodal("qwen35"));
    TestServer::serving(
        serve().arg(model).args(flags.split_whitespace()).env("NO_PROXY", "*"),
        "multimodal",
        folder,
    )
}

fn chat(server: &TestServer, parts: Value) -> HttpReply {
    server.post(CHAT, &json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 1}))
}

#[track_caller]
fn assert_refused(reply: HttpReply, code: &str, words: &str) {
    let error = &reply.json(400)["error"];
    assert!(error["code"] == code && error["message"].as_str().unwrap().contains(words), "{error}");
}

#[test]
fn every_protocol_takes_images_from_the_user_and_from_tools() {
    let server = seeing("");
    let file = picture(1);
    let openai = image_part(&data_url(&file));
    let responses = json!({"type": "input_image", "image_url": data_url(&file)});
    let anthropic = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": base64(&file)}});
    let text = json!({"type": "text", "text": "Hi"});
    let user = |parts: &Value| json!({"role": "user", "content": parts});
    let bodies = |chat: Value, responses: Value, messages: Value| {
        let call = json!({"id": "c", "function": {"name": "look", "arguments": "{}"}});
        let chat = json!([user(&chat), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": chat}]);
        let input = json!([
            user(&responses), {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": responses},
        ]);
        let turns = json!([
            user(&messages), {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            user(&json!([{"type": "tool_result", "tool_use_id": "c", "content": messages}])),
        ]);
        [
            (CHAT, json!({"messages": chat}), "/usage/prompt_tokens"),
            ("POST /tokenize", json!({"messages": chat}), "/count"),
            (RESPONSES, json!({"input": input, "max_output_tokens": 1}), "/usage/input_tokens"),
            ("POST /v1/messages/count_tokens", json!({"messages": turns}), "/input_tokens"),
            (MESSAGES, json!({"messages": turns}), "/usage/input_tokens"),
        ]
    };
    let count = |(route, body, pointer): (&str, Value, &str)| {
        let reply = server.post(route, &merged(body, json!({"max_tokens": 1}))).json(200);
        reply.pointer(pointer).unwrap().as_u64().unwrap()
            + reply["usage"]["cache_read_input_tokens"].as_u64().unwrap_or(0)
    };
    let plain = bodies(json!([text]), json!([text]), json!([text])).map(count);
    let shown = bodies(json!([openai, text]), json!([responses, text]), json!([anthropic, text])).map(count);
    assert_eq!(shown, plain.map(|tokens| tokens + 2 * (IMAGE_TOKENS as u64 + 2)));
    assert_eq!(server.metric("images_encoded_total", ""), 1.0);

    assert_eq!(
        server.call("GET /v1/models/multimodal", &[], "").json(200)["input_modalities"],
        json!(["text", "image"])
    );

    for format in [ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif] {
        let wrapped = data_url(&drawn([9, 7], 1, format)).replace('A', "\r\nA").replace('=', "");
        chat(&server, json!([image_part(&wrapped)])).json(200);
    }
    let spelled = chat(&server, json!([openai, {"type": "text", "text": "<|image_pad|>"}])).json(200);
    let alone = chat(&server, json!([openai])).json(200);
    let [spelled, alone] = [spelled, alone].map(|reply| reply["usage"]["prompt_tokens"].as_u64().unwrap());
    assert_eq!(spelled - alone, "<|image_pad|>".len() as u64, "a user's text stays text");
}

#[test]
fn what_cannot_be_shown_is_refused_with_its_cause() {
    let server = seeing("--ctx 512");
    let file = picture(1);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("private.png");
    std::fs::write(&path, &file).unwrap();
    let mut boasting = drawn([1, 1], 1, ImageFormat::Gif);
    boasting[6..10].fill(0xff);
    let cut = data_url(&file[..file.len() / 2]);
    let cases = [
        (path.display().to_string(), "reads no files"),
        (format!("file://{}", path.display()), "reads no files"),
        ("data:image/png,plain".to_owned(), "not in base64"),
        ("data:image/png;base64,*".to_owned(), "not base64"),
        (data_url(b"<svg/>"), "not a PNG, JPEG, WebP or GIF"),
        (data_url(&boasting), "65535 by 65535"),
        (cut.clone(), "cannot be read"),
    ];
    for (url, words) in cases {
        assert_refused(chat(&server, json!([image_part(&url)])), "invalid_image", words);
    }
    assert_refused(
        chat(&server, vec![image_part("data:;base64,"); 257].into()),
        "invalid_image",
        "at most 256",
    );
    // These are damaged, so the length was found without decoding them.
    assert_refused(chat(&server, vec![image_part(&cut); 7].into()), "context_length_exceeded", "512 maximum");

    let part = json!([image_part(&data_url(&file))]);
    assert_refused(chat(&TestServer::start(""), part.clone()), "unsupported_parameter", "reads only text");
    assert_refused(chat(&seeing("--text-only"), part), "unsupported_parameter", "without its projector");
}

#[test]
fn images_may_take_a_body_past_the_limit_for_text() {
    let server = seeing("");
    let mut padded = picture(1);
    padded.resize(13 << 20, 0);
    chat(&server, json!([image_part(&data_url(&padded))])).json(200);
    assert_eq!(chat(&server, json!([{"type": "text", "text": "image".repeat(7 << 19)}])).status, 413);
}

/// A host on loopback, which counts its requests. `/to/URL` redirects, and `/image` has a picture.
fn host() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let requests = Arc::new(AtomicUsize::new(0));
    let address = listener.local_addr().unwrap().to_string();
    let counted = requests.clone();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            counted.fetch_add(1, Ordering::SeqCst);
            let head: Vec<_> = BufReader::new(&socket)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let (status, body) = match head[0].split(' ').nth(1).unwrap() {
                "/image" => ("200 OK".to_owned(), picture(1)),
                "/huge" => ("200 OK".to_owned(), vec![0; 40 << 20]),
                "/loop" => ("302 Found\r\nLocation: loop".to_owned(), Vec::new()),
                path => match path.strip_prefix("/to/") {
                    Some(target) => (format!("302 Found\r\nLocation: {target}"), Vec::new()),
                    None => ("404 Not Found".to_owned(), Vec::new()),
                },
            };
            let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
            drop(socket.write_all(&[head.as_bytes(), &body].concat()));
        }
    });
    (address, requests)
}

#[test]
fn only_listed_hosts_are_fetched_from() {
    let [(listed, listed_requests), (other, other_requests)] = [host(), host()];
    let fetch = |server: &TestServer, url: String| chat(server, json!([image_part(&url)]));
    assert_refused(fetch(&seeing(""), format!("http://{listed}/image")), "invalid_image", "--image-hosts");
    assert_eq!(listed_requests.load(Ordering::SeqCst), 0);

    let server = seeing(&format!("--image-hosts {listed}"));
    for path in ["image", "to//image"] {
        let reply = fetch(&server, format!("http://{listed}/{path}")).json(200);
        assert!(reply["usage"]["prompt_tokens"].as_u64().unwrap() > IMAGE_TOKENS as u64);
    }
    let cases = [
        (format!("{other}/image"), "--image-hosts"),
        (format!("{listed}/to/http://{other}/image"), "--image-hosts"),
        (format!("{listed}@{other}/image"), "user's name"),
        (format!("{listed}/loop"), "too many redirects"),
        (format!("{listed}/huge"), "more than 32 MiB"),
        (format!("{listed}/absent"), "404"),
    ];
    for (url, words) in cases {
        assert_refused(fetch(&server, format!("http://{url}")), "invalid_image", words);
    }
    assert_eq!(other_requests.load(Ordering::SeqCst), 0);
}
