//! Packs the inputs of all waiting requests into steps.
//! Invariant: requests take turns, and a request whose turn opens a step always gets an input in.

use std::collections::VecDeque;
use std::sync::Weak;

use hf2q_graph::PlanLimits;

use super::{Answer, EmbedError, Input};

pub(super) type ReplyCallback = Box<dyn FnOnce(Result<Answer, EmbedError>) + Send>;

pub(super) struct EmbedJob {
    /// With their indices, shortest first.
    waiting: Vec<(usize, Input)>,
    dimensions: usize,
    answer: Answer,
    fault: Option<EmbedError>,
    /// Gone when the caller has left.
    caller: Weak<()>,
    reply: ReplyCallback,
}

impl EmbedJob {
    pub fn new(inputs: Vec<Input>, dimensions: usize, caller: Weak<()>, reply: ReplyCallback) -> Self {
        let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
        let answer = Answer { vectors: vec![Vec::new(); inputs.len()], tokens };
        let mut waiting: Vec<_> = inputs.into_iter().enumerate().collect();
        waiting.sort_by_key(|(_, input)| input.tokens.len());
        Self { waiting, dimensions, answer, fault: None, caller, reply }
    }

    /// The longest input that fits.
    fn take(&mut self, room: usize) -> Option<(usize, Input)> {
        let fitting = self.waiting.partition_point(|(_, input)| input.tokens.len() <= room);
        Some(self.waiting.remove(fitting.checked_sub(1)?))
    }
}

/// An input in a step, and the width that its vector is to have.
pub(super) struct PackedInput {
    pub input: Input,
    pub dimensions: usize,
    job: usize,
    index: usize,
}

#[derive(Default)]
pub(super) struct EmbedQueue(VecDeque<EmbedJob>);

impl EmbedQueue {
    pub fn add(&mut self, job: EmbedJob) {
        self.0.push_back(job);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fills a step, whose rows no input exceeds, has `run` make its vectors, and answers who is done.
    pub fn step(
        &mut self,
        limits: PlanLimits,
        run: impl FnOnce(&[PackedInput]) -> Result<Vec<Vec<f32>>, EmbedError>,
    ) {
        self.0.retain(|job| job.caller.strong_count() > 0);
        let packed = self.pack(limits);
        if packed.is_empty() {
            return;
        }
        match run(&packed) {
            Ok(vectors) => {
                for (packed, vector) in packed.iter().zip(vectors) {
                    let job = &mut self.0[packed.job];
                    if !vector.iter().all(|x| x.is_finite()) {
                        job.fault = Some(EmbedError::NotFinite);
                    }
                    job.answer.vectors[packed.index] = vector;
                }
            }
            Err(fault) => {
                for packed in &packed {
                    self.0[packed.job].fault = Some(fault.clone());
                }
            }
        }
        self.0.rotate_left(1);
        for job in std::mem::take(&mut self.0) {
            match job.fault {
                Some(fault) => (job.reply)(Err(fault)),
                None if job.waiting.is_empty() => (job.reply)(Ok(job.answer)),
                None => self.0.push_back(job),
            }
        }
    }

    fn pack(&mut self, limits: PlanLimits) -> Vec<PackedInput> {
        let mut room = limits.rows;
        let mut packed = Vec::new();
        loop {
            let before = packed.len();
            for (number, job) in self.0.iter_mut().enumerate() {
                if packed.len() < limits.sequences
                    && let Some((index, input)) = job.take(room)
                {
                    room -= input.tokens.len();
                    packed.push(PackedInput { input, dimensions: job.dimensions, job: number, index });
                }
            }
            if packed.len() == before {
                return packed;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    const LIMITS: PlanLimits = PlanLimits { rows: 100, outputs: 100, sequences: 32 };

    /// Adds a request whose inputs have these lengths.
    fn ask(
        queue: &mut EmbedQueue,
        lengths: &[usize],
    ) -> (Arc<()>, mpsc::Receiver<Result<Answer, EmbedError>>) {
        let caller = Arc::new(());
        let (sender, answers) = mpsc::channel();
        let inputs =
            lengths.iter().map(|&length| Input { tokens: vec![0; length], ..Input::default() }).collect();
        queue.add(EmbedJob::new(
            inputs,
            1,
            Arc::downgrade(&caller),
            Box::new(move |answer| drop(sender.send(answer))),
        ));
        (caller, answers)
    }

    /// Runs a step in which an input's vector is its length, and returns those lengths.
    fn step(queue: &mut EmbedQueue) -> Vec<usize> {
        let mut lengths = Vec::new();
        queue.step(LIMITS, |packed| {
            lengths.extend(packed.iter().map(|packed| packed.input.tokens.len()));
            Ok(lengths.iter().map(|&length| vec![length as f32]).collect())
        });
        lengths
    }

    #[test]
    fn steps_are_filled_and_answers_keep_their_order() {
        let mut queue = EmbedQueue::default();
        let (_caller, answers) = ask(&mut queue, &[30, 60, 70, 40]);
        assert_eq!([step(&mut queue), step(&mut queue)], [[70, 30], [60, 40]]);
        let vectors = vec![vec![30.0], vec![60.0], vec![70.0], vec![40.0]];
        assert_eq!(answers.try_recv(), Ok(Ok(Answer { vectors, tokens: 200 })));

        let _many = ask(&mut queue, &[1; 40]);
        assert_eq!(step(&mut queue).len(), LIMITS.sequences);
    }

    #[test]
    fn a_large_request_holds_up_no_other_and_stops_when_its_caller_leaves() {
        let mut queue = EmbedQueue::default();
        let (bulk, _) = ask(&mut queue, &[100; 50]);
        let (_caller, answers) = ask(&mut queue, &[5]);
        assert_eq!([step(&mut queue), step(&mut queue)], [[100], [5]]);
        assert!(answers.try_recv().is_ok());
        drop(bulk);
        assert!(step(&mut queue).is_empty() && queue.is_empty());
    }

    #[test]
    fn a_failure_reaches_only_the_requests_that_it_touched() {
        let mut queue = EmbedQueue::default();
        let asked = [100, 100, 100].map(|length| ask(&mut queue, &[length]));
        queue.step(LIMITS, |_| Err(EmbedError::Step("lost".into())));
        queue.step(LIMITS, |_| Ok(vec![vec![f32::NAN]]));
        step(&mut queue);
        let faults = asked.map(|(_, answers)| answers.try_recv().unwrap().err());
        assert_eq!(faults, [Some(EmbedError::Step("lost".into())), Some(EmbedError::NotFinite), None]);
    }
}
