//! Follows a reply's grammar on a thread of its own, since one token of an ambiguous grammar can take seconds.
//! Invariant: no call here blocks past its deadline, so a slow grammar delays only its own request.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Instant;

use hf2q_text::{GRAMMAR_TIME_LIMIT, Guide, GuideCanceller, TokenSet};

use crate::Failure;

enum GrammarCommand {
    Consume(u32),
    Mask(Sender<hf2q_text::Result<TokenSet>>),
    LegalRun(Vec<u32>, Sender<usize>),
}

enum MaskState {
    Unasked,
    Asked { reply: Receiver<hf2q_text::Result<TokenSet>>, since: Instant },
    Ready(TokenSet),
}

/// Dropping it stops the work in progress.
pub(super) struct GrammarFollower {
    /// At the start of the reply. The choices of a request share it, and each copies it only once it runs.
    start: Arc<Guide>,
    commands: Option<Sender<GrammarCommand>>,
    canceller: Arc<OnceLock<GuideCanceller>>,
    mask: MaskState,
}

impl GrammarFollower {
    pub fn new(start: Arc<Guide>) -> Self {
        Self { start, commands: None, canceller: Arc::default(), mask: MaskState::Unasked }
    }

    pub fn needs_answer(&self) -> bool {
        self.start.needs_answer
    }

    /// If the grammar refuses the token, the next mask fails.
    pub fn consume(&mut self, token: u32) {
        self.send(GrammarCommand::Consume(token));
        self.mask = MaskState::Unasked;
    }

    pub fn request_mask(&mut self) {
        if let MaskState::Unasked = self.mask {
            let (sender, reply) = mpsc::channel();
            self.send(GrammarCommand::Mask(sender));
            self.mask = MaskState::Asked { reply, since: Instant::now() };
        }
    }

    /// Returns whether the next token's mask is ready.
    pub fn wait_for_mask(&mut self, deadline: Instant) -> Result<bool, Failure> {
        self.request_mask();
        let MaskState::Asked { reply, since } = &self.mask else { return Ok(true) };
        match reply.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(mask)) => {
                self.mask = MaskState::Ready(mask);
                Ok(true)
            }
            Ok(Err(error)) => Err(Failure::Grammar(error.to_string())),
            Err(RecvTimeoutError::Timeout) if since.elapsed() < GRAMMAR_TIME_LIMIT => Ok(false),
            Err(RecvTimeoutError::Timeout) => Err(Failure::Grammar(format!(
                "the grammar took over {} seconds for one token. Write it so that a text matches in only one way",
                GRAMMAR_TIME_LIMIT.as_secs()
            ))),
            Err(RecvTimeoutError::Disconnected) => {
                Err(Failure::Step("the grammar's thread has stopped, or could not start".to_owned()))
            }
        }
    }

    pub fn mask(&self) -> Option<&TokenSet> {
        match &self.mask {
            MaskState::Ready(mask) => Some(mask),
            _ => None,
        }
    }

    /// How many of these tokens could follow, one after another. Zero if that is not known by the deadline.
    pub fn legal_run(&mut self, tokens: &[u32], deadline: Instant) -> usize {
        let (sender, reply) = mpsc::channel();
        self.send(GrammarCommand::LegalRun(tokens.to_vec(), sender));
        reply.recv_timeout(deadline.saturating_duration_since(Instant::now())).unwrap_or(0)
    }

    /// Without a thread the command is dropped, and its closed reply tells of that.
    fn send(&mut self, command: GrammarCommand) {
        let commands = self.commands.get_or_insert_with(|| spawn(self.start.clone(), self.canceller.clone()));
        drop(commands.send(command));
    }
}

impl Drop for GrammarFollower {
    fn drop(&mut self) {
        if let Some(canceller) = self.canceller.get() {
            canceller.cancel();
        }
    }
}

fn spawn(start: Arc<Guide>, canceller: Arc<OnceLock<GuideCanceller>>) -> Sender<GrammarCommand> {
    let (commands, received) = mpsc::channel();
    let spawned = thread::Builder::new().name("grammar".to_owned()).spawn(move || {
        let mut guide = Guide::clone(&start);
        drop(start);
        canceller.get_or_init(|| guide.canceller());
        follow(&mut guide, &received);
    });
    if let Err(error) = spawned {
        tracing::warn!("cannot start a thread for a grammar: {error}");
    }
    commands
}

/// A reply that cannot be sent is one that nobody waits for any more.
fn follow(guide: &mut Guide, commands: &Receiver<GrammarCommand>) {
    for command in commands {
        match command {
            // A guide that has failed gives the same error from then on.
            GrammarCommand::Consume(token) => drop(guide.consume(token)),
            GrammarCommand::Mask(reply) => drop(reply.send(guide.mask())),
            GrammarCommand::LegalRun(tokens, reply) => {
                reply.send(guide.legal_run(&tokens)).ok();
            }
        }
    }
}
