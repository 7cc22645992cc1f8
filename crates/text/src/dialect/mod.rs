//! How one model converses: its template, what that template can take, and the form of its replies.

mod derive;
mod general;
mod habits;
mod normalise;
mod results;
mod spelling;

use std::iter::zip;
use std::sync::{Arc, Once};

use serde_json::{Value as Json, json};

use self::derive::Writing;
use self::habits::Habits;
use crate::reply::{Form, Opening, Syntax};
use crate::{
    Chat, ChatTemplate, Conversation, Effort, Error, Message, Result, Role, Tokenizer, Tool, ToolCall,
    ToolChoice, image_mark, images, marked_images,
};

/// Stands for a message that has not been written yet.
const UNWRITTEN: &str = "\u{e000}";

pub struct Dialect {
    template: ChatTemplate,
    habits: Habits,
    writing: Writing,
    /// Logs that tools go in the general prompt, when a conversation first has some.
    fallback_warning: Once,
    /// `None` unless the model sees.
    image_spelling: Option<images::ImageSpelling>,
    /// The roles in whose messages the template places images itself.
    shows_images: Vec<Role>,
    /// Takes over when a conversation has tools.
    tool_use: Option<Box<Self>>,
}

pub struct Prompted {
    pub tokens: Vec<u32>,
    /// Where later prompts of this conversation, or of one with the same system prompt, may part from this one.
    pub snapshot_points: Vec<usize>,
    pub form: Form,
}

impl Dialect {
    pub fn new(mut template: ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let tool_use = template.tool_use.take().map(|template| Box::new(Self::new(*template, tokenizer)));
        let habits = Habits::of(&template, tokenizer);
        let writing = Writing::of(&template, tokenizer, &habits);
        Self {
            template,
            habits,
            writing,
            fallback_warning: Once::new(),
            image_spelling: None,
            shows_images: Vec::new(),
            tool_use,
        }
    }

    /// The same dialect, for a model that sees. Its prompts have this spelling once for each [`image_mark`].
    pub fn seeing(mut self, tokenizer: &Tokenizer, spelling: &images::ImageSpelling) -> Self {
        self.tool_use = self.tool_use.map(|dialect| Box::new(dialect.seeing(tokenizer, spelling)));
        self.image_spelling = Some(spelling.clone());
        let shows = |dialect: &Self, messages: &[Message]| {
            let chat = dialect.variables(messages, &Conversation::default(), true);
            tokenizer
                .render_chat(&dialect.template, &chat)
                .is_ok_and(|text| text.matches(&spelling.in_template).count() == 1)
        };
        let call = ToolCall { id: "call00000".to_owned(), name: "called".to_owned(), arguments: json!({}) };
        let result = Message::result(call.id.clone(), image_mark(0));
        let calling = Message { calls: vec![call], ..Message::new(Role::Assistant, "") };
        let trials = [
            (Role::User, vec![Message::new(Role::User, image_mark(0))]),
            (Role::Tool, vec![Message::new(Role::User, "word"), calling, result]),
        ];
        for (role, messages) in trials {
            self.shows_images.push(role);
            if !shows(&self, &messages) {
                self.shows_images.pop();
            }
        }
        self
    }

    /// The control tokens that parsers and grammars must see spelled out, such as the one that opens a call.
    pub fn spoken_controls(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let Writing { thought, frame, .. } = &self.writing;
        let syntax = self.syntax();
        let mut markers: Vec<_> = syntax.texts().collect();
        markers.extend(thought.iter().flat_map(|thought| [&*thought.open, &*thought.close]));
        markers.extend(frame.opens.iter().chain(&frame.closes).map(String::as_str));
        let spoken =
            tokenizer.controls().filter(|(text, _)| markers.iter().any(|marker| marker.contains(text)));
        let mut ids: Vec<_> =
            spoken.map(|(_, id)| id).filter(|id| !tokenizer.end_ids().contains(id)).collect();
        if let Some(dialect) = &self.tool_use {
            ids.extend(dialect.spoken_controls(tokenizer));
        }
        ids
    }

    /// Snapshot points take several more renderings, so they are found only if they are wanted.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        conversation: Conversation,
        wants_snapshot_points: bool,
    ) -> Result<Prompted> {
        let snapshot_limit = if wants_snapshot_points { usize::MAX } else { 0 };
        Ok(self.prompt_with_images(tokenizer, conversation, snapshot_limit)?.0)
    }

    /// Also gives the numbers of the marked images, in the order that the prompt has them. Snapshot points are
    /// found only in a prompt of at most `snapshot_limit` tokens, so one that is too long to run is rendered once.
    pub fn prompt_with_images(
        &self,
        tokenizer: &Tokenizer,
        mut conversation: Conversation,
        snapshot_limit: usize,
    ) -> Result<(Prompted, Vec<usize>)> {
        if let Some(dialect) = &self.tool_use
            && !conversation.tools.is_empty()
        {
            return dialect.prompt_with_images(tokenizer, conversation, snapshot_limit);
        }
        if self.habits.needs_descriptions {
            conversation.tools.iter_mut().for_each(Tool::ensure_description);
        }
        let messages = &mut conversation.messages;
        let prefix = messages.pop_if(|last| conversation.continues && last.role == Role::Assistant);
        let mut form = self.form(&conversation)?;
        let messages = std::mem::take(&mut conversation.messages);
        let messages = self.normalised(messages, &conversation.tools, !conversation.omits_header);
        let images: Vec<_> = messages.iter().flat_map(|message| marked_images(&message.content)).collect();
        let render = |messages: &[Message], has_header| -> Result<String> {
            let text = tokenizer
                .render_shielded(&self.template, &self.variables(messages, &conversation, has_header))?;
            Ok(match &self.image_spelling {
                Some(spelling) if !images.is_empty() => spelling.spell(&text),
                _ => text,
            })
        };
        let mut text = render(&messages, !conversation.omits_header)?;
        form.opening = self.opening(&text);
        if let Some(prefix) =
            prefix.filter(|prefix| !(prefix.content.is_empty() && prefix.reasoning.is_empty()))
        {
            self.write_prefix(tokenizer, prefix, &mut text, &mut form);
        }

        let (tokens, edges) = tokenizer.encode_shielded(&text)?;
        let parting = |other: String| {
            let common = zip(text.bytes(), other.bytes()).take_while(|(a, b)| a == b).count();
            edges[..edges.partition_point(|[offset, _]| *offset <= common)].last().map(|[_, tokens]| *tokens)
        };
        let mut snapshot_points = Vec::new();
        if (1..=snapshot_limit).contains(&tokens.len()) {
            let futures = futures(&messages).map(|messages| render(&messages, true));
            snapshot_points.extend(futures.chain([render(&messages, false)]).flatten().filter_map(parting));
        }
        Ok((Prompted { tokens, snapshot_points, form }, images))
    }

    fn syntax(&self) -> Arc<Syntax> {
        self.writing.syntax.clone().unwrap_or_else(|_| Syntax::general())
    }

    fn has_own_tool_prompt(&self) -> bool {
        self.writing.syntax.is_ok() && self.habits.shows_tools
    }

    fn warn_of_general_prompt(&self) {
        let reason = match self.writing.syntax {
            Err(reason) => reason,
            Ok(_) if self.habits.shows_tools => return,
            Ok(_) => "does not list tools",
        };
        tracing::warn!(
            "the chat template {reason}, so tools are described in a general prompt, which the model was not trained on"
        );
    }

    fn opening(&self, prompt: &str) -> Opening {
        let Some(thought) = &self.writing.thought else { return Opening::Answer };
        let is_open = |text: &str| {
            let end = text.trim_end();
            end.strip_suffix(&*thought.label).unwrap_or(end).ends_with(&*thought.open)
        };
        let before_close = prompt.trim_end().strip_suffix(&*thought.close);
        let is_closed = before_close.is_some_and(|text| !self.writing.header_closes_thought || is_open(text));
        if is_open(prompt) {
            Opening::Reasoning
        } else if is_closed || self.opens_text(prompt) {
            Opening::Answer
        } else {
            Opening::Either
        }
    }

    fn opens_text(&self, prompt: &str) -> bool {
        self.writing.frame.opens.iter().any(|open| prompt.trim_end().ends_with(open))
    }

    fn form(&self, conversation: &Conversation) -> Result<Form> {
        if !conversation.tools.is_empty() {
            self.fallback_warning.call_once(|| self.warn_of_general_prompt());
        }
        let mut tools = conversation.tools.clone();
        match &conversation.tool_choice {
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name() == name);
                if tools.is_empty() {
                    return Err(Error::ToolChoice(format!("`{name}`")));
                }
            }
            ToolChoice::Required if tools.is_empty() => return Err(Error::ToolChoice("a tool".to_owned())),
            ToolChoice::None => tools.clear(),
            ToolChoice::Auto | ToolChoice::Required => {}
        }
        Ok(Form {
            syntax: self.syntax(),
            is_foreign: self.writing.syntax.is_err(),
            holds_every_call: !self.has_own_tool_prompt(),
            tools: tools.into(),
            must_call: matches!(conversation.tool_choice, ToolChoice::Required | ToolChoice::Named(_)),
            must_not_call: conversation.tool_choice == ToolChoice::None && !conversation.tools.is_empty(),
            single_call: conversation.single_call || matches!(conversation.tool_choice, ToolChoice::Named(_)),
            thought: self.writing.thought.clone(),
            frame: self.writing.frame.clone(),
            opening: Opening::Answer,
            prefix: String::new(),
        })
    }

    fn message_json(&self, message: &Message) -> Json {
        let mut json = self.habits.spelling.json(message);
        if self.shows_images.contains(&message.role) && marked_images(&message.content).next().is_some() {
            json["content"] = images::parts(&message.content);
        }
        json
    }

    fn variables(&self, messages: &[Message], conversation: &Conversation, has_header: bool) -> Chat {
        let mut chat = Chat::new(&[]);
        chat.set("messages", messages.iter().map(|message| self.message_json(message)).collect::<Vec<_>>());
        let thinking = conversation.thinking.or(conversation.effort.map(|effort| !effort.is_none()));
        if let Some(thinking) = thinking {
            chat.set("enable_thinking", thinking);
        }
        if thinking == Some(true)
            && let Some(Effort(effort)) = conversation.effort.and_then(|effort| self.habits.nearest(effort))
        {
            chat.set("reasoning_effort", Effort::NAMES[effort]);
        }
        for (name, value) in conversation.variables.iter().filter(|(name, _)| *name != "messages") {
            chat.set(name, value.clone());
        }
        if self.has_own_tool_prompt() && !conversation.tools.is_empty() {
            chat.set("tools", conversation.tools.iter().map(|tool| tool.to_json()).collect::<Vec<_>>());
        }
        chat.set("add_generation_prompt", has_header);
        chat
    }

    /// Puts the start of the reply after its header. Reasoning alone is left open.
    fn write_prefix(&self, tokenizer: &Tokenizer, prefix: Message, text: &mut String, form: &mut Form) {
        if let Some(thought) = &self.writing.thought {
            if form.opening == Opening::Either && !prefix.reasoning.is_empty() {
                *text += &format!("{}{}\n", thought.open, thought.label);
                form.opening = Opening::Reasoning;
            }
            if form.opening == Opening::Reasoning {
                *text += &tokenizer.shield(&prefix.reasoning);
                if prefix.content.is_empty() {
                    return;
                }
                *text += &thought.ending();
            }
        }
        if let Some(open) = self.writing.frame.opens.first()
            && !self.opens_text(text)
        {
            *text += open;
        }
        *text += &tokenizer.shield(&prefix.content);
        form.opening = Opening::Answer;
        form.prefix = prefix.content;
    }
}

/// A new conversation under the same system prompt, an edit of the last question, and one more question.
fn futures(messages: &[Message]) -> impl Iterator<Item = Vec<Message>> {
    let is_question = |message: &Message| message.role == Role::User;
    let mut cuts = vec![messages.iter().position(is_question), messages.iter().rposition(is_question)];
    cuts.dedup();
    let asking = |before: &[Message]| [before, &[Message::new(Role::User, UNWRITTEN)]].concat();
    let answered = [messages, &[Message::new(Role::Assistant, UNWRITTEN)]].concat();
    cuts.into_iter().flatten().map(move |cut| asking(&messages[..cut])).chain([asking(&answered)])
}
