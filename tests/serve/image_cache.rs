//! Images in the engine: the cache knows them by content, and nothing that the scheduler does changes a score.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hf2q_engine::images::{Image, Projector, beside, image_mark};
use hf2q_engine::{
    Cache, Compute, Conversation, DeviceKind, Engine, EngineOptions, Event, Generation, Message, Model,
    Persistence, Prompt, Request, Role, Sampling, Settings, Speculate, Speculation,
};
use hf2q_fixtures::Tiny;
use image::ImageFormat;
use tempfile::TempDir;

use crate::families::outcome;
use crate::multimodal::{IMAGE_TOKENS, drawn, multimodal, picture};

/// Attention alone, a recurrent state, a window within which an image's rows see each other, rows that do so in every
/// layer, a tower with no layers, and tokens among an image's rows.
const FAMILIES: [&str; 6] = ["qwen3", "qwen35", "gemma4", "gemma3", "gemma4-12b", "mistral3-vision"];

pub fn write(folder: &Path, model: &Tiny) -> PathBuf {
    let path = folder.join("multimodal.gguf");
    model.write_gguf(&path, "f16".parse().unwrap()).unwrap();
    path
}

struct ImageRig {
    model: Model,
    compute: Compute,
    folder: TempDir,
}

impl ImageRig {
    fn new(tiny: &Tiny) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = write(folder.path(), tiny);
        let model = Model::open(&path).unwrap();
        let projector = Projector::open(&beside(&path), &model).unwrap();
        let settings = Settings { device: DeviceKind::Cpu, threads: Some(1), ..Settings::default() };
        Self { model: model.with_projector(projector), compute: Compute::open(settings).unwrap(), folder }
    }

    fn start(&self, persists: bool) -> Engine {
        let persistence =
            persists.then(|| Persistence { folder: self.folder.path().into(), budget: 1 << 30 });
        let options =
            EngineOptions { slots: 4, cache: Cache::Modest, persistence, ..EngineOptions::default() };
        Engine::start(&self.model, &self.compute, options).unwrap()
    }
}

/// The user and the assistant speak in turn, and `#` stands for the next image.
fn request(turns: &[&str], files: &[Vec<u8>]) -> Request {
    let mut marks = (0..).map(image_mark);
    let mut marked =
        |text: &str| text.split('#').map(str::to_owned).reduce(|a, b| a + &marks.next().unwrap() + &b);
    let roles = [Role::User, Role::Assistant].into_iter().cycle();
    let messages = roles.zip(turns).map(|(role, text)| Message::new(role, marked(text).unwrap())).collect();
    Request {
        prompt: Prompt::Chat(Conversation::new(messages)),
        images: files.iter().map(|file| Image::new(file.clone()).unwrap()).collect(),
        max_tokens: Some(12),
        min_tokens: 12,
        logprobs: Some(0),
        sampling: Sampling { seed: Some(1), ..Sampling::default() },
        ..Request::default()
    }
}

fn ask(engine: &Engine, turns: &[&str], files: &[Vec<u8>]) -> Generation {
    engine.submit(request(turns, files)).unwrap()
}

/// The count is published between steps, so one more request makes sure of it.
fn encoded(engine: &Engine) -> u64 {
    outcome(ask(engine, &["Hi"], &[]));
    engine.load().images_encoded
}

#[test]
fn a_conversation_encodes_an_image_once_and_another_never_hits() {
    const FIRST: [&str; 1] = ["Look at this one: #What is it?"];
    const SECOND: [&str; 3] = [FIRST[0], "A goat.", "Are you sure?"];
    for family in FAMILIES {
        let rig = ImageRig::new(&multimodal(family));
        let cold = |turns: &[&str], seed| outcome(ask(&rig.start(false), turns, &[picture(seed)])).0;
        let engine = rig.start(true);
        let before =
            engine.tokenize(Prompt::Text("<|im_start|>user\nLook at this one: ".into())).unwrap().len() + 1;
        let first = outcome(ask(&engine, &FIRST, &[picture(1)])).0;

        let (second, cached) = outcome(ask(&engine, &SECOND, &[picture(1)]));
        assert!(cached > before + IMAGE_TOKENS && second == cold(&SECOND, 1), "{family}: {cached}");
        let (_, cached) = outcome(ask(&engine, &["Look at this one: #Who took it?"], &[picture(1)]));
        assert!(cached >= before + IMAGE_TOKENS, "{family}, an edited question: {cached}");
        let resaved = drawn([320, 256], 1, ImageFormat::WebP);
        assert_eq!(outcome(ask(&engine, &FIRST, &[resaved])).0, first, "{family}");
        outcome(ask(&engine, &["In a new conversation: #"], &[picture(1)]));
        assert_eq!(encoded(&engine), 1, "{family}");

        let (other, cached) = outcome(ask(&engine, &FIRST, &[picture(2)]));
        assert!(cached <= before && other != first && other == cold(&FIRST, 2), "{family}: {cached}");
        assert_eq!(encoded(&engine), 2, "{family}");

        drop(engine);
        let engine = rig.start(true);
        assert_eq!(outcome(ask(&engine, &SECOND, &[picture(1)])).0, second, "{family}");
        assert_eq!(encoded(&engine), 0, "{family}, from disk");
    }
}

#[test]
fn a_batch_with_images_gives_what_each_request_gives_alone() {
    let cases: [(&str, &[u32]); 5] = [
        ("Hello", &[]),
        ("# and # differ", &[1, 2]),
        ("# and # differ", &[2, 1]),
        ("##", &[3, 3]),
        ("See #", &[1]),
    ];
    for family in FAMILIES {
        let rig = ImageRig::new(&multimodal(family));
        let submit = |engine: &Engine, (text, seeds): (&str, &[u32])| {
            ask(engine, &[text], &seeds.iter().copied().map(picture).collect::<Vec<_>>())
        };
        let alone = cases.map(|case| outcome(submit(&rig.start(false), case)).0);
        let engine = rig.start(false);
        assert_eq!(
            cases.map(|case| submit(&engine, case)).map(|generation| outcome(generation).0),
            alone,
            "{family}"
        );
        assert!(alone[1] != alone[2] && encoded(&engine) == 3, "{family}");
    }
}

#[test]
fn drafts_are_checked_and_kept_after_an_image() {
    for (family, mode) in
        [("qwen35", Speculate::Mtp), ("qwen3", Speculate::Ngram), ("gemma4", Speculate::Ngram)]
    {
        let rig = ImageRig::new(&multimodal(family));
        let answer = |speculation| {
            let options = EngineOptions { slots: 1, speculation, ..EngineOptions::default() };
            let engine = Engine::start(&rig.model, &rig.compute, options).unwrap();
            // With two tokens to choose from, even random weights guess well.
            let logit_bias = vec![(97, 50.0), (98, 50.0)];
            let request = Request { logit_bias, max_tokens: Some(60), ..request(&["#abba"], &[picture(1)]) };
            let mut scores = Vec::new();
            let mut accepted = 0;
            for event in engine.submit(request).unwrap().events {
                match event {
                    Event::Token { id, scores: Some(own), .. } => {
                        scores.push((id, own.token.logprob.to_bits()))
                    }
                    Event::Finished(summary) => accepted = summary.accepted,
                    _ => {}
                }
            }
            (scores, accepted)
        };
        let (plain, _) = answer(Speculation::OFF);
        let (drafted, accepted) = answer(Speculation { mode, block: Some(4) });
        assert!(plain.len() == 60 && drafted == plain && accepted > 0, "{family}: {accepted}");
    }
}

#[test]
fn other_requests_are_answered_while_an_image_is_encoded() {
    let mut tiny = multimodal("qwen35");
    // Minutes of work, which is dropped with its request.
    tiny.config["vision_config"]["depth"] = 1000.into();
    let engine = ImageRig::new(&tiny).start(false);
    let mut slow = ask(&engine, &["#"], &[drawn([1024, 1024], 1, ImageFormat::Png)]);
    slow.events.next().unwrap();
    assert_eq!(encoded(&engine), 0);
    assert_eq!(outcome(ask(&engine, &["Hello"], &[])).0.len(), 12);
    drop(slow);
    let dropped = Instant::now();
    while engine.load().running > 0 {
        assert!(dropped.elapsed() < Duration::from_secs(60), "the image's request goes on");
        std::thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(encoded(&engine), 0);
}

#[test]
fn an_image_that_would_pass_the_memory_ceiling_is_refused_before_it_is_decoded() {
    let mut rig = ImageRig::new(&multimodal("qwen3"));
    let projector = rig.model.projector().unwrap().clone().with_tokens(IMAGE_TOKENS);
    rig.model = rig.model.with_projector(projector);
    let mut huge = Vec::new();
    image::GrayImage::new(5000, 4000)
        .write_to(&mut std::io::Cursor::new(&mut huge), ImageFormat::Png)
        .unwrap();
    // Decoding would find it damaged.
    huge.truncate(huge.len() / 2);
    let refusal =
        |engine: &Engine| engine.submit(request(&["#"], &[huge.clone()])).err().unwrap().to_string();
    let roomy = refusal(&rig.start(false));
    assert!(roomy.contains("cannot be read"), "{roomy}");

    rig.compute = rig.compute.within(hf2q_engine::Size(150_000_000));
    let cramped = rig.start(false);
    let message = refusal(&cramped);
    assert!(message.contains("5000 by 4000 pixels") && message.contains("raise --memory"), "{message}");
    assert!(cramped.submit(request(&["#"], &[picture(1)])).is_ok());
}
