//! What an engine puts into requests that leave it out.

use hf2q_text::{Message, Role};

use crate::request::sampling::Sampling;
use crate::request::{Prompt, Request};

/// A request's own values win over these, and these over the model's.
#[derive(Clone, Debug, Default)]
pub struct Defaults {
    /// For a conversation that does not begin with a system message.
    pub system: Option<String>,
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
}

impl Defaults {
    pub(crate) fn fill(&self, request: &mut Request) {
        self.fill_prompt(&mut request.prompt);
        request.sampling = request.sampling.or(self.sampling);
        request.max_tokens = request.max_tokens.or(self.max_tokens);
        if request.stop.is_empty() {
            request.stop.clone_from(&self.stop);
        }
    }

    pub(crate) fn fill_prompt(&self, prompt: &mut Prompt) {
        if let (Prompt::Chat(conversation), Some(system)) = (prompt, &self.system)
            && conversation.messages.first().is_none_or(|first| first.role != Role::System)
        {
            conversation.messages.insert(0, Message::new(Role::System, system));
        }
    }
}
