//! A small template for each kind of call syntax. The tests of parsers and grammars get their syntaxes from these.

use hf2q_formats::gguf::Metadata;
use hf2q_text::reply::Form;
use hf2q_text::{ChatTemplate, Conversation, Dialect, Message, Role, Tokenizer, Tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sample {
    Hermes,
    Llama,
    Gemma,
    QwenXml,
    MiniMax,
    Dsml,
    /// Nothing closes the name, and key and value have a tag each.
    Glm,
    /// Nothing follows a call, and the model writes an id.
    Mistral,
    /// All calls are in one JSON array.
    Array,
    Python,
}

/// It writes a value with bare keys and Gemma's quotes.
const BARE: &str = r#"{% macro bare(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}{% for k, x in v | items %}{{ k }}:{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ bare(x) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"#;

impl Sample {
    pub const ALL: [Self; 10] = [
        Self::Hermes,
        Self::Llama,
        Self::Gemma,
        Self::QwenXml,
        Self::MiniMax,
        Self::Dsml,
        Self::Glm,
        Self::Mistral,
        Self::Array,
        Self::Python,
    ];

    /// What stands before, between and after a turn's calls.
    pub fn list(self) -> [&'static str; 3] {
        match self {
            Self::Hermes | Self::Llama | Self::QwenXml => ["", "\n", ""],
            Self::Gemma | Self::Glm | Self::Mistral => ["", "", ""],
            Self::MiniMax => ["<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"],
            Self::Dsml => ["<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"],
            Self::Array => ["<calls>[", ", ", "]</calls>"],
            Self::Python => ["<|calls|>[", ", ", "]<|done|>"],
        }
    }

    /// One call to `f`, in Jinja.
    fn call(self) -> String {
        let each = |parameter: &str| {
            let parameter = parameter.replace("VALUE", "{{ v if v is string else v | tojson }}");
            format!("{{% for k, v in f.arguments | items %}}{parameter}{{% endfor %}}")
        };
        let call = match self {
            Self::Hermes => "<tool_call>\n{\"name\": \"NAME\", \"arguments\": JSON}\n</tool_call>".to_owned(),
            Self::Llama => "{\"name\": \"NAME\", \"parameters\": JSON}".to_owned(),
            Self::Gemma => "<|tool_call>call:NAME{{ bare(f.arguments) }}<tool_call|>".to_owned(),
            Self::QwenXml => {
                let body = each("<parameter={{ k }}>\nVALUE\n</parameter>\n");
                format!("<tool_call>\n<function=NAME>\n{body}</function>\n</tool_call>")
            }
            Self::MiniMax => {
                let body = each("<parameter name=\"{{ k }}\">VALUE</parameter>\n");
                format!("<invoke name=\"NAME\">\n{body}</invoke>")
            }
            Self::Dsml => {
                let body = each(
                    "<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">VALUE</｜DSML｜parameter>\n",
                );
                format!("<｜DSML｜invoke name=\"NAME\">\n{body}</｜DSML｜invoke>")
            }
            Self::Glm => {
                format!(
                    "<tool_call>NAME{}</tool_call>",
                    each("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
                )
            }
            Self::Mistral => "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON".to_owned(),
            Self::Array => "{\"index\": {{ loop.index0 }}, \"tool\": \"NAME\", \"input\": JSON}".to_owned(),
            Self::Python => format!("NAME({})", each("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}")),
        };
        call.replace("NAME", "{{ f.name }}").replace("JSON", "{{ f.arguments | tojson }}")
    }

    pub fn template(self) -> String {
        let [first, between, last] = self.list().map(|text| format!("{text:?}"));
        let [open, close] =
            if self == Self::Gemma { ["<|channel>thought", "<channel|>"] } else { ["<think>", "</think>"] };
        let call = self.call();
        format!(
            "{BARE}{{{{ tools | tojson }}}}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n\
             {{% if m.reasoning_content %}}{open}\n{{{{ m.reasoning_content }}}}\n{close}{{% endif %}}{{{{ m.content }}}}\
             {{% for c in m.tool_calls %}}{{% set f = c.function %}}{{{{ {first} if loop.first else {between} }}}}\
             {call}{{{{ {last} if loop.last }}}}{{% endfor %}}<|im_end|>\n{{% endfor %}}\
             {{% if add_generation_prompt %}}<|im_start|>assistant\n{{% endif %}}"
        )
    }

    /// With the syntax and the markers of reasoning that are found in its template.
    pub fn form(self) -> Form {
        static FORMS: [std::sync::OnceLock<Form>; Sample::ALL.len()] =
            [const { std::sync::OnceLock::new() }; _];
        let derive = || {
            let tokenizer = byte_tokenizer(&["<|im_start|>"], &["<|im_end|>"]);
            let dialect = Dialect::new(ChatTemplate::new(&self.template()).unwrap(), &tokenizer);
            let conversation = Conversation {
                tools: vec![Tool::new("f", None, None, false)],
                ..Conversation::new(vec![Message::new(Role::User, "q")])
            };
            let form = dialect.prompt(&tokenizer, conversation, false).unwrap().form;
            assert!(!form.is_foreign, "{self:?} gets the general prompt");
            Form { syntax: form.syntax, thought: form.thought, ..Form::default() }
        };
        FORMS[self as usize].get_or_init(derive).clone()
    }
}

/// A token for each byte, and these control tokens. The first of `ends` is the EOS token.
pub fn byte_tokenizer(controls: &[&str], ends: &[&str]) -> Tokenizer {
    let mut stand_ins = '\u{100}'..;
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let letter = |byte| Some(byte).filter(prints).map(char::from).or_else(|| stand_ins.next());
    let mut tokens: Vec<_> = (0..=u8::MAX).filter_map(letter).map(String::from).collect();
    let mut kinds = vec![1i32; tokens.len()];
    for control in ends.iter().chain(controls) {
        if !tokens.iter().any(|token| token == control) {
            tokens.push(control.to_string());
            kinds.push(3);
        }
    }
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.merges", Vec::<String>::new());
    metadata.set("tokenizer.ggml.bos_token_id", 256u32);
    metadata.set("tokenizer.ggml.eos_token_id", 256u32);
    metadata.set("tokenizer.ggml.eos_token_ids", (256..).take(ends.len()).collect::<Vec<i32>>());
    Tokenizer::from_metadata(&metadata).unwrap()
}
