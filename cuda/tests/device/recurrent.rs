//! The three cells in both directions, with every optional operand.

use op::Cell;

use super::*;

fn both_ways(
    engine: &Engine,
    rng: &Rng,
    cell: Cell,
    [batch, steps, units]: [usize; 3],
) -> Result<Vec<Tensor>> {
    let optional =
        |is_given: bool, shape: &[usize]| rng.floats(engine, if is_given { shape } else { &[0] });
    let sums = cell.gates() * units;
    let has_state = rng.flip();
    let projected = rng.floats(engine, &[batch, steps, sums])?;
    let kernel = rng
        .floats(engine, &[units, sums])?
        .div((units as f64).sqrt())?;
    let state = optional(has_state, &[batch, units])?;
    let first_cell = optional(has_state && cell == Cell::Lstm, &[batch, units])?;
    let mask = optional(rng.flip(), &[batch, steps])?.greater(-0.4)?;
    let bias = optional(cell == Cell::Gru && rng.flip(), &[units])?;
    let forward = nnscript_engine::op::apply(
        engine,
        op::Recurrent(cell),
        &[&projected, &kernel, &state, &first_cell, &mask, &bias],
    )?;

    let of_states = rng.floats(engine, &[batch, steps, units])?;
    let of_cells = optional(cell == Cell::Lstm && rng.flip(), &[batch, steps, units])?;
    let operands = [
        &of_states,
        &kernel,
        &state,
        &first_cell,
        &mask,
        &of_cells,
        &forward[0],
        &forward[1],
        &forward[2],
    ];
    Ok([
        nnscript_engine::op::apply(engine, op::RecurrentGradient(cell), &operands)?,
        forward,
    ]
    .concat())
}

#[test]
fn small_cells_agree_over_whole_sequences() {
    agree(45, 1e-5, |engine, rng| {
        let sizes = [
            rng.pick(&[1, 3]),
            rng.pick(&[1, 2, 6]),
            rng.pick(&[1, 5, 32, 75, 140]),
        ];
        both_ways(
            engine,
            rng,
            rng.pick(&[Cell::Simple, Cell::Gru, Cell::Lstm]),
            sizes,
        )
    });
}

#[test]
fn large_cells_agree_step_by_step() {
    agree(4, 1e-5, |engine, rng| {
        let run = |(cell, units)| {
            both_ways(
                engine,
                rng,
                cell,
                [3, rng.pick(&[1, 3]), units + rng.below(2)],
            )
            .unwrap()
        };
        Ok([(Cell::Simple, 448), (Cell::Gru, 260), (Cell::Lstm, 224)]
            .map(run)
            .concat())
    });
}
