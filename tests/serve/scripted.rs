//! A real GGUF model that says what a test wants: each token's embedding picks the one after it.
//! The engine, the cache and the server run it as they run any other.

use std::path::Path;

use hf2q_formats::gguf::{Metadata, TensorSpec, Writer};
use hf2q_quant::BlockType;

/// One more than the pieces that a script may have.
const WIDTH: usize = 32;
const CONTROLS: [&str; 4] = ["<|im_start|>", "<|im_end|>", "<|channel>", "<channel|>"];
const ADDED: [&str; 4] = ["<think>", "</think>", "<tool_call>", AFTER_RESULT];
/// The last token of a prompt in which a tool has answered.
const AFTER_RESULT: &str = "<|heard|>";

/// It has the habits of Qwen3.5's: calls in XML, no late system message, reasoning left open, and dropped
/// from all but the last round.
pub const TEMPLATE: &str = r#"
{%- set last = namespace(user=0, tool=-1) -%}
{%- for m in messages -%}
  {%- set last.user = loop.index0 if m.role == 'user' else last.user -%}
  {%- set last.tool = loop.index0 if m.role == 'tool' else last.tool -%}
{%- endfor -%}
{%- if tools -%}{{ '<|im_start|>tools\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{%- endif -%}
{%- for m in messages -%}
  {%- if m.role == 'system' and not loop.first -%}{{ raise_exception('too late') }}{%- endif -%}
  {{- '<|im_start|>' ~ m.role ~ '\n' -}}
  {%- if m.reasoning_content and loop.index0 > last.user -%}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{%- endif -%}
  {{- m.content -}}
  {%- for call in m.tool_calls -%}
    {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' -}}
    {%- for key, value in call.function.arguments | items -%}{{ '<parameter=' ~ key ~ '>\n' ~ value ~ '\n</parameter>\n' }}{%- endfor -%}
    {{- '</function>\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n' -}}
  {%- if last.tool > last.user -%}<|heard|>{%- elif enable_thinking is not false -%}{{ '<think>\n' }}{%- endif -%}
{%- endif -%}"#;

pub fn call(name: &str, arguments: &[(&str, &str)]) -> String {
    let parameters =
        arguments.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", parameters.collect::<String>())
}

/// A byte-level vocabulary spells the bytes that do not print with the characters from U+0100.
fn alphabet() -> Vec<char> {
    let mut stand_ins = '\u{100}'..;
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    (0..=u8::MAX)
        .filter_map(|byte| Some(byte).filter(prints).map(char::from).or_else(|| stand_ins.next()))
        .collect()
}

/// The model says `first`, a token for each piece, and ends its turn. After a tool's result it says `second`.
/// No two pieces may be the same, and none a single byte.
pub fn write(path: &Path, template: &str, first: &[&str], second: &[&str]) -> std::io::Result<()> {
    let alphabet = alphabet();
    let mut tokens: Vec<String> = alphabet
        .iter()
        .map(char::to_string)
        .chain(CONTROLS.into_iter().chain(ADDED).map(String::from))
        .collect();
    let mut kinds = [vec![1; 256], vec![3; CONTROLS.len()], vec![4; ADDED.len()]].concat();
    let mut id_of = |piece: &str| {
        tokens[256..256 + CONTROLS.len() + ADDED.len()]
            .iter()
            .position(|marker| marker == piece)
            .map(|at| 256 + at)
            .unwrap_or_else(|| {
                tokens.push(piece.bytes().map(|byte| alphabet[usize::from(byte)]).collect());
                kinds.push(1);
                tokens.len() - 1
            })
    };
    // Each link is a token, or `None` for all the others, and its successor.
    let mut links = Vec::new();
    for (mut last, pieces) in [(None, first), (Some(id_of(AFTER_RESULT)), second)] {
        for id in pieces.iter().chain(&[CONTROLS[1]]).map(|piece| id_of(piece)) {
            links.push((last.replace(id), id));
        }
    }
    let mut embedding = vec![0f32; tokens.len() * WIDTH];
    let mut head = vec![0f32; tokens.len() * WIDTH];
    for (id, row) in embedding.chunks_mut(WIDTH).enumerate() {
        row[links.iter().position(|(token, _)| *token == Some(id)).unwrap_or(0)] = 1.0;
    }
    for (channel, (_, next)) in links.iter().enumerate() {
        head[next * WIDTH + channel] = 10.0;
    }

    let mut tensors = vec![("token_embd".to_owned(), embedding), ("output".to_owned(), head)];
    tensors.extend(
        ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"].map(|name| (name.to_owned(), vec![1.0; WIDTH])),
    );
    let silent = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    tensors.extend(silent.map(|name| (format!("blk.0.{name}"), vec![0.0; WIDTH * WIDTH])));
    let spec = |(name, values): &(String, Vec<f32>)| TensorSpec {
        name: format!("{name}.weight"),
        shape: if values.len() == WIDTH { vec![WIDTH] } else { vec![values.len() / WIDTH, WIDTH] },
        ty: BlockType::F32.into(),
    };
    let specs: Vec<_> = tensors.iter().map(spec).collect();
    let mut writer = Writer::new(std::fs::File::create(path)?, &metadata(tokens, kinds, template), &specs)?;
    for (_, values) in tensors {
        writer.write(&values.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>())?;
    }
    writer.finish().map(drop)
}

fn metadata(tokens: Vec<String>, kinds: Vec<i32>, template: &str) -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama");
    let sizes = [
        ("block_count", 1),
        ("context_length", 1 << 18),
        ("attention.head_count", 1),
        ("attention.head_count_kv", 1),
    ];
    for (key, value) in
        sizes.into_iter().chain([("embedding_length", WIDTH as u32), ("feed_forward_length", WIDTH as u32)])
    {
        metadata.set(format!("llama.{key}"), value);
    }
    metadata.set("llama.attention.layer_norm_rms_epsilon", 1e-6f32);
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    metadata.set("tokenizer.chat_template", template);
    metadata
}
