//! What a model's makers put around a text: a prompt, and its own tokens or its chat template.

use std::iter::zip;

use hf2q_models::{ChatEnding, Embedding};
use hf2q_text::{Chat, ChatTemplate, Error, Message, Role, Tokenizer};

/// A text's tokens. Only the body may be cut.
pub(super) struct Framed {
    pub opening: Vec<u32>,
    pub body: Vec<u32>,
    pub closing: Vec<u32>,
}

pub(super) struct Framing {
    prompt: String,
    /// How many of a text's first rows are left out of its vector.
    pub unpooled: usize,
    conversation: Option<ChatFraming>,
    /// For a model that reads a query and a document as one text: what comes before, between and after them.
    pub pair: Option<[String; 3]>,
}

struct ChatFraming {
    template: ChatTemplate,
    opens_reply: bool,
    /// The tokens that follow every text.
    closing: Vec<u32>,
}

impl Framed {
    /// These tokens between the model's opening and closing ones.
    pub fn plain(tokenizer: &Tokenizer, body: Vec<u32>) -> Self {
        Self {
            opening: Vec::from_iter(tokenizer.bos_to_add()),
            body,
            closing: Vec::from_iter(tokenizer.eos_to_add()),
        }
    }
}

impl Framing {
    /// `template` is needed if the settings call for a chat.
    pub fn new(
        settings: &Embedding,
        tokenizer: &Tokenizer,
        template: Option<ChatTemplate>,
    ) -> Result<Self, Error> {
        let mut framing = Self {
            prompt: settings.prompt.clone(),
            unpooled: 0,
            conversation: None,
            pair: settings.pair_frame.clone(),
        };
        if settings.skips_prompt {
            let Framed { opening, body, .. } = framing.frame(tokenizer, "")?;
            framing.unpooled = opening.len() + body.len();
        }
        if let Some(template) = template {
            let opens_reply = settings.chat == Some(ChatEnding::AfterGenerationPrompt);
            let mut conversation = ChatFraming { template, opens_reply, closing: Vec::new() };
            let one = conversation.encode(tokenizer, &framing.prompt, "a")?;
            let other = conversation.encode(tokenizer, &framing.prompt, "b")?;
            conversation.closing = one[one.len() - common_ending(&one, &other)..].to_vec();
            framing.conversation = Some(conversation);
        }
        Ok(framing)
    }

    pub fn frame(&self, tokenizer: &Tokenizer, text: &str) -> Result<Framed, Error> {
        let Some(conversation) = &self.conversation else {
            return Ok(Framed::plain(tokenizer, tokenizer.encode_bare(&format!("{}{text}", self.prompt))?));
        };
        let mut body = conversation.encode(tokenizer, &self.prompt, text)?;
        let closing = body.split_off(body.len() - common_ending(&body, &conversation.closing));
        Ok(Framed { opening: Vec::new(), body, closing })
    }
}

impl ChatFraming {
    fn encode(&self, tokenizer: &Tokenizer, prompt: &str, text: &str) -> Result<Vec<u32>, Error> {
        let mut messages = vec![Message::new(Role::User, text)];
        if !prompt.is_empty() {
            messages.insert(0, Message::new(Role::System, prompt));
        }
        let mut chat = Chat::new(&messages);
        chat.set("add_generation_prompt", self.opens_reply);
        // As in sentence-transformers, nothing is added to what the template gives.
        tokenizer.encode_bare(&tokenizer.render_chat(&self.template, &chat)?)
    }
}

fn common_ending(a: &[u32], b: &[u32]) -> usize {
    zip(a.iter().rev(), b.iter().rev()).take_while(|(a, b)| a == b).count()
}
