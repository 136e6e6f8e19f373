//! Rearranging, picking and sorting, which must be exact.

use super::*;

#[test]
fn rearrangements_agree_for_every_size_of_element() {
    agree(150, 0.0, |engine, rng| {
        let rank = 1 + rng.below(6);
        let dtype = rng.pick(&DTYPES);
        let shape = rng.shape(
            rank,
            if rank <= 3 {
                &[1, 3, 8, 16, 37]
            } else {
                &[1, 2, 3, 4]
            },
        );
        let x = rng.any(engine, &shape, dtype)?;
        let axis = rng.below(rank);
        let mut order = Vec::from_iter(0..rank);
        (1..rank).for_each(|last| order.swap(last, rng.below(last + 1)));
        let slice = apply(
            op::Slice {
                axis,
                start: rng.pick(&[0, 1, 4, -2]).into(),
                stop: Some(rng.pick(&[0, 3, -1, 8, 99]).into()),
            },
            &[&x],
        )?;
        Ok(vec![
            apply(op::Transpose(order), &[&x])?,
            apply(op::Flip(axis), &[&x])?,
            apply(
                op::Pad {
                    axis,
                    widths: [rng.pick(&[0, 1, 16]).into(), rng.pick(&[0, 3, 16]).into()],
                    value: 7.0,
                },
                &[&slice],
            )?,
            apply(op::Concatenate(axis), &[&x, &slice, &x])?,
            slice,
        ])
    });
}

#[test]
fn rows_are_picked_and_their_gradients_added_in_order() {
    agree(60, 0.0, |engine, rng| {
        let shape = rng.shape(3, &[1, 4, 7]);
        let axis = rng.below(3);
        let x = rng.any(engine, &shape, rng.pick(&DTYPES))?;
        let len = shape[axis];
        let count = rng.pick(&[1, 5, 70, 2500]);
        let dtype = rng.pick(&[DType::I32, DType::F32, DType::U8, DType::F16]);
        let indices = rng.whole(engine, &[count], -(len as i32), len as i32, dtype)?;
        let taken = x.take(&indices, axis as isize)?;
        let rows = 1 + rng.below(shape[0]);
        // Hundreds of entries for one row are added in groups, so those are whole numbers, whose sum is exact.
        let gradient = match count {
            ..256 => rng.floats(engine, &taken.shape())?,
            _ => rng.whole(engine, &taken.shape(), -999, 999, DType::F32)?,
        };
        Ok(vec![
            apply(
                op::ScatterAdd {
                    axis,
                    len: len.into(),
                },
                &[&gradient, &indices],
            )?,
            x.rows_at(
                &engine.full([], rng.below(shape[0] - rows + 1) as f64, dtype)?,
                rows,
            )?,
            indices.abs()?.one_hot(len + 1)?,
            taken,
        ])
    });
}

#[test]
fn a_scatter_clears_what_nothing_picks() {
    agree(1, 0.0, |engine, rng| {
        let scatter = |count| {
            let values = rng.floats(engine, &[count, 300])?;
            let ids = rng.whole(engine, &[count], 0, 50, DType::I32)?;
            apply(
                op::ScatterAdd {
                    axis: 0,
                    len: 50.into(),
                },
                &[&values, &ids],
            )
        };
        [0, 9].map(scatter).into_iter().collect()
    });
}

#[test]
fn sorting_is_stable_with_nan_last_at_any_length() {
    agree(24, 0.0, |engine, rng| {
        let len = rng.pick(&[1, 2, 7, 100, 1024, 1025, 3000, 5000]);
        let x = rng.any(
            engine,
            &[if len < 1000 { 21 } else { 2 }, len],
            rng.pick(&DTYPES),
        )?;
        let x = if x.dtype().is_float() {
            x.greater(2.5)?.select(f32::NAN, x.round()?)?
        } else {
            x
        };
        nnscript_engine::op::apply(engine, op::Sort, &[&x])
    });
}
