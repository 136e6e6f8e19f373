//! Recording a fit's training step and validation step, before any memory is allocated.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{DivergenceCheck, Fit};
use crate::{
    Result,
    train::{
        data::{Batching, Data, Feed, Purpose},
        inference::Evaluation,
        runner::{KeptPlans, Runner, Tracker, Trainer},
    },
};

/// What a model keeps from one `train_on_batch` to the next: its plans, and what they write to.
pub(super) struct KeptTraining {
    pub plans: KeptPlans,
    pub tracker: Rc<Tracker>,
    pub divergence: Rc<DivergenceCheck>,
    pub class_weight: Vec<(usize, f64)>,
}

/// A fit whose steps have been recorded, but which has no workspace yet.
pub(super) struct PreparedFit<'a> {
    pub data: Data,
    pub held_out: Option<Data>,
    pub training: Runner<'a>,
    pub validation: Option<Evaluation<'a>>,
    pub tracker: Rc<Tracker>,
    pub divergence: Rc<DivergenceCheck>,
}

impl<'a> PreparedFit<'a> {
    pub fn new(trainer: &'a dyn Trainer, data: &Data, options: &Fit) -> Result<Self> {
        let model = trainer.model();
        let kept = options
            .keeps_plans
            .then(|| model.take_kept::<KeptTraining>())
            .flatten();
        let (plans, tracker, divergence) = match kept {
            Some(kept) if kept.class_weight == options.class_weight => {
                (Some(kept.plans), kept.tracker, kept.divergence)
            }
            _ => (
                None,
                Rc::new(Tracker::new(&model.require_compiled()?)),
                Rc::new(DivergenceCheck::new(model.engine())),
            ),
        };
        let (data, held_out) = options.split_data(data)?;
        let purpose = Purpose::Training {
            shuffle: options.shuffle,
        };
        let feed = Feed::new(model, &data, options.training, purpose)?;
        let step = {
            let tracker = tracker.clone();
            let divergence = divergence.clone();
            let class_weight = options.class_weight.clone();
            move |batch| {
                if let Some(loss) = trainer.train(batch, &class_weight, &tracker)? {
                    divergence.watch(&loss)?;
                }
                Ok(vec![])
            }
        };
        let mut training = Runner::new(model, feed, plans, step)?;
        if model.is_step() {
            // Only a recording shows what a user's step trains and logs.
            training.plan_first_batch()?;
        }
        let validation = held_out.as_ref().map(|held_out| {
            let inherited = options
                .training
                .batch_size
                .filter(|_| !held_out.is_batched());
            let batch_size = options.validation.batch_size.or(inherited);
            let batching = Batching {
                batch_size,
                ..options.validation
            };
            Evaluation::new(trainer, held_out, batching)
        });
        let validation = validation
            .transpose()
            .map_err(|error| error.within("validation"))?;
        Ok(Self {
            data,
            held_out,
            training,
            validation,
            tracker,
            divergence,
        })
    }

    pub fn runners(&mut self) -> Vec<&mut Runner<'a>> {
        let validation = self
            .validation
            .as_mut()
            .map(|validation| &mut validation.runner);
        [&mut self.training].into_iter().chain(validation).collect()
    }
}
