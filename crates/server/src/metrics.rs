//! What the server has done and is doing, in Prometheus's format. Each figure is labelled with its model.

use std::fmt::Write;
use std::sync::atomic::Ordering;

use hf2q_engine::{Event, Load, PAGE_ROWS};
use hf2q_library::{Library, LoadedModel, ModelTask};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type ModelLabel = [(&'static str, String); 1];
type GaugeReading = fn(&LoadedModel) -> Option<u64>;

/// Name, help, and how it is read from a model that is loaded.
const GAUGES: [(&str, &str, GaugeReading); 8] = [
    ("model_loaded", "Whether the model is in memory", |_| Some(1)),
    ("memory_planned_bytes", "The most that it may take", |model| Some(model.bytes)),
    ("requests_running", "Requests that have a slot", |model| Some(model.load?.running as u64)),
    ("requests_waiting", "Requests in the queue", |model| Some(model.load?.waiting as u64)),
    ("state_capacity_tokens", "The size of the KV cache", |model| {
        Some((model.load?.pages * PAGE_ROWS) as u64)
    }),
    ("state_running_tokens", "What running requests hold", |model| {
        Some((model.load?.pages_running * PAGE_ROWS) as u64)
    }),
    ("state_held_tokens", "What they and the cache hold", |model| {
        Some((model.load?.pages_held * PAGE_ROWS) as u64)
    }),
    ("disk_cache_bytes", "What the folder of --kv-persist holds", |model| Some(model.load?.disk_bytes)),
];

pub(crate) struct Metrics {
    registry: Registry,
    gauges: [Family<ModelLabel, Gauge>; GAUGES.len()],
    counters: [Family<ModelLabel, Counter>; 7],
    times: [Family<ModelLabel, Histogram>; 2],
    /// Each engine keeps this count, so it starts again when a model is loaded again.
    images: Family<ModelLabel, Counter>,
}

/// Counts one request's events.
pub(crate) struct Meter {
    counters: [Counter; 7],
    times: [Histogram; 2],
    prompt: usize,
    has_token: bool,
}

/// A label's value is not escaped for us.
fn labels(id: &str) -> ModelLabel {
    [("model", id.replace(['"', '\\', '\n'], "_"))]
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: prometheus_client::registry::Metric + Clone>(
            registry: &mut Registry,
            name: &str,
            help: &str,
            metric: M,
        ) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("hf2q");
        let gauges = GAUGES.map(|(name, help, _)| add(&mut registry, name, help, Family::default()));
        let counters = [
            ("prompt_tokens", "Tokens in the prompts that were started"),
            ("cached_tokens", "Those of them that came from the cache"),
            ("generated_tokens", "Tokens that were generated"),
            ("drafted_tokens", "Drafts that the model checked, in requests that were answered"),
            ("accepted_tokens", "Those of them that it kept"),
            ("requests_finished", "Requests that were answered"),
            ("requests_failed", "Requests that failed after they were accepted"),
        ];
        let counters = counters.map(|(name, help)| add(&mut registry, name, help, Family::default()));
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 20));
        let times = [
            ("time_to_first_token_seconds", "From a request's arrival"),
            ("time_between_tokens_seconds", "Within a reply"),
        ];
        let times =
            times.map(|(name, help)| add(&mut registry, name, help, Family::new_with_constructor(buckets)));
        let images =
            add(&mut registry, "images_encoded", "Images that the tower has run on", Family::default());
        Self { registry, gauges, counters, times, images }
    }

    pub fn meter(&self, id: &str, prompt: usize) -> Meter {
        let labels = labels(id);
        Meter {
            counters: self.counters.each_ref().map(|family| family.get_or_create_owned(&labels)),
            times: self.times.each_ref().map(|family| family.get_or_create_owned(&labels)),
            prompt,
            has_token: false,
        }
    }

    pub fn text(&self, library: &Library) -> String {
        // A figure that has not moved yet is shown as zero.
        for model in library.named().iter().filter(|model| model.facts.task == ModelTask::Generate) {
            self.meter(&model.id, 0);
        }
        // A model that has left the library leaves these too.
        for family in &self.gauges {
            family.clear();
        }
        let all_loaded = library.loaded();
        for model in library.known() {
            let loaded = all_loaded.iter().find(|loaded| loaded.model.id == model.id);
            let images = loaded.and_then(|loaded| loaded.load).map_or(0, |load| load.images_encoded);
            self.images.get_or_create(&labels(&model.id)).inner().store(images, Ordering::Relaxed);
            for (family, (.., read)) in self.gauges.iter().zip(GAUGES) {
                family.get_or_create(&labels(&model.id)).set(loaded.and_then(read).unwrap_or(0) as i64);
            }
        }
        let mut text = vllm_gauges(&all_loaded);
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}

/// A figure of all the loaded models together.
pub(crate) fn total_load(loaded: &[LoadedModel], figure: fn(&Load) -> usize) -> usize {
    loaded.iter().filter_map(|model| model.load.as_ref()).map(figure).sum()
}

/// The three gauges that `vllm-router` reads, under vLLM's names and in Prometheus's text form.
fn vllm_gauges(loaded: &[LoadedModel]) -> String {
    let pages = total_load(loaded, |load| load.pages).max(1);
    let gauges = [
        ("num_requests_running", total_load(loaded, |load| load.running) as f64),
        ("num_requests_waiting", total_load(loaded, |load| load.waiting) as f64),
        ("kv_cache_usage_perc", total_load(loaded, |load| load.pages_running) as f64 / pages as f64),
    ];
    let mut text = String::new();
    for (name, value) in gauges {
        _ = writeln!(text, "# TYPE vllm:{name} gauge\nvllm:{name}{{engine=\"0\"}} {value}");
    }
    text
}

impl Meter {
    /// Counts and times only: what people write reaches neither the metrics nor the log.
    pub fn count(&mut self, event: &Event) {
        let [prompt_tokens, cached_tokens, generated, drafted, accepted, finished, failed] = &self.counters;
        match event {
            Event::Started { cached } => {
                prompt_tokens.inc_by(self.prompt as u64);
                cached_tokens.inc_by(*cached as u64);
            }
            Event::Token { waited, .. } => {
                generated.inc();
                let [to_first_token, between_tokens] = &self.times;
                let histogram = if self.has_token { between_tokens } else { to_first_token };
                histogram.observe(waited.as_secs_f64());
                self.has_token = true;
            }
            Event::Finished(summary) => {
                finished.inc();
                drafted.inc_by(summary.drafted as u64);
                accepted.inc_by(summary.accepted as u64);
            }
            Event::Failed(failure) => {
                failed.inc();
                match failure {
                    hf2q_engine::Failure::Grammar(_) => {
                        tracing::warn!("a reply could not go on within its grammar")
                    }
                    _ => tracing::error!("{failure}"),
                }
            }
            _ => {}
        }
    }
}
