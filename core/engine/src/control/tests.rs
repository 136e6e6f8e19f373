use alloc::{boxed::Box, vec, vec::Vec};

use super::*;
use crate::{DType, Distribution, Plan, RandomStream, Spec, Workspace, testing::*};

/// A recurrent cell over `x`, and the gradients of its loss.
fn recurrence(x: &Tensor, kernel: &Tensor, is_unrolled: bool) -> Result<Vec<Tensor>> {
    let engine = x.engine();
    let cell = |state: &Tensor, step: &Tensor| state.matmul(kernel)?.add(step)?.tanh();
    let loss = || {
        let mut state = x.index(0, 0)?.zeros_like()?;
        if is_unrolled {
            for time in 0..x.shape()[0] {
                state = cell(&state, &x.index(0, time as isize)?)?;
            }
            return state.sum();
        }
        let step = |carry: &[Tensor], step: &[Tensor]| {
            Ok(Scanned {
                carry: vec![cell(&carry[0], &step[0])?],
                outputs: vec![],
            })
        };
        scan(
            engine,
            &[state],
            core::slice::from_ref(x),
            ScanOptions::default(),
            &step,
        )?
        .carry[0]
            .sum()
    };
    let (loss, gradients) = engine.differentiate(&[x.into(), kernel.into()], loss)?;
    Ok([vec![loss], gradients].concat())
}

#[test]
fn a_scan_gives_what_its_loop_does_eagerly_and_in_a_plan() -> Result<()> {
    let engine = engine();
    let mut rng = Rng::new(3);
    for (steps, batch, units) in [(1, 1, 1), (7, 3, 5), (20, 33, 70)] {
        let inputs = [
            rng.tensor(&engine, &[steps, batch, units]),
            rng.tensor(&engine, &[units, units]).mul(0.1)?,
        ];
        let expected = recurrence(&inputs[0], &inputs[1], true)?;
        let eager = recurrence(&inputs[0], &inputs[1], false)?;
        let specs = inputs.each_ref().map(Tensor::spec);
        let mut plan = Plan::record(&engine, &specs, |x| recurrence(&x[0], &x[1], false))?;
        let mut workspace = Workspace::new(&engine, plan.workspace_bytes())?;
        let planned = plan.run(&mut workspace, &inputs)?;
        for (index, expected) in expected.iter().enumerate() {
            assert_close(&eager[index], &values(expected), 1e-4, (steps, index));
            assert_eq!(values(&planned.get(index)?), values(&eager[index]));
        }
    }
    Ok(())
}

#[test]
fn a_scan_is_recorded_once_whatever_its_length() -> Result<()> {
    let engine = engine();
    let nodes = |steps| {
        let specs = [
            Spec::new([steps, 2, 3], DType::F32)?,
            Spec::new([3, 3], DType::F32)?,
        ];
        crate::plan::record_fixed(&engine, &specs, |x| recurrence(&x[0], &x[1], false))
            .map(|program| program.nodes.len())
    };
    assert_eq!(nodes(4)?, nodes(40_000)?);
    Ok(())
}

#[test]
fn a_cell_assigns_and_draws_at_each_step() -> Result<()> {
    let engine = engine();
    let count = Variable::new(&engine.scalar(0.0)?)?;
    let stream = RandomStream::new(&engine, 1);
    let options = ScanOptions {
        length: Some(5),
        ..ScanOptions::default()
    };
    let scanned = scan(&engine, &[], &[], options, &|_, _| {
        count.assign(&count.value()?.add(1)?)?;
        let draw = stream.draw(
            [1],
            Distribution::Uniform {
                low: 0.0,
                high: 1.0,
            },
        )?;
        Ok(Scanned {
            carry: vec![],
            outputs: vec![count.value()?, draw],
        })
    })?;
    assert_eq!(values(&scanned.outputs[0]), [1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(count.value()?.item()?, 5.0);
    assert!(
        values(&scanned.outputs[1])
            .windows(2)
            .all(|pair| pair[0] != pair[1])
    );
    Ok(())
}

#[test]
fn a_custom_gradient_replaces_the_functions_own_and_has_one_itself() -> Result<()> {
    let engine = engine();
    let x = engine.scalar(2.0)?;
    let function = || {
        let outputs = custom_gradient(&engine, core::slice::from_ref(&x), |inputs| {
            let cube = inputs[0].pow(3)?;
            Ok((
                vec![inputs[0].exp()?],
                Box::new(move |upstream| Ok(vec![upstream[0].mul(cube)?])),
            ))
        })?;
        Ok(outputs[0].clone())
    };
    let slope = || Ok(engine.differentiate(&[(&x).into()], function)?.1.remove(0));
    let (first, second) = engine.differentiate(&[(&x).into()], slope)?;
    assert_close(&first, &[8.0], 1e-5, "the rule");
    assert_close(&second[0], &[12.0], 1e-5, "its own slope");
    Ok(())
}
