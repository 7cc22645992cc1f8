//! What the user chooses: where and how models run, and which drafter speculates.

use std::fmt;
use std::str::FromStr;

use hf2q_cpu::Isa;
use hf2q_gpu::AdapterChoice;
use hf2q_graph::{Device, KvType};

use crate::Size;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// A hardware GPU if there is one that can run the model, otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// Any adapter, even a software one.
    Gpu,
    /// These adapters, each with a range of the layers.
    Gpus(Adapters),
    /// The scalar interpreter.
    Reference,
}

const MOST_ADAPTERS: usize = 16;

/// Adapters by their numbers. One that is named twice is opened twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adapters([Option<u8>; MOST_ADAPTERS]);

impl Adapters {
    /// From `gpu:0,1` or `gpu:0,gpu:1`.
    fn parse(list: &str) -> Option<Self> {
        let mut numbers = [None; MOST_ADAPTERS];
        for (nth, name) in list.strip_prefix("gpu:")?.split(',').enumerate() {
            *numbers.get_mut(nth)? = Some(name.trim().trim_start_matches("gpu:").parse().ok()?);
        }
        Some(Self(numbers))
    }
}

impl DeviceKind {
    /// Those that it opens, if they are there.
    pub fn adapters(self) -> Vec<AdapterChoice> {
        match self {
            Self::Cpu | Self::Reference => Vec::new(),
            Self::Auto => vec![AdapterChoice::Hardware],
            Self::Gpu => vec![AdapterChoice::Any],
            Self::Gpus(Adapters(numbers)) => {
                numbers.into_iter().flatten().map(|number| AdapterChoice::Numbered(number.into())).collect()
            }
        }
    }
}

impl FromStr for DeviceKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "reference" => Ok(Self::Reference),
            list => Adapters::parse(list).map(Self::Gpus).ok_or_else(|| {
                format!(
                    "`{name}` is not a device: use auto, cpu, gpu or reference, or up to {MOST_ADAPTERS} adapters by \
                     the numbers that `hf2q doctor` lists, as in gpu:0,1"
                )
            }),
        }
    }
}

/// `None` leaves a choice to the engine.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: DeviceKind,
    /// By default, every core that the process may use.
    pub threads: Option<usize>,
    /// Caps the CPU's instruction set.
    pub isa: Option<Isa>,
    /// Whether a GPU takes the kernels that a Mac decodes with, so that they can be timed.
    pub mac_kernels: bool,
    /// The longest sequence. By default the trained length, cut to fit memory.
    pub context: Option<usize>,
    /// What weights, state and buffers may take together. By default the device's memory. On a GPU with memory of
    /// its own this bounds only that, on each GPU, and the host takes the rest of a model.
    pub memory: Option<Size>,
    /// By default f16, and f32 for a model whose weights are all f32.
    pub kv_type: Option<KvType>,
}

impl Settings {
    /// The bytes that a model may take on this device.
    pub(crate) fn memory_of(&self, device: &dyn Device) -> u64 {
        self.memory.map_or_else(|| device.memory(), |size| device.memory_within(size.0))
    }
}

/// Which drafter guesses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculate {
    /// For each sequence and step, the one that is measured to gain most, or none.
    #[default]
    Auto,
    Off,
    /// The model's own head, or Gemma's assistant.
    Mtp,
    DFlash,
    /// A smaller model.
    Draft,
    /// What followed the last few tokens earlier in the text.
    Ngram,
}

const NAMES: [(Speculate, &str); 6] = [
    (Speculate::Auto, "auto"),
    (Speculate::Off, "off"),
    (Speculate::Mtp, "mtp"),
    (Speculate::DFlash, "dflash"),
    (Speculate::Draft, "draft"),
    (Speculate::Ngram, "ngram"),
];

impl fmt::Display for Speculate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl FromStr for Speculate {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = NAMES.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name.trim()));
        let unknown = || format!("`{name}` is not a drafter: use auto, off, mtp, dflash, draft or ngram");
        found.map(|(mode, _)| mode).ok_or_else(unknown)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speculation {
    /// A drafter that is named always drafts. Give one in a file to [`Model::with_draft`](crate::Model::with_draft).
    pub mode: Speculate,
    /// Fixes the rows of a step, from 2 to [`MAX_BLOCK`](crate::MAX_BLOCK): the last token and its drafts. By default they are measured.
    pub block: Option<usize>,
}

impl Speculation {
    pub const OFF: Self = Self { mode: Speculate::Off, block: None };
}
