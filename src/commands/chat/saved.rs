//! The file of `/save` and `/load`, which is also the one that the page exports and imports.

use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use hf2q_engine::Role;
use hf2q_engine::images::Image;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::failure::CommandError;
use crate::input;
use crate::partner::{ChatTurn, data_url};

const FORMAT: &str = "hf2q-conversations";
const VERSION: u64 = 1;
const TITLE_CHARACTERS: usize = 60;

pub struct SavedChat {
    pub model: String,
    pub system: Option<String>,
    pub sampling: Map<String, Value>,
    pub turns: Vec<ChatTurn>,
}

pub struct LoadedChat {
    pub chat: SavedChat,
    pub title: String,
    /// Whether the file has other conversations, or other versions of a message.
    pub has_more: bool,
}

#[derive(Deserialize, Serialize)]
struct ChatArchive<C> {
    format: String,
    version: u64,
    conversations: C,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct StoredConversation {
    id: String,
    title: String,
    created: u64,
    updated: u64,
    model: String,
    system: String,
    sampling: Map<String, Value>,
    /// The message that was last in view.
    leaf: String,
    /// A tree, with each message after its parent.
    messages: Vec<StoredMessage>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct StoredMessage {
    id: String,
    parent: String,
    role: StoredRole,
    created: u64,
    text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<StoredAttachment>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    model: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    ending: String,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum StoredRole {
    #[default]
    User,
    Assistant,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum StoredAttachment {
    Image { name: String, image: String },
    Text { name: String, text: String },
}

impl SavedChat {
    pub fn write(&self, path: &Path) -> Result<(), CommandError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        let messages = self.turns.iter().enumerate().map(|(index, turn)| StoredMessage::of(turn, index, now));
        let first = self.turns.first().map_or("", |turn| turn.text.trim());
        let conversation = StoredConversation {
            id: format!("{:x}", getrandom::u64().map_err(CommandError::new)?),
            title: first.lines().next().unwrap_or_default().chars().take(TITLE_CHARACTERS).collect(),
            created: now,
            updated: now,
            model: self.model.clone(),
            system: self.system.clone().unwrap_or_default(),
            sampling: self.sampling.clone(),
            leaf: self.turns.len().to_string(),
            messages: messages.collect(),
        };
        let archive =
            ChatArchive { format: FORMAT.to_owned(), version: VERSION, conversations: [conversation] };
        Ok(hf2q_formats::atomic::write(path, &serde_json::to_vec_pretty(&archive)?)?)
    }

    /// Of several conversations, the latest.
    pub fn read(path: &Path) -> Result<LoadedChat, CommandError> {
        let refusal = |why: &str| CommandError::new(format!("{} was not loaded: {why}", path.display()));
        let archive = serde_json::from_str::<ChatArchive<Value>>(&input::text_file(path)?).ok();
        let archive = archive.filter(|archive| archive.format == FORMAT);
        let archive =
            archive.ok_or_else(|| refusal("it is not a whole file from /save or the page's Export"))?;
        if archive.version > VERSION {
            return Err(refusal("a newer hf2q wrote it. Update this one"));
        }
        let all: Vec<StoredConversation> = serde_json::from_value(archive.conversations)
            .map_err(|error| refusal(&format!("it is damaged: {error}")))?;
        let count = all.len();
        let latest = all.into_iter().max_by_key(|conversation| conversation.updated);
        let StoredConversation { title, model, system, sampling, leaf, messages, .. } =
            latest.ok_or_else(|| refusal("it has no conversation"))?;
        let in_view = in_view(&messages, &leaf)
            .ok_or_else(|| refusal("it is damaged: a message does not follow its parent"))?;
        let mut turns = Vec::new();
        // A message that got no answer is left out, so that the turns alternate.
        for [question, answer] in in_view.as_chunks().0 {
            if !answer.text.is_empty() || !answer.reasoning.is_empty() {
                turns.push(question.turn().map_err(|why| refusal(&why))?);
                turns.push(answer.turn().map_err(|why| refusal(&why))?);
            }
        }
        let has_more = count > 1 || turns.len() < messages.len();
        let system = Some(system).filter(|text| !text.is_empty());
        Ok(LoadedChat { chat: Self { model, system, sampling, turns }, title, has_more })
    }
}

/// The messages up to the leaf, and then the newest that follow it.
fn in_view<'m>(messages: &'m [StoredMessage], leaf: &str) -> Option<Vec<&'m StoredMessage>> {
    let mut by_id: HashMap<&str, &StoredMessage> = HashMap::new();
    let mut newest_child = HashMap::new();
    for message in messages {
        let parent_role = match message.parent.as_str() {
            "" => StoredRole::Assistant,
            parent => by_id.get(parent)?.role,
        };
        if parent_role == message.role
            || message.id.is_empty()
            || by_id.insert(&message.id, message).is_some()
        {
            return None;
        }
        newest_child.insert(message.parent.as_str(), message);
    }
    let upwards = std::iter::successors(by_id.get(leaf), |message| by_id.get(message.parent.as_str()));
    let mut path: Vec<_> = upwards.copied().collect();
    path.reverse();
    while let Some(next) = newest_child.get(path.last().map_or("", |last| last.id.as_str())) {
        path.push(next);
    }
    Some(path)
}

impl StoredMessage {
    fn of(turn: &ChatTurn, index: usize, created: u64) -> Self {
        let is_answer = turn.role == Role::Assistant;
        let attached = |image| StoredAttachment::Image { name: "image".to_owned(), image: data_url(image) };
        Self {
            id: (index + 1).to_string(),
            parent: if index == 0 { String::new() } else { index.to_string() },
            role: if is_answer { StoredRole::Assistant } else { StoredRole::User },
            created,
            text: turn.text.clone(),
            attachments: turn.images.iter().map(attached).collect(),
            reasoning: turn.reasoning.clone(),
            model: turn.model.clone(),
            ending: if is_answer { "whole" } else { "" }.to_owned(),
        }
    }

    fn turn(&self) -> Result<ChatTurn, String> {
        let role = if self.role == StoredRole::User { Role::User } else { Role::Assistant };
        let mut turn = ChatTurn {
            reasoning: self.reasoning.clone(),
            model: self.model.clone(),
            ..ChatTurn::new(role, String::new())
        };
        for attachment in &self.attachments {
            match attachment {
                StoredAttachment::Text { name, text } => {
                    turn.text += &format!("{name}:\n```\n{}\n```\n\n", text.trim_end())
                }
                StoredAttachment::Image { name, image } => {
                    let bytes =
                        image.split_once(";base64,").and_then(|(_, data)| BASE64_STANDARD.decode(data).ok());
                    let image = Image::new(bytes.unwrap_or_default());
                    turn.images.push(image.map_err(|error| format!("{name} is not usable: {error}"))?);
                }
            }
        }
        turn.text += &self.text;
        Ok(turn)
    }
}
