//! One rank of two, in a batch whose halves are the same, so that the other rank's sums are its
//! own.

use std::rc::Rc;

use nnscript_core::{Ranks, nn::Apply};

use super::*;

struct Twin;

impl Ranks for Twin {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        values.iter_mut().for_each(|value| *value *= 2.0);
        Ok(())
    }
}

#[test]
fn what_a_custom_layer_sums_counts_once_whatever_the_number_of_ranks() -> Result<()> {
    type Term = fn(&[Tensor]) -> Result<Tensor>;
    let terms: [Term; 3] = [
        |given| given[0].square()?.mean()? * given[1].mean()?,
        |given| given[0].sum()? + given[1].square()?.sum()?,
        |given| given[0].square()? * given[1].sum()?,
    ];
    for term in terms {
        let outcome = |ranks: Option<Rc<dyn Ranks>>| {
            let engine = Engine::cpu();
            engine.set_ranks(ranks);
            let x = engine
                .random(
                    [3, 2],
                    Distribution::Normal {
                        mean: 0.0,
                        stddev: 1.0,
                    },
                )?
                .tile([2, 1])?;
            let input = engine.input([2], DType::F32)?;
            let weight = Variable::new(&engine.ones([5], DType::F32)?)?;
            let output = Layer::from(Dense::new(2)).apply(&input)?;
            let model = Model::new(&input, &output)?;
            let custom = Layer::lambda(&engine, move |given| Ok(vec![term(given)?]));
            model.add_loss(&custom.apply_all(&[output, weight.value()?], Apply::default())?[0])?;
            model.compile(Sgd::new(), Loss::MeanSquaredError, [])?;
            let loss = model
                .fit(&x, &x, Fit::epochs(2).shuffle(false))?
                .last("loss")
                .unwrap();
            Ok::<_, Error>([vec![loss as f32], numbers(&model.get_weights()?)?].concat())
        };
        assert_near(&outcome(Some(Rc::new(Twin)))?, &outcome(None)?, 1e-4);
    }
    Ok(())
}
