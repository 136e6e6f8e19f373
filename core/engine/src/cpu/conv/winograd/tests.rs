//! Winograd's method wherever a block of tiles can end, and on both sides of the switch to it.

use alloc::{vec, vec::Vec};

use super::{
    MAX_CHANNEL_PAIRS, MIN_CHANNELS, MIN_TILES, Tiles, WinogradKernelGradient, conv,
    kernel_gradient,
};
use crate::{
    cpu::{
        Isa,
        conv::tests::Case,
        matmul::{panel, prefetch::L2_FLOATS},
        tests::sweep::{around, assert_covers, matmul::Epilogue, sweep},
    },
    dtype::DType,
    op::{Padding, Window},
    testing::*,
};

const PADDINGS: [Padding; 3] = [Padding::Valid, Padding::Same, Padding::Causal];

fn fewest_channels(isa: Isa) -> usize {
    isa.lanes().max(MIN_CHANNELS)
}

/// A convolution whose results have this shape.
fn making(
    rng: &mut Rng,
    [batch, height, width, filters]: [usize; 4],
    channels: usize,
    padding: Padding,
) -> Case {
    let border = if padding == Padding::Valid { 2 } else { 0 };
    let images = [batch, height + border, width + border, channels];
    Case::new(rng, images, filters, Window::new([3, 3]).padding(padding))
}

fn cases(isa: Isa, rng: &mut Rng) -> Vec<Case> {
    let fewest = fewest_channels(isa);
    let mut cases = Vec::new();
    // Every remainder of a tile, in images that do not divide into blocks.
    for padding in PADDINGS {
        for remainder in 1..=4 {
            cases.push(making(
                rng,
                [8, 16 + remainder, 13 - remainder, fewest],
                fewest,
                padding,
            ));
        }
    }
    // Lines of about one block, and of several.
    for block in [conv::BLOCK_TILES, kernel_gradient::BLOCK_TILES] {
        for tiles in around(block).into_iter().chain([2 * block + 1]) {
            let padding = rng.pick(&PADDINGS);
            cases.push(making(rng, [1, 11, 4 * tiles - 1, fewest], fewest, padding));
        }
    }
    // Whole vectors of `float32` are read in place, and whole tiles of them are written in place.
    for (padding, epilogue) in PADDINGS.into_iter().zip(Epilogue::ALL) {
        let [channels, filters] =
            [1, 3].map(|vectors| vectors * fewest.next_multiple_of(isa.lanes()));
        for (results, channels) in [
            ([5, 16, 20, filters], channels),
            ([3, 18, 22, channels], filters),
        ] {
            cases.push(Case {
                dtypes: [DType::F32; 2],
                epilogue,
                ..making(rng, results, channels, padding)
            });
        }
    }
    // Many images in a block.
    cases.push(making(
        rng,
        [MIN_TILES + 1, 3, 3, fewest],
        fewest,
        Padding::Valid,
    ));
    // Channels and filters around a vector and a panel.
    for size in around(3 * panel::width(isa) / 2)
        .into_iter()
        .chain(around(2 * panel::width(isa)))
    {
        let padding = rng.pick(&PADDINGS);
        let [channels, filters] = if rng.flip() {
            [size, fewest + 1]
        } else {
            [fewest + 1, size]
        };
        cases.push(making(
            rng,
            [5, 14, 15, filters.max(fewest)],
            channels.max(fewest),
            padding,
        ));
    }
    // Beyond the cache, and with more partial sums.
    cases.push(making(
        rng,
        [L2_FLOATS / (47 * 45 * fewest) + 1, 47, 45, fewest],
        fewest,
        Padding::Valid,
    ));
    for _ in 0..8 {
        let [height, width] = [rng.size(10, 60), rng.size(10, 60)];
        let [channels, filters] = [rng.size(fewest, 40), rng.size(fewest, 40)];
        let batch = MIN_TILES.div_ceil(height / 4 * (width / 4));
        let padding = rng.pick(&PADDINGS);
        cases.push(making(
            rng,
            [batch, height, width, filters],
            channels,
            padding,
        ));
    }
    cases
}

#[test]
fn winograd_convolution_and_its_gradients_are_right_wherever_a_block_ends() {
    sweep(cases, Case::check);
}

#[test]
fn the_cases_end_blocks_in_every_kind_of_place() {
    assert_covers(cases, |case, machine, branches| {
        assert!(
            case.is_winograd(machine.isa),
            "{case:?} is direct on {:?}",
            machine.isa
        );
        let [forward, backward, to_kernel] = case.calls();
        let tiles = Tiles::new(forward.outputs[0], conv::BLOCK_TILES);
        branches.note(
            "a short last block",
            tiles.len_of(tiles.blocks() - 1) < tiles.per_block,
        );
        branches.note("a block inside one line", tiles.strips(0).count() == 1);
        branches.note(
            "a block across images",
            tiles.strips(0).any(|strip| strip.image > 0),
        );
        branches.note(
            "results beyond the cache",
            forward.outputs[0].shape.size() >= L2_FLOATS,
        );

        // Unpadded, the images' gradient has more lines than what it is computed from.
        let tiles = Tiles::new(backward.outputs[0], conv::BLOCK_TILES);
        let source_lines = backward.inputs[0].shape[1];
        let is_past_source = |block: usize| tiles.lines(block).start % tiles.size[0] > source_lines;
        let is_one_line = |block: usize| tiles.lines(block).len() == 1;
        branches.note(
            "a block that starts only a line below its source",
            (0..tiles.blocks()).any(|block| is_past_source(block) && is_one_line(block)),
        );

        let gradient = WinogradKernelGradient::new(machine, &case.sliding.window, &to_kernel);
        branches.note("more than two partial sums", gradient.partials > 2);
    });
}

/// Checks pairs of convolutions, of which only the first is by Winograd's method.
fn check_switches(pairs: impl Fn(Isa, &mut Rng) -> Vec<[Case; 2]>) {
    let cases = |isa, rng: &mut Rng| {
        let pairs = pairs(isa, rng);
        for pair in &pairs {
            assert_eq!(
                pair.map(|case| case.is_winograd(isa)),
                [true, false],
                "{pair:?} on {isa:?}"
            );
        }
        pairs.concat()
    };
    sweep(cases, Case::check);
}

#[test]
fn convolution_is_right_on_both_sides_of_each_switch_to_winograd() {
    check_switches(|isa, rng| {
        let fewest = fewest_channels(isa);
        let mut case = |results, channels| making(rng, results, channels, Padding::Same);
        let many = MIN_TILES + 3;
        vec![
            [fewest, fewest - 1].map(|channels| case([4, 16, 17, fewest], channels)),
            [fewest, fewest - 1].map(|filters| case([4, 16, 17, filters], fewest)),
            [MIN_TILES, MIN_TILES - 1].map(|batch| case([batch, 4, 4, fewest], fewest)),
            [many, many + 1].map(|channels| case([many, 4, 4, fewest], channels)),
            // Tiles that are mostly outside the image.
            [3, 2].map(|height| case([MIN_TILES, height, 4, fewest], fewest)),
        ]
    });
}

#[test]
fn the_largest_winograd_kernel_and_the_next_are_right() {
    let side = MAX_CHANNEL_PAIRS.isqrt();
    // The other sets of instructions would take several times as long.
    check_switches(|isa, rng| {
        let pair = [side, side + 1]
            .map(|filters| making(rng, [side + 1, 3, 3, filters], side, Padding::Same));
        if isa == Isa::detect() {
            vec![pair]
        } else {
            vec![]
        }
    });
}
