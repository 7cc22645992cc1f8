//! `cargo run --release -p hf2q-engine --example answer -- MODEL.gguf 'Why is the sky blue?'`

use hf2q_engine::{
    Compute, Conversation, Engine, EngineOptions, Event, Message, Model, Piece, Prompt, Request, Role,
    Settings,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, question] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a GGUF file and a question".into());
    };
    let (model, compute) = (Model::open(path)?, Compute::open(Settings::default())?);
    let engine = Engine::start(&model, &compute, EngineOptions { slots: 4, ..EngineOptions::default() })?;

    let prompt = Prompt::Chat(Conversation::new(vec![Message::new(Role::User, question)]));
    for event in engine.submit(Request { prompt, max_tokens: Some(200), ..Request::default() })?.events {
        match event {
            Event::Piece(Piece::Text(text)) => print!("{text}"),
            Event::Finished(summary) => println!("\n\n{}", summary.describe()),
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    }
    Ok(())
}
